"""Finds the frozen weights that building the model again would give.

Those need not be sent between tasks, or saved in checkpoints. Under LoRA they are nearly all.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Mapping

from torch import Tensor, nn

from dlctl.errors import SpecError
from dlctl.model.rows import local_part
from dlctl.model.tensors import as_bytes, to_host
from dlctl.spec.run.config import RunConfig

Checksums = dict[str, int | None]
"""The CRC-32 of each whole weight, by name. A pretrained model's revision stands in for None."""

_LEAST_BYTES = 1 << 18


def frozen_checksums(model: nn.Module, config: RunConfig, also: Collection[str] = ()) -> Checksums:
    """List the frozen weights of a model that has just been built, unless they are only a few.

    `also` names the weights that a checkpoint has left out. A resumed run may train those.
    """
    frozen = {
        name: each
        for name, each in model.named_parameters()
        if (name in also or not each.requires_grad) and _is_plain(each)
    }
    if config.pretrained:
        return dict.fromkeys(frozen if config.lora else ())
    if not also and sum(each.nbytes for each in frozen.values()) < _LEAST_BYTES:
        return {}
    return {name: _checksum(each) for name, each in frozen.items()}


def check_rebuilt(built: Checksums, rebuilt: Checksums, checkpoint: str) -> None:
    """Refuse a checkpoint that has left out weights which the model no longer has."""
    if differing := [name for name in rebuilt if built.get(name, -1) != rebuilt[name]]:
        raise SpecError(
            f"checkpoint {checkpoint} leaves out the model's frozen weights, and {differing[0]} is "
            "no longer built as it was",
            "put back the code, files and torch version that gave it",
            "to make checkpoints that do not depend on those, set checkpoint.save_frozen: true",
        )


class FrozenWeights:
    """A worker's frozen weights that still have the values that they were built with.

    User code may change a frozen weight, as a moving average does, and torch does not always record
    that. Unless the run has no user code, the weights are therefore read again at each call.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], built: Checksums, config: RunConfig
    ) -> None:
        self.built = built
        self._parameters, self._saves_all = parameters, config.checkpoint.save_frozen
        may_change = not config.pretrained or config.hooks or config.step
        self._local: Checksums = dict.fromkeys(built)
        for name in built if may_change else ():
            is_known = built[name] is not None and local_part(parameters[name]) is parameters[name]
            self._local[name] = built[name] if is_known else _checksum(parameters[name])

    @property
    def names(self) -> set[str]:
        """The weights that had not changed at the last check."""
        return set(self._local)

    def keep_only(self, names: set[str]) -> None:
        self._local = {name: value for name, value in self._local.items() if name in names}

    def unchanged(self) -> Checksums:
        """Check the weights. This runs no CUDA kernel, so that an emergency save can call it."""
        self._local = {
            name: before
            for name, before in self._local.items()
            if not self._parameters[name].requires_grad
            and (before is None or before == _checksum(self._parameters[name]))
        }
        return {name: self.built[name] for name in self._local}

    def left_out_of_checkpoint(self) -> Checksums:
        return {} if self._saves_all else self.unchanged()

    def as_last_checked(self) -> Checksums:
        """Return what checkpoints leave out, unless it has changed since it was last checked."""
        return {} if self._saves_all else {name: self.built[name] for name in self._local}


def _is_plain(parameter: nn.Parameter) -> bool:
    """Return whether a weight's bytes are its whole value, unlike a lazy or a quantized one's."""
    return type(parameter) is nn.Parameter and not parameter.is_sparse and not parameter.is_meta


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(as_bytes(to_host(local_part(tensor))).numpy().data)
