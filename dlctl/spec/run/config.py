"""This module defines the run file's top-level settings and its `training` section."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, model_validator

from dlctl.errors import KeyPath
from dlctl.spec.base import Count, Index, InvalidValue, Positive, Settings, one_of
from dlctl.spec.cluster.nproc import ProcessCount
from dlctl.spec.run.activations import CacheSettings
from dlctl.spec.run.common import LaunchConfig
from dlctl.spec.run.data import DataSettings, TextFiles
from dlctl.spec.run.example import Example
from dlctl.spec.run.factory import Factory, Function, OptimizerFactory
from dlctl.spec.run.pretrained import (
    LoraSettings,
    Model,
    PretrainedModel,
    with_fine_tuning_defaults,
)
from dlctl.spec.run.recovery import BestSettings, CheckpointSettings
from dlctl.spec.run.scheduler import EarlyStopping, Scheduler
from dlctl.spec.run.sharding import Scope, ShardingSettings
from dlctl.spec.run.strategy import StrategySettings

DEFAULT_LOSS = "torch.nn:CrossEntropyLoss"


def _threads(value: Any) -> int | str:
    if str(value).lower() == "auto":
        return "auto"
    if type(value) is not int or value < 1:
        raise InvalidValue(f"{value} is not a count of threads", "write auto, or a number from 1")
    return value


class TrainingSettings(Settings):
    """This is the `training` section: batch size, length, precision and devices."""

    batch_size: Count = 32
    epochs: Count = 1
    steps: Count | None = None
    seed: Annotated[Index, Field(lt=2**63)] = 0
    precision: Annotated[Literal["fp32", "bf16", "fp16"], one_of("fp32", "bf16", "fp16")] = "fp32"
    accumulate: Count = 1
    clip_norm: Positive | None = None
    compile: bool = False
    device: Annotated[Literal["auto", "cpu", "cuda"], one_of("auto", "cpu", "cuda")] = "auto"
    nproc_per_node: ProcessCount | None = None
    threads: Annotated[int | Literal["auto"], PlainValidator(_threads, int | Literal["auto"])] = (
        "auto"
    )
    eval_every: Count | None = None
    eval_steps: Count | None = None


class RunConfig(LaunchConfig):
    """This holds all the settings of a run file."""

    model: Model = Field(examples=["model.py:build"])
    lora: LoraSettings | None = None
    data: DataSettings = Field(default_factory=DataSettings)
    example: Example | None = None
    loss: Function | None = None
    step: Function | None = None
    metrics: dict[str, Function] = {}
    predict: Function | None = None
    optimizer: OptimizerFactory = Field(default_factory=lambda: OptimizerFactory(args={"lr": 1e-3}))
    scheduler: Scheduler | None = None
    early_stopping: EarlyStopping | None = None
    training: TrainingSettings = Field(default_factory=TrainingSettings)
    cache: CacheSettings = Field(default_factory=CacheSettings)
    strategy: StrategySettings = Field(default_factory=StrategySettings)
    sharding: ShardingSettings = Field(default_factory=ShardingSettings)
    hooks: list[Factory] = []
    stats: bool = False
    tensorboard: bool = False
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)

    @model_validator(mode="before")
    @classmethod
    def _default_loss(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("loss") is None and data.get("step") is None:
            return {**data, "loss": DEFAULT_LOSS}
        return data

    @model_validator(mode="before")
    @classmethod
    def _fine_tuning_defaults(cls, data: Any) -> Any:
        model = data.get("model") if isinstance(data, dict) else None
        is_pretrained = isinstance(model, dict) and "pretrained" in model
        return with_fine_tuning_defaults(data) if is_pretrained else data

    @model_validator(mode="after")
    def _check_fine_tuning(self) -> RunConfig:
        model, hint = self.pretrained, "write model: {pretrained: NAME}"
        if self.lora and not model:
            in_code = "or call peft's get_peft_model in your factory"
            raise InvalidValue("needs a pretrained model", hint, in_code, at=["lora"])
        for split, source in self.data.sources().items():
            if isinstance(source, TextFiles) and not model:
                in_code = "or name a function that returns a data set, like data.py:train_set"
                problem = "names text files, which need a pretrained model's tokenizer"
                raise InvalidValue(problem, hint, in_code, at=["data", split])
        if model and model.is_classifier and self.data.pack:
            raise InvalidValue("has no effect on a classifier", "remove it", at=["data", "pack"])
        if model and self.loss and self.loss != Function.model_validate(DEFAULT_LOSS):
            problem = "has no effect, as a pretrained model computes its own"
            raise InvalidValue(problem, "remove it, or use `step`", at=["loss"])
        if model and model.dtype == "float16" and not self.lora:
            hint = "remove it, and set training.precision: fp16"
            raise InvalidValue("float16 is too coarse to train in", hint, at=["model", "dtype"])
        return self

    @model_validator(mode="after")
    def _every_setting_has_effect(self) -> RunConfig:
        if self.step and self.loss and self.loss != Function.model_validate(DEFAULT_LOSS):
            raise InvalidValue(
                "has no effect, as step replaces it", "remove one of them", at=["loss"]
            )
        best, stopping = self.checkpoint.best, self.early_stopping
        needs_eval_data = {
            ("metrics",): self.metrics,
            ("training", "eval_every"): self.training.eval_every,
            ("training", "eval_steps"): self.training.eval_steps,
            ("checkpoint", "best"): best and best.metric.startswith("eval_") and not self.hooks,
            ("early_stopping",): stopping and stopping.metric.startswith("eval_"),
            ("scheduler", "interval"): getattr(self.scheduler, "interval", None) == "eval",
        }
        for key, value in needs_eval_data.items():
            if value and not self.data.eval:
                raise InvalidValue("has no effect without data.eval", "set data.eval too", at=key)
        if self.training.nproc_per_node == "gpu" and self.training.device == "cpu":
            problem = "is gpu, and training.device is cpu"
            raise InvalidValue(
                problem, "give a number of workers", at=["training", "nproc_per_node"]
            )
        if "loss" in self.metrics:
            raise InvalidValue("eval_loss is taken", "choose another name", at=["metrics", "loss"])
        return self

    @model_validator(mode="after")
    def _check_sharding(self) -> RunConfig:
        over, traits, key = self.sharding.over, self.strategy.traits, ["sharding", "over"]
        if over == "none":
            return self
        if traits.uses_ps_tasks:
            hint = "set strategy.kind: all-reduce, or sharding.over: none"
            raise InvalidValue(f"cannot be combined with {traits.kind}", hint, at=key)
        if traits.syncs_in_rounds and over == "all":
            problem = f"is all, which leaves {traits.kind} only one model to average"
            raise InvalidValue(problem, "set sharding.over: host", at=key)
        if self.data.partition == "weighted":
            problem = "is weighted, but sharded workers must all run the same number of batches"
            raise InvalidValue(problem, "remove it", at=["data", "partition"])
        other_jobs = self.cluster.jobs.keys() - set(self.cluster.training_jobs())
        if self.data.eval and "evaluator" in other_jobs:
            problem = "cannot be combined with an evaluator task, which needs the whole model"
            hint = "remove the evaluator job, and the workers evaluate together"
            raise InvalidValue(problem, hint, at=key)
        return self

    @property
    def pretrained(self) -> PretrainedModel | None:
        """Return the `model` section if it names a pretrained model, and not a factory."""
        return self.model if isinstance(self.model, PretrainedModel) else None

    @property
    def best(self) -> BestSettings | None:
        """Return the metric that picks the best weights: `checkpoint.best` or early stopping's."""
        return self.checkpoint.best or self.early_stopping

    def with_pretrained(self, *, max_length: int | None = None, **settings: Any) -> RunConfig:
        """Return a copy with these settings of the pretrained model, and any `data.max_length`."""
        data = self.data.model_copy(update={"max_length": max_length or self.data.max_length})
        return self.model_copy(
            update={"model": self.model.model_copy(update=settings), "data": data}
        )

    def with_sharding(self, scope: Scope) -> RunConfig:
        sharding = self.sharding.model_copy(update={"over": scope})
        return self.model_copy(update={"sharding": sharding})

    def factories(self) -> Iterator[tuple[KeyPath, Factory]]:
        """Yield every reference to user code, with its key path."""
        named: dict[KeyPath, object] = {
            ("model",): self.model,
            ("data", "train"): self.data.train,
            ("data", "eval"): self.data.eval,
            ("data", "collate"): self.data.collate,
            ("loss",): self.loss,
            ("step",): self.step,
            ("predict",): self.predict,
            ("optimizer",): self.optimizer,
            ("scheduler",): self.scheduler,
            **{("metrics", name): metric for name, metric in self.metrics.items()},
            **{("hooks", position): hook for position, hook in enumerate(self.hooks)},
        }
        return ((key, factory) for key, factory in named.items() if isinstance(factory, Factory))
