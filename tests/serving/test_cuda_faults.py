"""Tests requests that would break a CUDA context, on a fake GPU and on a real one."""

import subprocess
import sys

import pytest
from torch.testing import assert_close

from tests.support import fake_cuda
from tests.support.gpu_hosts import A100
from tests.support.project.served import Lookups, lookup
from tests.support.serving import QUICK, model_in, reply_on, request_of, run_folder, serve

FLAGS = [*QUICK, "--device=cuda", "--workers=1"]


@pytest.fixture(scope="module")
def folder(local_cluster, tmp_path_factory):
    settings = {"model": "served.py:Lookups", "predict": "served.py:with_facts"}
    return run_folder(
        local_cluster, tmp_path_factory.mktemp("served"), settings | {"training.device": "cpu"}
    )


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, tmp_path):
    """Return the environment variables under which a process has a GPU."""
    with fake_cuda.machine_with([A100], tmp_path) as (variables, _):
        yield variables if request.param == "fake" else {}


def send_together(server, requests):
    """Queue the requests in order behind another, so that they all wait at once."""
    sent = []
    with server.occupied(lookup):
        for each in requests:
            sent.append(server.send(f"{server.model}/infer", request_of(each)))
            server.wait_for_queue(len(sent))
    return list(map(reply_on, sent))


def test_bad_requests_fail_alone_and_never_end_the_server(folder, gpu):
    model, good = model_in(folder, Lookups), [lookup(token=n % 4) for n in range(7)]
    with serve(folder, *FLAGS, env=gpu) as server:
        refused = server.infer(lookup(token=4))
        assert refused.status == 400
        assert "index 4 is out of range for words, which takes 0 to 3" in refused.json["error"]
        assert [int(each["batch"]) for each in send_together(server, good)] == [7] * 7
        assert server.metric("dlctl_replicas_lost_total") == 0

        replies = send_together(server, [*good[:3], lookup(position=9), *good[3:]])
        assert "device-side assert" in replies.pop(3).json["error"]
        for request, reply in zip(good, replies, strict=True):
            assert_close(reply["scores"], model(request))
        assert server.metric("dlctl_replicas_lost_total") == 2  # in the batch, and then alone

        for lost in range(3, 6):
            failed = server.infer(lookup(position=9))
            assert (failed.status, "device-side assert" in failed.json["error"]) == (500, True)
            assert_close(server.infer(good[0])["scores"], model(good[0]))
            assert server.metric("dlctl_replicas_lost_total") == lost
        assert server.ask("/v2/health/ready").json == {"ready": True}


def test_in_place_the_server_answers_everyone_and_exits_with_the_reason(folder, gpu):
    with serve(folder, *FLAGS, "--inference-mode=inplace", env=gpu) as server:
        assert (server.infer(lookup(token=-1)).status, server.infer(lookup()).status) == (400, 200)
        # A request that is still being sent keeps the server up while it drains.
        unfinished = server.send(f"{server.model}/infer", b"", Content_Length="2")
        health = server.send("/v2/health/ready")
        assert health.getresponse().read() == b'{"ready":true}'
        failed, refused = send_together(server, [lookup(position=9), lookup()])
        assert (failed.status, "device-side assert" in failed.json["error"]) == (500, True)
        assert (refused.status, "CUDA context" in refused.json["error"]) == (503, True)
        health.request("GET", "/v2/health/ready")
        assert reply_on(health).status == 503
        unfinished.close()
        assert server.process.wait(30) == 1
    assert "error: a request broke this process's CUDA context" in server.said


IN_PYTHON = """
import dlctl, pytest
from tests.support.project.served import Lookups, lookup

with dlctl.ParallelInference(Lookups, device="cuda", inference_mode="inplace", workers=2) as pool:
    pool.output(lookup())
    with pytest.raises(dlctl.InferenceError, match="device-side assert"):
        pool.output(lookup(position=9))
    with pytest.raises(dlctl.UnavailableError, match="only a restart"):
        pool.output(lookup())
    with pytest.raises(dlctl.UnavailableError, match="only a restart"):
        pool.update_model(Lookups())
"""


def test_in_place_a_python_caller_is_told_to_restart(gpu, monkeypatch, pytestconfig):
    for name, value in gpu.items():
        monkeypatch.setenv(name, value)
    subprocess.run([sys.executable, "-c", IN_PYTHON], cwd=pytestconfig.rootpath, check=True)
