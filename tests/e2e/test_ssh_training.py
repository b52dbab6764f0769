"""`dlctl train` over real SSH, on two hosts that have separate home folders."""

import json
import signal
import socket
import venv

import pytest
from safetensors.torch import load_file

from dlctl.hosts.sync.file_selection import FileSelection
from dlctl.hosts.sync.missing_file_hints import missing_file_hints
from dlctl.spec.run.config import RunConfig
from tests.support import command, wait_until
from tests.support.command import events_of
from tests.support.lab import Lab
from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, train_plainly
from tests.support.sshd import free_port, make_key

TRAIN = ["train", "run.yaml", "--json", "--run-dir", "out"]
ON_BOTH = [*TRAIN, "--hosts", "h1,h2", "--no-memory-check"]


def assert_nothing_left(lab):
    wait_until(lambda: not lab.processes(), 10, "the hosts' processes to end")
    assert lab.agent_folders() == []


def test_two_hosts_train_the_same_weights_as_one_process(lab, project):
    port = free_port()
    (project / "cluster.yaml").write_text(
        f"jobs: {{worker: ['h1:{port}', h2]}}\nhosts: {{h2: {{variables: {{MY_HOST: two}}}}}}"
    )
    (project / ".env").write_text("KEY=1")
    outcome = lab.dlctl(
        *TRAIN,
        *("--cluster", "cluster.yaml", "--set", "hooks=[watchers.py:Diary]"),
        *("--env", "SECRET", "--env", "MY_TEXT=$(echo 'a') b"),
        cwd=project,
        env={"SECRET": "hunter2hunter2"},
    )
    assert outcome.code == 0, outcome
    out, result = project / "out", outcome.json
    assert_same_weights(
        load_file(out / "model.safetensors"), train_plainly(nets.mlp, sets.points(), 8)
    )
    assert result | {"metrics": sorted(result["metrics"]), "advice": []} == {
        "status": "succeeded",
        "run_dir": str(out),
        "steps": 10,
        "examples": 74,
        "restarts": 0,
        "metrics": ["answer", "loss"],
        "error": None,
        "warnings": [],
        "advice": [],
        "best": None,
        "tags": [],
    }
    assert_nothing_left(lab)

    notes = json.loads((out / "outputs/diary-1.json").read_text())
    home = str(lab.servers["h2"].home)
    assert notes["folder"].startswith(home)
    assert notes["dlctl"].startswith(home)
    assert notes["environment"]["DLCTL_DATA_DIR"].startswith(home)
    assert (notes["environment"]["MY_HOST"], notes["environment"]["MY_TEXT"]) == (
        "two",
        "$(echo 'a') b",
    )
    assert notes["lengths"] == {"SECRET": 14}
    assert set(notes["files"]) - {"__pycache__"} == {path.name for path in (out / "code").iterdir()}
    assert not {".env", "out"} & set(notes["files"])
    assert not any(b"hunter2" in path.read_bytes() for path in out.rglob("*") if path.is_file())

    [generation] = events_of(out, "generation")
    assert generation["tasks"][0]["address"] == f"127.0.0.1:{port}"
    assert generation["tasks"][0]["predicted_bytes"] > 0
    stored = RunConfig.from_yaml((out / "run.yaml").read_text())
    assert [tensor.shape for tensor in stored.example] == [[5], []]
    assert "[worker:1] farewell from rank 1" in outcome.stderr
    assert "\x1b" not in outcome.stderr

    again = lab.dlctl(*TRAIN, "--hosts", "h1,h2", cwd=project)
    assert (again.code, "already holds a run" in again.stderr) == (2, True)


def test_an_exception_has_one_root_cause(lab, project):
    hook = "hooks=[{factory: watchers.py:At, args: {do: fail}}]"
    outcome = lab.dlctl(*ON_BOTH, "--set", hook, "--set=checkpoint.every=1", cwd=project)
    error = outcome.json["error"]
    assert "dlctl train --resume out" in outcome.stderr and "add --update-code" in outcome.stderr
    assert (outcome.code, outcome.json["status"]) == (1, "failed")
    assert (error["task"], error["host"]) == ("worker:1", "h2")
    assert error["traceback"].splitlines()[1].startswith('  File "watchers.py", line ')
    assert error["traceback"].endswith("ValueError: the kettle is empty\n")
    assert outcome.stderr.count("Traceback") == outcome.stderr.count("error:") == 1
    assert "by peer" not in outcome.stderr
    assert error["traceback"] in (project / "out/logs/worker-1.log").read_text()
    assert events_of(project / "out")[-1]["status"] == "failed"
    stored = RunConfig.from_yaml((project / "out/run.yaml").read_text())
    assert [tensor.dtype for tensor in stored.example] == ["float32", "int64"]
    assert_nothing_left(lab)


def test_a_file_that_was_not_shipped_is_named_in_the_error(lab, project):
    (project / "private").mkdir()
    (project / "private/count.txt").write_text("9")
    (project / ".gitignore").write_text("private/\nsets.py\n")
    changes = ["--set", "data.train=sets.py:from_file", "--no-memory-check"]
    outcome = lab.dlctl(*TRAIN, "--hosts", "h1", *changes, cwd=project)
    assert outcome.code == 1
    assert "private was not shipped: .gitignore ignores it" in outcome.stderr


