"""Writes the folder that a generation engine loads: a whole model, with any adapter merged in."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dlctl.errors import HostError
from dlctl.spec.run.config import RunConfig
from dlctl.training.checkpoints.loading import load_trained

_GENERATION_CONFIG, _DEFAULTS = "generation_config.json", "request_defaults.json"
# With continuous batching, transformers lets a request set only what the model's own config sets.
_SAMPLING = {"do_sample": True, "temperature": 0.7}
_NUCLEUS_SAMPLING = {"top_p": 0.99}
"""This sorts the vocabulary for every token, even of a greedy request, which is slow on a CPU."""


class EngineModel(NamedTuple):
    """A folder for an engine to load."""

    folder: Path
    defaults: dict[str, float]
    """The sampling settings that the model's authors chose, for a request that has none."""


def prepare_model(
    config: RunConfig, files: Mapping[str, str], source: str, on_gpu: bool
) -> EngineModel:
    """Write the folder beside `files`, unless another replica of the same weights has done so."""
    parent = Path(next(iter(files.values()))).parent
    folder, partial = parent / "engine", parent / "engine.partial"
    try:
        with (parent / "engine.lock").open("w") as lock:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                _write_model(config, files, source, partial)
                _let_requests_choose_sampling(partial, on_gpu)
                partial.rename(folder)
    except OSError as error:
        problem = f"cannot write the model for the engine in {parent}: {error.strerror}"
        raise HostError(problem, "free some space there") from None
    return EngineModel(folder, json.loads((folder / _DEFAULTS).read_bytes()))


def _write_model(config: RunConfig, files: Mapping[str, str], source: str, folder: Path) -> None:
    if "config.json" in files:
        for name, path in files.items():
            (folder / name).symlink_to(path)
        return
    from dlctl.hf.saving import save_fine_tuned

    assert config.pretrained
    save_fine_tuned(load_trained(config, files, source), config.pretrained, folder, merge=True)
    gc.collect()  # The engine needs that memory.


def _let_requests_choose_sampling(folder: Path, on_gpu: bool) -> None:
    path = folder / _GENERATION_CONFIG
    published: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
    defaults = {name: published.get(name) or 1.0 for name in ("temperature", "top_p")}
    if not published.get("do_sample"):
        defaults["temperature"] = 0.0
    (folder / _DEFAULTS).write_text(json.dumps(defaults))
    served = published | _SAMPLING | {"top_k": published.get("top_k") or 0}
    if on_gpu:
        served |= _NUCLEUS_SAMPLING
    served.pop("_from_model_config", None)
    path.unlink(missing_ok=True)
    path.write_text(json.dumps(served))
