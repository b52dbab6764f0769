"""The two kinds of run, a run file's and a script's, for code that handles both."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from dlctl.agent import probe
from dlctl.spec.address import LOCALHOST
from dlctl.spec.placement import Placement, Resources, place
from dlctl.spec.roles import AnyConfig, fewest_workers, run_hosts
from dlctl.spec.run import RunConfig
from dlctl.spec.script import ScriptConfig
from dlctl.spec.script_placement import place_script, with_own_tasks
from dlctl.spec.spec_file import SpecFile
from dlctl.spec.yaml_text import load_yaml

AnyFile = SpecFile[AnyConfig]


def stored_config(text: str) -> AnyConfig:
    data = load_yaml(text)
    return (ScriptConfig if "script" in data else RunConfig).model_validate(data)


def place_any(config: AnyConfig, probed: Mapping[str, Resources]) -> Placement:
    return place(config, probed) if isinstance(config, RunConfig) else place_script(config, probed)


def fewest_of(config: AnyConfig, probed: Mapping[str, Resources]) -> int:
    if isinstance(config, ScriptConfig):
        config = with_own_tasks(config, probed)
    return fewest_workers(config)


def place_unconnected(config: AnyConfig) -> Placement:
    """Judged by what the spec declares, and by this machine for localhost."""
    counts_gpus = isinstance(config, ScriptConfig) and config.script.nproc_per_node == "gpu"
    needs_gpus = isinstance(config, RunConfig) and config.training.device == "cuda"
    found = {host: Resources(machine=host) for host in run_hosts(config)}
    if LOCALHOST in found:
        here = Resources(**probe.resources(config.environment.variables))
        # Planning for a GPU on a machine without one is allowed; starting there is not.
        is_planned = (counts_gpus or needs_gpus) and not here.gpus
        found[LOCALHOST] = replace(here, gpus=None) if is_planned else here
    if not counts_gpus:
        fewest_of(config, found)
    return place_any(config, found)
