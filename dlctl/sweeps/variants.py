"""Loads and validates a sweep's variants, and names their run folders."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlctl.errors import DlctlError, SpecError
from dlctl.launch.api import load_run
from dlctl.launch.launcher import Launcher
from dlctl.protocol.files import digest_of
from dlctl.records.folder import RunFolder
from dlctl.spec.load.overrides import Override, parse_overrides
from dlctl.spec.load.script import is_script
from dlctl.spec.load.spec_file import AnyFile, PathLike, as_run_name
from dlctl.spec.run.script import AnyConfig, ScriptConfig
from dlctl.sweeps import grid
from dlctl.sweeps.grid import Combination

_BETWEEN_VARIANTS_SECONDS = 5.0


@dataclass
class Variant:
    """One combination of a sweep, with its settings and the folder of its run."""

    combination: Combination
    file: AnyFile
    folder: RunFolder

    @property
    def overrides(self) -> list[str]:
        return overrides_of(self.combination)


def overrides_of(combination: Combination) -> list[str]:
    return [f"{key}={value}" for key, value in combination.items()]


def naming_variant(error: DlctlError, combination: Combination) -> DlctlError:
    error.hints.append(f"this is the variant with {' '.join(overrides_of(combination))}")
    return error


def load_files(
    run_file: PathLike,
    combinations: Sequence[Combination],
    module: bool,
    no_python: bool,
    flags: Sequence[Override],
    **changes: Any,
) -> list[AnyFile]:
    """Load the run file or the script once for each combination."""
    has_script = is_script(run_file, module, no_python)
    files: list[AnyFile] = []
    args = _script_args(flags)
    for combination in map(_in_order, combinations):
        settings = {
            k: v for k, v in combination.items() if not has_script or grid.is_script_setting(k)
        }
        try:
            varied = parse_overrides(overrides_of(settings), "--vary")
            if has_script:
                arguments = grid.script_arguments(args, combination)
                varied.insert(0, Override(("script", "args"), arguments, "--vary"))
            file = load_run(
                run_file, None, False, module, no_python, flags=flags, varied=varied, **changes
            )[0]
        except DlctlError as error:
            raise naming_variant(error, combination) if files else error from None
        files.append(file)
    config = files[0].config
    if isinstance(config, ScriptConfig) and config.script.path:
        grid.check_script_flags(files[0].project / config.script.path, args, combinations[0])
    _check_learning_rate(config, combinations[0])
    return files


def warm_between_variants(file: AnyFile) -> AnyFile:
    """Keep the hosts warm for as long as the next variant needs to start, unless the user has."""
    config = file.config
    if isinstance(config, ScriptConfig) or config.environment.keep_warm:
        return file
    environment = config.environment.model_copy(update={"keep_warm": _BETWEEN_VARIANTS_SECONDS})
    return dataclasses.replace(file, config=config.model_copy(update={"environment": environment}))


def _script_args(flags: Sequence[Override]) -> list[str]:
    return next((flag.value for flag in flags if flag.key == ("script", "args")), [])


def _in_order(combination: Combination) -> Combination:
    """The order of the `--vary` flags makes no difference to a variant."""
    return dict(sorted(combination.items()))


def _check_learning_rate(config: AnyConfig, combination: Combination) -> None:
    if isinstance(config, ScriptConfig) or "optimizer.args.lr" not in combination:
        return
    if re.search(r"\b(OneCycle|Cyclic)LR$", str(getattr(config.scheduler, "factory", ""))):
        raise SpecError(
            "--vary optimizer.args.lr: this run's scheduler sets the learning rate by itself",
            "vary scheduler.args.max_lr instead",
        )


def code_digest(launcher: Launcher) -> str:
    """Digest the code, and the files that a script's command names.

    Other files do not count, so that a saved result or page does not make a sweep start again.
    """
    project, config = launcher.file.project, launcher.file.config
    named: set[str] = set()
    if isinstance(config, ScriptConfig):
        words = [str(config.script.path), *config.script.args]
        named = {os.path.normpath(word.rpartition("=")[2]) for word in words}
    names = (n for n in launcher.project_files if n in named or n.endswith((".py", ".sh")))
    return _digest([(name, digest_of(project / name)) for name in sorted(names)])


def name_variants(
    files: Sequence[AnyFile],
    combinations: Sequence[Combination],
    code: str,
    shape: object,
    parent: Path,
    flags: Sequence[Override],
) -> tuple[str, list[Variant]]:
    """Return the sweep's tag and its variants.

    A folder's name follows from the settings and the code, so the same command finds it again.
    `shape` is all that the cluster and the flags say about one variant's number of workers.
    """
    settings = [_without(f.config.to_data(), {"cluster", "environment.keep_warm"}) for f in files]
    varied = sorted(combinations[0])
    shared = _without(settings[0], {*varied, "script.args"})
    tag = f"sweep-{_digest([shared, _script_args(flags), varied, code, shape])}"
    variants: dict[str, Variant] = {}
    for file, combination, data in zip(files, combinations, settings, strict=True):
        label = as_run_name(
            "-".join(f"{k.rpartition('.')[2].lstrip('-')}-{combination[k]}" for k in varied)
        )
        digest = _digest([data, code, shape])
        path = parent.absolute() / f"{file.config.name[:40]}-{label[:40]}-{digest}"
        config = file.config.model_copy(update={"tags": [*file.config.tags, tag]})
        variant = Variant(combination, dataclasses.replace(file, config=config), RunFolder(path))
        variants.setdefault(digest, variant)  # 0.1 and 1e-1 are one variant
    return tag, list(variants.values())


def _without(data: dict[str, Any], keys: set[str], prefix: str = "") -> dict[str, Any]:
    """Return the settings without those that have these dotted keys."""
    return {
        name: _without(value, keys, f"{prefix}{name}.") if isinstance(value, dict) else value
        for name, value in data.items()
        if f"{prefix}{name}" not in keys
    }


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:8]
