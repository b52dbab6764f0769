"""Sends a task's progress to the launcher, seldom enough to keep events.jsonl small."""

from __future__ import annotations

import time
from dataclasses import replace

import torch

from dlctl.protocol.task_context import TaskContext
from dlctl.protocol.task_events import SentEvent
from dlctl.protocol.task_specs import TrainingTaskSpec
from dlctl.training.progress import Progress
from dlctl.training.runtime.allocator import peak_bytes
from dlctl.training.runtime.timeline import Timeline

# Reports get further apart as the run gets longer, within these limits.
_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 0.2, 2.0


class Reporter:
    """Sends this task's status, progress, metrics and warnings as events.

    Facts that all workers share are sent only by the one task that has `reports_for_run`.
    """

    def __init__(
        self,
        context: TaskContext[TrainingTaskSpec],
        device: torch.device,
        *,
        reports_for_run: bool,
        keep_spans: bool,
    ) -> None:
        self.step = 0
        self.running_hook: str | None = None
        """The name of the hook method that is running, if any."""
        self.timeline = Timeline(keep_spans)
        self._context, self._reports_for_run, self._device = context, reports_for_run, device
        self._local_examples = 0
        self._learning_rate: float | None = None
        self._progress = Progress()
        self._reported_progress = Progress()
        self._started_at = self._interval_start = time.monotonic()
        self._next_report_at = 0.0
        self._activity = "starting"

    @property
    def location(self) -> str:
        """Where the task is in its work, in words for a failure's message."""
        if self.running_hook and self.running_hook.startswith("on_"):
            return f"in {self.running_hook} after step {self.step}"
        if self._activity == "training":
            return f"at step {self.step + 1}"
        return f"while {self._activity}"

    def track(self, progress: Progress) -> None:
        """Report later changes to `progress`, counting from its present values."""
        self._progress, self._reported_progress = progress, replace(progress)
        self.step = progress.step

    def set_activity(self, activity: str) -> None:
        self._send_progress()
        self._send_status(activity)
        self._interval_start = time.monotonic()  # Evaluation must not count against examples/s.

    def emit_for_run(self, event: SentEvent) -> None:
        """Send an event that is the same on all workers, from one of them only."""
        if self._reports_for_run:
            self._context.emit(event)

    def warn(self, text: str) -> None:
        """Send a warning that is the same on all workers, from one of them only."""
        self.emit_for_run({"type": "warning", "text": text})

    def report_metrics(
        self, source: str, values: dict[str, float], step: int | None = None
    ) -> None:
        if source != "hook":
            self._send_progress()
        if self._reports_for_run or source in ("hook", "evaluator"):
            self._context.emit(
                {
                    "type": "metrics",
                    "source": source,
                    "step": self.step if step is None else step,
                    "epoch": self._progress.epoch,
                    "values": values,
                }
            )

    def report_step(
        self, step: int, local_examples: float, learning_rate: float | None = None
    ) -> None:
        """Count a finished step, and send a report if one is due."""
        self.step, self._learning_rate = step, learning_rate
        self._local_examples += round(local_examples)
        self.timeline.complete_phase()
        if (now := time.monotonic()) >= self._next_report_at:
            self.flush()
            interval = max((now - self._started_at) / 100, _MIN_INTERVAL_SECONDS)
            self._next_report_at = now + min(interval, _MAX_INTERVAL_SECONDS)

    def report_finished(self) -> None:
        self.timeline.enter(None)
        self._send_progress()
        self._send_status("finished")

    def flush(self) -> None:
        """Send the task's status now, with any progress that has not been sent."""
        self._send_progress()
        self._send_status(self._activity)

    def _send_progress(self) -> None:
        now, before = self._progress, self._reported_progress
        if not self._reports_for_run or now.step == before.step:
            return
        weight, start = now.weight - before.weight, self._interval_start
        self._reported_progress, self._interval_start = replace(now), time.monotonic()
        self._context.emit(
            {
                "type": "progress",
                "step": now.step,
                "epoch": now.epoch,
                "examples": now.examples,
                "loss": (now.weighted_loss - before.weighted_loss) / weight if weight else None,
                "learning_rate": self._learning_rate,
                "seconds": self._interval_start - start,
            }
        )

    def _send_status(self, activity: str) -> None:
        self._activity = activity
        if spans := self.timeline.take_spans():
            self._context.emit({"type": "spans", "spans": spans})
        seconds = dict(self.timeline.seconds)  # A copy, as the emergency thread also gets here.
        self._context.emit(
            {
                "type": "status",
                "activity": activity,
                "step": self.step,
                "clock": time.monotonic(),
                "examples": self._local_examples,
                "peak_bytes": peak_bytes(self._device),
                "seconds": {kind: round(spent, 4) for kind, spent in seconds.items()},
            }
        )
