"""What the launcher does for a pretrained run before any task starts."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import NamedTuple

from dlctl.hosts.environment.requirements import HostRequirements
from dlctl.hosts.local_call import LocalAgent
from dlctl.protocol.events import DataPreview
from dlctl.protocol.task_specs import InspectionRequest, InspectionResult
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import AnyConfig


class Inspection(NamedTuple):
    """What reading a pretrained run's model and data has shown."""

    labels: list[str] | None
    max_length: int | None
    preview: DataPreview | None

    def apply_to(self, config: AnyConfig) -> RunConfig:
        assert isinstance(config, RunConfig)
        return config.with_pretrained(labels=self.labels, max_length=self.max_length)


class Inspector:
    """Reads and tokenizes a run's data on this machine, in a process of its own."""

    def __init__(
        self,
        config: RunConfig,
        project: Path,
        requirements: HostRequirements,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._config, self._project = config, project
        self._agent = cleanup.enter_context(contextlib.closing(LocalAgent(requirements)))

    def run(self) -> Inspection:
        """Return what was found, or raise the first fault in the model or the data."""
        request = InspectionRequest(config=self._config.to_yaml())
        with contextlib.closing(self._agent):
            entry = "dlctl.hf.inspection:inspect_run"
            result: InspectionResult = self._agent.call(entry, request, self._project)
        return Inspection(**result)
