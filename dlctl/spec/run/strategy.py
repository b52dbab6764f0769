"""The `strategy` section of a run file, which says how workers combine what they learn.

Each strategy has a `StrategyTraits` subclass here, with all that the launcher and the memory
check need to know about it. The code that trains is in dlctl/training/strategies/.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from dlctl.errors import SettingError
from dlctl.spec.base import Count, Index, InvalidValue, Number, Positive, Settings, one_of

ALL_REDUCE, AVERAGING, PARAMETER_SERVER = "all-reduce", "parameter-averaging", "parameter-server"

Compression = Literal["none", "bf16", "int8", "int4"]
BLOCK_SIZE = 64
"""Under int8 and int4, this many numbers share one bf16 scale."""
_BYTES_PER_NUMBER = {"none": 4, "bf16": 2, "int8": 1 + 2 / BLOCK_SIZE, "int4": 0.5 + 2 / BLOCK_SIZE}


class TrainableSizes(NamedTuple):
    """The trainable parameters that one worker holds."""

    numbers: int = 0
    largest: int = 0
    """The numbers in the largest tensor."""
    tensors: int = 0


class WorkerSizes(NamedTuple):
    """The sizes from which a strategy works out the memory that it adds to a worker's device."""

    workers: int
    step_bytes: int
    """The peak of one step, without the strategy's own buffers."""
    parameter_bytes: int
    gradient_bytes: int
    optimizer_state_bytes: int
    message_bytes: int
    """The largest message to a ps task, if messages are built on this device. Otherwise 0."""
    is_sharded: bool = False
    """Whether the sizes are those of a shard. FSDP2's own buffers are then in `step_bytes`."""
    trainable: TrainableSizes = TrainableSizes()
    hosts: int = 1
    is_on_cpu: bool = True


class StrategyTraits(ABC):
    """The facts about one strategy that can be known without torch.

    Code outside dlctl/training/strategies/ asks these, and never compares `strategy.kind`.
    """

    kind: ClassVar[str]
    """The value of `strategy.kind` that selects this strategy."""
    setting_names: ClassVar[tuple[str, ...]] = ()
    """The fields of `StrategySettings` that only this strategy accepts."""
    uses_ps_tasks: ClassVar[bool] = False
    """Whether ps tasks hold the optimizer state and run the optimizer, in place of the workers."""
    uses_nccl: ClassVar[bool] = True
    """Whether workers on GPUs run collectives there, and so hold NCCL's buffers."""
    syncs_in_rounds: ClassVar[bool] = False
    """Whether each worker takes several steps alone, and can pause only at the end of a round."""

    def __init__(self, settings: StrategySettings) -> None:
        self.settings = settings

    @property
    def is_async(self) -> bool:
        """Whether each worker steps at its own pace, without waiting for the others."""
        return False

    def validate(self) -> None:  # noqa: B027 (most strategies have nothing to check)
        """Raise `InvalidValue` if this strategy's settings contradict each other."""

    def optimizer_sharing_hint(self, several_workers: bool) -> str | None:
        """Say how to get the same optimizer state on all workers, or None if it is the same."""
        return None

    @abstractmethod
    def step_memory(self, sizes: WorkerSizes) -> dict[str, int]:
        """Return the bytes that the strategy adds to the peak of a step, by their purpose."""

    @abstractmethod
    def idle_memory(self, sizes: WorkerSizes) -> dict[str, int]:
        """Return the bytes that the strategy keeps on the device between steps, by purpose."""

    def ram_beside_gpu(self, sizes: WorkerSizes) -> dict[str, int]:
        """Return the bytes that the strategy holds in RAM for a worker on a GPU, by purpose."""
        return {}

    @abstractmethod
    def communication_advice(self, on_one_host: bool) -> str:
        """Say what to try if the workers spend most of their time communicating."""

    def straggler_advice(self, slow_workers: int) -> str:
        """Name the setting to try if this many slow workers hold up the others."""
        return "--set 'strategy={kind: parameter-server}', with a ps job"

    def _compressed_gradient_bytes(self, sizes: WorkerSizes) -> int:
        return sizes.gradient_bytes // 2 if self.settings.compression == "bf16" else 0

    def _compression_advice(self) -> str:
        return "" if self.settings.compression == "bf16" else " or --set strategy.compression=bf16"


