"""Tests of a real agent on this machine, with tasks that need no torch."""

import logging
import os
import queue
import secrets
import stat
import threading
import time

import psutil
import pytest

from dlctl.agent.daemon import RECONNECT_SECONDS
from dlctl.agent.gpu_locks import GpuLocks
from dlctl.agent.spool import WINDOW_BYTES
from dlctl.backends.connector import Connector
from dlctl.errors import HostError
from dlctl.hosts.agent_client import AgentClient, CallFailed, ReplacedError
from dlctl.hosts.bootstrap import open_channel
from dlctl.hosts.sync.manifest import FileManifest, dlctl_manifest
from dlctl.hosts.sync.transfer import download, list_remote, upload
from dlctl.protocol import rpc
from dlctl.protocol.paths import agents_folder, cache_folder
from dlctl.spec.cluster.config import HostSettings
from tests.support import wait_until

pytestmark = pytest.mark.processes

JOBS = """
import os, subprocess, sys, threading, time

def count(context):
    context.emit({"type": "started", "pid": os.getpid()})
    for number in range(context.spec["to"]):
        context.emit({"type": "number", "number": number})
        time.sleep(0.002)

def print_and_exit(context):
    os.write(1, b"caf\\xc3")
    time.sleep(0.05)
    os.write(2, b"\\xa9\\n" + "€".encode() * 200_000 + b"\\nno newline")
    sys.exit(7)

def flood(context):
    context.emit({"type": "pulse", "still": 1000})
    for number in range(400):
        print(f"{number:<10000}")
        if number == 0:
            threading.Timer(0.5, context.emit, [{"type": "meanwhile"}]).start()
    context.emit({"type": "printed"})

def sleep(context):
    daemon = "import os, time; p = os.fork(); print(p) if p else (os.close(1), time.sleep(99))"
    output = subprocess.check_output([sys.executable, "-c", daemon], start_new_session=True)
    context.emit({"type": "started", "pids": [os.getpid(), int(output)], "parent": os.getppid()})
    time.sleep(99)
"""


class Session:
    """An agent with its fork server, and the test in the role of its supervisor."""

    def __init__(self, jobs):
        self.name = f"{secrets.token_hex(4)}-host"
        self.folder = agents_folder() / self.name
        self.events = queue.SimpleQueue()
        self.streams = []
        self.heartbeats = []
        self.when_handled = lambda acknowledge: acknowledge()
        self.attach(create=True)
        dlctl_manifest().ship_to_cache(self.client)
        variables = {"PYTHONPATH": str(jobs)}
        library = dlctl_manifest().digest
        self.client.call(rpc.StartForkServer(library=library, modules=[], variables=variables))

    def dial(self, create=False):
        self.streams.append(
            open_channel(Connector(), "localhost", HostSettings(), self.name, create=create)
        )
        return self.streams[-1]

    def attach(self, create=False, epoch=0):
        def on_message(message):
            if isinstance(message, dict) and message["type"] != "pulses":
                self.events.put(message)
            elif isinstance(message, dict):
                self.heartbeats = message["pulses"]

        def when_handled(acknowledge):
            self.when_handled(acknowledge)

        lease = {"term": epoch, "supervisor": "test", "detached": False, "patience": 600}
        self.client = AgentClient(
            "localhost", self.dial(create), self.dial, lease, {}, on_message, when_handled
        )

    def start(self, job, generation=0, **spec):
        task = {"task": "t:0", "generation": generation, "variables": {}}
        self.client.call(rpc.StartTask(**task, entry=f"jobs:{job}", spec=spec))

    def until(self, type):
        events = [self.events.get(timeout=30)]
        while events[-1]["type"] != type:
            events.append(self.events.get(timeout=30))
        return events

    def end(self, keep=False):
        self.client.shut_down(keep)
        self.client.close(time.monotonic() + 10)


@pytest.fixture
def agent(tmp_path):
    (tmp_path / "jobs.py").write_text(JOBS)
    session = Session(tmp_path)
    yield session
    session.end()


def all_gone(pids):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(runs, pids))


def test_output_is_complete_and_comes_before_the_exit(agent):
    agent.start("print_and_exit")
    *output, end = agent.until("exit")
    assert "".join(event["text"] for event in output) == f"café\n{'€' * 200_000}\nno newline"
    assert max(len(event["text"]) for event in output) < 50_000
    assert (end["task"], end["generation"], end["code"]) == ("t:0", 0, 7)


