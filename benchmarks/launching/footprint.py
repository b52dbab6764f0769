"""This measures the agent's memory, the bytes shipped, and the time to read a large spec."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from shutil import copytree
from statistics import median

import psutil

from benchmarks.figures import Targets, spread
from tests.support import PROJECT, command, wait_until
from tests.support.lab import Lab
from tests.support.live_run import LiveRun

TASKS = 10_000


def megabytes_on_a_host(lab, project):
    """Return the resident memory of dlctl's processes on a host, while a run trains."""
    run = LiveRun(lab, project, {})
    launcher = run.start(*run.train, "--hosts=h1")
    run.wait_for_steps()
    time.sleep(5)
    fork_server = psutil.Process(run.pid_of("worker:0")).parent()
    agent = fork_server.parent()
    found = {"agent": agent, "relay": agent.parent(), "fork server": fork_server}
    sizes = {name: process.memory_info().rss / 1e6 for name, process in found.items()}
    sizes["fork server, not shared with its task"] = fork_server.memory_full_info().uss / 1e6
    run.end_mark.touch()
    assert command.finish(launcher).code == 0
    return sizes


def megabytes_of_torchrun(folder):
    (folder / "wait.py").write_text("import time; print(flush=True); time.sleep(2)")
    line = f"ip link set lo up; exec {sys.executable} -m torch.distributed.run wait.py"
    isolated = ["unshare", "--net", "sh", "-c", line]
    with subprocess.Popen(isolated, cwd=folder, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        return psutil.Process(process.pid).memory_info().rss / 1e6


def bytes_shipped(lab, project):
    """Return the size of the files that a launch adds to the host's blob store."""
    store = lab.servers["h2"].home / ".cache/dlctl/files"
    before = set(store.glob("*"))
    outcome = lab.dlctl("train", "run.yaml", "--hosts=h2", "--json", cwd=project)
    [host] = command.events_of(Path(outcome.json["run_dir"]), "host")
    gained = sum(path.stat().st_size for path in set(store.glob("*")) - before)
    return max(gained, host["shipped_bytes"])


def seconds_to_validate(folder):
    """Time the whole command on a spec that lists every task, in each format."""
    tasks = [f"node{n // 8}.example.com:{2222 + n % 8}" for n in range(TASKS)]
    entries = "".join(f'tasks {{ key: {n} value: "{task}" }}\n' for n, task in enumerate(tasks))
    texts = {
        "cluster.yaml": "jobs:\n  worker:\n" + "".join(f"    - {task}\n" for task in tasks),
        "tf-config.json": json.dumps({"cluster": {"worker": tasks}}),
        "cluster.pbtxt": f'job {{ name: "worker"\n{entries}}}',
        "hostfile": "".join(f"node{n} slots=1\n" for n in range(TASKS)),
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
        seconds = []
        for _ in range(5):
            began = time.perf_counter()
            outcome = command.dlctl("cluster", "show", name, "--format=json", cwd=folder)
            seconds.append(time.perf_counter() - began)
            assert len(outcome.json["jobs"]["worker"]) == TASKS
        yield name, seconds


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as name, Lab(Path(name, "lab")) as lab:
        folder = Path(name)
        project = copytree(PROJECT, folder / "project")
        (project / "weights.bin").write_bytes(os.urandom(10_000_000))
        sizes = megabytes_on_a_host(lab, project)
        sizes["torchrun's agent"] = megabytes_of_torchrun(folder)
        for process, size in sizes.items():
            print(f"{process:40}{size:5.0f} MB")
        targets.at_most("the agent's MB", sizes["agent"], 30)
        print(f"the first run ships {bytes_shipped(lab, project):,} bytes")
        targets.at_most("bytes shipped by the second", bytes_shipped(lab, project), 0)
        for form, seconds in seconds_to_validate(folder):
            print(f"{TASKS:,} tasks in {form}: {spread(seconds)} s")
            targets.at_most(f"seconds for {form}", median(seconds), 1)
        wait_until(lambda: not lab.processes())
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
