"""Starts a run with `--gpus` or `--wait`: at once if its GPUs are free, or else from the queue."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from dlctl.backends.connector import Connector
from dlctl.concurrency import run_in_thread
from dlctl.launch.detached.peek import record_missed_events
from dlctl.launch.gpu_queue.pool import GpuPool
from dlctl.launch.gpu_queue.queue import GpuQueue
from dlctl.launch.gpu_queue.request import GpuRequest, on_gpus
from dlctl.launch.launcher import Launcher, Plan
from dlctl.launch.resume import PreviousRun
from dlctl.launch.staged import StagedJob, spawn_staged, staged_launcher
from dlctl.protocol.events import Event
from dlctl.records.event_log import EventReader
from dlctl.records.event_writer import EventListener
from dlctl.records.folder import RunFolder
from dlctl.records.result import RunResult
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.load.spec_file import AnyFile
from dlctl.spec.placement.roles import hosts_on_gpus, run_hosts
from dlctl.spec.placement.tasks import Placement

_HANDOVER_SECONDS = 60


class QueuedLauncher(Launcher):
    """A launcher that first reserves its GPUs.

    A run that has to wait is checked and put in its folder first, so later edits do not change it.
    """

    def __init__(
        self, file: AnyFile, previous: PreviousRun | None, request: GpuRequest, **options: Any
    ) -> None:
        request.check(file.config)
        super().__init__(file, previous, knows_workers=not request.gpus, **options)
        self._request = request

    def plan(
        self, assumed: ClusterConfig | None = None, placement: Placement | None = None
    ) -> Plan:
        """Make a dry run. With `--gpus`, it assumes that the first host has them all."""
        if (count := self._request.gpus) and not placement:
            host = next(iter(hosts_on_gpus(self.config) or run_hosts(self.config)))
            gpus = [f"cuda:{index}" for index in range(count)]
            cluster = on_gpus(self.config, {host: gpus}).cluster
            defaults = cluster.defaults.model_copy(update={"devices": gpus})
            return self.with_cluster(cluster).plan(
                cluster.model_copy(update={"defaults": defaults})
            )
        return super().plan(assumed, placement)

    def train(
        self, connector: Connector, *listeners: EventListener, detach: bool = False
    ) -> RunResult:
        with contextlib.closing(GpuPool(self.config, self.requirements, connector)) as pool:
            with self.file.locating_errors():
                pool.probe()
                queue = GpuQueue(pool, self._request, self.config.name)
                if is_checked := len(pool.sizes) > 1:  # the run may not fit on some
                    self._check(queue)
                if not queue.try_to_reserve() and not self._request.wait_seconds:
                    raise queue.error()
                if queue.reserved is None and not is_checked:
                    self._check(queue)
            if queue.reserved is not None:
                self.gpu_queue = queue
                return super().train(connector, *listeners, detach=detach)
            if self._previous:
                record_missed_events(self._previous.folder, self.config, connector)
            with self.staged() as folder:
                queue.name = folder.path.name
                if detach:
                    return self._leave_in_queue(folder, queue, connector, listeners)
                launcher = staged_launcher(folder, self.options)
            launcher.gpu_queue = queue
            return launcher.train(connector, *listeners)

    def _check(self, queue: GpuQueue) -> None:
        """Refuse a run that would not fit even on the best GPUs, and find how much it needs."""

        def required_bytes() -> int:
            launcher = self.with_cluster(queue.config.cluster)
            return launcher.plan(placement=queue.best_placement()).required_gpu_bytes

        queue.hold_place_during(run_in_thread(required_bytes))

    def _leave_in_queue(
        self,
        folder: RunFolder,
        queue: GpuQueue,
        connector: Connector,
        listeners: tuple[EventListener, ...],
    ) -> RunResult:
        """Hand the place in the queue to a background process, and return once that has it."""
        for name, host in queue.pool.fleet.hosts.items():
            if name in queue.pool.gpus:
                connector.check_unattended(name, host.settings)
        events = EventReader(folder)
        list(events)
        job: StagedJob = {
            "options": self.options,
            "request": self._request,
            "required_bytes": queue.required_bytes,
            "place": (queue.claim_id, queue.since),
            "detach": True,
        }
        spawn_staged(folder, connector, job)
        deadline, last = time.monotonic() + _HANDOVER_SECONDS, None
        while not last and time.monotonic() < deadline:
            time.sleep(0.05)
            last = next((e for e in events if e["type"] in ("queued", "supervisor", "end")), None)
        shown: Event = last or {"type": "attached", "time": time.time()}
        for listener in listeners:
            listener(shown, events.state)
        events.state.raise_failure()
        return events.state.result()
