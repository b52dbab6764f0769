"""Turns the values of `--vary` into the combinations to train."""

from __future__ import annotations

import ast
import contextlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from dlctl.errors import SpecError, did_you_mean
from dlctl.spec.run.script import ScriptConfig

MAX_VARIANTS = 256

Combination = dict[str, str]
"""One value for each key of `--vary`, as the user wrote it."""
Vary = Iterable[str] | Mapping[str, Sequence[object]]


def combinations(vary: Vary) -> list[Combination]:
    """Return all combinations. The last key changes fastest."""
    if isinstance(vary, Mapping):
        axes = [(key, list(map(_as_text, values))) for key, values in vary.items()]
    else:
        axes = [_parse_axis(text) for text in ([vary] if isinstance(vary, str) else vary)]
    if not axes:
        raise SpecError("a sweep needs --vary", "write it like --vary optimizer.args.lr=1e-3,3e-3")
    keys = [key for key, _ in axes]
    for key, values in axes:
        if keys.count(key) > 1:
            raise SpecError(f"--vary {key} is given twice", "list all its values in one --vary")
        if not (values and all(values)):
            raise SpecError(f"--vary {key}: a value is empty", "check the commas")
        if key.partition(".")[0] == "cluster":
            raise SpecError(f"--vary {key}: all variants share one cluster", "run a sweep for each")
    unique = [list(dict.fromkeys(values)) for _, values in axes]
    if (count := math.prod(map(len, unique))) > MAX_VARIANTS:
        problem = f"--vary makes {count:,} variants, and a sweep may have {MAX_VARIANTS}"
        raise SpecError(problem, "give fewer values, or let Optuna choose among them")
    return [dict(zip(keys, values, strict=True)) for values in itertools.product(*unique)]


def is_script_setting(key: str) -> bool:
    """Return whether the key is a setting like `recovery.max_restarts`, and no script's flag."""
    return "." in key and key.partition(".")[0] in ScriptConfig.model_fields


def script_arguments(args: Sequence[str], combination: Combination) -> list[str]:
    """Put each value in place of `{KEY}` among the arguments, or else add it as `--KEY VALUE`."""
    result = list(args)
    for key, value in combination.items():
        value = _unquoted(value)
        if is_script_setting(key):
            continue
        if any(f"{{{key}}}" in each for each in args):
            result = [each.replace(f"{{{key}}}", value) for each in result]
        else:  # argparse would take a separate -1e-3 for a flag
            result += [f"{_flag(key)}={value}"] if value.startswith("-") else [_flag(key), value]
    return result


def check_script_flags(script: Path, args: Sequence[str], keys: Iterable[str]) -> None:
    """Refuse a key that the script's argparse parser lacks, if the script spells all flags out."""
    flags = _argparse_flags(script)
    for key in keys if flags else ():
        is_added = not is_script_setting(key) and not any(f"{{{key}}}" in each for each in args)
        if is_added and not any(flag.startswith(_flag(key)) for flag in flags):
            names = [flag.lstrip("-") for flag in flags]
            hint = did_you_mean(key.lstrip("-"), names) or f"it has {', '.join(flags[:20])}"
            raise SpecError(f"--vary {key}: {script.name} has no {_flag(key)}", hint)


def _argparse_flags(script: Path) -> list[str]:
    """Return the flags of the script's argparse parser, or none if other code may add more."""
    calls: list[ast.Call] = []
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        calls = [n for n in ast.walk(ast.parse(script.read_bytes())) if isinstance(n, ast.Call)]
    names = [ast.unparse(call.func).rpartition(".") for call in calls]
    adding = {
        call: owner
        for call, (owner, _, name) in zip(calls, names, strict=True)
        if name == "add_argument"
    }
    called = [name for _, _, name in names]
    passed = {
        ast.unparse(a) for call in calls for a in [*call.args, *(k.value for k in call.keywords)]
    }
    has_parents = any(keyword.arg == "parents" for call in calls for keyword in call.keywords)
    if "ArgumentParser" not in called or "parse_args" not in called or has_parents:
        return []
    arguments = [each for call in adding for each in call.args]
    literals = [str(each.value) for each in arguments if isinstance(each, ast.Constant)]
    if len(literals) < len(arguments) or not passed.isdisjoint(adding.values()):
        return []
    return [text for text in literals if text.startswith("-")]


def _flag(key: str) -> str:
    return key if key.startswith("-") else f"--{key}"


def _parse_axis(text: str) -> tuple[str, list[str]]:
    key, equals, values = text.partition("=")
    if not (equals and key.strip()):
        raise SpecError(f"--vary {text}: not KEY=V1,V2", "write it like --vary training.seed=1,2")
    return key.strip(), [value.strip() for value in _split_at_commas(values)]


def _split_at_commas(text: str) -> Iterator[str]:
    """Split at the commas outside brackets and quotes, so that `[0.9,0.99]` is one value."""
    start, depth, quote = 0, 0, ""
    for position, character in enumerate(text):
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and (depth or not text[start:position].strip()):
            quote = character
        elif character in "([{}])":
            depth += 1 if character in "([{" else -1
        elif character == "," and depth <= 0:
            yield text[start:position]
            start = position + 1
    yield text[start:]


def _unquoted(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
