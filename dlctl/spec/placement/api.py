"""This module places the tasks of either kind of run: a run file's or a script's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from dlctl.agent.probe import hardware
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.placement.resources import Resources
from dlctl.spec.placement.roles import hosts_on_gpus, min_workers, nproc_per_node, run_hosts
from dlctl.spec.placement.script import place_script
from dlctl.spec.placement.task_counts import expand_tasks
from dlctl.spec.placement.tasks import Placement, place_run_file
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.script import AnyConfig


def place_tasks(config: AnyConfig, probed: Mapping[str, Resources]) -> Placement:
    return (
        place_run_file(config, probed)
        if isinstance(config, RunConfig)
        else place_script(config, probed)
    )


def resolve_min_workers(config: AnyConfig, probed: Mapping[str, Resources]) -> int:
    return min_workers(expand_tasks(config, probed))


def place_offline(config: AnyConfig) -> Placement:
    """Place tasks without connecting, from what the spec declares and a probe of this machine."""
    counts_gpus = nproc_per_node(config) == "gpu"
    needs_gpus = isinstance(config, RunConfig) and config.training.device == "cuda"
    settings, warnings = run_hosts(config), []
    found = {host: Resources(machine=host) for host in settings}
    if LOCALHOST in found:
        variables = config.environment.resolve_variables() | settings[LOCALHOST].variables
        here = Resources(**hardware.resources(variables))
        # Only warn: tasks may use a different torch build, and the agent's probe decides.
        if here.gpu_error and LOCALHOST in hosts_on_gpus(config):
            warnings.append(f"{LOCALHOST}: {here.gpu_error[0]}")
        # Planning for a GPU on a machine without one is allowed; starting there is not.
        may_get_gpus = here.gpu_error and settings[LOCALHOST].devices
        is_planned = (counts_gpus or needs_gpus or may_get_gpus) and not here.gpus
        here = replace(here, gpu_error=(), unusable=here.unusable if here.gpus else {})
        found[LOCALHOST] = replace(here, gpus=None) if is_planned else here
    if not isinstance(nproc_per_node(config), str):
        resolve_min_workers(config, found)
    placement = place_tasks(config, found)
    return replace(placement, warnings=[*warnings, *placement.warnings])
