"""Tests scripts that need no torch: their arguments, variables, outputs and exits."""

import hashlib
import json
import signal

import pytest

import dlctl
from dlctl.hosts.agent_client import AgentClient
from dlctl.protocol.script_rpc import ListOutputs
from tests.support import command, wait_until
from tests.support.command import events_of

HOSTILE = ["$(touch owned)", "a 'b' \"c\"", "--json", "--", "-x", "<b>é</b>", "", "\x1b[2J"]
EMPTY_FILE = ["file", 0o644, 0, hashlib.sha256().hexdigest()]
CAUGHT = """
import sys, traceback
try:
    import apex
except ImportError:
    traceback.print_exc()
sys.exit("a line of the log\\n" * 50 + "loss is NaN")
"""
WAITING = """
import os, signal, sys, time
def leave(*_):
    open("last.txt", "w").write("saved")
    sys.exit(0)
signal.signal(signal.SIGTERM, leave)
print("pid", os.getpid())
time.sleep(200)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "my prøject").mkdir()
    monkeypatch.chdir(tmp_path / "my prøject")
    return tmp_path / "my prøject"


def train(folder, code, **options):
    (folder / "a.py").write_text(code)
    return dlctl.train("a.py", run_dir="out", **options)


def pid_in(log):
    return int(wait_until(lambda: log.exists() and log.read_text()).split()[1])


def test_text_stays_text_and_secrets_stay_secret(lab, folder):
    name, secret = "-$(touch owned) <b>'é.py", "hunter2hunter2"
    (folder / name).write_text(
        "import json, os, subprocess, sys\n"
        "print('it is', os.environ['SECRET'])\n"
        "listed = subprocess.check_output(['ps', 'axww'], text=True)\n"
        "seen = [sys.argv[1:], os.environ['TEXT'], os.environ['SECRET'] in listed, os.listdir()]\n"
        "json.dump(seen, open('-out put', 'w'))\n"
        "raise ValueError(sys.argv[6] + os.environ['SECRET'])"
    )
    flags = ["--hosts=h1", "--run-dir=out", "--env=SECRET", f"--env=TEXT={HOSTILE[0]}"]
    outcome = lab.dlctl(
        "train",
        *flags,
        "--outputs=-out put",
        "--",
        name,
        *HOSTILE,
        cwd=folder,
        env={"SECRET": secret},
    )
    assert (outcome.code, "ValueError: <b>é</b>***" in outcome.stderr) == (1, True), outcome
    seen = json.loads((folder / "out/outputs/-out put").read_text())
    assert seen == [HOSTILE, HOSTILE[0], False, [name]]
    assert (folder / "out/logs/worker-0.log").read_text().startswith("it is ***\n")
    assert "<b>" not in (folder / "out/report.html").read_text()
    stored = [path.read_text() for path in (folder / "out").rglob("*") if path.is_file()]
    assert not any(secret in text for text in [*stored, outcome.stdout, outcome.stderr])
    assert not list(lab.folder.rglob("owned"))


def test_with_no_outputs_named_all_new_files_are_fetched(folder):
    (folder / "old.txt").write_text("old")
    code = "import os; os.makedirs('a/b', exist_ok=True); open(f'a/b/{os.environ[\"RANK\"]}', 'w')"
    result = train(folder, code, nproc_per_node=2)
    assert sorted(p.name for p in (result.run_dir / "outputs").rglob("*")) == ["0", "1", "a", "b"]
    assert (result.status, result.warnings) == ("succeeded", [])
    (folder / "a.py").write_text("import os; open('seen', 'w').write(str(len(os.listdir('a/b'))))")
    dlctl.train(resume="out", update_code=True)
    assert (folder / "out/outputs/seen").read_text() == "2"


def test_links_and_deletions_among_the_outputs_reach_every_host(lab, folder):
    (folder / "a.py").write_text(
        "import os, shutil, time\n"
        "start = int(os.environ['TORCHELASTIC_RESTART_COUNT'])\n"
        "target = start and os.path.relpath(os.readlink('ck/latest'))\n"
        "start and print('saw', open('ck/latest/n').read(), target)\n"
        "if os.environ['RANK'] == '1': exit(print('done'))\n"
        "os.makedirs(f'ck/{start}'); open(f'ck/{start}/n', 'w').write(str(start))\n"
        "start and (os.remove('ck/latest'), shutil.rmtree('ck/0'))\n"
        "os.symlink(os.path.abspath(f'ck/{start}'), 'ck/latest'); exit(not start)"
    )
    flags = ["--hosts=h1,h2", "--outputs=ck", "--max-restarts=1", "--run-dir=out"]
    outcome = lab.dlctl("train", "a.py", *flags, cwd=folder)
    assert (outcome.code, "[worker:1] saw 0 ck/0" in outcome.stdout) == (0, True), outcome
    assert (folder / "out/outputs/ck/latest/n").read_text() == "1"
    assert not (folder / "out/outputs/ck/0/n").exists()


def test_a_misspelt_outputs_path_loses_nothing(lab, folder):
    (folder / "a.py").write_text("open('model.pt', 'a').write('weights'); open('log', 'w')")
    flags = ["--hosts=h1", "--outputs=log", "--outputs=modle.pt", "--run-dir=out"]
    assert lab.dlctl("train", "a.py", *flags, cwd=folder).code == 0
    outcome = lab.dlctl("train", "--resume=out", cwd=folder)
    assert "the script wrote nothing at modle.pt" in outcome.stdout
    place = outcome.stdout.partition("stays in ~/")[2].split()[0]
    assert (lab.servers["h1"].home / place / "model.pt").read_text() == "weights" * 2
    cleaned = lab.dlctl("clean", "--hosts=h1", cwd=folder)
    assert (cleaned.code, lab.agent_folders()) == (0, [])
    assert cleaned.stdout.splitlines()[-1].startswith("  dlctl ps --hosts h1  #")


def test_a_terminal_gets_the_status_and_the_next_command_below_logs_and_stacks(lab, folder):
    def last_lines(*arguments):
        terminal = lab.in_terminal(*arguments, cwd=folder)
        assert terminal.finish() == 0, terminal.screen
        lines = (line.partition("  #")[0].strip() for line in terminal.screen.splitlines())
        return [line for line in lines if line][-4:]

    (folder / "a.py").write_text(
        "import os, sys, time\nprint('ready')\n"
        "while not os.path.exists(sys.argv[1]): time.sleep(0.1)"
    )
    flags = ["--hosts=h1", "--run-dir=out", "--", folder / "end"]
    launcher = lab.start("train", "a.py", *flags, cwd=folder)
    try:
        log = folder / "out/logs/worker-0.log"
        wait_until(lambda: log.exists() and "ready" in log.read_text())
        status, *rest = last_lines("logs", "out")
        assert status.startswith("out  running")
        assert rest == ["next:", "dlctl logs out --follow", "dlctl status out"]
        assert last_lines("stacks", "out")[1:] == ["next:", "dlctl logs out", "dlctl stop out"]
    finally:
        (folder / "end").touch()
        command.finish(launcher)
    ended = ["[worker:0] ready", "out  succeeded", "next:", "dlctl status out"]
    assert last_lines("logs", "out", "--follow") == ended
    assert lab.dlctl("logs", "out", cwd=folder).stdout == "[worker:0] ready\n"


@pytest.mark.parametrize(
    "lie",
    [
        {"entries": {"../../owned": EMPTY_FILE}},
        {"entries": {"up": ["link", 0o777, 0, "../.."], "up/owned": EMPTY_FILE}},
        {"entries": {"owned": ["file", 0o644, 0, "../../a.py"]}},
        {"removed": ["../../a.py"]},
    ],
)
def test_a_file_from_a_host_cannot_land_outside_the_run_folder(folder, monkeypatch, lie):
    call = AgentClient.call

    def lying(self, request, *arguments, **keywords):
        reply = call(self, request, *arguments, **keywords)
        return reply | lie if isinstance(request, ListOutputs) else reply

    monkeypatch.setattr(AgentClient, "call", lying)
    with pytest.raises(dlctl.HostError, match="name that is refused"):
        train(folder, "open('b', 'w')")
    assert not list(folder.parent.rglob("owned"))


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (
            "import sys; sys.exit('no data')",
            "failed in a.py: exit code 1\n  its last output: no data",
        ),
        ("import os; os.kill(os.getpid(), 11)", "was killed by SIGSEGV"),
        ("import os; os.kill(os.getpid(), 19)", "is frozen"),
        ("def (", "SyntaxError"),
        (CAUGHT, "exit code 1\n  its last output: loss is NaN"),
        ("open('data/x')", "data was not shipped: .gitignore ignores it"),
    ],
)
def test_the_error_says_how_a_script_ended(folder, code, words):
    (folder / "data").mkdir()
    (folder / ".gitignore").write_text("data/\n*.py")
    with pytest.raises(dlctl.TrainingError) as caught:
        train(folder, code, overrides={"recovery.host_timeout": 1})
    assert words in str(caught.value)


def test_restarts_are_counted_and_each_has_a_new_store(folder):
    code = "import os; print(*map(os.getenv, ['TORCHELASTIC_RESTART_COUNT', 'MASTER_PORT'])); 1 / 0"
    with pytest.raises(dlctl.TrainingError, match="2 restarts did not help"):
        train(folder, code, max_restarts=2)
    lines = (folder / "out/logs/worker-0.log").read_text().splitlines()
    counts, ports = zip(*(line.split() for line in lines if line[0].isdigit()), strict=True)
    assert (counts, len(set(ports)) > 1) == (("0", "1", "2"), True)


def test_a_detached_script_is_stopped_with_sigterm_and_its_files_are_fetched(lab, folder):
    (folder / "a.py").write_text(WAITING)
    started = lab.dlctl("train", "a.py", "--hosts=h1,h2", "--run-dir=out", "--detach", cwd=folder)
    assert started.code == 0, started
    for task in (0, 1):
        pid_in(folder / f"out/logs/worker-{task}.log")
    assert "worker:1  h2    cpu     running" in lab.dlctl("status", "out", cwd=folder).stdout
    assert lab.dlctl("stop", "out", "--json", cwd=folder).json["status"] == "stopped"
    assert (folder / "out/outputs/last.txt").read_text() == "saved"
    wait_until(lambda: not lab.processes(), 10)
    assert lab.agent_folders() == []


def test_what_a_script_saved_outlasts_a_killed_launcher(lab, folder):
    (folder / "a.py").write_text(f"import os\nif os.path.exists('last.txt'): exit()\n{WAITING}")
    flags = ["--hosts=h1,h2", "--run-dir=out", "--outputs=last.txt"]
    launcher = lab.start("train", "a.py", *flags, cwd=folder)
    pid_in(folder / "out/logs/worker-0.log")
    launcher.send_signal(signal.SIGKILL)
    command.finish(launcher)
    wait_until(lambda: not lab.processes(), 15)
    assert lab.dlctl("train", "--resume=out", cwd=folder).code == 0
    assert events_of(folder / "out", "host")[-1]["shipped_bytes"] == 0
    assert lab.agent_folders() == []


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("b.py", {}, "did you mean a.py?"),
        ("../outside.py", {}, "not below the current folder"),
        ("a b", {"module": True}, "not a module's name"),
        ("a.py", {"nproc_per_node": 0}, "--nproc-per-node: .* not a count of processes"),
        ("a.py", {"nproc_per_node": 1, "hosts": "a,a"}, "gives a 1 task, and the cluster 2"),
        ("a.py", {"nproc_per_node": 2, "overrides": ["recovery.min_workers=3"]}, "2 workers"),
        ("a.py", {"outputs": "/tmp/out"}, "--outputs: .* not inside the project"),
        ("a.py", {"overrides": ["training.epochs=2"]}, "training is not a setting"),
        ("a.py", {"env": ["MASTER_PORT=1"]}, "MASTER_PORT would have no effect"),
        ("a.py", {"budget": "1GiB", "memory_check": False}, "--budget needs the memory check"),
        ("a.py", {"budget": "1GiB", "no_python": True}, "cannot be traced"),
        ("a", {"module": True, "no_python": True}, "a module needs Python"),
        ("a.py", {"overrides": ["recovery.hang_timeout=9s", "script.watch=false"]}, "no effect"),
        ("a.py", {"overrides": ["environment.max_project_size=1KB"]}, r"files:\s+2.0 KiB  big"),
        ("run.yaml", {"outputs": "saved"}, "is for a script, not a run file"),
    ],
)
def test_bad_usage(folder, name, options, words):
    for path in ("a.py", "../outside.py", "run.yaml"):
        (folder / path).touch()
    (folder / "big").write_bytes(bytes(2048))
    with pytest.raises(dlctl.SpecError, match=words):
        dlctl.train(name, dry_run=True, **options)


def test_one_task_for_each_gpu(folder, tmp_path):
    """Only the probe sees the fake GPUs: the script gets its variables, and uses no GPU."""
    (fake := tmp_path / "fake/torch").mkdir(parents=True)
    (fake / "__init__.py").touch()
    (fake / "version.py").write_text("__version__ = '2.13.0'\ncuda = '13.0'")
    listing = "".join(f"{n}, GPU-test-{n}, 9\n" for n in range(3))
    (smi := fake.parent / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'")
    smi.chmod(0o755)
    variables = [f"PYTHONPATH={fake.parent}", f"PATH={fake.parent}:/usr/bin:/bin"]
    code = "import os; print(*map(os.getenv, ['LOCAL_RANK', 'WORLD_SIZE', 'CUDA_VISIBLE_DEVICES']))"
    two = {"cluster.defaults.devices": ["cuda:2", "cuda:0"]}
    train(folder, code, nproc_per_node="gpu", env=variables, overrides=two)
    assert (folder / "out/logs/worker-1.log").read_text() == "1 2 2,0\n"
    assert dlctl.train("a.py", nproc_per_node="gpu", env=variables).status == "succeeded"
    assert next(folder.glob("runs/*/logs/worker-2.log")).read_text() == "2 3 None\n"
    with pytest.raises(dlctl.HostError, match="localhost has no usable GPU"):
        dlctl.train("a.py", nproc_per_node="gpu", env=["CUDA_VISIBLE_DEVICES="])
