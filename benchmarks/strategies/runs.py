"""This module trains Fashion-MNIST on a lab's hosts, with dlctl or with a stock script."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT, command
from tests.support.namespaces import NetworkLab
from tests.support.sshd import free_port

_numbers = itertools.count()


class OneCoreLab(NetworkLab):
    """Each host has a core of its own, so that two hosts have twice the compute of one."""

    def inside(self, node):
        cores, number = sorted(os.sched_getaffinity(0)), list(self.addresses).index(node)
        pinning = [shutil.which("taskset"), "--cpu-list", str(cores[number % len(cores)])]
        return [*(pinning if number else ()), *super().inside(node)]

    def set_rate(self, rate):
        """The burst is small, or a short message would pass as if the link were free."""
        for host in self.servers:
            self.network.limit(host, rate, burst="16kb" if rate == "100mbit" else "128kb")


def make_project(folder):
    project = shutil.copytree(Path(__file__).with_name("fashion"), folder / "project")
    for name in ("model.py", "data.py"):
        shutil.copy(ROOT / "examples/fashion-mnist" / name, project)
    return project


def with_dlctl(lab, project, settings, *flags, run_file="run.yaml"):
    """Returns the run's events."""
    out = project.parent / f"run-{next(_numbers)}"
    flags += tuple(f"--set={key}={json.dumps(value)}" for key, value in settings.items())
    launcher = lab.start("train", run_file, "--run-dir", out, *flags, cwd=project)
    outcome = command.finish(launcher, 1800)
    assert outcome.code == 0, outcome
    return command.events_of(out)


def step_seconds(events):
    """Return a run's mean step time. Its first report includes the slow first step."""
    first, *others = (event for event in events if event["type"] == "progress")
    return sum(event["seconds"] for event in others) / (others[-1]["step"] - first["step"])


def curve_of(events):
    """Return the seconds of training so far and the accuracy, at each evaluation."""
    seconds, curve = 0, []
    for event in events:
        if event["type"] == "progress":
            seconds += event["seconds"]
        elif event["type"] == "metrics" and "eval_accuracy" in event["values"]:
            curve.append([seconds, event["values"]["eval_accuracy"]])
    return curve


def with_stock_script(lab, project, hosts, *arguments, workers_per_host=1):
    """Returns its curve. With one host it runs alone, and otherwise under torchrun."""
    master = [f"--master-addr={lab.addresses[hosts[0]]}", f"--master-port={free_port()}"]
    size = [f"--nnodes={len(hosts)}", f"--nproc-per-node={workers_per_host}"]
    torchrun = ["-m", "torch.distributed.run", *size, *master]
    nodes = [
        subprocess.Popen(
            [
                *lab.network.inside(host),
                sys.executable,
                *([*torchrun, f"--node-rank={rank}"] if hosts[1:] else []),
                *("stock.py", *map(str, arguments)),
            ],
            cwd=project,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "eth0"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, host in enumerate(hosts)
    ]
    [(printed, errors), *_] = [node.communicate() for node in nodes]
    assert nodes[0].returncode == 0, errors
    return list(map(json.loads, printed.splitlines()))
