"""Checks a host's probed facts for GPUs that cannot be used, and for things to warn about."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from dlctl.errors import HostError, combine_errors
from dlctl.hosts.host import Host


def check_gpus(hosts: Sequence[Host], gpu_hosts: Collection[str], cpu_hint: str) -> None:
    """Raise one error that names each host in `gpu_hosts` whose GPUs cannot be used."""
    errors = []
    for host in (host for host in hosts if host.name in gpu_hosts):
        resources, report = host.resources, host.gpu_report
        if not host.keeps_torch:
            # Ignore its present torch. `choose_torch` checks the one that it will get.
            resources = replace(resources, gpus=dict.fromkeys(report.gpus), gpu_error=report.error)
        try:
            resources.check_gpus(host.name, host.settings.devices, cpu_hint)
        except HostError as error:
            errors.append(error)
    if errors:
        raise combine_errors(errors)


def host_warnings(host: Host) -> Iterator[str]:
    """Yield a warning for each way in which tasks will not see the host as its user does."""
    if error := host.facts["login_error"]:
        yield f"{host.name}: tasks may lack variables of its login, because {error}"
    if hidden := host.facts["hidden_packages"]:
        yield (
            f"{host.name}: tasks cannot import its {', '.join(hidden)}, built for another torch; "
            "list what they need in environment.requirements"
        )


def rocm_warnings(hosts: Sequence[Host], gpu_hosts: Collection[str]) -> list[str]:
    """Warn that a run file trains on CPUs where torch is a ROCm build, as it needs NVIDIA GPUs."""
    names = [h.name for h in hosts if h.name in gpu_hosts and h.torch_build and h.torch_build.rocm]
    cause = f"torch is a ROCm build on {', '.join(names)}, and only a script can use AMD GPUs"
    return [f"training on CPUs: {cause}"] if names else []
