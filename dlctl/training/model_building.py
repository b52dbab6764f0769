"""Builds a worker's model, and finds out which of its frozen weights can be built again."""

from __future__ import annotations

import gc
import random

import numpy as np
import torch
from torch import nn

from dlctl.distributed.collectives import all_gather_json
from dlctl.model.engine import build_model
from dlctl.model.factories import resolve
from dlctl.model.frozen_weights import Checksums, frozen_checksums
from dlctl.model.seeding import seed_everything
from dlctl.spec.run.factory import Factory
from dlctl.training.runtime.task import TaskRuntime


def build_with_checksums(runtime: TaskRuntime) -> tuple[nn.Module, Checksums]:
    """Return the model, and the checksums of its frozen weights.

    A frozen weight counts as rebuildable once two builds have agreed on it. A new run's only worker
    has no other to compare with, and so calls a factory that freezes weights twice.
    """
    config = runtime.config
    is_alone = runtime.world_size == 1 and not runtime.context.spec["origin"]
    if not (is_alone and isinstance(config.model, Factory)) or config.checkpoint.save_frozen:
        model = build_model(config)
        return model, frozen_checksums(model, config)
    seed_everything(config.training.seed)
    resolve(config.model, ("model",))  # An import may draw random numbers, but only the first time.
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    model = build_model(config, seed=False)
    if not (first := frozen_checksums(model, config)):
        return model, {}
    del model
    gc.collect()
    seed_everything(config.training.seed)
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    model = build_model(config, seed=False)
    return model, dict(frozen_checksums(model, config).items() & first.items())


def agreed_by_all_workers(runtime: TaskRuntime, checksums: Checksums) -> set[str]:
    """Return the frozen weights that every worker has built alike. This is a collective."""
    if runtime.config.pretrained:
        return set(checksums)
    everyone = all_gather_json(checksums)
    return {
        name for name in checksums if all(each.get(name) == checksums[name] for each in everyone)
    }
