"""Writes the trained model's weights as a safetensors file."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import nn

from dlctl.errors import TrainingError
from dlctl.model.rows import is_sharded, local_part, shard_rows
from dlctl.model.safetensors_files import file_order, write_tensors
from dlctl.model.tensors import as_bytes, to_host
from dlctl.training.checkpoints.storage import Writer
from dlctl.training.sharding.groups import ShardGroups

if TYPE_CHECKING:  # This imports torch's compiler, which would cost a serving replica 90 MB.
    from dlctl.training.sharding.sharded_model import ShardedModel


def unsavable_keys(model: nn.Module) -> list[str]:
    """Return the state_dict keys whose values are not tensors, which safetensors cannot hold."""
    return [key for key, value in model.state_dict().items() if not isinstance(value, torch.Tensor)]


def model_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensor under every state_dict key, tied ones too, so a strict load succeeds."""
    values = model.state_dict().items()
    tensors = {key: value for key, value in values if isinstance(value, torch.Tensor)}
    return {key: each if is_sharded(each) else each.to_dense() for key, each in tensors.items()}


@contextlib.contextmanager
def weights_writer(
    model: nn.Module, sharded: ShardedModel | None, without: Collection[str] = ()
) -> Iterator[Writer]:
    """Give a function that writes the model to a file, except for the parameters `without`.

    Under sharding, all workers enter the block, and only the first may call the function. The
    others send it their rows, one piece at a time, as they leave the block.
    """
    left_out = {each for name, each in model.named_parameters() if name in without}
    aliases = {n for n, each in model.named_parameters(remove_duplicate=False) if each in left_out}
    weights = {name: each for name, each in model_weights(model).items() if name not in aliases}
    in_order = [weights[name] for name in file_order(weights)]
    pieces = _gather_pieces(in_order, sharded.groups) if sharded else iter(in_order)
    yield lambda file: write_tensors(file, weights, {"format": "pt"}, pieces)
    deque(pieces, maxlen=0)  # The first worker also gets here if its disk was full.


def save_weights(
    model: nn.Module, path: Path, sharded: ShardedModel | None = None, without: Collection[str] = ()
) -> None:
    """Write the final weights. Under sharding, all workers call this, and the first one writes."""
    for name, parameter in model.named_parameters():
        # No loss is computed after the last update, so only this check can find its NaN.
        if parameter.requires_grad and local_part(parameter).isnan().any():
            hint = "lower the learning rate, or set training.clip_norm"
            raise TrainingError(f"the last update left NaN in {name}", hint)
    with weights_writer(model, sharded, without) as write:
        if not sharded or dist.get_rank() == 0:
            _write_atomically(path, write)


def _write_atomically(path: Path, write: Writer) -> None:
    partial = path.parent.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            write(file)
        path.parent.mkdir(exist_ok=True)
        partial.replace(path)
    except OSError as error:
        hint = "free some space there, and resume the run"
        raise TrainingError(f"cannot write the model: {error.strerror}", hint) from None


def _gather_pieces(tensors: list[torch.Tensor], groups: ShardGroups) -> Iterator[torch.Tensor]:
    """Yield each tensor's rows on the first worker, a shard at a time, and send them on the others.

    They travel through RAM, so that no device needs room for more than its own shard.
    """
    if groups.replica > 0:
        return
    first, *others = groups.ranks
    for tensor in tensors:
        local = local_part(tensor)
        if groups.shard > 0:
            if is_sharded(tensor) and local.numel():
                dist.send(as_bytes(to_host(local)), first)
            continue
        yield local
        for shard, rank in enumerate(others if is_sharded(tensor) else (), 1):
            rows = shard_rows(tensor.shape[0], shard, len(groups.ranks))
            piece = torch.empty(len(rows), *tensor.shape[1:], dtype=tensor.dtype)
            if piece.numel():
                dist.recv(as_bytes(piece), rank)
                yield piece
