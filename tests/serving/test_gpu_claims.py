"""Which GPUs `dlctl serve` uses, and its claims on them. The GPUs are fake."""

import subprocess
import sys

import psutil
import pytest

from dlctl.agent.gpu_locks import GpuLocks
from dlctl.hosts.gpu_claims import gpus_to_claim
from dlctl.serving.placement import local_cluster, place_replicas
from dlctl.serving.settings import InferenceSettings
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.placement.resources import Resources
from tests.support import command, fake_cuda, wait_until
from tests.support.gpu_hosts import A100, MISMATCH, P100, write_command
from tests.support.project.served import rows
from tests.support.serving import QUICK, run_folder, serve

HOLD_GPU_SCRIPT = """
import sys
from dlctl.agent.gpu_locks import GpuLocks
print(GpuLocks().acquire(sys.argv[1]), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def folder(local_cluster, tmp_path_factory):
    settings = {"model": "served.py:Moody", "predict": "served.py:with_facts"}
    return run_folder(local_cluster, tmp_path_factory.mktemp("served"), settings)


def held_by_another_run(uuid):
    """Start a process that holds this GPU until the `with` block around it ends."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-c", HOLD_GPU_SCRIPT, uuid], **pipes)
    assert process.stdout.readline() == b"True\n"
    return process


def is_claimed(uuid):
    return GpuLocks().is_held_elsewhere(uuid)


@pytest.mark.parametrize("mode", ["batched", "inplace"])
def test_the_server_holds_the_unclaimed_gpu_until_it_ends(folder, tmp_path, mode):
    flags = [*QUICK, f"--inference-mode={mode}"]
    with (
        fake_cuda.machine_with([A100] * 2, tmp_path) as (env, uuids),
        held_by_another_run(uuids[0]),
    ):
        with serve(folder, *flags, env=env) as server:
            assert "replicas 1 on localhost (cuda:1)" in server.said
            assert "cuda:0 is left out: another dlctl run is using it" in server.said
            assert is_claimed(uuids[1])
            second = command.dlctl("serve", folder, *flags, cwd=folder, env=env)
            assert second.code == 4, second
            assert "localhost: another dlctl run is using cuda:0, cuda:1" in second.stderr
            assert "--device cpu" in second.stderr
        assert not is_claimed(uuids[1])


def test_a_host_that_comes_back_serves_only_once_it_has_its_gpu_again(folder, tmp_path):
    with (
        fake_cuda.machine_with([A100], tmp_path) as (env, [uuid]),
        serve(folder, *QUICK, env=env) as server,
    ):
        agent = psutil.Process(int(server.infer(rows())["pid"])).parent().parent()
        server_process = psutil.Process(server.process.pid)
        server_process.suspend()  # so that the other run claims the GPU first
        try:
            agent.kill()
            wait_until(lambda: not is_claimed(uuid))
            other = held_by_another_run(uuid)
        finally:
            server_process.resume()
        with other:
            wait_until(lambda: "cannot start yet: localhost: another dlctl run" in server.said)
            assert server.ask("/v2/health/ready").status == 503
        assert (server.infer(rows()).status, is_claimed(uuid)) == (200, True)


@pytest.mark.parametrize("mode", ["batched", "inplace"])
@pytest.mark.parametrize("message", [MISMATCH, "has no kernels for its Tesla P100"])
def test_gpus_that_cannot_be_used_are_an_error(folder, tmp_path, mode, message):
    with fake_cuda.machine_with([P100], tmp_path) as (env, _):
        if message == MISMATCH:
            write_command(tmp_path, "nvidia-smi", f"echo {MISMATCH}; exit 18")
        flags = [*QUICK, f"--inference-mode={mode}"]
        outcome = command.dlctl("serve", folder, *flags, cwd=folder, env=env)
    assert outcome.code == 4 and message in outcome.stderr and "--device cpu" in outcome.stderr, (
        outcome
    )


def machine(count, **facts):
    names = [f"cuda:{n}" for n in range(count)]
    return Resources("box", 8, None, dict.fromkeys(names, 1 << 30), **facts)


def test_free_gpus_come_before_busy_ones_and_claimed_ones_are_left_out():
    here = machine(4, claimed=["cuda:0"], busy=["cuda:0", "cuda:1"])
    for workers, expected in (None, [2, 3, 1]), (1, [2]), (5, [2, 3, 1, 2, 3]):
        settings = InferenceSettings(workers=workers)
        placement = place_replicas(local_cluster(settings, here), {"localhost": here}, settings)
        assert placement.gpus_of("localhost") == [f"cuda:{n}" for n in expected]
        assert any("another program" in each for each in placement.warnings) == (1 in expected)


def test_the_cpu_can_be_asked_for_where_the_gpus_are_broken():
    here, settings = machine(0, gpu_error=[MISMATCH]), InferenceSettings(device="cpu")
    placement = place_replicas(local_cluster(settings, here), {"localhost": here}, settings)
    assert (gpus_to_claim(placement), placement.warnings) == ({"localhost": []}, [])


def test_two_names_for_one_machine_claim_a_gpu_once_and_idle_gpus_are_named():
    cluster = ClusterConfig.model_validate({"jobs": {"worker": ["a", "b"]}})
    one, four = (
        place_replicas(cluster, dict.fromkeys("ab", machine(n)), InferenceSettings())
        for n in (1, 4)
    )
    assert gpus_to_claim(one) == {"a": ["cuda:0"], "b": []}
    assert gpus_to_claim(four) == {"a": ["cuda:0"], "b": ["cuda:1"]}
    assert (one.warnings, four.warnings[0][:17]) == ([], "a has 2 idle GPUs")
