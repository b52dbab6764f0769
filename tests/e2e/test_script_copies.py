"""Tests a host that is lost just as a script's outputs are being fetched from it."""

import contextlib
import shutil

import psutil
import pytest

import dlctl
from dlctl.hosts.agent_client import AgentClient, LinkDownError
from dlctl.hosts.host import Host
from dlctl.launch.jobs import output_merger
from dlctl.protocol.script_rpc import FindCopy, ListOutputs, OpenWorkdir, ReplaceOutputs
from tests.support.lab import Lab

pytestmark = pytest.mark.slow

# Both ranks save step 1, and then step 2. Its arguments say what they wait for, and how they end.
SCRIPT = """
import glob, os, sys, time
rank, (lab, copies, ending) = os.environ["RANK"], sys.argv[1:]
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    sys.exit(print(*sorted(glob.glob("ck/*/*"))))

def save(step):
    path = f"ck/{step}/part-{rank}"
    os.makedirs(os.path.dirname(path), exist_ok=True)
    file = open(path, "wb", buffering=0)
    file.write(f"{step} of {rank}".encode())
    open(f"{lab}/saved-{step}-{rank}", "w")
    wait_for(2, f"saved-{step}-*")
    return file

def wait_for(count, pattern):
    while len(glob.glob(f"{lab}/{pattern}")) < count:
        time.sleep(0.05)

save(1).close()
wait_for(int(copies), "*/home/.cache/dlctl/agents/*/copies/of-*/listing.json")
file = save(2)  # It stays open, so it is not copied however slow the machine is.
if (ending, rank) == ("fails in a save", "0"):
    file.close()
    wait_for(1, "h1/home/.cache/dlctl/agents/*/copies/own/*/ck/2/part-0")
    os.mkdir("ck/3")
    open("ck/3/part-0", "w")
    sys.exit(1)
if ending != "succeeds":
    sys.exit(1) if (ending, rank) == ("fails", "1") else time.sleep(200)
"""
STEP_1 = ["ck/1/part-0", "ck/1/part-1"]
BOTH_STEPS = [*STEP_1, "ck/2/part-0", "ck/2/part-1"]


@pytest.fixture
def lab(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/a.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path / "project")
    with Lab(tmp_path / "lab") as lab:
        monkeypatch.setenv("HOME", str(lab.home))
        yield lab


def train(lab, copies=2, ending="fails", **options):
    run, args = lab.folder.parent / "out", [str(lab.folder), str(copies), ending]
    return dlctl.train("a.py", hosts="h1,h2", outputs="ck", run_dir=run, args=args, **options)


def fetched(tmp_path):
    outputs = tmp_path / "out/outputs"
    return sorted(str(each.relative_to(outputs)) for each in outputs.glob("ck/*/*"))


def found_at_restart(tmp_path, rank):
    return (tmp_path / f"out/logs/worker-{rank}.log").read_text().split()


def lose_with_its_disk(lab, host):
    server = lab.servers[host]
    server.stop()
    for process in lab.processes():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("HOME") == str(server.home):
                process.kill()
    shutil.rmtree(server.home / ".cache", ignore_errors=True)


def replace_disk(lab, host):
    lose_with_its_disk(lab, host)
    lab.servers[host].start()


def before_each_call(monkeypatch, action):
    call = AgentClient.call

    def act_and_call(client, request):
        action(client.host, type(request))
        return call(client, request)

    monkeypatch.setattr(AgentClient, "call", act_and_call)


class Outage:
    """This makes a host unreachable from its first listing, until the call `ends_at`.

    That is a host and a kind of call. If it is the same host, the call fails too.
    """

    def __init__(self, monkeypatch, host, ends_at):
        self._host, self._ends_at = host, ends_at
        self.has_begun = self.has_ended = False
        is_reachable = Host.is_reachable.fget
        patched = property(lambda each: is_reachable(each) and not self._is_away(each.name))
        monkeypatch.setattr(Host, "is_reachable", patched)
        before_each_call(monkeypatch, self._on_call)

    def _is_away(self, host):
        return host == self._host and self.has_begun and not self.has_ended

    def _on_call(self, host, kind):
        if (host, kind, self.has_begun) == (self._host, ListOutputs, False):
            self.has_begun = True
            raise LinkDownError(f"lost the connection to {host}", host=host)
        if (host, kind) == self._ends_at and self._is_away(self._host):
            self.has_ended = True
            if host == self._host:
                raise LinkDownError(f"lost the connection to {host}", host=host)


