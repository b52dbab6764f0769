"""Tests scripts that hang, and scripts that lose rank 0's host with its disk."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from dlctl.hosts.host import agent_name
from tests.support import ROOT, command, wait_until
from tests.support.command import events_of
from tests.support.namespaces import NetworkLab

pytestmark = pytest.mark.slow

HANGS = """import datetime, os, sys, time
import torch
import torch.distributed as dist

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=int(sys.argv[1])))
is_first_start = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
for step in range(10):
    if step == 3 and dist.get_rank() == 1 and is_first_start:
        {}
    dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""
# A callback keeps gloo's thread busy on rank 0 while the script ends, as a loaded machine may.
ENDS_BEFORE_GLOO = """import threading, time
import torch
import torch.distributed as dist

def keep_busy(_):
    began.set()
    until = time.monotonic() + 1
    while time.monotonic() < until:
        pass
    print("gloo has finished")

store, began = dist.FileStore("store", 2), threading.Event()
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(keep_busy)
    store.set("has_callback", "")
    began.wait()
else:
    store.get("has_callback")
    dist.all_reduce(torch.ones(1))
"""
TRAIN = ["train", "--hosts=h1,h2", "--run-dir=out", "--json"]
BLAME = "worker:1 on h2, at line 9 of a.py, is in its own code, and has kept worker:0 waiting in "


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with NetworkLab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests/support/scripts", tmp_path / "project")


def test_a_long_wait_is_explained_and_the_run_goes_on(lab, folder):
    (folder / "a.py").write_text(HANGS.format("time.sleep(20)"))
    outcome = lab.dlctl(*TRAIN, "a.py", "--", 600, cwd=folder)
    [warning] = outcome.json["warnings"]
    assert (outcome.code, warning.startswith(f"{BLAME}all_reduce for 15s")) == (0, True), outcome


def test_a_timeout_names_the_rank_that_never_arrived(lab, folder):
    (folder / "a.py").write_text(HANGS.format("time.sleep(10_000)"))
    error = lab.dlctl(*TRAIN, "a.py", "--", 10, cwd=folder).json["error"]
    assert error["message"].startswith(f"{BLAME}all_reduce until the timeout")
    assert (error["task"], error["host"]) == ("worker:1", "h2")
    assert error["traceback"].endswith('File "a.py", line 9, in <module>\n')


def test_a_hang_timeout_restarts_ranks_that_are_in_different_collectives(lab, folder):
    (folder / "a.py").write_text(HANGS.format("dist.recv(torch.ones(1), 0)"))
    flags = ["--set=recovery.hang_timeout=8s", "--max-restarts=1"]
    outcome = lab.dlctl(*TRAIN, "a.py", *flags, "--", 600, cwd=folder)
    assert (outcome.code, outcome.json["restarts"]) == (0, 1), outcome
    [fault] = events_of(folder / "out", "fault")
    assert re.search(r"a different collective: .*in recv", fault["error"]["message"])
    assert "in all_reduce" in fault["error"]["message"]


def test_a_rank_that_leaves_early_is_blamed(lab, folder):
    (folder / "a.py").write_text(HANGS.format("break"))
    error = lab.dlctl(*TRAIN, "a.py", "--", 600, cwd=folder).json["error"]
    assert error["message"].startswith("worker:1 on h2 exited with code 0 while its peers")


def test_a_script_that_ends_while_gloo_is_busy_succeeds(lab, folder):
    (folder / "a.py").write_text(ENDS_BEFORE_GLOO)
    outcome = lab.dlctl(*TRAIN, "a.py", "--hosts=h1", "--nproc-per-node=2", cwd=folder)
    assert outcome.code == 0, outcome
    assert "gloo has finished" in (folder / "out/logs/worker-0.log").read_text()


def copy_of(lab, host, folder):
    """Return the listing of the other host's copy of what `host` wrote in this run."""
    other = "h2" if host == "h1" else "h1"
    if not (runs := events_of(folder / "out", "run")):
        return ""
    agent = lab.servers[other].home / ".cache/dlctl/agents" / agent_name(runs[0]["launch"], other)
    listing = agent / f"copies/of-{host}/listing.json"
    return listing.read_text() if listing.exists() else ""


WAIT_FOR_COPIES = """
import os, sys, time

def wait_for_copies():
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
"""


def start_and_copy(lab, folder, code, writers, *flags):
    """Start a script, and let it pass `wait_for_copies()` once these hosts' outputs are copied."""
    (folder / "a.py").write_text(WAIT_FOR_COPIES + code)
    flags = ["--outputs=ck", "--set=recovery.host_timeout=2s", *flags]
    launcher = lab.start(*TRAIN, "a.py", *flags, "--", folder / "copied", cwd=folder)
    wait_until(lambda: all(copy_of(lab, host, folder) for host in writers))
    (folder / "copied").touch()
    return launcher


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("script", "checkpoint", "final"),
    [
        ("hf_trainer.py", "trainer_state.json", "final/model.safetensors"),
        ("lightning_module.py", "last.ckpt", "final.pt"),
    ],
)
def test_a_script_outlasts_rank_0s_host_and_its_disk(lab, folder, script, checkpoint, final):
    flags = [script, "--outputs=saved", "--max-restarts=1", "--set=recovery.host_timeout=3s"]
    calm = lab.dlctl(*TRAIN, *flags, "--run-dir=../calm", "--", "--steps=120", cwd=folder)
    assert (calm.code, calm.json["steps"]) == (0, 120), calm

    launcher = lab.start(*TRAIN, *flags, "--", "--steps=120", "--pause=0.3", cwd=folder)
    wait_until(lambda: checkpoint in copy_of(lab, "h1", folder), 150)
    lab.crash("h1")
    shutil.rmtree(lab.servers["h1"].home / ".cache")
    wait_until(lambda: events_of(folder / "out", "fault"), 30)
    lab.boot("h1")
    outcome = command.finish(launcher, 300)
    assert (outcome.code, outcome.json["restarts"]) == (0, 1), outcome
    assert "the outputs of h1 are taken from their last whole copy" in outcome.stderr
    log = (folder / "out/logs/worker-0.log").read_text()
    assert int(re.search(r"at step (\d+)", log.rpartition("resuming from")[2])[1]) >= 10
    assert outcome.json["metrics"]["train/loss"] == pytest.approx(
        calm.json["metrics"]["train/loss"]
    )
    load = load_file if final.endswith("safetensors") else torch.load
    runs = (folder / "out", folder.parent / "calm")
    torch.testing.assert_close(*(load(run / "outputs/saved" / final) for run in runs))


