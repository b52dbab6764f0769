"""Judges from their probes whether hosts can run a job, before anything is installed on them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from dlctl.errors import HostError, combine_errors
from dlctl.hosts.host import Host


def check_gpus(hosts: Sequence[Host], on_gpus: Collection[str], cpu_hint: str) -> None:
    """Refuses the hosts among `on_gpus` whose GPUs cannot be used, all in one error."""
    errors = []
    for host in (host for host in hosts if host.name in on_gpus):
        try:
            resources, report = host.resources, host.gpu_report
            if not host.keeps_torch:  # choose_torch judges the torch that it will get
                gpus = dict.fromkeys(report.gpus)
                resources = replace(resources, gpus=gpus, gpu_error=report.error)
            resources.check_gpus(host.name, host.settings.devices, cpu_hint)
        except HostError as error:
            errors.append(error)
    if errors:
        raise combine_errors(errors)


def host_warnings(host: Host) -> Iterator[str]:
    if error := host.facts["login_error"]:
        yield f"{host.name}: tasks may lack variables of its login, because {error}"
    if hidden := host.facts["hidden_packages"]:
        yield (
            f"{host.name}: tasks cannot import its {', '.join(hidden)}, built for another torch; "
            "list what they need in environment.requirements"
        )


def rocm_warnings(hosts: Sequence[Host], on_gpus: Collection[str]) -> list[str]:
    """For a run file, whose tasks dlctl puts on NVIDIA GPUs only."""
    names = [h.name for h in hosts if h.name in on_gpus and h.torch_build and h.torch_build.rocm]
    cause = f"torch is a ROCm build on {', '.join(names)}, and only a script can use AMD GPUs"
    return [f"training on CPUs: {cause}"] if names else []