@pytest.mark.parametrize("moment", ["listing", "download"])
def test_the_last_fetch_takes_the_copy_of_a_host_that_it_loses(lab, tmp_path, monkeypatch, moment):
    real_download = output_merger.download

    def on_call(host, kind):
        if (moment, host, kind) == ("listing", "h1", ListOutputs):
            lose_with_its_disk(lab, "h1")

    def download(client, remote, destination):
        if (moment, client.host) == ("download", "h1"):
            lose_with_its_disk(lab, "h1")
        real_download(client, remote, destination)

    before_each_call(monkeypatch, on_call)
    monkeypatch.setattr(output_merger, "download", download)
    with pytest.raises(dlctl.TrainingError, match="worker:1"):
        train(lab)
    assert fetched(tmp_path) == STEP_1
    assert (tmp_path / "out/outputs/ck/1/part-0").read_text() == "1 of 0"


def test_a_host_that_returns_during_the_last_fetch_gives_all_its_outputs(
    lab, tmp_path, monkeypatch
):
    in_one_folder = SCRIPT.replace("ck/{step}/part-{rank}", "ck/model/part-{rank}-step-{step}")
    (tmp_path / "project/a.py").write_text(in_one_folder)
    outage = Outage(monkeypatch, "h2", ends_at=("h1", FindCopy))
    assert (train(lab, ending="succeeds").status, outage.has_ended) == ("succeeded", True)
    assert fetched(tmp_path) == [f"ck/model/part-{r}-step-{s}" for r in (0, 1) for s in (1, 2)]


@pytest.mark.parametrize("copies", [2, 0])
@pytest.mark.parametrize("host", ["h1", "h2"])
def test_a_host_that_is_away_for_one_try_of_a_restart_loses_nothing(
    lab, tmp_path, monkeypatch, host, copies
):
    outage = Outage(monkeypatch, host, ends_at=(host, OpenWorkdir))
    assert (train(lab, copies, max_restarts=1).restarts, outage.has_ended) == (1, True)
    assert found_at_restart(tmp_path, 0) == found_at_restart(tmp_path, 1) == BOTH_STEPS


def test_a_host_that_returns_after_its_peer_has_gone_back_goes_back_too(lab, tmp_path, monkeypatch):
    outage = Outage(monkeypatch, "h1", ends_at=("h1", ReplaceOutputs))
    assert (train(lab, max_restarts=1).restarts, outage.has_ended) == (1, True)
    assert found_at_restart(tmp_path, 0) == found_at_restart(tmp_path, 1) == STEP_1


def test_a_peer_that_died_in_a_save_catches_up_with_a_host_that_returns(lab, tmp_path, monkeypatch):
    outage = Outage(monkeypatch, "h2", ends_at=("h2", OpenWorkdir))
    result = train(lab, ending="fails in a save", max_restarts=1)
    assert (result.restarts, outage.has_ended) == (1, True)
    assert found_at_restart(tmp_path, 0) == found_at_restart(tmp_path, 1) == BOTH_STEPS


def test_a_host_that_returns_with_an_empty_disk_still_counts_as_lost(lab, tmp_path, monkeypatch):
    tried = set()

    def on_call(host, kind):
        if (host, kind) == ("h2", ListOutputs) and kind not in tried:
            tried.add(kind)
            replace_disk(lab, "h2")
        # This ends the try of the restart in which h2 makes a new working directory.
        if (host, kind) == ("h1", OpenWorkdir) and tried == {ListOutputs}:
            tried.add(kind)
            raise LinkDownError("lost the connection to h1", host="h1")

    before_each_call(monkeypatch, on_call)
    assert (train(lab, max_restarts=1).restarts, len(tried)) == (1, 2)
    assert found_at_restart(tmp_path, 0) == found_at_restart(tmp_path, 1) == STEP_1


def test_a_host_that_returns_after_its_peer_has_lost_its_disk_goes_back(lab, tmp_path, monkeypatch):
    outage, replaced = Outage(monkeypatch, "h2", ends_at=("h2", OpenWorkdir)), []

    def on_call(host, kind):
        if (host, kind) == ("h2", OpenWorkdir) and outage.has_begun and not replaced:
            replaced.append("h1")
            replace_disk(lab, "h1")

    before_each_call(monkeypatch, on_call)
    assert (train(lab, max_restarts=1).restarts, replaced) == (1, ["h1"])
    assert found_at_restart(tmp_path, 0) == found_at_restart(tmp_path, 1) == STEP_1
