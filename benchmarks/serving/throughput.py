"""Measures throughput at 64 connections, and one client's latency, against other model servers.

Each server has one torch thread and batches of up to 32, and gets the same row of 784 floats as
JSON. The servers take turns. LitServe is suspended between its turns, because it polls when idle.
"""

import contextlib
import functools
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.figures import Targets, in_turns, print_table, ratio
from benchmarks.serving.load import result_of, start_wrk, trained, with_dlctl, with_peer
from benchmarks.serving.project.mlp import build
from tests.support.lab import Lab

REPEATS, SECONDS = 5, 3
ALONE, MOSEC = "the model alone, rows", "Mosec, one worker"
LEAST = {"tiny": {"LitServe": 10, MOSEC: 1}, "wide": {"LitServe": 5, MOSEC: 1.4, ALONE: 0.85}}


@torch.inference_mode()
def rows_a_second(model):
    rows, began, count = torch.rand(32, 784), time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < SECONDS:
        count += len(model(rows))
    return count / seconds


def measure(url, sleepers, connections, folder):
    for process in sleepers:
        process.resume()
    time.sleep(0.2)
    load = result_of(start_wrk(url, connections, SECONDS if connections > 1 else 1, folder))
    time.sleep(0.3)  # the last requests are still being answered
    for process in sleepers:
        process.suspend()
    assert (load.refused, load.broken) == (0, 0), (url, load)
    return load.per_second if connections > 1 else load.median_ms


def compare(kind, folder, lab, targets):
    project = trained(folder, kind)
    with contextlib.ExitStack() as servers:

        def ours(*flags):
            return servers.enter_context(with_dlctl(project, kind, *flags, start=lab.start)).url, []

        def theirs(name, workers=1):
            url, processes = servers.enter_context(with_peer(project, kind, name, workers))
            sleepers = processes if name == "litserve" else []
            for process in sleepers:
                process.suspend()
            return url, sleepers

        urls = {
            "dlctl": ours(),
            "dlctl, two workers": ours("--workers=2"),
            "dlctl, two replicas over SSH": ours("--hosts=h1,h2"),
            "FastAPI": theirs("fastapi"),
            "LitServe": theirs("litserve"),
            MOSEC: theirs("mosec"),
            "Mosec, two workers": theirs("mosec", 2),
        }
        many, one = (
            {name: functools.partial(measure, *each, count, folder) for name, each in urls.items()}
            for count in (64, 1)
        )
        many = {ALONE: functools.partial(rows_a_second, build(kind).eval()), **many}
        rates, latencies = in_turns(many, REPEATS), in_turns(one, REPEATS)
    print_table(f"{kind}: requests a second", rates, "dlctl", ",.0f")
    print_table(f"{kind}: one client's p50 in ms", latencies, "dlctl")
    for peer, least in LEAST[kind].items():
        targets.at_least(f"{kind}: dlctl / {peer}", ratio(rates, "dlctl", peer), least)
    targets.at_most(f"{kind}: p50, dlctl / FastAPI", ratio(latencies, "dlctl", "FastAPI"), 1)


def main():
    torch.set_num_threads(1)
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder, "lab")) as lab:
        for kind in sys.argv[1:] or LEAST:
            compare(kind, Path(folder), lab, targets)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