def test_a_package_that_a_host_lacks_gets_the_setting_that_installs_it():
    [hint] = missing_file_hints("ModuleNotFoundError: No module named 'sklearn'", FileSelection())
    assert "environment.requirements" in hint


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_no_process_outlives_the_launcher(lab, project, number, code):
    hook = "hooks=[{factory: watchers.py:At, args: {do: linger, step: 3}}]"
    launcher = lab.start(*ON_BOTH, "--set", hook, "--set=checkpoint.every=2", cwd=project)
    log = project / "out/logs/worker-1.log"
    wait_until(lambda: log.exists() and "lingering" in log.read_text())
    assert len(lab.processes()) >= 10  # the launcher, a daemon, and 4 processes on each host
    launcher.send_signal(number)
    wait_until(lambda: not lab.processes(), 10, "the hosts' processes to end")
    outcome = command.finish(launcher)
    assert outcome.code == code
    if number != signal.SIGKILL:
        assert outcome.json["status"] == events_of(project / "out")[-1]["status"] == "stopped"
        assert "dlctl train --resume out" in outcome.stderr
    else:
        assert lab.dlctl("status", "out", "--json", cwd=project).json["status"] == "stopped"
        assert lab.dlctl("attach", "out", cwd=project).code == 130
        stopped = lab.dlctl("stop", "out", "--json", cwd=project).json
        assert (stopped["status"], stopped["steps"], stopped["restarts"]) == ("stopped", 2, 0)
        changes = ["--set", "hooks=[]", "--no-memory-check"]
        resumed = lab.dlctl("train", "--resume", "out", *changes, cwd=project)
        assert (resumed.code, "going on from step 2 with 2" in resumed.stdout) == (0, True)
    assert_nothing_left(lab)


def test_ctrl_c_before_training_leaves_nothing(lab, project):
    launcher = lab.start(*TRAIN, "--hosts", "h1,h2", "--set", "training.seed=99", cwd=project)
    wait_until(lambda: len(lab.agent_folders()) == 2)
    launcher.send_signal(signal.SIGINT)
    outcome = command.finish(launcher)
    assert (outcome.code, outcome.json["status"]) == (130, "stopped")
    assert not (project / "out").exists()
    assert_nothing_left(lab)


def test_a_wrong_spec_and_a_dry_run_connect_to_nothing(lab, project):
    logins = lab.servers["h1"].logins
    wrong = lab.dlctl(*ON_BOTH, "--set", "model=nets.py:mpl", cwd=project)
    assert (wrong.code, "did you mean mlp?" in wrong.stderr) == (2, True)
    planned = lab.dlctl(*ON_BOTH, "--dry-run", "--set", "training.epochs=5", cwd=project)
    assert (planned.code, planned.json["status"]) == (0, "planned")
    assert planned.json["config"]["training"]["epochs"] == 5
    assert planned.json["config"]["cluster"]["jobs"] == {"worker": {"0": "h1", "1": "h2"}}
    assert lab.servers["h1"].logins == logins
    assert not (project / "out").exists()


def test_no_task_starts_unless_all_fit(lab, project):
    small = "cluster.hosts.h2.memory=100MiB"
    outcome = lab.dlctl(*TRAIN, "--hosts", "h1,h2", "--set", small, cwd=project)
    assert outcome.code == 3, outcome
    assert (outcome.json["error"]["host"], outcome.json["steps"]) == ("h2", 0)
    assert not (project / "out").exists()
    assert_nothing_left(lab)


def test_all_bad_hosts_are_named_at_once(tmp_path, project):
    with (
        Lab(tmp_path / "lab", hosts=["good", "busy", "bare", "locked", "empty"]) as lab,
        socket.create_server(("127.0.0.1", 0)) as mute,
    ):
        lab.add_host("unknown", known=False)
        lab.trust(lab.add_host("changed", known=False).known_as, make_key(tmp_path / "old"))
        lab.servers["locked"].authorized_keys.write_text(make_key(tmp_path / "other"))
        lab.add_alias("down", "127.0.0.1", free_port())
        lab.add_alias("mute", "127.0.0.1", port := mute.getsockname()[1])
        venv.create(tmp_path / "venv")
        causes = {
            "busy": f"port {port} for worker:1 is in use",
            "bare": "there is no Python at /no/python",
            "locked": "refused the keys",
            "empty": "lacks torch",
            "unknown": "host key is unknown",
            "changed": "host key has changed",
            "down": "refused the connection",
            "mute": "no SSH answer",
        }
        hosts = ",".join(["good", *causes]).replace("busy", f"busy:{port}")
        outcome = lab.dlctl(
            *(*TRAIN, "--hosts", hosts, "--no-memory-check"),
            *("--set", "cluster.hosts.bare.python=/no/python", "--set=environment.install=false"),
            *("--set", f"cluster.hosts.empty.python={tmp_path}/venv/bin/python"),
            cwd=project,
        )
        assert outcome.code == 4
        blocks = dict(each.split(": ", 1) for each in outcome.stderr.split("error: ")[1:])
        assert blocks.keys() == causes.keys()
        for host, cause in causes.items():
            assert cause in blocks[host]
            assert blocks[host].splitlines()[1].startswith("  "), "each has a remedy"
        assert not (project / "out").exists()
        assert_nothing_left(lab)
