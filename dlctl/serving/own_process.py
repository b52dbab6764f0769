"""Lets `dlctl serve` load a run's model itself, which is the one case where the front has torch."""

from __future__ import annotations

import sys

from dlctl.serving.replicas.in_process import InProcessLauncher
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.worker.model_spec import model_spec_from_config
from dlctl.spec.load.run_file import RunFile


def in_process_launcher(file: RunFile, settings: InferenceSettings) -> InProcessLauncher:
    sys.dont_write_bytecode = True  # the project is the run folder's own
    return InProcessLauncher(model_spec_from_config(file.config, file.project), settings)
