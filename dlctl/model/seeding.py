"""Seeds that depend on the place in a run alone, never on what a process did before."""

from __future__ import annotations

import contextlib
import hashlib
import random
import threading
from collections.abc import Iterator

import numpy as np
import torch


class _ThisThread(threading.local):
    is_guest = False
    watch: RngUsage | None = None


_this_thread = _ThisThread()
_cuda_generator: torch.Generator | None = None


def derive_seed(*place: object) -> int:
    digest = hashlib.blake2b(repr(place).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_everything(seed: int) -> None:
    if _this_thread.is_guest:
        return
    if watch := _this_thread.watch:
        watch.look()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # torch.manual_seed would record a stack trace for each kind of device, at every step.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        (_cuda_generator or torch.cuda).manual_seed(seed)
    if watch:
        watch.before = _states()


def keep_cudnn_dropout_state(model: torch.nn.Module, device: torch.device) -> None:
    """Keep cuDNN from rebuilding an RNN's dropout state, which is slow, for every batch.

    It does that whenever the default generator is seeded. So that generator shares its state with
    another, and the other is seeded. The RNN's own masks then no longer repeat after a restart.
    """
    global _cuda_generator
    recurrent = (each for each in model.modules() if isinstance(each, torch.nn.RNNBase))
    if device.type == "cuda" and any(each.dropout and each.num_layers > 1 for each in recurrent):
        _cuda_generator = torch.cuda.default_generators[device.index].graphsafe_get_state()


def never_seed_in_this_thread() -> None:
    """The generators are the whole process's, and the thread that trains is using them."""
    _this_thread.is_guest = True


class RngUsage:
    """Whether anything was drawn from the global generators, seeding aside."""

    def __init__(self) -> None:
        self.was_used = False
        self.before = _states()

    def look(self) -> None:
        self.was_used = self.was_used or _states() != self.before


@contextlib.contextmanager
def track_rng_usage() -> Iterator[RngUsage]:
    draws = _this_thread.watch = RngUsage()
    try:
        yield draws
    finally:
        _this_thread.watch = None
        draws.look()


def _states() -> tuple[object, ...]:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest, torch.get_rng_state().tolist()
