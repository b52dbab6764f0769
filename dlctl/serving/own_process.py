"""Lets `dlctl serve` load a run's model itself, which is the one case where the front has torch."""

from __future__ import annotations

import sys

from dlctl.serving.inside.recipes import recipe_in_project
from dlctl.serving.replicas.in_place import ThreadStation
from dlctl.serving.settings import InferenceSettings
from dlctl.spec.run_file import RunFile


def station_for(file: RunFile, settings: InferenceSettings) -> ThreadStation:
    sys.dont_write_bytecode = True  # the project is the run folder's own
    return ThreadStation(recipe_in_project(file.config, file.project), settings)
