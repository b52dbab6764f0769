"""Tests `track` against a real MLflow server on loopback, and against wandb offline."""

import contextlib
import json
import socket
import sys
import urllib.parse
import urllib.request

import psutil
import pytest

from tests.support import command, wait_until
from tests.support.command import events_of
from tests.support.sshd import free_port

pytestmark = pytest.mark.slow

TRAIN = ["train", "--json", "--no-memory-check"]
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


@contextlib.contextmanager
def mlflow_server(folder, port):
    arguments = ["server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    variables = {**QUIET, "PATH": "/usr/bin:/bin", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (folder / "server.log").open("w") as log:
        server = psutil.Popen(
            [sys.executable, "-m", "mlflow", *arguments],
            cwd=folder,
            env=variables,
            stdout=log,
            stderr=log,
        )

    def ask(path, **fields):
        is_search = path.endswith("search")
        query = "" if is_search else f"?{urllib.parse.urlencode(fields)}"
        url = f"http://127.0.0.1:{port}/api/2.0/mlflow/{path}{query}"
        data = json.dumps(fields).encode() if is_search else None
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        with contextlib.suppress(OSError), urllib.request.urlopen(request) as reply:
            return json.load(reply)
        return None

    try:
        wait_until(lambda: ask("experiments/get", experiment_id=0), 120, "MLflow to start")
        yield ask
    finally:
        for process in [*server.children(recursive=True), server]:
            process.kill()
        server.wait()


def losses(folder):
    return [(event["step"], event["loss"]) for event in events_of(folder, "progress")]


def test_mlflow_gets_one_run_across_an_outage_a_restart_and_a_resume(project, tmp_path):
    env = QUIET | {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{(port := free_port())}"}
    flags = ["run.yaml", "--run-dir=out", "--set=track=[mlflow]", "--set=tags=[first try]"]
    fault = {"do": "die", "rank": 0, "step": 5, "mark": str(tmp_path / "mark")}
    flags += [
        f"--set=hooks=[{json.dumps({'factory': 'watchers.py:At', 'args': fault})}]",
        "--max-restarts=1",
    ]
    first = command.dlctl(*TRAIN, *flags, "--env=TOKEN=hunter22", cwd=project, env=env)
    assert (first.code, first.json["restarts"]) == (0, 1), first
    assert "mlflow lacks some of this run" in first.json["warnings"][-1]

    with mlflow_server(tmp_path, port) as ask:

        def runs(status="FINISHED"):
            found = ask("runs/search", experiment_ids=["0"]).get("runs", [])
            return [run for run in found if run["info"]["status"] == status] and found

        wait_until(runs, 60, "the sender to catch up")
        longer = ["--resume=out", "--set=training.epochs=3"]
        second = command.dlctl(*TRAIN, *longer, cwd=project, env=env)
        assert (second.code, second.json["warnings"]) == (0, []), second
        [run] = runs()
        params, tags = ({e["key"]: e["value"] for e in run["data"][k]} for k in ("params", "tags"))
        assert (params["training.epochs"], tags["resumed.training.epochs"]) == ("2", "3")
        assert "first try" in tags and "hunter22" not in json.dumps(run)
        history = ask(
            "metrics/get-history", run_id=run["info"]["run_id"], metric_key="loss", max_results=999
        )
        sent = sorted((each["step"], each["value"]) for each in history["metrics"])
        assert sent == sorted(losses(project / "out"))


def test_a_tracker_that_never_answers_does_not_hold_training_up(project):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = QUIET | {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        flags = ["run.yaml", "--run-dir=out", "--set=track=mlflow"]
        outcome = command.dlctl(*TRAIN, *flags, cwd=project, env=env)
        for process in psutil.process_iter(["cmdline"]):
            if str(project / "out") in (process.info["cmdline"] or ()):
                process.kill()
    assert (outcome.code, "it is slow" in outcome.json["warnings"][-1]) == (0, True), outcome


def test_wandb_gets_one_run_across_a_resume(project):
    from wandb.proto.wandb_internal_pb2 import Record

    env = QUIET | {"WANDB_MODE": "offline", "HOME": str(project.parent)}
    first = ["run.yaml", "--run-dir=out", "--set=track=[wandb]", "--set=tags=[a]"]
    for flags in first, ["--resume=out", "--set=training.epochs=3"]:
        outcome = command.dlctl(*TRAIN, *flags, cwd=project, env=env)
        assert (outcome.code, outcome.json["warnings"]) == (0, []), outcome
    files = sorted((project / "out/wandb").glob("offline-run-*/*.wandb"))
    assert (len(files), len({each.name for each in files})) == (2, 1)
    records = [Record.FromString(data) for each in files for data in log_records(each.read_bytes())]

    def as_dict(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    rows = [as_dict(each.history.item) for each in records if each.HasField("history")]
    assert [(row["step"], row["loss"]) for row in rows if "loss" in row] == losses(project / "out")
    configs = [as_dict(each.config.update) for each in records if each.HasField("config")]
    assert [each["training.epochs"] for each in configs if "training.epochs" in each] == [2, 3]


def log_records(data):
    """Yield the records of a small file in LevelDB's log format, after wandb's 7-byte header."""
    position, pieces = 7, []
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
        length, kind = (
            int.from_bytes(data[position + 4 : position + 6], "little"),
            data[position + 6],
        )
        pieces.append(data[position + 7 : (position := position + 7 + length)])
        if kind in (1, 4):  # a whole record, or its last piece
            yield b"".join(pieces)
            pieces = []
