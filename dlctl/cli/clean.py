"""The `dlctl clean` command, which removes what ended runs left on hosts."""

from __future__ import annotations

import shlex

from dlctl.cli.options import AcceptKeysOption, HostsOption, JsonOption, SpecArgument, VerboseOption
from dlctl.cli.render.console import make_console, plain, print_json, print_next_commands
from dlctl.errors import combine_errors


def clean(
    spec: SpecArgument = None,
    hosts: HostsOption = None,
    accept_new_host_keys: AcceptKeysOption = False,
    json: JsonOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Remove what ended runs left on hosts.

    SPEC is a cluster spec or a run file. You may name the hosts with --hosts instead. This also
    ends the processes of --keep-warm. Run folders on this machine are never changed.
    """
    from dlctl.cli.prompts import make_connector
    from dlctl.launch.clean import clean as clean_hosts
    from dlctl.spec.load.spec_file import load_cluster
    from dlctl.spec.units import format_size, pluralize

    cluster, _ = load_cluster(spec, hosts)
    cleaned, errors = clean_hosts(cluster, make_connector(accept_new_host_keys))
    for host, result in cleaned.items():
        line = f"{host}: freed {format_size(result['bytes'])}"
        if result["removed"]:
            line += f", with what {pluralize(result['removed'], 'run')} had left"
        if result["warm"]:
            line += "; it is no longer kept warm"
        if result["running"]:
            line += f"; {pluralize(result['running'], 'run')} still going"
        make_console(stderr=json).print(plain(line), soft_wrap=True)
    if errors:
        raise combine_errors(errors)
    if json:
        print_json({"hosts": cleaned})
    else:
        ps = shlex.join(["dlctl", "ps", *(["--hosts", hosts] if hosts else [str(spec)])])
        print_next_commands(make_console(stderr=False), [(ps, "see what still runs there")])
