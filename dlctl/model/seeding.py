"""This module derives seeds from the position in a run, so a restart repeats the same numbers."""

from __future__ import annotations

import contextlib
import hashlib
import random
import threading
from collections.abc import Iterator

import numpy as np
import torch


class _ThisThread(threading.local):
    never_seeds = False
    usage: RngUsage | None = None


_this_thread = _ThisThread()
_cuda_generator: torch.Generator | None = None


def derive_seed(*keys: object) -> int:
    """Hash keys, such as a seed, a purpose and an epoch, into a seed.

    The keys that callers pass are frozen, as a resumed run must get the same data order.
    """
    digest = hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, numpy and torch."""
    if _this_thread.never_seeds:
        return
    if usage := _this_thread.usage:
        usage.check()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # torch.manual_seed would record a stack trace for each kind of device, at every step.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        (_cuda_generator or torch.cuda).manual_seed(seed)
    if usage:
        usage.before = _rng_states()


def keep_cudnn_dropout_state(model: torch.nn.Module, device: torch.device) -> None:
    """Keep cuDNN from rebuilding an RNN's dropout state, which is slow, for every batch.

    cuDNN rebuilds it whenever the default generator is seeded, so `seed_everything` seeds a second
    generator that shares its state. The RNN's dropout masks then do not repeat after a restart.
    """
    global _cuda_generator
    recurrent = (each for each in model.modules() if isinstance(each, torch.nn.RNNBase))
    if device.type == "cuda" and any(each.dropout and each.num_layers > 1 for each in recurrent):
        _cuda_generator = torch.cuda.default_generators[device.index].graphsafe_get_state()


def never_seed_in_this_thread() -> None:
    """Make `seed_everything` do nothing in this thread, as the training thread shares the RNGs."""
    _this_thread.never_seeds = True


class RngUsage:
    """This records whether the global generators were used. Seeding does not count as use."""

    def __init__(self) -> None:
        self.was_used = False
        self.before = _rng_states()

    def check(self) -> None:
        self.was_used = self.was_used or _rng_states() != self.before


@contextlib.contextmanager
def track_rng_usage() -> Iterator[RngUsage]:
    """Find out whether the block uses a global generator. The answer is ready when it ends."""
    usage = _this_thread.usage = RngUsage()
    try:
        yield usage
    finally:
        _this_thread.usage = None
        usage.check()


def _rng_states() -> tuple[object, ...]:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest, torch.get_rng_state().tolist()
