"""Measures what a second HTTP process adds, where parsing is most of a request's work.

The tiny model has two replicas, and gets requests of 1 row (15 kB of JSON) and of 16 rows.
"""

import functools
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.figures import Targets, in_turns, print_table, ratio
from benchmarks.serving.load import body_of, result_of, start_wrk, trained, with_dlctl

REPEATS, SECONDS = 7, 2
ONE, TWO = "one HTTP process", "two HTTP processes"


def requests_a_second(url, rows, folder):
    time.sleep(0.3)  # the other server's last requests are still being answered
    result = result_of(start_wrk(url, 64, SECONDS, folder, body=body_of(rows)))
    assert (result.refused, result.broken) == (0, 0), (url, result)
    return result.per_second


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        serve = functools.partial(with_dlctl, trained(folder, "tiny"), "tiny", "--workers=2")
        with serve("--http-processes=1") as one, serve("--http-processes=2") as two:
            for rows in 1, 16:
                loads = {
                    name: functools.partial(requests_a_second, server.url, rows, folder)
                    for name, server in ((ONE, one), (TWO, two))
                }
                rates = in_turns(loads, REPEATS)
                print_table(f"Requests a second, of {rows} rows", rates, ONE, ",.0f")
                targets.at_least(f"{rows} rows: two processes / one", ratio(rates, TWO, ONE), 1)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
