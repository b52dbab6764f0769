"""This module checks a run's factory arguments in the tracing process, before hosts are used."""

from __future__ import annotations

import contextlib
import importlib.metadata
import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dlctl.errors import KeyPath, SettingError
from dlctl.memory.analysis.factory_errors import try_factory
from dlctl.memory.cuda.autocast import allowing_cuda_autocast
from dlctl.memory.trace.fake_process_group import fake_process_group
from dlctl.memory.trace.sample_batches import DatasetCache
from dlctl.memory.trace.tracer import Tracer
from dlctl.memory.trace.user_errors import USER_FAILURES
from dlctl.model.factories import build, check_arguments, parameter_names, resolve
from dlctl.spec.load.signatures import check_in_source, check_numbers, supplied_by_dlctl
from dlctl.spec.placement.roles import worker_jobs
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.environment import RequirementsFile, parse_requirement
from dlctl.spec.run.factory import Factory, Function
from dlctl.spec.run.pretrained import PretrainedModel

_ANY_LENGTH = 1000


class FactoryCheck:
    """This class checks each factory's signature, and calls the factories that are safe to call.

    Hooks are never called. With `data`, which the trace will then reuse, the project's other
    factories are called. Without `data`, the run has no memory check, and only torch's factories
    are called.
    """

    def __init__(self, config: RunConfig, data: DatasetCache | None) -> None:
        self._config, self._data = config, data
        self._tracer: Tracer | None = None
        self._optimizer: Any = None

    def run(self) -> None:
        """Raise a SettingError for the first argument that is wrong."""
        config = self._config
        if _hosts_have_other_versions(config):
            return
        workers = len(config.cluster.tasks(*worker_jobs(config.cluster)))
        with allowing_cuda_autocast(), fake_process_group(workers):
            for key, factory in config.factories():
                self._check(key, factory)

    def _check(self, key: KeyPath, factory: Factory) -> None:
        call = self._caller(key, factory) if factory.args else None
        is_checked = check_in_source(key, factory, Path.cwd())
        # The model is always imported first, so that its imports do not count as the data set's.
        is_needed = call is not None or (key == ("model",) and self._data is not None)
        if not is_needed and (is_checked or (factory.is_file and self._data is None)):
            return
        try:
            function = resolve(factory, key)
        except SettingError as error:
            # If there is no similar name to suggest, the hosts' release of the library may have it.
            if factory.is_file or error.hints:
                raise
            return
        except USER_FAILURES:
            return  # the import may need a package that only the hosts have
        if isinstance(factory, Function) and factory.bare and not inspect.isclass(function):
            return
        check_arguments(function, factory, key, *supplied_by_dlctl(key))
        if _is_from_torch(factory):  # torch's losses check most arguments only when called
            with contextlib.suppress(TypeError, ValueError):
                check_numbers(inspect.signature(function), factory, key)
        if call:
            try_factory(key, factory, call)

    def _caller(self, key: KeyPath, factory: Factory) -> Callable[[Factory], object] | None:
        """Return a function that calls this setting's factory, if it may be called here."""
        if key[0] == "hooks" or not (self._data or _is_from_torch(factory)):
            return None
        if key in (("data", "train"), ("data", "eval")):
            is_traced = self._data and not self._config.example
            return (lambda each: self._build_data(key[1], each)) if is_traced else None
        callers: dict[KeyPath, Callable[[Factory], object]] = {
            ("model",): self._build_model,
            ("optimizer",): self._build_optimizer,
            ("scheduler",): self._build_scheduler,
        }
        return callers.get(key, lambda each: build(each, key))

    def _build_model(self, factory: Factory | PretrainedModel) -> None:
        config = self._config.model_copy(update={"model": factory})
        self._tracer = Tracer(config, "training", "cpu")

    def _build_data(self, split: Any, factory: Factory) -> None:
        assert self._data
        data = self._config.data.model_copy(update={split: factory})
        self._data.samples(self._config.model_copy(update={"data": data}), split)

    def _build_optimizer(self, factory: Factory) -> None:
        key = ("optimizer",)
        if factory.source == "torch.optim":  # torch's optimizers need no model for their checks
            self._optimizer = build(factory, key, _dummy_parameters())
            return
        if self._tracer is None and self._data:
            self._build_model(self._config.model)
        assert self._tracer, "the optimizer needs a model"
        model = self._tracer.model
        wants_model = parameter_names(resolve(factory, key))[:1] == ["model"]
        trainable = [each for each in model.parameters() if each.requires_grad]
        with self._tracer.tracing():
            self._optimizer = build(factory, key, model if wants_model else trainable)

    def _build_scheduler(self, factory: Factory) -> None:
        # A list among the scheduler's arguments must match the real optimizer's parameter groups.
        if self._optimizer is None:
            self._build_optimizer(self._config.optimizer)
        _, names = supplied_by_dlctl(("scheduler",))
        totals = dict.fromkeys(names, self._config.training.steps or _ANY_LENGTH)
        with self._tracer.tracing() if self._tracer else contextlib.nullcontext():
            scheduler = build(factory, ("scheduler",), self._optimizer, **totals)
            # torch's schedulers first use most of their arguments when they step.
            if type(scheduler).step is torch.optim.lr_scheduler.LRScheduler.step:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # torch warns of a step before the optimizer's
                    scheduler.step()


def _is_from_torch(factory: Factory) -> bool:
    return factory.source.split(".")[0] == "torch" and not factory.is_file


def _dummy_parameters() -> list[nn.Parameter]:
    return [nn.Parameter(torch.zeros(2, 2))]


def _hosts_have_other_versions(config: RunConfig) -> bool:
    """Return whether the run requires another version of a package, whose arguments may differ."""
    for pin in filter(
        None, map(parse_requirement, RequirementsFile(config.environment, Path.cwd()).lines)
    ):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            version = importlib.metadata.version(pin.name)
            if not pin.specifier.contains(version, prereleases=True):
                return True
    return False
