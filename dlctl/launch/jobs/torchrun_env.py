"""Builds the environment that a script gets: torchrun's variables, and TF_CONFIG."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping

from dlctl.spec.cluster.address import Address, TaskName
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.cluster.writers import as_tf_config
from dlctl.spec.placement.tasks import PlacedTask, Placement

_MAX_VARIABLE_BYTES = 128 << 10  # Linux refuses to start a program with a longer variable


class TorchrunEnv:
    """The variables of one generation, such as RANK and MASTER_ADDR, for each of its tasks."""

    def __init__(
        self,
        placement: Placement,
        servers: Mapping[TaskName, Address],
        *,
        store: Address,
        run_id: str,
        restarts: int,
        max_restarts: int,
    ) -> None:
        self._tasks_on = Counter(task.host for task in placement.tasks)
        self._workers_on = Counter(task.host for task in placement.workers)
        self._group_ranks = {host: number for number, host in enumerate(self._workers_on)}
        jobs: dict[str, dict[int, str]] = {}
        for name, address in servers.items():
            jobs.setdefault(name.job, {})[name.index] = str(address)
        self._tf_config = json.loads(as_tf_config(ClusterConfig(jobs=jobs), None))
        self._common = {
            "WORLD_SIZE": self._workers_on.total(),
            "ROLE_WORLD_SIZE": self._workers_on.total(),
            "GROUP_WORLD_SIZE": len(self._group_ranks),
            "ROLE_NAME": "default",
            "MASTER_ADDR": store.host,
            "MASTER_PORT": store.port,
            "TORCHELASTIC_RUN_ID": run_id,
            "TORCHELASTIC_RESTART_COUNT": restarts,
            "TORCHELASTIC_MAX_RESTARTS": max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": False,  # so rank 0 opens a new store each time
        }

    def variables_for(self, task: PlacedTask) -> dict[str, str]:
        """Return the variables that the task always gets."""
        identity = {"task": {"type": task.name.job, "index": task.name.index}}
        tf_config = json.dumps(self._tf_config | identity)
        values: dict[str, object] = {"PYTHONUNBUFFERED": 1}
        if len(tf_config) < _MAX_VARIABLE_BYTES - 100:
            values["TF_CONFIG"] = tf_config
        if task.role == "worker":
            values |= self._common | {
                "RANK": task.rank,
                "ROLE_RANK": task.rank,
                "LOCAL_RANK": task.local_rank,
                "LOCAL_WORLD_SIZE": self._workers_on[task.host],
                "GROUP_RANK": self._group_ranks[task.host],
            }
        return {name: str(value) for name, value in values.items()}

    def defaults_for(self, task: PlacedTask) -> dict[str, str]:
        """Return the variables that the task gets only if the user has not set them."""
        threads = {"OMP_NUM_THREADS": "1"} if self._tasks_on[task.host] > 1 else {}
        return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **threads}
