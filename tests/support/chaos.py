"""This module injects random faults over real SSH, and checks that no weight or output changes."""

import contextlib
import json
import random
import time
from collections import Counter

import psutil
import torch
from safetensors.torch import load_file

from tests.support import command, wait_until
from tests.support.live_run import LiveRun, RunOnHosts

SETTINGS = {
    "data": {"train": {"factory": "sets.py:points", "args": {"count": 400}}},
    "data.eval": {"factory": "sets.py:points", "args": {"count": 8}},
    "optimizer": {"factory": "torch.optim:AdamW"},
    "checkpoint": {"every": 4, "best": {"metric": "eval_loss", "mode": "min"}},
    "recovery": {"max_restarts": 10**6, "host_timeout": "2s"},
}
# Relative frequencies. Every kind happens at least once. The rare ones take seconds each.
FAULTS = {
    "kill a worker": 160,
    "freeze a worker": 10,
    "kill a fork server": 4,
    "kill an agent": 4,
    "cut a host off": 6,
    "crash a host": 4,
    "kill the supervisor": 8,
    "stop and resume": 4,
    "partition the hosts": 3,
    "cut the launcher off, and kill a worker": 4,
    "cut the launcher off, and kill the hosts' supervisor": 3,
    "cut the launcher off, and partition the hosts": 2,
}
TIMEOUT_SECONDS = 180


class EventFollower:
    """This follows a run's events without reading them all again."""

    def __init__(self, path):
        self._path, self._offset = path, 0
        self.generation = self.stepping = -1
        self.pids, self.counts, self.last = {}, Counter(), {}

    def poll(self):
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        self._offset += sum(len(line) + 1 for line in lines)
        for event in map(json.loads, lines):
            self.counts[event["type"]] += 1
            self.last[event["type"]] = event
            assert event["type"] != "end" or event["status"] != "failed", event
            if event["type"] == "generation":
                self.generation, self.pids = event["generation"], {}
            elif event["type"] == "started" and event["generation"] == self.generation:
                self.pids[event["task"]] = event["pid"]
            elif event["type"] == "progress":
                self.stepping = max(self.stepping, event["generation"])
        return self

    def workers(self, generation, stepping):
        """Wait until this generation or a later one has started, or with `stepping` has trained.

        Return each worker's process, with its fork server and agent.
        """

        def found():
            ready = len(self.poll().pids) == 2 and self.generation >= generation
            with contextlib.suppress(psutil.NoSuchProcess):
                if ready and (not stepping or self.stepping == self.generation):
                    workers = [psutil.Process(self.pids[f"worker:{rank}"]) for rank in (0, 1)]
                    return [[each, *each.parents()[:2]] for each in workers]
            return None

        return wait_until(found, TIMEOUT_SECONDS, f"generation {generation}")


