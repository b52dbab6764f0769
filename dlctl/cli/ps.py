"""The `dlctl ps` command, which shows who is using each host's GPUs, and who is waiting."""

from __future__ import annotations

import dataclasses

from dlctl.cli.options import AcceptKeysOption, HostsOption, JsonOption, SpecArgument, VerboseOption
from dlctl.cli.render.console import make_console, print_json, train_arguments


def ps(
    spec: SpecArgument = None,
    hosts: HostsOption = None,
    accept_new_host_keys: AcceptKeysOption = False,
    json: JsonOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Show who is using the hosts' GPUs, and who is waiting.

    SPEC is a cluster spec or a run file. You may name the hosts with --hosts instead. With neither,
    this shows this machine.
    """
    from dlctl.cli.prompts import make_connector, spinner
    from dlctl.cli.render.gpu_usage import print_usage
    from dlctl.launch.gpu_queue.ps import cluster_to_list, read_usage

    cluster, connector = cluster_to_list(spec, hosts), make_connector(accept_new_host_keys)
    with spinner("asking the hosts", connector):
        usage = read_usage(cluster, connector)
    if json:
        print_json({"hosts": [dataclasses.asdict(each) for each in usage]})
    else:
        print_usage(make_console(stderr=False), usage, train_arguments(spec, hosts))
