"""Looks after checkpoints while a host is the supervisor, and nothing can be fetched."""

from __future__ import annotations

import time

from dlctl.launch.jobs.checkpoint_sync import CheckpointSync
from dlctl.launch.jobs.resume_checkpoint import upload_part
from dlctl.protocol import rpc
from dlctl.protocol.checkpoint_layout import data_file


class HostCheckpointSync(CheckpointSync):
    """Prunes as the launcher does. The best weights go to a second host, for want of a run folder.

    The tasks themselves copy all other checkpoints between hosts.
    """

    def _fetch_latest(self) -> None:
        began, goal = time.monotonic(), self._settings.best
        if not (goal and (copies := self.list_checkpoints().best_weights(goal.metric))):
            return
        best = (min if goal.mode == "min" else max)(copies, key=lambda copy: copy.manifest["value"])
        holders = {copy.location for copy in copies if copy.checkpoint == best.checkpoint}
        others = [host for host in self._fleet.reachable() if host.name not in holders]
        if len(holders) == 1 and others:
            path = data_file(self._folder.checkpoints, best.checkpoint, best.part)
            try:
                if not self._download(best, path, self._closed):
                    return
                upload_part(best, others[0], self._folder)
            finally:
                path.unlink(missing_ok=True)
        if goal.is_better(best.manifest["value"], self.best_score):
            self.best_score = best.manifest["value"]
        for copy in (copy for copy in copies if copy.checkpoint != best.checkpoint):
            client = self._fleet.hosts[copy.location].client
            client.call_async(rpc.RemoveCheckpoints(names=[copy.checkpoint]))
        self._back_off(began)
