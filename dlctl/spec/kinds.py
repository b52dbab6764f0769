"""The two kinds of run, a run file's and a script's, for code that handles both."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ruamel.yaml import YAMLError

from dlctl.agent import probe
from dlctl.errors import SpecError
from dlctl.spec.address import LOCALHOST
from dlctl.spec.placement import Placement, Resources, place
from dlctl.spec.roles import AnyConfig, fewest_workers, hosts_on_gpus, nproc_of, run_hosts
from dlctl.spec.run import RunConfig
from dlctl.spec.script import ScriptConfig
from dlctl.spec.script_placement import place_script
from dlctl.spec.spec_file import SpecFile
from dlctl.spec.task_counts import with_own_tasks
from dlctl.spec.yaml_text import load_yaml

AnyFile = SpecFile[AnyConfig]


def stored_config(text: str) -> AnyConfig:
    try:
        data = load_yaml(text)
        return (ScriptConfig if "script" in data else RunConfig).model_validate(data)
    except (ValueError, TypeError, YAMLError):
        hint = "`dlctl train --resume RUN --dry-run` names the line"
        raise SpecError("the run folder's run.yaml is damaged", hint) from None


def place_any(config: AnyConfig, probed: Mapping[str, Resources]) -> Placement:
    return place(config, probed) if isinstance(config, RunConfig) else place_script(config, probed)


def fewest_of(config: AnyConfig, probed: Mapping[str, Resources]) -> int:
    return fewest_workers(with_own_tasks(config, probed))


def place_unconnected(config: AnyConfig) -> Placement:
    """Judged by what the spec declares, and by this machine for localhost."""
    counts_gpus = nproc_of(config) == "gpu"
    needs_gpus = isinstance(config, RunConfig) and config.training.device == "cuda"
    settings, warnings = run_hosts(config), []
    found = {host: Resources(machine=host) for host in settings}
    if LOCALHOST in found:
        variables = config.environment.values_here() | settings[LOCALHOST].variables
        here = Resources(**probe.resources(variables))
        # Tasks may get another torch than this process has, so the host's own probe decides.
        if here.gpu_error and LOCALHOST in hosts_on_gpus(config):
            warnings.append(f"{LOCALHOST}: {here.gpu_error[0]}")
        # Planning for a GPU on a machine without one is allowed; starting there is not.
        may_get_gpus = here.gpu_error and settings[LOCALHOST].devices
        is_planned = (counts_gpus or needs_gpus or may_get_gpus) and not here.gpus
        here = replace(here, gpu_error=(), unusable=here.unusable if here.gpus else {})
        found[LOCALHOST] = replace(here, gpus=None) if is_planned else here
    if not counts_gpus:
        fewest_of(config, found)
    placement = place_any(config, found)
    return replace(placement, warnings=[*warnings, *placement.warnings])
