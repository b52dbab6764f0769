"""Compares dlctl with Mosec at two workers each: requests a second, and p99 at 70% load.

The load for p99 is 70% of what the slower of the two can answer, and is the same for both. It
comes from 256 connections that each pause for a random time, and so hardly waits for the server.
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.figures import Targets, in_turns, print_table, ratio
from benchmarks.serving.load import result_of, start_wrk, trained, with_dlctl, with_peer

REPEATS, SECONDS = 7, 3


def compare(kind, folder, targets):
    project = trained(folder, kind)

    def load(url, connections, rate=None):
        time.sleep(0.3)  # the other server's last requests are still being answered
        result = result_of(start_wrk(url, connections, SECONDS, folder, rate))
        assert (result.refused, result.broken) == (0, 0), (url, result)
        return result

    with (
        with_dlctl(project, kind, "--workers=2", "--queue-limit=1024") as ours,  # as Mosec's is
        with_peer(project, kind, "mosec", 2) as (theirs, _),
    ):
        urls = {"dlctl": ours.url, "Mosec": theirs}
        rates = in_turns({n: lambda u=u: load(u, 64).per_second for n, u in urls.items()}, REPEATS)
        rate = 0.7 * min(map(median, rates.values()))
        loads = in_turns({n: lambda u=u: load(u, 256, rate) for n, u in urls.items()}, REPEATS)
    p99 = {name: [each.p99_ms for each in results] for name, results in loads.items()}
    sent = {name: [each.per_second for each in results] for name, results in loads.items()}
    print_table(f"{kind}: requests a second", rates, "Mosec", ",.0f")
    print_table(f"{kind}: p99 in ms, with {rate:,.0f} a second offered", p99, "Mosec")
    print_table(f"{kind}: requests a second under that load", sent, "Mosec", ",.0f")
    targets.at_least(f"{kind}: dlctl's rate / Mosec's", ratio(rates, "dlctl", "Mosec"), 1)
    targets.at_most(f"{kind}: dlctl's p99 / Mosec's", ratio(p99, "dlctl", "Mosec"), 1)


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        for kind in sys.argv[1:] or ("tiny", "wide"):
            compare(kind, Path(folder), targets)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
