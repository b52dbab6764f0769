"""Tests scripts that use torch.distributed.

They run in network namespaces, because their store listens on every address.
"""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT, command, wait_until
from tests.support.command import events_of
from tests.support.namespaces import NetworkLab

pytestmark = pytest.mark.slow

TRAIN = ["train", "ddp.py", "--hosts=h1,h2", "--run-dir=out", "--outputs=saved", "--json"]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with NetworkLab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests/support/scripts", tmp_path / "project")


@pytest.fixture(scope="module")
def under_torchrun(lab, tmp_path_factory):
    """Run the script under torchrun, with two ranks, and return the folder that it wrote."""
    folder = tmp_path_factory.mktemp("torchrun")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    # Without dlctl's watcher, gloo may abort in an orderly exit.
    script = ROOT / "tests/support/scripts/ddp.py"
    (folder / "ddp.py").write_text(f"{script.read_text()}os._exit(0)\n")
    arguments = [*lab.network.inside("head"), *torchrun, "--master-addr=127.0.0.1", "ddp.py"]
    subprocess.run(arguments, cwd=folder, check=True)
    return folder / "saved"


def assert_same_state(saved, other):
    (steps, weights), (other_steps, others) = (torch.load(f / "state.pt") for f in (saved, other))
    assert steps == other_steps == 6
    torch.testing.assert_close(weights, others, rtol=0, atol=0)


def test_a_script_gets_what_torchrun_gives_it(lab, folder, under_torchrun):
    outcome = lab.dlctl(*TRAIN, "--hosts=h1", "--nproc-per-node=2", cwd=folder)
    assert outcome.code == 0, outcome
    assert "a script is traced only with --budget" in outcome.stderr
    assert_same_state(folder / "out/outputs/saved", under_torchrun)
    ours, theirs = (
        json.loads((each / "rank-1.json").read_text())
        for each in (folder / "out/outputs/saved", under_torchrun)
    )
    assert "dlctl.watcher.watcher" in ours["dlctl"]
    prefixes = (
        "RANK",
        "LOCAL_",
        "GROUP_",
        "ROLE_",
        "WORLD_",
        "MASTER_",
        "TORCHE",
        "TORCH_",
        "OMP_",
    )
    wanted = {n: value for n, value in theirs["variables"].items() if n.startswith(prefixes)}
    wanted.pop("TORCHELASTIC_SIGNALS_TO_HANDLE", None)  # newer torchruns set it for themselves
    differing = ("MASTER_", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_", "TORCHELASTIC_USE_AGENT")
    assert wanted.keys() - ours["variables"].keys() == set()
    assert {
        n for n in wanted if wanted[n] != ours["variables"][n] and not n.startswith(differing)
    } == set()


def test_one_root_cause_then_all_ranks_go_on_from_rank_0s_file(lab, folder, under_torchrun):
    outcome = lab.dlctl(*TRAIN, "--", "--raise-at=2", cwd=folder)
    error = outcome.json["error"]
    assert (outcome.code, error["task"], error["host"]) == (1, "worker:1", "h2"), outcome
    assert error["traceback"].endswith("ValueError: the kettle is empty\n")
    assert (folder / "out/logs/worker-1.log").read_text().count("ValueError: the kettle") == 1

    resume = ["train", "--resume=out", "--max-restarts=1", "--json", "--", "--raise-at=4"]
    outcome = lab.dlctl(*resume, cwd=folder)
    assert (outcome.code, outcome.json["restarts"]) == (0, 1), outcome
    logged = (folder / "out/logs/worker-1.log").read_text().splitlines()
    assert [line[-1] for line in logged if line.startswith("from step")] == ["0", "2", "4"]
    assert_same_state(folder / "out/outputs/saved", under_torchrun)
    assert lab.agent_folders() == []


def test_a_lost_host_is_named_and_taken_back_with_its_files(lab, folder):
    flags = ["--max-restarts=1", "--set=recovery.host_timeout=2s"]
    launcher = lab.start(*TRAIN, *flags, "--", "--linger", cwd=folder)
    log = folder / "out/logs/worker-1.log"
    wait_until(lambda: log.exists() and "trained" in log.read_text())
    lab.crash("h1")
    [fault] = wait_until(lambda: events_of(folder / "out", "fault"), 20)
    lab.boot("h1")
    outcome = command.finish(launcher)
    assert fault["error"]["message"].startswith("h1 is lost")
    assert (outcome.code, "from step 6" in log.read_text()) == (0, True), outcome


def test_a_host_that_was_left_behind_does_not_set_a_resumed_run_back(lab, folder):
    (folder / "count.py").write_text(
        "import os, time\n"
        "start = os.environ['TORCHELASTIC_RESTART_COUNT']\n"
        "os.path.exists('n') and print('found', open('n').read())\n"
        "open('n', 'w').write(start); print('wrote'); time.sleep(99 * (start == '0'))"
    )
    flags = ["--outputs=n", "--max-restarts=1", "--set=recovery.min_workers=1", "--run-dir=out"]
    flags += ["--hosts=h1,h2", "--set=recovery.host_timeout=1s"]
    launcher, log = (
        lab.start("train", "count.py", *flags, cwd=folder),
        folder / "out/logs/worker-0.log",
    )
    wait_until(lambda: log.exists() and "wrote" in log.read_text())
    lab.crash("h1")
    assert "h1 is away, so the script goes on without" in command.finish(launcher).stdout
    lab.boot("h1")
    assert "[worker:0] found 1" in lab.dlctl("train", "--resume=out", cwd=folder).stdout


def test_a_tensorflow_cluster_file_and_a_server_from_the_environment(lab, folder):
    cluster = {"master": ["h1:2222"], "worker": ["h2:2222"], "ps": ["h2:2223"]}
    (folder / "tf.json").write_text(json.dumps({"cluster": cluster}))
    outcome = lab.dlctl("train", "-m", "jobs", "--cluster=tf.json", cwd=folder)
    assert outcome.code == 0, outcome
    assert f"chief:0 is one of 3 at tcp://{lab.addresses['h1']}:2222" in outcome.stdout
    assert f"ps:0 is one of 3 at tcp://{lab.addresses['h2']}:2223" in outcome.stdout


def test_cluster_check_measures_a_slow_link_and_names_a_firewall(lab, folder):
    check = ["cluster", "check", "--hosts=h1,h2", "--json"]
    lab.network.limit("h2", "100mbit")
    found = lab.dlctl(*check, cwd=folder).json
    assert [(link["from"], link["to"]) for link in found["links"]] == [("h1", "h2"), ("h2", "h1")]
    assert all(0 < link["bytes_per_second"] < 110e6 / 8 for link in found["links"])
    assert (found["strategy"]["kind"], found["error"]) == ("parameter-averaging", None)
    assert (found["hosts"]["h2"]["torch"], found["hosts"]["h2"]["address"]) == (
        torch.__version__,
        lab.addresses["h2"],
    )
    assert abs(found["hosts"]["h1"]["clock_offset_seconds"]) < 1

    lab.part("h1", "h2")
    launchers = [lab.start(*each, cwd=folder) for each in (check, TRAIN)]
    for outcome in map(command.finish, launchers):
        assert outcome.code == 4
        assert "h1: h2 cannot reach it; a firewall" in outcome.json["error"]["message"]
    lab.part("h1", "h2", "delete")