class AllReduceTraits(StrategyTraits):
    """All-reduce averages the workers' gradients at every step, with torch's DDP."""

    kind = ALL_REDUCE

    def step_memory(self, sizes: WorkerSizes) -> dict[str, int]:
        buckets = sizes.gradient_bytes + self._compressed_gradient_bytes(sizes)
        return {"gradient_buckets": buckets if self._uses_ddp(sizes) else 0}

    def idle_memory(self, sizes: WorkerSizes) -> dict[str, int]:
        return {"gradient_buckets": sizes.gradient_bytes if self._uses_ddp(sizes) else 0}

    def _uses_ddp(self, sizes: WorkerSizes) -> bool:
        return sizes.workers > 1 and not sizes.is_sharded

    def communication_advice(self, on_one_host: bool) -> str:
        if on_one_host:  # Averaging helps only where a link between hosts is slow.
            return "try a higher training.batch_size or training.accumulate, or fewer workers"
        return "try --set strategy.kind=parameter-averaging --set strategy.averaging_frequency=32"


class AveragingTraits(StrategyTraits):
    """Parameter averaging (local SGD, or DiLoCo) averages the workers' models after each round."""

    kind = AVERAGING
    setting_names = (
        *("averaging_frequency", "aggregation_depth", "optimizer_state", "outer"),
        *("fragments", "overlap"),
    )
    syncs_in_rounds = True

    def optimizer_sharing_hint(self, several_workers: bool) -> str | None:
        is_shared = self.settings.optimizer_state == "average" or not several_workers
        return None if is_shared else "set strategy.optimizer_state: average"

    def step_memory(self, sizes: WorkerSizes) -> dict[str, int]:
        # Averaging starts once the activations are gone, so only its excess over a step counts.
        averaging = sizes.parameter_bytes + sizes.optimizer_state_bytes
        if sizes.workers > 1 or self.settings.outer:
            averaging += sizes.gradient_bytes  # The flat buffer that is summed over the workers.
            if self.settings.optimizer_state == "average":
                averaging += sizes.optimizer_state_bytes
            else:
                averaging += self._compressed_gradient_bytes(sizes)
        parts = self.idle_memory(sizes)
        parts["averaging_copies"] += max(0, averaging - sizes.step_bytes)
        return parts

    def idle_memory(self, sizes: WorkerSizes) -> dict[str, int]:
        momentum = max(sizes.gradient_bytes, 4 * sizes.trainable.numbers)  # never half precision
        return {
            "averaging_copies": sizes.gradient_bytes,
            "outer_momentum": momentum if self.settings.outer else 0,
        }

    def communication_advice(self, on_one_host: bool) -> str:
        frequency = 4 * self.settings.averaging_frequency
        return f"try --set strategy.averaging_frequency={frequency}{self._compression_advice()}"


