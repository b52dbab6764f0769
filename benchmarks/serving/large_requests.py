"""Measures the server's peak memory and slowest health check during very large requests.

Each request is about 60 MB of JSON, and 60 KB as gzip.
"""

import gzip
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.figures import Targets
from benchmarks.serving.load import trained, with_dlctl

CLIENTS = 8


def request(rows, item, count):
    head = b'{"inputs":[{"name":"input_0","datatype":"FP32","shape":[%d,784],"data":[' % rows
    return gzip.compress(head + (item + b",") * (count - 1) + item + b"]}]}")


REQUESTS = {
    "zeros, too many to decode": (40_000, b"0", 40_000 * 784),
    "zeros, more than the shape says": (1, b"0", 30_000_000),
    "empty lists": (1, b"[]", 20_000_000),
    "empty objects": (1, b"{}", 20_000_000),
    "a valid request": (20_000, b"0.5", 20_000 * 784),
}


def peak_megabytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1e3


def offer(server, body, clients):
    """Send the body from several clients. Return the statuses and the slowest health check."""
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
    with ThreadPoolExecutor(clients) as pool:
        replies = [
            pool.submit(server.ask, f"{server.model}/infer", body, Content_Encoding="gzip")
            for _ in range(clients)
        ]
        slowest = 0
        while not all(reply.done() for reply in replies):
            began = time.monotonic()
            assert server.ask("/v2/health/live").status == 200
            slowest = max(slowest, time.monotonic() - began)
            time.sleep(0.01)
    return sorted({reply.result().status for reply in replies}), slowest


def main():
    targets, peaks, waits = Targets(), [], []
    with (
        tempfile.TemporaryDirectory() as name,
        with_dlctl(trained(Path(name), "tiny"), "tiny", "--no-memory-check") as server,
    ):
        print(f"at the start: {peak_megabytes(server):.0f} MB")
        for what, arguments in REQUESTS.items():
            body = request(*arguments)
            for clients in (1, CLIENTS):
                statuses, slowest = offer(server, body, clients)
                peaks.append(peak_megabytes(server))
                waits.append(slowest)
                sent = f"{clients} x {len(body) / 1e3:.0f} KB"
                print(f"{what:34}{sent:12}{statuses!s:12}{peaks[-1]:5.0f} MB{slowest:7.2f} s")
    targets.at_most("peak MB", max(peaks), 600)
    targets.at_most("slowest health check, s", max(waits), 0.5)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
