"""Measures failed requests during replica kills and updates, and memory during an overload.

The overload lasts a minute, at three times the rate that the server can answer.
"""

import asyncio
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.figures import Targets
from benchmarks.serving.load import BODY, result_of, start_wrk, trained, with_dlctl
from tests.support import wait_until

TIMES, OVERLOAD_SECONDS, CONNECTIONS = 20, 60, 256


def processes_of(server):
    """Return the server's process, its agent, and all that the agent has forked."""
    return [process := psutil.Process(server.process.pid), *process.children(recursive=True)]


def replicas_of(server):
    return [each for each in processes_of(server) if len(each.parents()) - depth(server) == 4]


def depth(server):
    return len(psutil.Process(server.process.pid).parents())


def kill_and_update(project, folder, targets):
    with with_dlctl(project, "wide") as server:
        wrk = start_wrk(server.url, 64, 600, folder)
        for _ in range(TIMES):
            time.sleep(0.3)
            [replica] = wait_until(lambda: len(found := replicas_of(server)) == 1 and found)
            replica.kill()
            time.sleep(0.3)
            wait_until(lambda: server.ask("/v2/health/ready").status == 200)
            assert server.ask("/v2/repository/models/mlp/load", {}).status == 200
        wrk.send_signal(2)
        load = result_of(wrk)
        lost, version = map(server.metric, ("dlctl_replicas_lost_total", "dlctl_model_version"))
    print(f"{load.answered:,} requests, {lost:.0f} replicas lost, {version - 1:.0f} updates")
    assert (lost, version - 1) == (TIMES, TIMES)
    targets.at_most("failed requests", load.refused + load.broken, 0)


async def offer(server, per_second, sizes):
    """Send requests at a fixed rate, which wrk cannot do, and record the server's memory."""
    host, port = server.address.split(":")
    head = f"POST {server.model}/infer HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(BODY)}"
    request, statuses, began = f"{head}\r\n\r\n{BODY}".encode(), Counter(), time.monotonic()
    send_times = (began + n / per_second for n in range(int(per_second * OVERLOAD_SECONDS)))

    async def ask():
        reader, writer = await asyncio.open_connection(host, port)
        for due in send_times:
            await asyncio.sleep(due - time.monotonic())
            writer.write(request)
            reply = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(reply.partition(b"Content-Length:")[2].split()[0]))
            statuses[int(reply.split()[1])] += 1
        writer.close()

    asking = asyncio.gather(*(ask() for _ in range(CONNECTIONS)))
    processes = processes_of(server)
    while not (await asyncio.wait([asking], timeout=5))[0]:
        sizes.append(sum(each.memory_info().rss for each in processes) / 1e6)
    await asking
    return statuses, time.monotonic() - began


def overload(project, folder, targets):
    """Offer three times the capacity. Batches are small, to leave this process enough CPU."""
    with with_dlctl(project, "wide", "--batch-limit=2") as server:
        capacity, sizes = result_of(start_wrk(server.url, 32, 5, folder)).per_second, []
        statuses, seconds = asyncio.run(offer(server, 3 * capacity, sizes))
    print(f"it answers {capacity:,.0f} a second; statuses in {seconds:.0f} s: {dict(statuses)}")
    print("MB of all its processes, every 5 s:", *(f"{size:.0f}" for size in sizes))
    assert statuses.keys() == {200, 503}
    targets.at_least("times its capacity", round(statuses.total() / seconds / capacity, 1), 3)
    targets.at_most("most memory / that at 5 s", max(sizes) / sizes[0], 1.01)


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as name:
        project = trained(Path(name), "wide")
        kill_and_update(project, Path(name), targets)
        overload(project, Path(name), targets)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