def test_a_half_written_checkpoint_is_not_resumed_from(lab, folder):
    code = (
        "import glob\n"
        "rank = os.environ['RANK']\n"
        "if os.environ['TORCHELASTIC_RESTART_COUNT'] != '0':\n"
        "    exit(print('found', *sorted(glob.glob('ck/*/*'))))\n"
        "for step, parts in [(1, ['model', 'optimizer']), (2, ['model'])]:\n"
        "    os.makedirs(f'ck/{step}')\n"
        "    for part in parts if rank == '0' else ['rng']:\n"
        "        open(f'ck/{step}/{part}', 'w').write(f'{step} {part}')\n"
        "    wait_for_copies()\n"
        "time.sleep(5); print('stuck'); time.sleep(200)"
    )
    launcher = start_and_copy(lab, folder, code, ["h1", "h2"])
    log = folder / "out/logs/worker-0.log"
    wait_until(lambda: log.exists() and "stuck" in log.read_text())
    lab.crash("h1")
    shutil.rmtree(lab.servers["h1"].home / ".cache")
    try:
        failed = command.finish(launcher)
    finally:
        lab.boot("h1")
    assert (failed.code, "h2 goes back to its last whole checkpoint" in failed.stderr) == (
        4,
        True,
    ), failed
    resumed = lab.dlctl("train", "--resume=out", cwd=folder)
    for rank in (0, 1):
        assert f"[worker:{rank}] found ck/1/model ck/1/optimizer ck/1/rng\n" in resumed.stdout


SHARDED = """
import glob, os, shutil, sys, time
rank = os.environ["RANK"]
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    files = sorted(filter(os.path.isfile, glob.glob("ck/**", recursive=True)))
    sys.exit(print("found", *(f"{name}={open(name).read()}" for name in files)))

def write(name, text):
    os.makedirs(os.path.dirname(name), exist_ok=True)
    open(name, "w").write(text)

for step in (10, 20):
    for folder in (f"ck/step-{step}", "ck/last"):
        write(f"{folder}/__{rank}_0.distcp", str(step))
    shutil.rmtree(f"ck/step-{step - 10}", ignore_errors=True)
    if rank == "0":
        write("ck/latest", f"step-{step}")
    wait_for_copies()
print("saved")
time.sleep(200)
"""
TORN = """
import os, sys, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    sys.exit(print("found", open("ck").read()))
if os.environ["RANK"] == "0":
    open("ck", "w").write("the whole checkpoint")
    wait_for_copies()
    (file := open("ck", "w", buffering=1)).write("half\\n")
    print("saved")
time.sleep(200)
"""
SLOW_EXIT = """
import signal, time
signal.signal(signal.SIGTERM, lambda *_: (file.close(), time.sleep(4), exit(1)))
"""
AT_STEP_10 = " ".join(
    [
        *(f"ck/last/__{rank}_0.distcp=10" for rank in (0, 1)),
        "ck/latest=step-10",
        *(f"ck/step-10/__{rank}_0.distcp=10" for rank in (0, 1)),
    ]
)


@pytest.mark.parametrize(
    ("code", "host", "loses_disk", "found"),
    [
        (SHARDED, "h1", True, AT_STEP_10),
        (SHARDED, "h2", True, AT_STEP_10),
        (TORN, "h1", False, "the whole checkpoint"),
        (TORN, "h2", True, "the whole checkpoint"),
        (SLOW_EXIT + TORN, "h2", True, "the whole checkpoint"),
    ],
    ids=["shards on h1", "shards on h2", "torn by a reboot", "torn by SIGTERM", "a slow exit"],
)
def test_all_hosts_go_back_to_the_same_whole_checkpoint(lab, folder, code, host, loses_disk, found):
    writers = ["h1", "h2"] if code == SHARDED else ["h1"]
    launcher = start_and_copy(lab, folder, code, writers, "--max-restarts=1")
    log = folder / "out/logs/worker-0.log"
    wait_until(lambda: log.exists() and "saved" in log.read_text())
    lab.crash(host)
    if loses_disk:
        shutil.rmtree(lab.servers[host].home / ".cache")
    try:
        wait_until(lambda: events_of(folder / "out", "fault"), 30)
    finally:
        lab.boot(host)
    outcome = command.finish(launcher)
    for rank in (0, 1):
        assert f"[worker:{rank}] found {found}\n" in outcome.stderr, outcome