class StreamingTraits(AveragingTraits):
    """Streaming averaging sends the model in fragments, in the background, and may quantize it."""

    def validate(self) -> None:
        settings = self.settings
        steps, fragments = settings.averaging_frequency, settings.fragments
        if fragments > steps:
            problem = f"{fragments} is more than the {steps} steps of a round"
            hint = f"use {steps} at most, or raise strategy.averaging_frequency"
            raise InvalidValue(problem, hint, at=["fragments"])
        if settings.overlap >= (gap := steps // fragments):
            problem = f"{settings.overlap} is too long, as a fragment leaves every {gap} steps"
            longer = (settings.overlap + 1) * fragments
            hint = f"use {gap - 1} at most, or set strategy.averaging_frequency to {longer} or more"
            raise InvalidValue(problem, hint, at=["overlap"])
        streaming = "with fragments, overlap, int8 or int4"
        if settings.optimizer_state != "keep":
            problem = f"{settings.optimizer_state} needs all workers to stop after each round"
            raise InvalidValue(problem, f"use keep {streaming}", at=["optimizer_state"])
        if settings.aggregation_depth > 2:
            problem = f"has no effect above 2 {streaming}"
            raise InvalidValue(problem, "use 1 or 2", at=["aggregation_depth"])

    def optimizer_sharing_hint(self, several_workers: bool) -> str | None:
        hint = "set strategy.optimizer_state: average, without fragments, overlap, int8 or int4"
        return hint if several_workers else None

    def step_memory(self, sizes: WorkerSizes) -> dict[str, int]:
        numbers, largest, _ = sizes.trainable
        fragment = min(numbers, numbers // self.settings.fragments + largest)
        # Between steps, a tensor is decoded and summed, or a host's workers average a fragment.
        on_host = fragment if self._senders(sizes) < sizes.workers and not sizes.is_sharded else 0
        averaging = sizes.parameter_bytes + sizes.optimizer_state_bytes
        averaging += 4 * max(3 * largest, on_host)
        in_flight = 0
        if sizes.is_on_cpu:
            averaging += self._message_bytes(sizes, numbers)
            in_flight = self._message_bytes(sizes, fragment) if self.settings.overlap else 0
        parts = self.idle_memory(sizes)
        parts["averaging_copies"] += max(in_flight, averaging - sizes.step_bytes)
        return parts

    def ram_beside_gpu(self, sizes: WorkerSizes) -> dict[str, int]:
        # Before an evaluation, all fragments are exchanged at once.
        return {"messages": self._message_bytes(sizes, sizes.trainable.numbers)}

    def communication_advice(self, on_one_host: bool) -> str:
        settings = self.settings
        frequency, overlap = 2 * settings.averaging_frequency, 2 * settings.overlap + 1
        advice = f"--set strategy.averaging_frequency={frequency} --set strategy.overlap={overlap}"
        is_smallest = settings.compression == "int4"
        return f"try {advice}" + ("" if is_smallest else " or --set strategy.compression=int4")

    def _senders(self, sizes: WorkerSizes) -> int:
        by_host = sizes.is_sharded or (sizes.hosts > 1 and self.settings.aggregation_depth > 1)
        return sizes.hosts if by_host else sizes.workers

    def _message_bytes(self, sizes: WorkerSizes, numbers: int) -> int:
        senders = self._senders(sizes)
        return senders * self.settings.sent_bytes(numbers) if senders > 1 else 4 * numbers


class ParameterServerTraits(StrategyTraits):
    """Under the parameter server, workers push gradients to ps tasks and get new weights back."""

    kind = PARAMETER_SERVER
    setting_names = ("mode", "max_staleness", "backup_workers")
    uses_ps_tasks = True
    uses_nccl = False

    @property
    def is_async(self) -> bool:
        return self.settings.mode == "async"

    def validate(self) -> None:
        if not self.is_async and self.settings.max_staleness is not None:
            hint = "remove it, or set strategy.mode: async"
            raise InvalidValue("has no effect in sync mode", hint, at=["max_staleness"])
        if self.is_async and self.settings.backup_workers:
            hint = "remove it, or set strategy.mode: sync"
            raise InvalidValue("has no effect in async mode", hint, at=["backup_workers"])

    def optimizer_sharing_hint(self, several_workers: bool) -> str | None:
        return "use all-reduce or parameter averaging"

    def step_memory(self, sizes: WorkerSizes) -> dict[str, int]:
        # The gradients leave as one message for each ps task, once the activations are gone.
        sending = sizes.parameter_bytes + sizes.gradient_bytes + sizes.message_bytes
        return {"messages": max(0, sending - sizes.step_bytes)}

    def idle_memory(self, sizes: WorkerSizes) -> dict[str, int]:
        return {}

    def communication_advice(self, on_one_host: bool) -> str:
        return f"try a higher training.accumulate, more ps tasks{self._compression_advice()}"

    def straggler_advice(self, slow_workers: int) -> str:
        if not self.is_async:
            return f"--set strategy.backup_workers={slow_workers}"
        if self.settings.max_staleness is not None:
            return "--set strategy.max_staleness=null"
        return "--set data.repartition=always, with a map-style data set"


STRATEGY_TRAITS: dict[str, type[StrategyTraits]] = {
    traits.kind: traits for traits in (AllReduceTraits, AveragingTraits, ParameterServerTraits)
}
_KIND_OF_SETTING = {
    name: kind for kind, traits in STRATEGY_TRAITS.items() for name in traits.setting_names
}


class OuterSettings(Settings):
    """The outer optimizer applies Nesterov momentum to each round's averaged change."""

    lr: Positive = 0.7
    momentum: Annotated[Number, Field(ge=0, lt=1)] = 0.9


class StrategySettings(Settings):
    """These settings choose a strategy and tune it. Another strategy's setting is an error."""

    kind: Annotated[str, one_of(*STRATEGY_TRAITS)] = ALL_REDUCE
    compression: Annotated[Compression, one_of("none", "bf16", "int8", "int4")] = "none"
    averaging_frequency: Count = 5
    aggregation_depth: Count = 2
    optimizer_state: Annotated[
        Literal["keep", "average", "reset"], one_of("keep", "average", "reset")
    ] = "keep"
    outer: OuterSettings | None = None
    fragments: Count = 1
    overlap: Index = 0
    mode: Annotated[Literal["async", "sync"], one_of("async", "sync")] = "async"
    max_staleness: Index | None = None
    backup_workers: Index = 0

    @property
    def traits(self) -> StrategyTraits:
        return StreamingTraits(self) if self.is_streaming else STRATEGY_TRAITS[self.kind](self)

    @property
    def is_streaming(self) -> bool:
        """Whether parameter averaging sends fragments, overlaps with training, or quantizes."""
        return self.fragments > 1 or self.overlap > 0 or self.compression in ("int8", "int4")

    def fragment_sent_after(self, steps: int) -> int | None:
        """Return the fragment whose turn comes after so many steps. The last one ends a round."""
        length, count = self.averaging_frequency, self.fragments
        in_round = (steps - 1) % length + 1
        fragment = -(-in_round * count // length) - 1
        return fragment if (fragment + 1) * length // count == in_round else None

    def sent_bytes(self, numbers: int) -> int:
        """Return the size of so many fp32 numbers under this compression."""
        return round(numbers * _BYTES_PER_NUMBER[self.compression])

    def check_fragments(self, trainable_tensors: int) -> None:
        if self.fragments > trainable_tensors:
            problem = f"{self.fragments} is more than the model's trainable tensors"
            raise SettingError(
                ("strategy", "fragments"), problem, f"use {trainable_tensors} at most"
            )

    @property
    def is_async(self) -> bool:
        return self.traits.is_async

    @model_validator(mode="after")
    def _check_settings_match_kind(self) -> StrategySettings:
        for name, kind in _KIND_OF_SETTING.items():
            if name in self.model_fields_set and kind != self.kind:
                hint = f"remove it, or set strategy.kind: {kind}"
                raise InvalidValue(
                    f"belongs to {kind}, and this run uses {self.kind}", hint, at=[name]
                )
        if self.is_streaming and self.kind != AVERAGING:
            problem = f"{self.compression} belongs to {AVERAGING}, and this run uses {self.kind}"
            hint = f"use bf16, or set strategy.kind: {AVERAGING}"
            raise InvalidValue(problem, hint, at=["compression"])
        self.traits.validate()
        return self

    @model_serializer(mode="wrap")
    def _without_other_kinds(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {
            name: value
            for name, value in dump(self).items()
            if _KIND_OF_SETTING.get(name, self.kind) == self.kind
        }
