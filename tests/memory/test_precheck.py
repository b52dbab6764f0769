"""The gate with its real tracing process."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from dlctl.agent.probe.hardware import cores
from dlctl.errors import DlctlError, DoesNotFitError, HostError
from dlctl.memory.accounting import task_budgets
from dlctl.memory.estimate_cache import EstimateCache
from dlctl.memory.messages import EstimateRequest
from dlctl.memory.precheck import MemoryCheck
from dlctl.spec.load.run_file import load_run_file
from dlctl.spec.placement.api import place_offline
from dlctl.spec.placement.tasks import Resources, place_run_file
from tests.support import wait_until

GIB = 1 << 30
MODEL = """
import json, os, time
import torch

def build():
    print("a user's words")
    time.sleep(float(os.environ.get("NAP", 0)))
    with open("sizes.json") as file:
        return torch.nn.Linear(4, json.load(file)["width"] + len(os.environ.get("EXTRA", "")))

def data():
    return [(torch.zeros(4), 0)] * 8
"""


@pytest.fixture
def run_file(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "sizes.json").write_text('{"width": 3}')
    (tmp_path / "run.yaml").write_text("model: model.py:build\ndata: {train: model.py:data}\n")
    return tmp_path / "run.yaml"


def tracing_processes(parent=None):
    children = psutil.Process(parent).children()
    return [each for each in children if "dlctl.memory.analysis.entry" in " ".join(each.cmdline())]


def judge(run_file, require_fit=False, on_host=None, **options):
    run = load_run_file(run_file, **options)
    return MemoryCheck(run, require_fit=require_fit).run(place_offline(run.config), on_host)


def would_trace(run_file, **options):
    """Goes by ids, as a child that has just started may show no command line yet."""
    before = set(psutil.Process().children())
    gate = MemoryCheck(load_run_file(run_file, **options), require_fit=False)
    started = set(psutil.Process().children()) - before
    gate.close()
    assert not any(each.is_running() for each in started)
    return bool(started)


def test_a_verdict_is_kept_until_something_that_it_came_from_changes(run_file, monkeypatch, capfd):
    monkeypatch.setenv("TOKEN", "a-secret-value")
    verdict = judge(run_file, env=["TOKEN"])
    assert (verdict.report.parameters, verdict.report.fits) == (15, True)
    assert verdict.config.to_data()["example"][0] == {"shape": [4], "dtype": "float32"}
    assert capfd.readouterr() == ("", "")
    stored = list((run_file.parent / os.environ["XDG_CACHE_HOME"]).glob("dlctl/memory/*"))
    assert stored and not any("a-secret-value" in path.read_text() for path in stored)

    with monkeypatch.context() as patch:
        patch.setattr("dlctl.memory.client.subprocess", None)
        again = judge(run_file, env=["TOKEN"], overrides=["training.epochs=9"])
        assert again.report.by_type == verdict.report.by_type
        with pytest.raises(DoesNotFitError, match="--require-fit: no memory budget for far"):
            judge(
                run_file,
                True,
                env=["TOKEN"],
                hosts="far",
                overrides=[f"training.threads={cores()}"],
            )

    assert would_trace(run_file, env=["TOKEN"], overrides=["training.batch_size=2"])
    for name in ("TOKEN", "EXTRA"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "other")
            assert would_trace(run_file, env=["TOKEN"])
    for path in (run_file.with_name("sizes.json"), run_file.with_name("model.py")):
        before = path.read_text()
        path.write_text(before.replace("3", "4").replace("(4,", "(5,"))
        assert would_trace(run_file, env=["TOKEN"])
        path.write_text(before)
    assert not would_trace(run_file, env=["TOKEN"])


@pytest.mark.parametrize(("edited", "kept"), [(False, True), (True, False)])
def test_an_estimate_is_not_kept_if_a_file_was_edited_during_the_trace(run_file, edited, kept):
    run, sizes = load_run_file(run_file), run_file.with_name("sizes.json")
    store = EstimateCache(run, "training", {})
    if edited:
        os.utime(sizes, (time.time(), time.time()))
    question = EstimateRequest(config="", device="cpu", threads=1, seats=[])
    store.save(question, {"dependencies": {"paths": [str(sizes)], "variables": []}})
    assert EstimateCache(run, "training", {}).has_entry == kept


def test_a_crash_of_the_tracing_process_is_a_warning(run_file):
    run_file.with_name("torch.py").write_text("import os; os.abort()")
    verdict = judge(run_file, env=[f"PYTHONPATH={run_file.parent}"])
    assert verdict.report is None
    assert verdict.warnings == [
        "memory was not checked: the process that traces the model was killed by signal 6"
    ]


@pytest.mark.parametrize(
    ("on_host_error", "raised", "words"),
    [
        (DlctlError("no such module"), DoesNotFitError, "could not be checked: no such module"),
        (HostError("h1 is lost"), HostError, "h1 is lost"),
    ],
)
def test_require_fit_refuses_what_can_be_traced_nowhere(run_file, on_host_error, raised, words):
    def on_host(entry, request):
        json.dumps(request)
        raise on_host_error

    with pytest.raises(raised, match=words):
        judge(run_file, True, on_host, env=["PYTHONHOME=/nowhere"])


def test_the_tracing_process_ends_with_a_killed_launcher(run_file):
    script = "import dlctl, sys; dlctl.memory_report(sys.argv[1])"
    launcher = subprocess.Popen(
        [sys.executable, "-c", script, run_file], env=os.environ | {"NAP": "200"}
    )
    try:
        [tracing] = wait_until(lambda: tracing_processes(launcher.pid))
    finally:
        launcher.kill()
        launcher.wait()
    wait_until(lambda: not tracing.is_running() or tracing.status() == psutil.STATUS_ZOMBIE, 30)


def test_tasks_on_one_machine_share_its_ram(run_file):
    config = load_run_file(run_file, hosts="a,a,alias-of-a,b").config
    one, other = (Resources(machine, 4, 12 * GIB, {}) for machine in ("one", "other"))
    placement = place_run_file(config, {"a": one, "alias-of-a": one, "b": other})
    assert [seat.ram_bytes for seat in task_budgets(placement, config)] == [4 * GIB] * 3 + [
        12 * GIB
    ]
