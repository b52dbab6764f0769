"""After a restart or a resume, a script finds its outputs and working directory as it left them."""

import json
import os
import shutil
import subprocess

import pytest

import dlctl
from dlctl.hosts.agent_client import AgentClient
from dlctl.launch.jobs import output_merger
from dlctl.protocol.script_rpc import ReplaceOutputs
from tests.support import command, wait_until

REPORTS_WHAT_IT_FINDS = """
import glob, json, os, shutil, sys

def report(when):
    found = {}
    for path in ["ck", *glob.glob("ck/**", recursive=True)[1:]]:
        if os.path.realpath(os.path.dirname(path)) == os.path.abspath(os.path.dirname(path)):
            s = os.lstat(path)
            if os.path.islink(path):
                content = os.readlink(path).replace(os.getcwd(), "CWD")
            else:
                content = os.path.isfile(path) and [open(path).read(), s.st_nlink]
            found[path] = [s.st_mode, s.st_mtime_ns, content]
    newest = max(glob.glob("ck/step-*"), key=os.path.getmtime, default=None)
    line = json.dumps({"when": when, "cwd": os.getcwd(), "newest": newest, "found": found})
    sys.stdout.write(line + "\\n")  # SIGTERM could come between the two writes of `print`

report("start")
if os.environ["TORCHELASTIC_RESTART_COUNT"] + os.environ["RANK"] == "00":
    for step in (250, 500, 750, 1000):
        open(f"ck/step-{step}", "w").write("the same weights")
        os.utime(f"ck/step-{step}", ns=(0, 1_700_000_000_000_000_001 + step))
    os.remove("ck/deleted")
    os.remove("ck/becomes-folder"); os.makedirs("ck/becomes-folder/empty")
    shutil.rmtree("ck/becomes-link"); os.symlink("becomes-folder", "ck/becomes-link")
    os.link("ck/step-1000", "ck/last")
    os.symlink("step-750", "ck/relative")
    os.symlink(os.path.abspath("ck/step-500"), "ck/absolute")
    os.symlink("nowhere", "ck/dangling")
    os.symlink("/nowhere/outside", "ck/outward")
    os.chmod("ck/step-250", 0o400); os.chmod("ck/becomes-folder", 0o550)
    report("left")
    sys.exit(1)
"""
# Like Lightning's ModelCheckpoint, this script ignores a state that was saved under another path.
KEEPS_THE_BEST = """
import json, os, sys
folder = os.path.realpath("ck")
os.makedirs(folder, exist_ok=True)
state = json.load(open("ck/last")) if os.path.exists("ck/last") else {"epoch": -1}
if state.get("folder") != folder:
    state |= {"folder": folder, "score": 99, "best": None}
for epoch in range(state["epoch"] + 1, int(sys.argv[1])):
    if (score := [5, 1, 7, 8, 9, 9][epoch]) < state["score"]:
        state["best"] and os.remove(state["best"])
        state |= {"score": score, "best": f"{folder}/epoch-{epoch}"}
        open(state["best"], "w")
    json.dump(state | {"epoch": epoch}, open("ck/last", "w"))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def reports(run, rank):
    return list(map(json.loads, (run / f"logs/worker-{rank}.log").read_text().splitlines()))


def work_folders(lab):
    return list(lab.folder.glob("*/home/.cache/dlctl/work/*"))


def test_every_host_finds_the_outputs_as_they_were_left(lab, folder):
    (folder / "a.py").write_text(REPORTS_WHAT_IT_FINDS)
    (folder / "ck/becomes-link").mkdir(parents=True)
    for name in ("untouched", "deleted", "becomes-folder", "becomes-link/file"):
        (folder / "ck" / name).write_text("shipped")
    flags = ["--hosts=h1,h2", "--outputs=ck", "--max-restarts=1", "--run-dir=../run"]
    first = lab.dlctl("train", "a.py", *flags, cwd=folder)
    assert (first.code, "the link ck/outward leads out" in first.stdout) == (0, True), first
    run, plain_copy = folder.parent / "run", folder.parent / "plain-copy"
    assert (run / "outputs/ck/last").samefile(run / "outputs/ck/step-1000")
    assert (run / "outputs/ck/absolute").samefile(run / "outputs/ck/step-500")
    assert not os.path.lexists(run / "outputs/ck/outward")
    subprocess.check_call(["cp", "-R", run, plain_copy])  # which loses times and hard links
    resumed = lab.dlctl("train", f"--resume={plain_copy}", "--run-dir=../last", cwd=folder)
    assert resumed.code == 0, resumed

    _, left, *_ = reports(folder.parent / "last", 0)
    assert left["found"]["ck/last"][2] == ["the same weights", 2]
    for rank in (0, 1):
        seen = reports(folder.parent / "last", rank)
        assert [each["found"] for each in seen[-2:]] == [left["found"]] * 2
        assert [each["newest"] for each in seen[-2:]] == ["ck/step-1000"] * 2
        assert len({each["cwd"] for each in seen}) == 1
    assert (lab.agent_folders(), work_folders(lab)) == ([], [])


def test_a_checkpoint_that_holds_absolute_paths_resumes(folder):
    (folder / "a.py").write_text(KEEPS_THE_BEST)
    dlctl.train("a.py", args=["2"], outputs="ck", run_dir="run")
    (folder / "run/events.jsonl").write_bytes(b"")  # even that does not change the path
    dlctl.train(resume="run", args=["4"])
    assert sorted(os.listdir("run/outputs/ck")) == ["epoch-1", "last"]
    assert json.loads((folder / "run/outputs/ck/last").read_text())["epoch"] == 3


def test_two_copies_of_a_run_can_run_at_once(lab, folder, tmp_path):
    (folder / "a.py").write_text(
        "import os, sys, time\n"
        "open('notes', 'a').write(sys.argv[1]); print(os.getcwd())\n"
        "while sys.argv[1] == 'b' and not os.path.exists(sys.argv[2]): time.sleep(0.05)"
    )
    flags = ["--hosts=h1", "--outputs=notes", "--run-dir=run"]
    assert lab.dlctl("train", "a.py", *flags, "--", "a", cwd=folder).code == 0
    shutil.copytree(folder / "run", folder / "copy")
    waiting = lab.start("train", "--resume=run", "--", "b", tmp_path / "end", cwd=folder)
    wait_until(lambda: (folder / "run/logs/worker-0.log").read_text().count("\n") == 2)
    other = lab.dlctl("train", "--resume=copy", "--", "c", cwd=folder)
    (tmp_path / "end").touch()
    assert (command.finish(waiting).code, other.code) == (0, 0), other
    assert "a copy of this run is using its working directory on h1" in other.stdout
    assert [(folder / run / "outputs/notes").read_text() for run in ("run", "copy")] == ["ab", "ac"]
    assert (lab.agent_folders(), work_folders(lab)) == ([], [])


def test_a_host_keeps_outputs_that_cannot_be_fetched(folder, monkeypatch):
    (folder / "a.py").write_text(
        "import os\n"
        "os.makedirs('ck/empty', exist_ok=True); print(sorted(os.listdir('ck')))\n"
        "for name in 'ab': open(f'ck/{name}', 'a').write(name)"
    )
    dlctl.train("a.py", outputs="ck", run_dir="run")
    download = output_merger.download

    def fails_at_b(connection, remote, destination):
        if remote.path.endswith("/b"):
            raise OSError(28, "No space left on device")
        download(connection, remote, destination)

    def contents():
        return [(folder / "run/outputs/ck" / name).read_text() for name in "ab"]

    with monkeypatch.context() as patch, pytest.raises(dlctl.DlctlError, match="No space left"):
        patch.setattr(output_merger, "download", fails_at_b)
        dlctl.train(resume="run")
    assert contents() == ["a", "b"]
    dlctl.train(resume="run")
    assert contents() == ["aaa", "bbb"]


def test_a_restart_that_loses_its_link_while_copying_copies_again(folder, monkeypatch):
    (folder / "a.py").write_text(
        "import os\nopen('n', 'a').write('x')\n"
        "exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    )
    real_call, failures = AgentClient.call, []

    def loses_the_first_reply(self, call):
        reply = real_call(self, call)
        if isinstance(call, ReplaceOutputs) and not failures:
            failures.append(call.method)
            raise dlctl.HostError("lost the connection", host=self.host)
        return reply

    monkeypatch.setattr(AgentClient, "call", loses_the_first_reply)
    dlctl.train("a.py", outputs="n", run_dir="run", max_restarts=1)
    assert (failures, (folder / "run/outputs/n").read_text()) == (["replace_outputs"], "xx")
