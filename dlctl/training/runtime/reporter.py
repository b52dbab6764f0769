"""What a task tells the launcher while it trains, at a pace that keeps the record small."""

from __future__ import annotations

import time
from dataclasses import replace

import torch

from dlctl.protocol.task_context import TaskContext
from dlctl.training.progress import Progress
from dlctl.training.runtime.allocator import peak_bytes
from dlctl.training.runtime.timeline import Timeline

_QUICKEST_SECONDS, _SLOWEST_SECONDS = 0.2, 2.0


class Reporter:
    """`speaks_for_all` is the one task that tells what all workers know."""

    def __init__(
        self, link: TaskContext, device: torch.device, *, speaks_for_all: bool, stats: bool
    ) -> None:
        self.step = 0
        self.hook: str | None = None
        """The method of the hooks that is running."""
        self.timeline = Timeline(stats)
        self._link, self._speaks, self._device = link, speaks_for_all, device
        self._own_examples = 0
        self._learning_rate: float | None = None
        self._progress = Progress()
        self._told = Progress()
        self._began = self._since = time.monotonic()
        self._due = 0.0
        self._activity = "starting"

    @property
    def place(self) -> str:
        """Where the task is, for a failure's message."""
        if self.hook and self.hook.startswith("on_"):
            return f"in {self.hook} after step {self.step}"
        return (
            f"at step {self.step + 1}"
            if self._activity == "training"
            else f"while {self._activity}"
        )

    def follow(self, progress: Progress) -> None:
        self._progress, self._told, self.step = progress, replace(progress), progress.step

    def doing(self, activity: str) -> None:
        self.flush()
        self._tell(activity)
        self._since = time.monotonic()  # evaluation does not count against examples/s

    def once(self, type: str, **fields: object) -> None:
        if self._speaks:
            self._link.emit(type, **fields)

    def metrics(self, source: str, values: dict[str, float], step: int | None = None) -> None:
        if source != "hook":
            self.flush()
        if self._speaks or source in ("hook", "evaluator"):
            step, epoch = self.step if step is None else step, self._progress.epoch
            self._link.emit("metrics", source=source, step=step, epoch=epoch, values=values)

    def stepped(self, step: int, own_examples: float, learning_rate: float | None = None) -> None:
        self.step, self._learning_rate = step, learning_rate
        self._own_examples += round(own_examples)
        self.timeline.went_through()
        if (now := time.monotonic()) >= self._due:
            self.flush()
            self._tell(self._activity)
            pause = min(max((now - self._began) / 100, _QUICKEST_SECONDS), _SLOWEST_SECONDS)
            self._due = now + pause

    def finished(self) -> None:
        self.timeline.enter(None)
        self.flush()
        self._tell("finished")

    def sign_off(self) -> None:
        self.flush()
        self._tell(self._activity)

    def flush(self) -> None:
        """Tell the progress that has not been told."""
        now, before = self._progress, self._told
        if not self._speaks or now.step == before.step:
            return
        weight, since = now.weight - before.weight, self._since
        self._told, self._since = replace(now), time.monotonic()
        self._link.emit(
            "progress",
            step=now.step,
            epoch=now.epoch,
            examples=now.examples,
            loss=(now.weighted_loss - before.weighted_loss) / weight if weight else None,
            learning_rate=self._learning_rate,
            seconds=self._since - since,
        )

    def _tell(self, activity: str) -> None:
        self._activity = activity
        if spans := self.timeline.take_spans():
            self._link.emit("spans", spans=spans)
        self._link.emit(
            "status",
            activity=activity,
            step=self.step,
            clock=time.monotonic(),
            examples=self._own_examples,
            peak_bytes=peak_bytes(self._device),
            seconds={kind: round(spent, 4) for kind, spent in dict(self.timeline.seconds).items()},
        )
