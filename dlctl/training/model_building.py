"""Builds a task's model, and finds out which of its frozen weights can be built again."""

from __future__ import annotations

import gc
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from torch import nn

import dlctl
from dlctl.distributed.collectives import all_gather_json
from dlctl.model.engine import build_model
from dlctl.model.factories import enter_project, resolve
from dlctl.model.frozen_weights import Checksums, frozen_checksums
from dlctl.model.seeding import seed_everything
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.factory import Factory
from dlctl.training.runtime.task import TaskRuntime

# The working directory is removed from sys.path, or a user's random.py would hide Python's.
_START_CODE = (
    "import sys; sys.path[:] = [sys.argv.pop(), *filter(None, sys.path)]; "
    f"from {__name__} import _write_checksums; _write_checksums(sys.argv.pop())"
)


def build_with_checksums(
    runtime: TaskRuntime, left_out: Collection[str]
) -> tuple[nn.Module, Checksums]:
    """Return the model, with the checksums of its frozen weights and of those that are `left_out`.

    A frozen weight counts as rebuildable once two processes have built it alike. A new run's only
    worker has no other to compare with, and so starts one.
    """
    config = runtime.config
    is_alone = runtime.world_size == 1 and not runtime.context.spec["origin"]
    if not (is_alone and isinstance(config.model, Factory)) or config.checkpoint.save_frozen:
        model = build_model(config)
        return model, frozen_checksums(model, config, left_out)
    seed_everything(config.training.seed)
    resolve(config.model, ("model",))  # An import may draw random numbers, but only the first time.
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    model = build_model(config, seed=False)
    if not frozen_checksums(model, config):
        return model, {}
    del model  # There may be RAM for only one.
    gc.collect()
    other = _checksums_from_new_process(config)
    seed_everything(config.training.seed)
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    model = build_model(config, seed=False)
    return model, dict(frozen_checksums(model, config).items() & other.items())


def build_as_saved(config: RunConfig, rebuilt: Checksums) -> tuple[nn.Module, Checksums]:
    """Build the model that a checkpoint's worker had, and return the checksums to compare.

    That worker may have imported the factory's file earlier, for its data. If the import touches
    the random numbers, only a second build here starts from the same ones.
    """
    model = build_model(config)
    if rebuilt.items() <= (built := frozen_checksums(model, config, rebuilt)).items():
        return model, built
    del model
    gc.collect()
    model = build_model(config)
    return model, frozen_checksums(model, config, rebuilt)


def agreed_by_all_workers(runtime: TaskRuntime, checksums: Checksums) -> set[str]:
    """Return the frozen weights that need not be sent or saved. This is a collective."""
    config = runtime.config
    if config.pretrained:
        return set(checksums)
    # User code may unfreeze a weight, and the ps tasks must then have the workers' value of it.
    may_unfreeze_on_ps = config.strategy.traits.uses_ps_tasks and (config.hooks or config.step)
    if may_unfreeze_on_ps and not runtime.context.spec["origin"]:
        return set()
    everyone = all_gather_json(checksums)
    return {
        name for name in checksums if all(each.get(name) == checksums[name] for each in everyone)
    }


def _checksums_from_new_process(config: RunConfig) -> Checksums:
    """Build the model in a new process, and return the checksums of its frozen weights.

    There are none if the factory fails there, as it would if it needs a process group.
    """
    with tempfile.NamedTemporaryFile() as result:
        done = subprocess.run(
            [sys.executable, "-c", _START_CODE, result.name, str(Path(dlctl.__file__).parents[1])],
            input=config.to_yaml().encode(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        return json.loads(result.read() or "{}") if done.returncode == 0 else {}


def _write_checksums(path: str) -> None:
    config = RunConfig.from_yaml(sys.stdin.buffer.read().decode())
    enter_project(Path.cwd())
    Path(path).write_text(json.dumps(frozen_checksums(build_model(config), config)))
    os._exit(0)  # A normal exit would wait for any thread that the factory has started.
