"""This module finds the project files that a run file names, and checks them without import."""

from __future__ import annotations

import ast
import functools
import glob
import itertools
import os
import symtable
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dlctl.errors import KeyPath, SettingError, did_you_mean
from dlctl.spec.limits import MAX_DEPTH
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.data import DataFiles, TextFiles, matching_files
from dlctl.spec.run.factory import Factory

_MAX_FILE_REFERENCES = 2000
_MAX_WILDCARD_PATTERNS = 2000
_MAX_PATHS = 50_000


def check_factories(config: RunConfig, project: Path) -> Iterator[SettingError]:
    names_in = functools.cache(_top_level_names)
    checked: set[str] = set()
    for key, factory in config.factories():
        if not factory.is_file or factory.factory in checked:
            continue
        if len(checked) == _MAX_FILE_REFERENCES:
            problem = f"a run may name {_MAX_FILE_REFERENCES:,} functions and classes in files"
            yield SettingError(key, problem, "call the others from one of them")
            return
        if error := _check_file(key, factory, project, names_in):
            yield error
        else:
            checked.add(factory.factory)


def check_references(config: RunConfig, project: Path) -> Iterator[SettingError]:
    yield from check_factories(config, project)
    template = config.pretrained and config.pretrained.chat_template
    if template and not (_is_inside(template) and os.path.isfile(project / template)):
        hint = "put the Jinja template in a file beside the run file, and name that"
        yield SettingError(("model", "chat_template"), f"the project has no file {template}", hint)
    for which, source in config.data.sources().items():
        key = ("data", which) if isinstance(source, TextFiles) else ("data", which, "paths")
        patterns = source.project_patterns() if isinstance(source, DataFiles) else []
        wildcards = sum(map(glob.has_magic, patterns))
        if wildcards > _MAX_WILDCARD_PATTERNS or len(patterns) > _MAX_PATHS:
            problem = f"{len(patterns):,} paths are too many to look up"
            yield SettingError(key, problem, 'match them with one pattern, like "shards/*.npz"')
            continue
        for pattern in dict.fromkeys(patterns):
            if error := _check_pattern(key, pattern, config, project):
                yield error


def named_paths(config: RunConfig, project: Path) -> set[str]:
    """Return the project's files and folders that the run file names, and that hosts need."""
    names = {config.pretrained.chat_template or ""} if config.pretrained else set()
    exported = {("data", which) for which in config.data.sources()}
    if config.data.delivery == "direct":
        exported = set()
        for source in config.data.sources().values():
            for pattern in source.project_patterns() if isinstance(source, DataFiles) else ():
                names.update(matching_files(pattern, project))
    for key, factory in config.factories():
        if factory.is_file:
            names.add(factory.source)
        else:
            parts = factory.source.split(".")
            names.add("/".join(parts) + ".py")
            names.update("/".join([*parts[: n + 1], "__init__.py"]) for n in range(len(parts)))
        if key not in exported:
            names.update(_texts_in(factory.args))
    paths = {os.path.normpath(name) for name in names if name and "\0" not in name}
    return {p for p in paths if p != "." and _is_inside(p) and os.path.lexists(project / p)}


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _is_inside(path: str) -> bool:
    return not os.path.isabs(path) and os.path.normpath(path).split(os.sep)[0] != ".."


def _check_pattern(
    key: KeyPath, pattern: str, config: RunConfig, project: Path
) -> SettingError | None:
    if config.data.delivery == "direct" and not _is_inside(pattern):
        return SettingError(
            key,
            f"{pattern} is not inside the project, so hosts would not get it",
            "give the path that the hosts have it at, from /, or set data.delivery: export",
        )
    # glob would visit the same folders again for each further ** or .., without end in practice.
    from_wildcard = itertools.dropwhile(lambda part: not glob.has_magic(part), pattern.split("/"))
    if pattern.count("**") > 3 or ".." in from_wildcard:
        problem = f"{pattern} would search the same folders over and over"
        return SettingError(key, problem, "use ** three times at most, and no .. after a wildcard")
    if "\0" in pattern or pattern.count("/") > MAX_DEPTH:
        return SettingError(key, f"{pattern!r} is not a usable path", 'write it like "data/*.npz"')
    is_saved_code = config.data.delivery == "export" and (project.parent / "events.jsonl").exists()
    if not is_saved_code and not matching_files(pattern, project):
        hint = "it is relative to the run file; a path on the hosts starts with /, ~ or $NAME"
        siblings = itertools.islice(glob.iglob("*.*", root_dir=project), 1000)
        similar = "" if "/" in pattern else did_you_mean(pattern, list(siblings))
        return SettingError(key, f"no file matches {pattern}", similar, hint)
    return None


def _check_file(
    key: KeyPath, factory: Factory, project: Path, names_in: Callable[[Path], set[str] | None]
) -> SettingError | None:
    path = project / factory.source
    if "\0" in factory.source or factory.source.count("/") > MAX_DEPTH:
        hint = "write it like model.py:build"
        return SettingError(key, f"{factory.source!r} is not a usable path", hint)
    if not _is_inside(factory.source) or not path.resolve().is_relative_to(project.resolve()):
        return SettingError(
            key,
            f"{factory.source} is not inside the project, so hosts would not get it",
            "copy it into the run file's folder, and name it relative to there",
        )
    if not os.path.isfile(path):
        found = glob.glob("*.py", root_dir=path.parent)
        siblings = [os.path.relpath(path.parent / other, project) for other in found]
        hint = did_you_mean(factory.source, siblings) or "paths are relative to the run file"
        return SettingError(key, f"{factory.source} does not exist", hint)
    defined = names_in(path.resolve())
    wanted = factory.attribute.split(".")[0]
    if defined is None or wanted in defined:
        return None
    hint = did_you_mean(wanted, defined) or f"define {wanted} at the top level of that file"
    return SettingError(key, f"{factory.source} defines no {wanted}", hint)


def _top_level_names(path: Path) -> set[str] | None:
    """Return the names that a file defines, or None if only running it would tell."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(path.read_bytes())
            table = symtable.symtable(ast.unparse(tree), str(path), "exec")
    except (SyntaxError, ValueError, OSError, RecursionError):
        return None  # a host's newer Python may accept the file; otherwise the host reports it
    names = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_local()}
    for node in ast.walk(tree):
        match node:
            case (
                ast.alias(name="*")
                | ast.Name(id="globals" | "locals" | "vars" | "exec" | "setattr")
                | ast.Attribute(attr="__dict__")
                | ast.Attribute(value=ast.Name(id="sys"), attr="modules")
            ):
                return None
            case ast.Global():
                names.update(node.names)
            case ast.NamedExpr():
                names.add(node.target.id)
    return None if "__getattr__" in names else names