def run_with_faults(lab, project, count, seed, ballast=1, tell=lambda text: None):
    """Train with `count` faults and then with none, and compare. `ballast` adds unused weights."""
    model = {"model": {"factory": "nets.py:WithBallast", "args": {"count": ballast}}}
    rng, run = random.Random(seed), LiveRun(lab, project, {})
    until = {"factory": "watchers.py:Until", "args": {"file": str(run.end_mark)}}
    run = LiveRun(lab, project, SETTINGS | model | {"hooks": [until, "watchers.py:Receipts"]})
    assert run.dlctl(*run.train, "--hosts=h1,h2", "--detach").code == 0
    watcher, generation = watch(run), 0
    follower, done = EventFollower(run.folder / "events.jsonl"), Counter()
    faults = rng.sample(list(FAULTS), len(FAULTS))
    faults += rng.choices(list(FAULTS), list(FAULTS.values()), k=count)
    while done.total() < count or len(done.keys() & FAULTS) < len(FAULTS):
        fault, rank = faults.pop(0), rng.randrange(2)
        # Half of the kills do not wait for a step, so they hit tasks that load or pass checkpoints.
        is_early = fault.startswith("kill a") and rng.random() < 0.5
        chains = follower.workers(generation, stepping=not is_early)
        time.sleep(rng.uniform(0, 0.4))
        generation, host = follower.generation + 1, f"h{rank + 1}"
        worker, fork_server, agent = chains[rank]
        is_double = rng.random() < 0.15 and not fault.startswith(("stop", "cut the"))
        tell(f"{done.total() + 1}: {fault}, {host}{', and kill the other worker' * is_double}")
        done.update([fault, *["kill the other worker too"] * is_double])
        if is_double:
            kill(chains[1 - rank][0])
        match fault:
            case "kill a worker" | "kill a fork server" | "kill an agent":
                kill({"worker": worker, "server": fork_server, "agent": agent}[fault.split()[-1]])
            case "freeze a worker":
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.suspend()
            case "cut a host off" | "crash a host":
                waits = follower.poll().counts["waiting"]
                lab.cut(host) if fault == "cut a host off" else lab.crash(host)
                wait_until(
                    lambda waits=waits: follower.poll().counts["waiting"] > waits, TIMEOUT_SECONDS
                )
                lab.mend(host) if fault == "cut a host off" else lab.boot(host)
            case "partition the hosts":
                waits = follower.poll().counts["waiting"]
                lab.part("h1", "h2")
                wait_until(
                    lambda waits=waits: follower.poll().counts["waiting"] > waits, TIMEOUT_SECONDS
                )
                lab.part("h1", "h2", "delete")
            case "kill the supervisor":
                kill(psutil.Process(follower.poll().last["supervisor"]["pid"]))
                kill(worker)
                time.sleep(4)  # `attach` gives up on supervisors that end within seconds
            case "stop and resume":
                assert run.dlctl("stop", "out", "--json").json["status"] == "stopped"
                assert watcher.wait(TIMEOUT_SECONDS) == 143
                resumed = run.dlctl("train", "--resume=out", "--no-memory-check", "--detach")
                assert resumed.code == 0, resumed
                watcher = watch(run)
            case _:
                generation = without_the_launcher(run, fault, rng)
    follower.workers(generation, stepping=True)
    run.end_mark.touch()
    assert watcher.wait(TIMEOUT_SECONDS) == 0, (run.project.parent / "attach.log").read_text()[
        -2000:
    ]
    run.assert_nothing_left()
    run.assert_each_event_recorded_once()
    result = run.dlctl("status", "out", "--json").json
    tell(json.dumps({"faults": done, "steps": result["steps"], "restarts": result["restarts"]}))

    settings = {"hooks": ["watchers.py:Receipts"], "training.steps": result["steps"]}
    settings |= {"checkpoint.every": 10**6}
    calm = LiveRun(lab, project, SETTINGS | model | settings, "calm")
    assert command.finish(calm.start(*calm.train, "--hosts=h1,h2"), 3600).code == 0
    for name in ("model.safetensors", "best.safetensors"):
        weights = (load_file(each.folder / name) for each in (run, calm))
        torch.testing.assert_close(*weights, rtol=0, atol=0)
    outputs, expected = ({p.name for p in (r.folder / "outputs").iterdir()} for r in (run, calm))
    assert expected - outputs == set()


def without_the_launcher(run, fault, rng):
    """Inject a fault while a host supervises. Return the generation that must follow."""
    lab, hosts = run.lab, RunOnHosts(run)
    supervisors = len(hosts.events("supervisor"))
    lab.cut("head")
    wait_until(lambda: len(hosts.events("supervisor")) > supervisors, TIMEOUT_SECONDS)
    hosts.wait_for_steps(hosts.generation, TIMEOUT_SECONDS)
    generation, worker = hosts.generation + 1, hosts.pid_of(f"worker:{rng.randrange(2)}")
    if "partition" in fault:
        lab.part("h1", "h2")
        time.sleep(rng.uniform(0, 6))
    with contextlib.suppress(psutil.NoSuchProcess):  # it may have saved and exited by now
        psutil.Process(worker).kill()
    if "partition" in fault:
        lab.part("h1", "h2", "delete")
    elif "supervisor" in fault:
        time.sleep(rng.uniform(0, 0.3))  # so that it dies in the middle of the restart
        kill(psutil.Process(hosts.events("supervisor")[-1]["pid"]))
    # Half of the time, the launcher comes back before the hosts have recovered.
    if rng.random() < 0.5:
        hosts.wait_for_steps(generation, TIMEOUT_SECONDS)
    lab.mend("head")
    wait_until(lambda: "on" not in hosts.events("supervisor")[-1], TIMEOUT_SECONDS)
    return generation


def watch(run):
    """Start `attach`, which replaces a supervisor that dies. A pipe would fill up."""
    with (run.project.parent / "attach.log").open("a") as log:
        return run.lab.start("attach", "out", cwd=run.project, output=log)


def kill(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