def test_a_task_waits_for_a_slow_launcher_which_still_gets_heartbeats(agent):
    held, spool = [], agent.folder / "spool.jsonl"
    agent.when_handled = held.append
    agent.start("flood")
    wait_until(lambda: b"meanwhile" in spool.read_bytes())
    wait_until(
        lambda: agent.heartbeats and agent.heartbeats[0].get("still", 1000) < 1000
    )  # not hung
    assert agent.client.call(rpc.ReadClock()) > 0
    assert spool.stat().st_size < 2 * WINDOW_BYTES
    agent.when_handled = lambda acknowledge: acknowledge()
    held[-1]()
    text = "".join(event.get("text", "") for event in agent.until("exit"))
    assert text.split() == list(map(str, range(400)))


def test_a_task_does_not_wait_for_a_launcher_that_is_away(agent):
    agent.when_handled = lambda acknowledge: None
    agent.start("flood")
    agent.client.detach()
    agent.client.close()
    wait_until(lambda: b"printed" in (agent.folder / "spool.jsonl").read_bytes())
    held, agent.events = [], queue.SimpleQueue()
    agent.when_handled = held.append
    agent.attach(epoch=1)
    wait_until(lambda: held and agent.client.call(rpc.ReadClock()))
    assert (agent.client.has_backlog, len(held)) == (True, 1)


def test_a_new_channel_catches_up_with_nothing_lost_or_doubled(agent):
    assert stat.S_IMODE(agent.folder.stat().st_mode) == 0o700
    agent.start("count", to=300)
    events = agent.until("number")
    agent.streams[0].close()
    events += agent.until("exit")
    assert len(agent.streams) == 2
    assert [event["number"] for event in events[1:-1]] == list(range(300))


@pytest.mark.parametrize("how", ["shut down", "channel closed", "agent killed"])
def test_nothing_outlives_the_agent(agent, how):
    agent.start("sleep")
    started = agent.until("started")[-1]
    agent_process = psutil.Process(started["parent"]).parent()
    pids = [*started["pids"], started["parent"], agent_process.pid]
    assert not all_gone(pids[1:2])
    {"shut down": agent.end, "channel closed": agent.client.close}.get(how, agent_process.kill)()
    wait_until(lambda: all_gone(pids), 10)
    assert agent.folder.exists() == (how == "agent killed")


def test_a_killed_fork_server_is_reported(agent):
    agent.start("sleep")
    started = agent.until("started")[-1]
    os.kill(started["pids"][1], 9)
    os.kill(started["parent"], 9)
    assert "forked it was killed" in agent.until("exit")[-1]["reason"]
    wait_until(lambda: all_gone(started["pids"]), 10)


def test_only_changed_files_are_shipped_and_a_damaged_cache_is_repaired(agent, tmp_path):
    contents = {"big.bin": os.urandom(3_000_000), "a b/ü.txt": b"text", "empty": b"", "run": b"#!"}
    (tmp_path / "a b").mkdir()
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "run").chmod(0o755)

    def ship(destination):
        sent = FileManifest(tmp_path, contents).ship(agent.client, destination)
        there = agent.folder / destination
        assert {name: (there / name).read_bytes() for name in contents} == contents
        assert os.access(there / "run", os.X_OK)
        return sent

    assert ship("first") > 3_000_000
    assert ship("second") == 0
    contents["empty"] = b"no longer"
    (tmp_path / "empty").write_bytes(contents["empty"])
    assert 0 < ship("third") < 1000
    stored = list_remote(agent.client, "first")["big.bin"].digest
    (cache_folder() / "files" / stored).write_bytes(b"damaged")
    assert ship("fourth") == 3_000_000


