"""Predicts a step's time over a slow link, where real steps would take too long to wait for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from dlctl.protocol.task_specs import TrialResult
from dlctl.spec.placement.roles import assign_to_shards
from dlctl.spec.run.strategy import AVERAGING, StrategySettings

_BUCKET_NUMBERS = 25 * 2**20 // 4
_BACKWARD_SHARE = 0.6
_ROUND_LENGTHS = (8, 16, 32, 64, 128, 256, 512)
# A shorter round would spend a noticeable share of its time on compressing.
_SHORTEST_ROUND_SECONDS = 0.1
_MOST_FRAGMENTS = 4
_LINK_MARGIN = 1.2
# Momentum makes up for long rounds. With an overlap, DiLoCo's 0.9 overshoots.
_OUTER, _SHORTEST_ROUND_WITH_OUTER = {"momentum": 0.7}, 32


def all_reduce_step_seconds(alone: TrialResult, accumulate: int) -> float:
    """Predict a step's time under all-reduce, from a trial whose steps sent nothing.

    DDP sends during the last backward pass, but its last bucket is ready only at the end.
    """
    compute, network, sizes = alone["step_seconds"], alone["all_reduce_seconds"], alone["trainable"]
    last_bucket = min(1, max(_BUCKET_NUMBERS, *sizes) / sum(sizes))
    return compute + max(network * last_bucket, network - _BACKWARD_SHARE * compute / accumulate)


def fully_sharded_network_seconds(
    parameter_bytes: int, accumulate: int, bytes_per_second: float
) -> float:
    """Return the least time that a step spends on the link, as FSDP2 gathers for each batch."""
    return accumulate * parameter_bytes / bytes_per_second


def streaming_step_seconds(
    alone: TrialResult, settings: StrategySettings, hosts: int, bytes_per_second: float
) -> float:
    """Predict a step's time: its compute, and its share of transfers that outlast the overlap."""
    compute = alone["step_seconds"]
    transfers = _transfer_seconds(alone, settings, hosts, bytes_per_second)
    waiting = sum(max(0, each - settings.overlap * compute) for each in transfers)
    return compute + waiting / settings.averaging_frequency


def choose_streaming(alone: TrialResult, hosts: int, bytes_per_second: float) -> dict[str, Any]:
    """Return the settings nearest to all-reduce whose transfers the steps can hide.

    Short rounds and short overlaps cost the least accuracy, so the overlap is at most a quarter of
    a round.
    """
    compute, sizes = alone["step_seconds"], alone["trainable"]
    fragments = min(_MOST_FRAGMENTS, sum(sizes) // max(sizes))
    for length in _ROUND_LENGTHS:
        settings = {"kind": AVERAGING, "averaging_frequency": length, "fragments": fragments}
        settings["compression"] = "int4"
        chosen = StrategySettings.model_validate(settings)
        slowest = max(_transfer_seconds(alone, chosen, hosts, bytes_per_second))
        needed = math.ceil(_LINK_MARGIN * slowest / compute)
        longest = min(length // 4, length // fragments - 1)
        if needed <= longest and length * compute >= _SHORTEST_ROUND_SECONDS:
            break
    settings["overlap"] = min(needed, longest)
    return settings | ({"outer": _OUTER} if length >= _SHORTEST_ROUND_WITH_OUTER else {})


def _transfer_seconds(
    alone: TrialResult, settings: StrategySettings, hosts: int, bytes_per_second: float
) -> Sequence[float]:
    sizes = dict(enumerate(alone["trainable"]))
    fragments = assign_to_shards(sizes, settings.fragments)
    sent = [(hosts - 1) * settings.sent_bytes(sum(map(sizes.__getitem__, f))) for f in fragments]
    return [alone["latency_seconds"] + size / bytes_per_second for size in sent]
