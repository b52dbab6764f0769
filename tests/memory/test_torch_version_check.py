"""These tests run the memory check for hosts whose torch differs from the launcher's."""

import dataclasses

import pytest
import torch

from dlctl.errors import DlctlError, DoesNotFitError, HostError
from dlctl.launch.memory_report import memory_report
from dlctl.memory.analysis.estimator import Estimator
from dlctl.memory.estimate_cache import EstimateCache
from dlctl.memory.messages import EstimateRequest
from dlctl.memory.precheck import MemoryCheck
from dlctl.spec.load.run_file import load_run_file
from dlctl.spec.placement.api import place_offline
from tests.memory.reports import reply_that_read

MIB = 1 << 20
OTHER = "2.99.0+cu140"
RUN_FILE = """
model: {factory: "torch.nn:Linear", args: {in_features: 4, out_features: 3}}
example: [{shape: [4]}, {shape: [], dtype: int64}]
training: {device: cuda}
"""
# The CUDA context is nearly all that this model needs: about 1,360 MiB.
TOO_SMALL, CLOSE, ROOMY = "1300MiB", "1800MiB", "4GiB"


def estimate_of(request):
    return Estimator(request).estimate()


@pytest.fixture
def run_file(tmp_path, monkeypatch):
    """The launcher's trace is made in this process, which spares an import of torch."""
    local = "dlctl.memory.client.EstimatorClient"
    monkeypatch.setattr("dlctl.memory.process.TracingProcess.start", lambda self: None)
    monkeypatch.setattr(f"{local}.estimate", lambda self, request: estimate_of(request))
    (tmp_path / "run.yaml").write_text(RUN_FILE)
    return tmp_path / "run.yaml"


def check(run_file, budget, on_host, host_torch):
    overrides = [f"cluster.defaults.device_memory={budget}"]
    run = load_run_file(run_file, hosts="gpu1", overrides=overrides)
    memory_check = MemoryCheck(run, require_fit=False)
    return memory_check.run(place_offline(run.config), on_host, host_torch)


def host_that_needs(more_bytes):
    def on_host(entry, request):
        estimate = estimate_of(EstimateRequest.model_validate(request))
        peak = estimate.footprint.peak_bytes + more_bytes
        weights = estimate.footprint.parameter_bytes + more_bytes
        estimate.footprint = dataclasses.replace(
            estimate.footprint, peak_bytes=peak, parameter_bytes=weights
        )
        return estimate.model_dump(mode="json") | {"torch_version": OTHER}

    return on_host


def host_that_raises(error):
    def on_host(entry, request):
        raise error

    return on_host


def test_the_hosts_release_decides_a_close_verdict_either_way(run_file):
    with pytest.raises(DoesNotFitError, match="worker:0 on gpu1 needs"):
        check(run_file, CLOSE, host_that_needs(500 * MIB), OTHER)
    report = check(run_file, TOO_SMALL, host_that_needs(-100 * MIB), OTHER).report
    assert (report.fits, report.torch_version) == (True, OTHER)
    reason = f"traced on gpu1, because this machine has torch {torch.__version__}"
    assert reason in report.assumptions


@pytest.mark.parametrize(
    ("budget", "host_torch"),
    [(ROOMY, OTHER), (CLOSE, "{}.{}.9+cu999".format(*torch.__version__.split(".")))],
)
def test_the_host_is_not_asked_where_it_could_change_nothing(run_file, budget, host_torch):
    result = check(run_file, budget, host_that_raises(AssertionError()), host_torch)
    assert result.report.fits
    assert not any("torch" in warning for warning in result.warnings)


def test_if_the_host_cannot_trace_the_verdict_names_both_releases(run_file):
    failing = host_that_raises(DlctlError("the data cannot be built"))
    message = f"traced with torch {torch.__version__}, but the tasks run torch {OTHER}"
    warning = check(run_file, CLOSE, failing, OTHER).warnings[-1]
    assert message in warning and warning.endswith("on gpu1, the data cannot be built")
    with pytest.raises(DoesNotFitError) as refusal:
        check(run_file, TOO_SMALL, failing, OTHER)
    assert message in refusal.value.hints[-1]
    with pytest.raises(HostError):
        check(run_file, CLOSE, host_that_raises(HostError("gpu1 is lost")), OTHER)


@pytest.mark.parametrize(
    ("pin", "budget", "warns"),
    [("==2.99.0", CLOSE, True), ("==2.99.0", ROOMY, False), (">=2.6", CLOSE, False)],
)
def test_a_report_warns_of_a_pin_to_another_release(run_file, pin, budget, warns):
    run_file.with_name("requirements.txt").write_text(f"scipy\ntorch{pin}\n")
    overrides = ["environment.requirements=requirements.txt"]
    report = memory_report(run_file, budget=budget, overrides=overrides)
    assert any(f"the tasks run torch{pin}" in warning for warning in report.warnings) == warns


def test_a_stored_estimate_is_for_one_release(run_file, monkeypatch):
    run = load_run_file(run_file)
    request = EstimateRequest(config="", device="cpu", threads=1, budgets=[])
    reply = reply_that_read()
    EstimateCache(run, "training", {}).save(request, reply)
    assert EstimateCache(run, "training", {}).has_entry
    monkeypatch.setattr("dlctl.agent.probe.hardware.torch_build", lambda: {"version": OTHER})
    assert not EstimateCache(run, "training", {}).has_entry
