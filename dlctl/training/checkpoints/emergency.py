"""How a task leaves its generation: it saves its last committed step, and exits.

A thread of its own does that, as the one that trains may be stuck in a collective for good.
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
from dlctl.training.checkpoints.storage import CheckpointStorage
from dlctl.training.runtime.cuda_streams import CudaStreams
from dlctl.training.runtime.reporter import Reporter

_LOCK_SECONDS = 2
_CLOSE_SECONDS = 10


class EmergencySaver:
    def __init__(
        self, link: TaskContext, vault: CheckpointStorage, reporter: Reporter, streams: CudaStreams
    ) -> None:
        self.pause_wanted = False
        self.waits_for_orders = False
        """Another task says when this one saves."""
        self.last_commit: CheckpointId | None = None
        self._link, self._vault, self._reporter, self._streams = link, vault, reporter, streams
        self._state = threading.Lock()
        self._leaving = threading.Lock()
        self._is_whole = False
        self._is_confirmed = True
        self._verdict = threading.Event()
        self._note_commit: Callable[[], CheckpointId] | None = None
        self._save: Callable[[], None] | None = None
        self.close_hooks: Callable[[], None] | None = None
        self._committed_on_gpu: torch.cuda.Event | None = None
        threading.Thread(target=self._listen, daemon=True).start()

    def arm(self, note_commit: Callable[[], CheckpointId], save: Callable[[], None]) -> None:
        self._note_commit, self._save = note_commit, save

    def disarm(self) -> None:
        with self._state:
            self._save = None

    def let_go(self) -> None:
        """Its thread never ends, and would keep the hooks, and so their files, from closing."""
        with self._state:
            self._note_commit = self._save = self.close_hooks = None

    @contextlib.contextmanager
    def updating(self, *, commits: bool = True) -> Iterator[None]:
        """Around all that alters what is saved. State that an error left half changed never is."""
        with self._state:
            self._is_whole = False
            yield
            if commits and self._note_commit:
                self.last_commit = self._note_commit()
            self._committed_on_gpu = self._streams.record_event()
            self._is_whole = True

    def require_confirmation(self) -> None:
        """Save nothing until `confirm`. Call this inside `changing`, where hooks run.

        Otherwise a run could go on from after a step whose hooks a dead worker never finished.
        """
        self._is_confirmed = False
        self._verdict.clear()

    def confirm(self) -> None:
        """Allow saving again, as a collective has shown that all workers finished their hooks."""
        self._is_confirmed = True
        self._verdict.set()

    def reading(self) -> threading.Lock:
        return self._state

    def leave(self, code: int) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            self._verdict.set()  # it will confirm nothing now
        self._leaving.acquire()  # whichever thread comes second waits here for the exit
        try:
            self._link.emit("saving")
            has_state = self._take_state()
            if has_state:
                self._save_state()
            self._vault.wait()
            self._reporter.sign_off()
            if has_state and self.close_hooks:  # no hook is running, and none will
                closing = threading.Thread(target=self.close_hooks, daemon=True)
                closing.start()
                closing.join(_CLOSE_SECONDS)
        except Exception:
            traceback.print_exc()
        finally:
            flush_files()
            os._exit(code)  # an orderly exit would wait for collectives that never end

    def _listen(self) -> None:
        for word in self._link.commands():
            if word == "pause":
                self.pause_wanted = True
            elif self.waits_for_orders:
                if word == "halt":
                    self._link.emit("saving")
            elif word == "halt":
                self.leave(0)
            elif self._take_state():
                try:
                    self._save_state()
                finally:
                    self._state.release()

    @property
    def _patience(self) -> float:
        # An update may take long, but a hook that is stuck would never finish.
        return _LOCK_SECONDS + 2 * self._reporter.timeline.longest_work

    def _take_state(self) -> bool:
        return self._state.acquire(timeout=self._patience)

    def _save_state(self) -> None:
        if not (self._is_whole and self._save):
            return
        if not self._is_confirmed:
            self._verdict.wait(self._patience)
        if self._is_confirmed and self._streams.has_reached(self._committed_on_gpu, self._patience):
            with self._streams.beside_training():
                self._save()
