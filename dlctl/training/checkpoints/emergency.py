"""The emergency save: when a generation ends early, each task saves its last committed step.

A separate thread does this, because the training thread may be stuck in a collective forever.
"""

from __future__ import annotations

import contextlib
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch

from dlctl.agent.tasks.fast_exit import flush_files
from dlctl.protocol.checkpoint_layout import CheckpointId
from dlctl.protocol.task_context import TaskContext
from dlctl.protocol.task_specs import TrainingTaskSpec
from dlctl.training.checkpoints.storage import CheckpointStorage
from dlctl.training.runtime.cuda_streams import CudaStreams
from dlctl.training.runtime.reporter import Reporter

_LOCK_SECONDS = 2
_CLOSE_HOOKS_SECONDS = 10


class EmergencySaver:
    """Listens for the agent's commands, and saves the last committed state when told to.

    The training thread changes that state only inside `updating`, so a save never sees half of an
    update. If the state is not safe to save, the run falls back to its last checkpoint.
    """

    def __init__(
        self,
        context: TaskContext[TrainingTaskSpec],
        storage: CheckpointStorage,
        reporter: Reporter,
        streams: CudaStreams,
    ) -> None:
        self.pause_requested = False
        """The agent has asked all workers to stop at the same step, save, and exit."""
        self.saves_only_on_instruction = False
        """Set on a ps task that must save only when the first ps task tells it to."""
        self.last_commit: CheckpointId | None = None
        self.close_hooks: Callable[[], None] | None = None
        self.prepare_commit: Callable[[], None] = lambda: None
        """Call this at a step that will be committed only after some further steps."""
        self._context, self._storage = context, storage
        self._reporter, self._streams = reporter, streams
        self._state_lock = threading.Lock()
        self._exit_lock = threading.Lock()
        self._is_consistent = False
        self._is_confirmed = True
        self._confirmation_decided = threading.Event()
        self._on_commit: Callable[[], CheckpointId] | None = None
        self._save: Callable[[], None] | None = None
        self._last_update_on_gpu: torch.cuda.Event | None = None
        threading.Thread(target=self._handle_commands, daemon=True).start()

    def enable(self, on_commit: Callable[[], CheckpointId], save: Callable[[], None]) -> None:
        """Set the callbacks. `on_commit` names each committed state, and `save` writes it."""
        self._on_commit, self._save = on_commit, save

    def disable(self) -> None:
        with self._state_lock:
            self._save = None

    def release_callbacks(self) -> None:
        """Drop the references to the hooks, so that their files are closed when the task exits.

        The listening thread never ends, and would otherwise keep the hooks alive.
        """
        with self._state_lock:
            self._on_commit = self._save = self.close_hooks = None
            self.prepare_commit = lambda: None

    @contextlib.contextmanager
    def updating(self, *, commits: bool = True) -> Iterator[None]:
        """Hold this while changing checkpointed state. If the block raises, nothing is saved.

        With `commits`, the state at the end of the block becomes the one to save.
        """
        with self._state_lock:
            self._is_consistent = False
            yield
            if commits and self._on_commit:
                self.last_commit = self._on_commit()
            self._last_update_on_gpu = self._streams.record_event()
            self._is_consistent = True

    def reading(self) -> threading.Lock:
        """Hold this to keep the emergency thread away, without changing checkpointed state."""
        return self._state_lock

    def require_confirmation(self) -> None:
        """Save nothing until `confirm`. Call this inside an `updating` block that runs hooks.

        Otherwise a run could resume after a step whose hooks a dead worker never finished.
        """
        self._is_confirmed = False
        self._confirmation_decided.clear()

    def confirm(self) -> None:
        """Allow saving again, as a collective has shown that all workers finished their hooks."""
        self._is_confirmed = True
        self._confirmation_decided.set()

    def save_and_exit(self, code: int) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            self._confirmation_decided.set()  # The training thread will confirm nothing more.
        self._exit_lock.acquire()  # A second thread that gets here waits for the exit.
        try:
            self._context.emit({"type": "saving"})
            has_lock = self._lock_state()
            if has_lock:
                self._save_if_safe()
            self._storage.wait()
            self._reporter.flush()
            if has_lock and self.close_hooks:  # With the lock held, no hook runs or can start.
                closing = threading.Thread(target=self.close_hooks, daemon=True)
                closing.start()
                closing.join(_CLOSE_HOOKS_SECONDS)
        except Exception:
            traceback.print_exc()
        finally:
            flush_files()
            os._exit(code)  # An orderly exit would wait for collectives that never end.

    def _handle_commands(self) -> None:
        for command in self._context.commands():
            if command == "pause":
                self.pause_requested = True
            elif self.saves_only_on_instruction:
                if command == "halt":
                    self._context.emit({"type": "saving"})
            elif command == "halt":
                self.save_and_exit(0)
            elif self._lock_state():  # The command is "save".
                try:
                    self._save_if_safe()
                finally:
                    self._state_lock.release()

    @property
    def _timeout(self) -> float:
        # This must outlast a slow update, but not wait forever for a hook that is stuck.
        return _LOCK_SECONDS + 2 * self._reporter.timeline.longest_work

    def _lock_state(self) -> bool:
        return self._state_lock.acquire(timeout=self._timeout)

    def _save_if_safe(self) -> None:
        if not (self._is_consistent and self._save):
            return
        if not self._is_confirmed:
            self._confirmation_decided.wait(self._timeout)
        if self._is_confirmed and self._streams.wait_for(self._last_update_on_gpu, self._timeout):
            with self._streams.saving_stream():
                self._save()
