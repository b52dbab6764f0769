"""The variables that a script gets: torchrun's, and TensorFlow's TF_CONFIG."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping

from dlctl.spec.cluster.address import Address, TaskName
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.cluster.writers import as_tf_config
from dlctl.spec.placement.tasks import PlacedTask, Placement

_LONGEST_VARIABLE = 128 << 10  # Linux starts no program with a longer one


class TorchrunEnv:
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
        self._sharing = Counter(task.host for task in placement.tasks)
        self._workers = Counter(task.host for task in placement.workers)
        self._groups = {host: number for number, host in enumerate(self._workers)}
        jobs: dict[str, dict[int, str]] = {}
        for name, address in servers.items():
            jobs.setdefault(name.job, {})[name.index] = str(address)
        self._tf_config = json.loads(as_tf_config(ClusterConfig(jobs=jobs), None))
        self._common = {
            "WORLD_SIZE": self._workers.total(),
            "ROLE_WORLD_SIZE": self._workers.total(),
            "GROUP_WORLD_SIZE": len(self._groups),
            "ROLE_NAME": "default",
            "MASTER_ADDR": store.host,
            "MASTER_PORT": store.port,
            "TORCHELASTIC_RUN_ID": run_id,
            "TORCHELASTIC_RESTART_COUNT": restarts,
            "TORCHELASTIC_MAX_RESTARTS": max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": False,  # rank 0 hosts it, so each start has a new one
        }

    def of(self, task: PlacedTask) -> dict[str, str]:
        own = {"task": {"type": task.name.job, "index": task.name.index}}
        tf_config = json.dumps(self._tf_config | own)
        values: dict[str, object] = {"PYTHONUNBUFFERED": 1}
        if len(tf_config) < _LONGEST_VARIABLE - 100:
            values["TF_CONFIG"] = tf_config
        if task.role == "worker":
            values |= self._common | {
                "RANK": task.rank,
                "ROLE_RANK": task.rank,
                "LOCAL_RANK": task.local_rank,
                "LOCAL_WORLD_SIZE": self._workers[task.host],
                "GROUP_RANK": self._groups[task.host],
            }
        return {name: str(value) for name, value in values.items()}

    def defaults_of(self, task: PlacedTask) -> dict[str, str]:
        """Those that give way to the user's own."""
        threads = {"OMP_NUM_THREADS": "1"} if self._sharing[task.host] > 1 else {}
        return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **threads}
