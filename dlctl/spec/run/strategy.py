"""How workers combine what they learn."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from dlctl.spec.base import Count, Index, InvalidValue, Number, Positive, Settings, one_of

ALL_REDUCE, AVERAGING, PARAMETER_SERVER = "all-reduce", "parameter-averaging", "parameter-server"
_KIND_OF = {
    "averaging_frequency": AVERAGING,
    "aggregation_depth": AVERAGING,
    "optimizer_state": AVERAGING,
    "outer": AVERAGING,
    "mode": PARAMETER_SERVER,
    "max_staleness": PARAMETER_SERVER,
    "backup_workers": PARAMETER_SERVER,
}


class OuterSettings(Settings):
    """Nesterov momentum on each round's averaged change."""

    lr: Positive = 0.7
    momentum: Annotated[Number, Field(ge=0, lt=1)] = 0.9


class StrategySettings(Settings):
    kind: Annotated[str, one_of(ALL_REDUCE, AVERAGING, PARAMETER_SERVER)] = ALL_REDUCE
    compression: Annotated[Literal["none", "bf16"], one_of("none", "bf16")] = "none"
    averaging_frequency: Count = 5
    aggregation_depth: Count = 2
    optimizer_state: Annotated[
        Literal["keep", "average", "reset"], one_of("keep", "average", "reset")
    ] = "keep"
    outer: OuterSettings | None = None
    mode: Annotated[Literal["async", "sync"], one_of("async", "sync")] = "async"
    max_staleness: Index | None = None
    backup_workers: Index = 0

    @model_validator(mode="after")
    def _only_its_own_settings(self) -> StrategySettings:
        for name, kind in _KIND_OF.items():
            if name in self.model_fields_set and kind != self.kind:
                hint = f"remove it, or set strategy.kind: {kind}"
                raise InvalidValue(
                    f"belongs to {kind}, and this run uses {self.kind}", hint, at=[name]
                )
        if self.mode == "sync" and self.max_staleness is not None:
            hint = "remove it, or set strategy.mode: async"
            raise InvalidValue("has no effect in sync mode", hint, at=["max_staleness"])
        if self.mode == "async" and self.backup_workers:
            hint = "remove it, or set strategy.mode: sync"
            raise InvalidValue("has no effect in async mode", hint, at=["backup_workers"])
        return self

    @model_serializer(mode="wrap")
    def _without_other_kinds(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {k: v for k, v in dump(self).items() if _KIND_OF.get(k, self.kind) == self.kind}

    @property
    def is_async(self) -> bool:
        return self.kind == PARAMETER_SERVER and self.mode == "async"
