"""A task's CUDA streams. On a CPU there are none, as work is done when its call returns."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import torch


class CudaStreams:
    """Holds the CUDA stream that training runs on, and a second one for emergency saves."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._training: torch.cuda.Stream | None = None
        self._saving: torch.cuda.Stream | None = None

    def start(self) -> None:
        """Create the second stream now, because doing so later could wait for a stuck kernel."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            # NCCL takes its streams from the pool of normal priority, so none of them is this one.
            self._saving = torch.cuda.Stream(self._device, priority=-1)
            self._training = torch.cuda.current_stream(self._device)

    def record_event(self) -> torch.cuda.Event | None:
        """Mark the end of the work that has been queued for training so far."""
        if self._training is None:
            return None
        return self._training.record_event(torch.cuda.Event(enable_timing=True))

    def synchronize(self) -> None:
        """Wait for the work that has been queued for training so far."""
        if self._training is not None:
            self._training.synchronize()

    def is_busy(self) -> bool:
        """Return whether the GPU still has queued work. Any thread may call this."""
        if self._training is None:
            return False
        try:
            torch.cuda.set_device(self._device)  # A new thread would use GPU 0.
            return not self._training.query()
        except RuntimeError:  # A kernel has failed, which the training thread will report.
            return False

    def wait_for(self, event: torch.cuda.Event | None, seconds: float) -> bool:
        """Wait at most this long for the GPU to pass the event, and return whether it did."""
        if event is None:
            return True
        torch.cuda.set_device(self._device)
        deadline = time.monotonic() + seconds
        while not event.query():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return True

    @contextlib.contextmanager
    def saving_stream(self) -> Iterator[None]:
        """Run copies on the second stream, as the first may be stuck behind a collective."""
        with torch.cuda.stream(self._saving) if self._saving else contextlib.nullcontext():
            yield
