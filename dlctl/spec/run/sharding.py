"""The `sharding` section of a run file, which divides the model's state among the workers (FSDP).

The code that trains a sharded model is in dlctl/training/sharding/.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import PlainValidator, model_validator

from dlctl.agent.probe.torch_builds import version_numbers
from dlctl.errors import HostError
from dlctl.spec.base import InvalidValue, Settings, one_of

Scope = Literal["none", "host", "all"]
Replicas = list[list[int]]
"""The ranks that together hold each whole copy of the model, in the order of their shards."""

# Before 2.8, FSDP2 does not run on CPUs, where memory is traced, or sums there what it should
# average. Its switch for that, `set_force_sum_reduction_for_comms`, came in 2.8.
OLDEST_TORCH_FOR_SHARDING = (2, 8)


def check_torch_can_shard(version: str, host: str) -> None:
    if version_numbers(version) < OLDEST_TORCH_FOR_SHARDING:
        oldest = ".".join(map(str, OLDEST_TORCH_FOR_SHARDING))
        raise HostError(
            f"sharding needs the FSDP2 of torch {oldest} or newer, and {host} has torch {version}",
            f"upgrade it, or add torch>={oldest} to environment.requirements",
        )


def _layers(value: Any) -> str | list[str]:
    if value == "auto":
        return "auto"
    patterns = value if isinstance(value, list) else [value]
    # The children of a Sequential are named 0, 1..., which YAML reads as numbers.
    if not patterns or any(type(each) not in (str, int) for each in patterns):
        raise InvalidValue("is not a list of layers", 'write auto, or patterns like ["blocks.*"]')
    return list(map(str, patterns))


class ShardingSettings(Settings):
    """These settings say which workers share the weights, gradients and optimizer state."""

    over: Annotated[Scope | Literal["auto"], one_of("none", "host", "all", "auto")] = "none"
    layers: Annotated[
        Literal["auto"] | list[str], PlainValidator(_layers, Literal["auto"] | list[str])
    ] = "auto"
    offload: bool = False

    @model_validator(mode="after")
    def _offload_has_effect(self) -> ShardingSettings:
        if self.offload and self.over == "none":
            hint = "set sharding.over: all, which works with a single worker too"
            raise InvalidValue("has no effect without sharding", hint, at=["offload"])
        return self

    def replicas(self, hosts: Sequence[str]) -> Replicas | None:
        """Group the workers, given each rank's host. Return None if nothing would be sharded."""
        ranks = defaultdict(list)
        for rank, host in enumerate(hosts):
            ranks[host if self.over == "host" else ""].append(rank)
        replicas = list(ranks.values())
        is_sharded = self.over != "none" and (len(replicas[0]) > 1 or self.offload)
        return replicas if is_sharded else None

    def scopes(self, hosts: Sequence[str], syncs_in_rounds: bool) -> list[Scope]:
        """Return what `over: auto` chooses from for these workers, least sharding first."""
        counts = {hosts.count(host) for host in set(hosts)}
        scopes: list[Scope] = [] if self.offload else ["none"]
        if len(counts) == 1 and (max(counts) > 1 or self.offload):
            scopes.append("host")
        if len(set(hosts)) > 1 and not syncs_in_rounds:
            scopes.append("all")
        return scopes
