"""Hooks: the user's callbacks, which each worker calls at fixed points of training."""

from __future__ import annotations

import bz2
import contextlib
import gc
import gzip
import itertools
import lzma
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import nn

from dlctl.agent.tasks.fast_exit import flush_files
from dlctl.distributed.collectives import any_rank
from dlctl.errors import SettingError, TrainingError, did_you_mean
from dlctl.model.factories import build
from dlctl.model.serialization import SERIALIZABLE_TYPES, NotSerializableError, to_json_tree
from dlctl.spec.run.config import RunConfig
from dlctl.training.runtime.reporter import Reporter

HookPoint = Literal["pre_update", "post_update", "on_round", "on_eval", "on_epoch", "on_end"]
POINTS: tuple[HookPoint, ...] = get_args(HookPoint)


@dataclass
class HookContext:
    """The argument of every hook method. It gives access to the state of this worker."""

    model: nn.Module
    """The user's own module, never a wrapper."""
    optimizer: torch.optim.Optimizer
    rank: int
    world_size: int
    output_dir: Path
    """Files written here are copied to the run folder's outputs/."""
    _record: Callable[[dict[str, float]], None]
    batch: Any = None
    """This worker's last batch of the step, on its device; None if it had none."""
    step: int = 0
    """The number of updates made so far."""
    epoch: int = 0
    """The current epoch, from 0."""
    loss: float | None = None
    """The step's loss over all workers."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The latest value of each metric."""
    stop_wanted: bool = False
    device: torch.device = field(default=torch.device("cpu"))
    """The device that this worker trains on."""

    def log(self, **metrics: Any) -> None:
        """Record numbers in the run's events. Those from rank 0 become part of the result."""
        try:
            numbers = {name: float(_detached(value)) for name, value in metrics.items()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise TrainingError(f"context.log takes numbers only: {error}") from None
        self.metrics |= numbers
        self._record(numbers)

    def stop(self) -> None:
        """End training on all workers after this step or round. The run succeeds."""
        self.stop_wanted = True


class Hook:
    """The base class for callbacks into training. Override the methods that you need.

    Any object with some of these methods works as a hook. If it also has `state_dict()` and
    `load_state_dict(state)`, its state is saved in checkpoints.
    """

    def pre_update(self, context: HookContext) -> None:
        """Called when the gradients are combined and clipped, but not yet applied."""

    def post_update(self, context: HookContext) -> None:
        """Called after the optimizer has stepped."""

    def on_round(self, context: HookContext) -> None:
        """Called under parameter averaging, after the workers' models have been averaged."""

    def on_eval(self, context: HookContext) -> None:
        """Called after an evaluation. Its scores are in `context.metrics`."""

    def on_epoch(self, context: HookContext) -> None:
        """Called after an epoch has ended and has been evaluated."""

    def on_end(self, context: HookContext) -> None:
        """Called when training has ended, before the model is saved."""


class HookRunner:
    """Builds a worker's hooks from the run file, checks them, and calls them inside `around`."""

    def __init__(
        self,
        config: RunConfig,
        context: HookContext,
        reporter: Reporter,
        around: Callable[[str], contextlib.AbstractContextManager[Any]],
    ) -> None:
        self._context, self._reporter, self._around = context, reporter, around
        self._hooks = [build(factory, ("hooks", n)) for n, factory in enumerate(config.hooks)]
        for position, hook in enumerate(self._hooks):
            if not any(hasattr(hook, point) for point in POINTS):
                raise SettingError(
                    ("hooks", position),
                    f"{config.hooks[position].factory} returned {type(hook).__name__}, not a hook",
                    f"subclass dlctl.Hook, with any of {', '.join(POINTS)}",
                )
            unknown = (n for n in vars(type(hook)) if n.startswith("on_") and n not in POINTS)
            if name := next((name for name in unknown if did_you_mean(name, POINTS)), None):
                problem = f"{name} would never be called"
                raise SettingError(("hooks", position), problem, did_you_mean(name, POINTS))
            if hasattr(hook, "state_dict") and not hasattr(hook, "load_state_dict"):
                problem = "it has a state_dict, but no load_state_dict to restore it"
                raise SettingError(("hooks", position), problem, "add load_state_dict(state)")
        factories = [each.factory for each in config.hooks]
        # A hook's state is saved under its factory, with a number in case that is used twice.
        self._names = [f"{name} {factories[:n].count(name)}" for n, name in enumerate(factories)]
        self._methods = {point: list(_methods_at(point, self._hooks)) for point in POINTS}
        self._used_points = {point for point in POINTS if self._methods[point]}

    def use_points_of_all_workers(self) -> None:
        """Enter `around` wherever any worker has a hook method. This is a collective."""
        is_used = any_rank(*map(self.has, POINTS))
        self._used_points = set(itertools.compress(POINTS, is_used))

    def has(self, *points: HookPoint) -> bool:
        """Return whether any hook has a method for one of these points."""
        return not self._used_points.isdisjoint(points)

    def call(self, point: HookPoint) -> None:
        if point not in self._used_points:
            return
        self._reporter.running_hook = point
        with self._around(point):
            for method in self._methods[point]:
                method(self._context)
        self._reporter.running_hook = None

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for position, (name, hook) in enumerate(zip(self._names, self._hooks, strict=True)):
            if hasattr(hook, "state_dict"):
                states[name] = hook.state_dict()
                try:
                    to_json_tree(states[name], [])
                except NotSerializableError as error:
                    problem = f"its state_dict holds a value of type {error}, which cannot be saved"
                    raise SettingError(
                        ("hooks", position), problem, f"return {SERIALIZABLE_TYPES}"
                    ) from None
        return states

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for name, hook in zip(self._names, self._hooks, strict=True):
            if name in states and hasattr(hook, "state_dict"):
                hook.load_state_dict(states[name])

    def close(self) -> None:
        """Close the files that hooks left open, before an exit that runs no finalizers."""
        if not self._hooks:
            return
        flush_files()
        everything = gc.get_objects()
        # These files are valid only once closed. Archives come first, because an archive may be
        # writing into a compressed file.
        for kind in (tarfile.TarFile, zipfile.ZipFile, gzip.GzipFile, bz2.BZ2File, lzma.LZMAFile):
            for file in [each for each in everything if issubclass(type(each), kind)]:
                with contextlib.suppress(Exception):
                    if not hasattr(file, "writable") or file.writable():
                        file.close()
        del everything
        self.release()  # This lets other writers be finalized.
        gc.collect()

    def release(self) -> None:
        """Drop the hooks, so that each is finalized before the files that it holds.

        This runner is in a reference cycle, and the cycle collector finalizes objects in any
        order. It could close a file before the gzip writer above it has written its trailer.
        """
        self._hooks[:] = [None] * len(self._hooks)
        self._methods = {point: [] for point in POINTS}
        self._used_points = set()


def _methods_at(point: str, hooks: list[Any]) -> Iterator[Callable[[HookContext], None]]:
    """Yield the hooks' methods for this point, without the empty ones that `Hook` provides."""
    for hook in hooks:
        method = getattr(hook, point, None)
        if method and getattr(method, "__func__", None) is not getattr(Hook, point):
            yield method


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value