def test_files_travel_both_ways_and_stay_inside_the_folder(agent, tmp_path):
    content = os.urandom(5_500_000)
    upload(agent.client, "out/file", [content[:10], content[10:]])
    download(agent.client, list_remote(agent.client, "out")["file"], tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == content
    with pytest.raises(CallFailed, match="not a path inside"):
        upload(agent.client, "../escaped", [b"x"])


@pytest.mark.parametrize("keep", [True, False])
def test_what_was_not_fetched_is_kept_until_it_is_cleaned(agent, tmp_path, keep):
    upload(agent.client, "checkpoints/a/b", [b"weights"])
    agent.end(keep)
    assert [path.name for path in agent.folder.glob("*")] == ["checkpoints"] * keep
    running, cleaner = Session(tmp_path), Session(tmp_path)
    assert not cleaner.client.call(rpc.InheritFiles(agents=[running.name], seconds=0))
    assert cleaner.client.call(rpc.InheritFiles(agents=[agent.name], seconds=0))
    assert (cleaner.folder / "checkpoints/a/b").exists() == keep
    assert cleaner.client.call(rpc.CleanHost(spared=[agent.name]))["running"] >= 1
    assert (agent.folder.exists(), running.folder.exists()) == (keep, True)
    running.client.close()
    cleaner.client.call(rpc.StopAgents(agents=[running.name]))
    cleaner.client.call(rpc.CleanHost(spared=[]))
    assert not running.folder.exists() and not agent.folder.exists()
    cleaner.end()


def test_calls_fail_while_a_host_is_silent(agent):
    agent.start("sleep")
    agent_process = psutil.Process(agent.until("started")[-1]["parent"]).parent()
    agent.client.silence_seconds = 0.5
    agent_process.suspend()
    try:
        with pytest.raises(HostError, match="localhost has been silent"):
            agent.client.call(rpc.ReadClock())
    finally:
        agent_process.resume()
    wait_until(lambda: not agent.client.error)
    assert agent.client.call(rpc.ReadClock()) > 0


def test_an_older_supervisor_or_generation_is_refused(agent):
    agent.start("sleep", generation=2)
    sleeping = agent.until("started")[-1]["pids"][:1]
    with pytest.raises(CallFailed, match="generation 1 is over"):
        agent.start("print_and_exit", generation=1)
    older = agent.client
    agent.attach(epoch=1)
    wait_until(lambda: isinstance(older.error, ReplacedError))
    agent.client.call(rpc.KillTasks(up_to=1))
    assert not all_gone(sleeping)
    agent.start("print_and_exit", generation=3)
    assert all_gone(sleeping)


def test_the_agents_log_reaches_the_launcher_without_secrets(agent, caplog):
    caplog.set_level(logging.DEBUG, "dlctl.agent")
    secret = {"variables": {"TOKEN": "hf_SECRET"}, "secret_names": ["TOKEN"]}
    agent.client.call(rpc.ProbeHost(libraries=[], logs_in=False, **secret))
    agent.client.call(rpc.RemoveFolder(folder="hf_SECRET"))
    agent.start("print_and_exit")
    wait_until(lambda: "localhost: t:0 of generation 0 ended: exit code 7" in caplog.text)
    assert "localhost: removing ***" in caplog.text
    assert "hf_SECRET" not in caplog.text


def test_a_gpu_is_claimed_by_one_run_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("dlctl.agent.gpu_locks._FOLDER", tmp_path)
    first, second = GpuLocks(), GpuLocks()
    assert not second.is_held_elsewhere("GPU-a")
    assert [first.acquire("GPU-a"), first.acquire("GPU-a"), second.acquire("GPU-a")] == [
        True,
        True,
        False,
    ]
    assert [first.is_held_elsewhere("GPU-a"), second.is_held_elsewhere("GPU-a")] == [False, True]
    assert second.acquire("GPU-b")
    second.release("GPU-a")
    assert second.is_held_elsewhere("GPU-a")
    first.release("GPU-a")
    assert second.acquire("GPU-a")


def test_a_new_agent_waits_for_a_launcher_that_is_slow_to_say_hello():
    name = f"{secrets.token_hex(4)}-host"
    stream = open_channel(Connector(), "localhost", HostSettings(), name, create=True)
    time.sleep(RECONNECT_SECONDS + 1)
    lease = {"term": 0, "supervisor": "test", "detached": False, "patience": 600}
    client = AgentClient("localhost", stream, lambda: stream, lease, {}, lambda message: None)
    assert client.call(rpc.ReadClock()) > 0
    client.shut_down()
    client.close(time.monotonic() + 10)


def test_an_agent_that_exits_as_asked_is_not_dialled_again(agent, caplog):
    caplog.set_level(logging.INFO, "dlctl.hosts")
    channel, keep_alive_threads = agent.client._channel, queue.SimpleQueue()
    send = channel.send

    def shut_down_during_a_heartbeat(frame, blob=b""):
        if "beat" not in frame:
            return send(frame, blob)
        agent.client.shut_down()
        channel.ended.wait()
        return keep_alive_threads.put(threading.current_thread())

    channel.send = shut_down_during_a_heartbeat
    keep_alive_threads.get(timeout=30).join()
    assert ("reconnecting" in caplog.text, len(agent.streams)) == (False, 1)
