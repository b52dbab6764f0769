"""These tests run the memory check with its real tracing process."""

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
from dlctl.memory.messages import ErrorReply, EstimateRequest, decode_reply, encode
from dlctl.memory.precheck import MemoryCheck
from dlctl.spec.load.run_file import load_run_file
from dlctl.spec.placement.api import place_offline
from dlctl.spec.placement.tasks import Resources, place_run_file
from tests.memory.reports import reply_that_read
from tests.support import wait_until
from tests.support.processes import read

GIB = 1 << 30
MODEL = """
import json, os, time
import torch

def build():
    print("a user's output")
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
    return [each for each in children if "dlctl.memory.analysis.entry" in read(each, "cmdline")]


def check(run_file, require_fit=False, on_host=None, **options):
    run = load_run_file(run_file, **options)
    return MemoryCheck(run, require_fit=require_fit).run(place_offline(run.config), on_host)


def would_trace(run_file, **options):
    """Compare process ids, as a child that has just started may show no command line yet."""
    before = set(psutil.Process().children())
    memory_check = MemoryCheck(load_run_file(run_file, **options), require_fit=False)
    started = set(psutil.Process().children()) - before
    memory_check.close()
    assert not any(each.is_running() for each in started)
    return bool(started)


def test_an_estimate_is_cached_until_one_of_its_inputs_changes(run_file, monkeypatch, capfd):
    monkeypatch.setenv("TOKEN", "a-secret-value")
    result = check(run_file, env=["TOKEN"])
    assert (result.report.parameters, result.report.fits) == (15, True)
    assert result.config.to_data()["example"][0] == {"shape": [4], "dtype": "float32"}
    assert capfd.readouterr() == ("", "")
    stored = list((run_file.parent / os.environ["XDG_CACHE_HOME"]).glob("dlctl/memory/*"))
    assert stored and not any("a-secret-value" in path.read_text() for path in stored)

    with monkeypatch.context() as patch:
        patch.setattr("dlctl.memory.process.subprocess", None)
        again = check(run_file, env=["TOKEN"], overrides=["training.epochs=9"])
        assert again.report.by_type == result.report.by_type
        with pytest.raises(DoesNotFitError, match="--require-fit: no memory budget for far"):
            check(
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
def test_an_estimate_is_not_cached_if_a_file_was_edited_during_the_trace(run_file, edited, kept):
    run, sizes = load_run_file(run_file), run_file.with_name("sizes.json")
    cache = EstimateCache(run, "training", {})
    if edited:
        os.utime(sizes, (time.time(), time.time()))
    request = EstimateRequest(config="", device="cpu", threads=1, budgets=[])
    cache.save(request, reply_that_read(str(sizes)))
    assert EstimateCache(run, "training", {}).has_entry == kept


@pytest.mark.parametrize(
    "text",
    [
        '{"estimate": {}, "dependencies": {"paths": [], "variables": []}, "state": "0"}',
        '{"inputs": {"paths": 3}}',
        "[]",
        '{"estim',
    ],
)
def test_a_cache_entry_in_another_format_counts_as_missing(run_file, text):
    run = load_run_file(run_file)
    request = EstimateRequest(config="", device="cpu", threads=1, budgets=[])
    cache = EstimateCache(run, "training", {})
    cache.save(request, reply_that_read())
    cache._path.write_text(text)
    cache = EstimateCache(run, "training", {})
    assert not cache.has_entry and cache.find(request) is None


def test_messages_carry_a_file_name_that_is_not_utf8():
    name = os.fsdecode(b"/data/\xff.bin")
    for reply in (reply_that_read(name), ErrorReply(error=DlctlError(name).to_record())):
        assert decode_reply(encode(reply).encode()) == reply


def test_a_crash_of_the_tracing_process_is_a_warning(run_file):
    run_file.with_name("torch.py").write_text("import os; os.abort()")
    result = check(run_file, env=[f"PYTHONPATH={run_file.parent}"])
    assert result.report is None
    assert result.warnings == [
        "memory was not checked: the process that traces the model was killed by signal 6"
    ]


@pytest.mark.parametrize(
    ("on_host_error", "raised", "message"),
    [
        (DlctlError("no such module"), DoesNotFitError, "could not be checked: no such module"),
        (HostError("h1 is lost"), HostError, "h1 is lost"),
    ],
)
def test_require_fit_refuses_what_can_be_traced_nowhere(run_file, on_host_error, raised, message):
    def on_host(entry, request):
        json.dumps(request)
        raise on_host_error

    with pytest.raises(raised, match=message):
        check(run_file, True, on_host, env=["PYTHONHOME=/nowhere"])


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
    assert [budget.ram_bytes for budget in task_budgets(placement, config)] == [4 * GIB] * 3 + [
        12 * GIB
    ]
