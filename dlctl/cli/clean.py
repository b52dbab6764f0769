"""dlctl clean"""

from __future__ import annotations

from dlctl.cli.options import AcceptKeysOption, HostsOption, JsonOption, SpecArgument
from dlctl.cli.render.console import make_console, plain, print_json
from dlctl.errors import combine_errors


def clean(
    spec: SpecArgument = None,
    hosts: HostsOption = None,
    accept_new_host_keys: AcceptKeysOption = False,
    json: JsonOption = False,
) -> None:
    """Remove what ended runs left on those hosts. Run folders are never touched."""
    from dlctl.cli.prompts import make_dialer
    from dlctl.launch.clean import clean as clean_hosts
    from dlctl.spec.load.spec_file import load_cluster
    from dlctl.spec.units import format_size, pluralize

    cluster, _ = load_cluster(spec, hosts)
    cleaned, errors = clean_hosts(cluster, make_dialer(accept_new_host_keys))
    for host, found in cleaned.items():
        line = f"{host}: freed {format_size(found['bytes'])}"
        line += (
            f", with what {pluralize(found['removed'], 'run')} had left" if found["removed"] else ""
        )
        line += f"; {pluralize(found['running'], 'run')} still going" if found["running"] else ""
        make_console(stderr=json).print(plain(line), soft_wrap=True)
    if errors:
        raise combine_errors(errors)
    if json:
        print_json({"hosts": cleaned})
