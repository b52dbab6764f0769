"""Packs short examples into rows of `data.max_length` tokens, and checks that a model allows it."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import nn

from dlctl.errors import SettingError

_PROBE_TOKENS = 4
_MOST_LEAK = 0.02


def pack_lengths(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Group the indexes of examples by best fit, longest first. No example is split."""
    packs: list[list[int]] = []
    with_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []
    """The sorted keys of `with_room` that have a pack."""
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect.bisect_left(rooms, lengths[index])
        if place == len(rooms):
            packs.append([])
            room, pack = capacity, packs[-1]
        else:
            room = rooms[place]
            pack = with_room[room].pop()
            if not with_room[room]:
                del rooms[place]
        pack.append(index)
        room -= lengths[index]
        if not with_room[room]:
            bisect.insort(rooms, room)
        with_room[room].append(pack)
    return packs


@torch.no_grad()
def check_keeps_examples_apart(model: nn.Module, device: torch.device) -> None:
    """Refuse a model in which one packed example would change the predictions for the next.

    Recurrent layers, and attention that ignores `position_ids`, would let it. Nothing in a config
    says so, and the model is therefore tried. It must be in evaluation mode.
    """
    count = _PROBE_TOKENS
    first, other, second = torch.arange(5, 5 + 3 * count, device=device).split(count)

    def leak(positions: torch.Tensor) -> float:
        one, two = (
            model(input_ids=torch.cat([start, second])[None], position_ids=positions[None]).logits
            for start in (first, other)
        )
        return float((one[0, count:].float() - two[0, count:].float()).abs().max())

    positions = torch.arange(2 * count, device=device)
    try:
        is_apart = leak(positions % count) <= _MOST_LEAK * leak(positions)
    except TypeError:  # The model takes no position_ids.
        is_apart = False
    if not is_apart:
        problem = "this model would let the examples in a pack attend to one another"
        raise SettingError(("data", "pack"), problem, "remove it")
