"""Tests a host that is lost just as a script's outputs are being fetched from it."""

import contextlib
import shutil

import psutil
import pytest

import dlctl
from dlctl.hosts.agent_client import AgentClient, LinkDownError
from dlctl.hosts.host import Host
from dlctl.launch.jobs import output_merger
from dlctl.protocol.script_rpc import ListOutputs, OpenWorkdir
from tests.support.command import events_of
from tests.support.lab import Lab

pytestmark = pytest.mark.slow

# Both ranks save step 1. Once that is copied, they save step 2, and rank 1 fails.
SCRIPT = """
import glob, os, sys, time
rank = os.environ["RANK"]
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    sys.exit(print(*sorted(glob.glob("ck/*/*"))))

def save(step):
    os.makedirs(f"ck/{step}")
    open(f"ck/{step}/part-{rank}", "w").write(f"{step} of {rank}")

def wait_for_two(pattern):
    while len(glob.glob(f"{sys.argv[1]}/{pattern}")) < 2:
        time.sleep(0.05)

save(1)
wait_for_two("*/home/.cache/dlctl/agents/*/copies/of-*/listing.json")
save(2)
open(f"{sys.argv[1]}/saved-{rank}", "w")
wait_for_two("saved-*")
sys.exit(1) if rank == "1" else time.sleep(200)
"""
STEP_1 = ["ck/1/part-0", "ck/1/part-1"]
# A busy machine may copy step 2 too, before the script is ended.
WHOLE_CHECKPOINTS = STEP_1, [*STEP_1, "ck/2/part-0", "ck/2/part-1"]


@pytest.fixture
def lab(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/a.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path / "project")
    with Lab(tmp_path / "lab") as lab:
        monkeypatch.setenv("HOME", str(lab.home))
        yield lab


def train(lab, **options):
    run, args = lab.folder.parent / "out", [str(lab.folder)]
    return dlctl.train("a.py", hosts="h1,h2", outputs="ck", run_dir=run, args=args, **options)


def lose_with_its_disk(lab, host):
    server = lab.servers[host]
    server.stop()
    for process in lab.processes():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("HOME") == str(server.home):
                process.kill()
    shutil.rmtree(server.home / ".cache", ignore_errors=True)


@pytest.mark.parametrize("moment", ["listing", "download"])
def test_the_last_fetch_takes_the_copy_of_a_host_that_it_loses(lab, tmp_path, monkeypatch, moment):
    real_call, real_download = AgentClient.call, output_merger.download

    def call(client, request):
        if (moment, client.host, type(request)) == ("listing", "h1", ListOutputs):
            lose_with_its_disk(lab, "h1")
        return real_call(client, request)

    def download(client, remote, destination):
        if (moment, client.host) == ("download", "h1"):
            lose_with_its_disk(lab, "h1")
        real_download(client, remote, destination)

    monkeypatch.setattr(AgentClient, "call", call)
    monkeypatch.setattr(output_merger, "download", download)
    with pytest.raises(dlctl.TrainingError, match="worker:1"):
        train(lab)
    outputs = tmp_path / "out/outputs"
    found = sorted(str(each.relative_to(outputs)) for each in outputs.glob("ck/*/*"))
    assert found in WHOLE_CHECKPOINTS
    assert (outputs / "ck/1/part-0").read_text() == "1 of 0"


def test_a_host_that_is_away_for_one_try_of_a_restart_tears_nothing(lab, tmp_path, monkeypatch):
    real_call, is_reachable, refused = AgentClient.call, Host.is_reachable.fget, []

    def is_away(host):
        return host == "h1" and events_of(tmp_path / "out", "fault") and not refused

    def call(client, request):
        if isinstance(request, OpenWorkdir) and is_away(client.host):
            refused.append(request)
            raise LinkDownError("lost the connection to h1", host="h1")
        return real_call(client, request)

    def reachable(host):
        is_copying = events_of(tmp_path / "out", "phase")[-1]["phase"].startswith("copying")
        return is_reachable(host) and not (is_copying and is_away(host.name))

    monkeypatch.setattr(AgentClient, "call", call)
    monkeypatch.setattr(Host, "is_reachable", property(reachable))
    assert (train(lab, max_restarts=1).restarts, len(refused)) == (1, 1)
    first, second = ((tmp_path / f"out/logs/worker-{n}.log").read_text().split() for n in (0, 1))
    assert first == second and first in WHOLE_CHECKPOINTS
