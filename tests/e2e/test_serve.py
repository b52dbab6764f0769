"""Tests `dlctl serve` with real clients."""

import gzip
import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from tests.support import command, wait_until
from tests.support.live_run import LiveRun, is_gone
from tests.support.namespaces import NetworkLab
from tests.support.project import nets, served
from tests.support.project.served import RAISE, SLOW, Moody, rows
from tests.support.serving import (
    QUICK,
    ServeProcess,
    model_in,
    reply_on,
    request_of,
    run_folder,
    serve,
)

MOODY = {"model": "served.py:Moody", "predict": "served.py:with_facts"}


@pytest.fixture(scope="module")
def folder(local_cluster, tmp_path_factory):
    return run_folder(local_cluster, tmp_path_factory.mktemp("served"), MOODY)


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--port=0", "--batch-limit=8", "--queue-limit=8", "--max-request-size=1MiB"]
    with serve(folder, *flags) as server:
        yield server


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tritonclient_gets_the_models_own_results(server, folder, binary, compression):
    client, inputs = triton.InferenceServerClient(server.address), rows(count=19)
    inputs[3, 1] = float("nan")
    given = triton.InferInput("input_0", [19, 5], "FP32").set_data_from_numpy(
        inputs.numpy(), binary
    )
    result = client.infer(
        "test",
        [given],
        outputs=None if binary else [triton.InferRequestedOutput("scores", binary_data=False)],
        request_id="é",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    np.testing.assert_allclose(
        result.as_numpy("scores"), model_in(folder, Moody)(inputs), atol=1e-6
    )
    assert (result.get_response()["id"], result.as_numpy("pid") is not None) == ("é", binary)


def test_metadata_health_metrics_and_the_printed_curl_line(server):
    client = triton.InferenceServerClient(server.address)
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("test")
    assert not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("test")
    assert metadata["inputs"] == [{"name": "input_0", "datatype": "FP32", "shape": [-1, 5]}]
    shapes = {each["name"]: each["shape"] for each in metadata["outputs"]}
    assert shapes == {"scores": [-1, 3], "pid": [-1], "batch": [-1]}
    assert client.get_model_repository_index()[0]["state"] == "READY"
    assert "memory: fits" in server.said
    assert curl_line_of(server)["outputs"][0]["shape"] == [1, 3]
    families = text_string_to_metric_families(server.ask("/metrics").body.decode())
    names = "requests request_seconds batch_rows queue_requests replicas_ready replicas_wanted"
    names += " replicas_lost updates model_version"
    assert {f"dlctl_{name}" for name in names.split()} < {each.name for each in families}
    assert server.infer(ONE).status == server.ask(f"{server.model}/example").status == 200


def test_nan_and_infinity_are_valid_json(server):
    request = request_of(ONE, shape=[2, 5], data=["NaN", 0, 0, 0, 0, 0, "-Infinity", 0, 0, 0])
    reply = json.loads(
        server.ask(f"{server.model}/infer", request).body, parse_constant=pytest.fail
    )
    scores = reply["outputs"][0]["data"]
    assert scores[:3] == ["NaN"] * 3 and set(scores[3:]) <= {"Infinity", "-Infinity"}


def test_config_and_statistics_as_tritonclient_asks(server):
    client = triton.InferenceServerClient(server.address)
    config = client.get_model_config("test")
    assert config["max_batch_size"] == 8
    assert config["input"] == [{"name": "input_0", "data_type": "TYPE_FP32", "dims": [5]}]
    [before] = client.get_inference_statistics()["model_stats"]
    assert (server.infer(rows(count=3)).status, server.infer(rows(RAISE)).status) == (200, 500)
    [after] = client.get_inference_statistics("test", before["version"])["model_stats"]
    assert [after[key] - before[key] for key in ("inference_count", "execution_count")] == [3, 1]
    for key, now in after["inference_stats"].items():
        earlier = before["inference_stats"][key]
        assert (now["count"] - earlier["count"], now["ns"] > earlier["ns"]) == (1, True), key
    assert 3 in [each["batch_size"] for each in after["batch_stats"]]


def curl_line_of(server, env=None):
    line = next(line for line in server.said.splitlines() if "curl" in line)
    return json.loads(
        subprocess.check_output(line, shell=True, env={"PATH": os.defpath, **(env or {})})
    )


ONE = torch.zeros(1, 5)
BINARY = json.dumps(request_of(ONE, parameters={"binary_data_size": 20})).encode()


@pytest.mark.parametrize(
    ("body", "headers", "status", "expected"),
    [
        (b"{", {}, 400, "not JSON"),
        (b"[" * 100_000, {}, 400, "not JSON"),
        ([], {}, 400, "not a JSON object"),
        ({"inputs": []}, {}, 400, "input_0 is missing"),
        ({"inputs": 3}, {}, 400, "expected a list"),
        (request_of(ONE, name="x"), {}, 400, "'x' is not an input; expected input_0"),
        (request_of(ONE, datatype="FP64"), {}, 400, "input_0 has datatype 'FP64'; expected FP32"),
        (request_of(torch.zeros(1, 4)), {}, 400, "input_0 has shape [1, 4]; expected [-1, 5]"),
        (request_of(torch.zeros(0, 5)), {}, 400, "input_0 has shape [0, 5]"),
        (request_of(ONE, shape=[10**15, 5], data=[1]), {}, 400, "input_0 has 1 values"),
        (
            request_of(ONE, shape=[2, 5], data=[[0] * 4, [0] * 6]),
            {},
            400,
            "neither flat nor nested",
        ),
        (request_of(ONE, data=[0, 1e39, 0, 0, 0]), {}, 400, "value 1 is 1e+39, which is not FP32"),
        (request_of(ONE, data=[0, 0, "a", 0, None]), {}, 400, "input_0: value 2 is 'a'"),
        (request_of(ONE) | {"outputs": [{"name": "y"}]}, {}, 400, "'y' is not an output"),
        (BINARY + bytes(19), {"Inference_Header_Content_Length": len(BINARY)}, 400, "has 19 bytes"),
        (BINARY + bytes(21), {"Inference_Header_Content_Length": len(BINARY)}, 400, "to no input"),
        (BINARY, {"Inference_Header_Content_Length": "-1"}, 400, "Length is '-1'"),
        (b"plain", {"Content_Encoding": "gzip"}, 400, "Content-Encoding"),
        (b" " * 1_100_000, {}, 413, "larger than 1.0 MiB"),
        (gzip.compress(bytes(50_000_000)), {"Content_Encoding": "gzip"}, 413, "larger than"),
        (request_of(ONE), {"Origin": "http://localhost:1"}, 403, "Origin"),
        (request_of(ONE), {"Host": "localhost.example.com"}, 403, "Host"),
        (None, {}, 405, "takes POST"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_what_was_expected(server, body, headers, status, expected):
    reply = server.ask(f"{server.model}/infer", body, **headers)
    assert (reply.status, expected in reply.json["error"]) == (status, True), reply.json


def test_a_large_reply_is_complete_and_a_huge_one_is_refused(server, folder):
    inputs = rows(count=7000).round()
    assert_close(server.infer(inputs)["scores"], model_in(folder, Moody)(inputs))
    refused = server.ask(f"{server.model}/infer", request_of(torch.zeros(50_000, 5).int()))
    assert (refused.status, "reply would have about" in refused.json["error"]) == (413, True)


def test_no_route_takes_a_path_and_unknown_ones_are_404(server):
    load = server.ask("/v2/repository/models/test/load", {"parameters": {"file:1/x": "/etc"}})
    assert (load.status, "no parameters" in load.json["error"]) == (400, True)
    for path in ("/", "/v2/models/..%2F/ready", f"{server.model}/versions/99"):
        assert (server.ask(path).status, list(server.ask(path).json)) == (404, ["error"])


def test_pipelining_chunked_bodies_expect_and_upgrade(server):
    body = json.dumps(request_of(ONE)).encode()
    start, length = (
        f"POST {server.model}/infer?a=b HTTP/1.1\r\n".encode(),
        b"Content-Length: %d\r\n",
    )
    plain = start + length % len(body) + b"\r\n" + body
    chunked = start + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    upgrading = plain.replace(b"\r\n", b"\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n", 1)
    expecting = plain.replace(b"\r\n", b"\r\nExpect: 100-continue\r\n", 1)
    endless = (
        start + b"Transfer-Encoding: chunked\r\n\r\n200000\r\n" + bytes(1 << 21) + b"\r\n0\r\n\r\n"
    )
    last = b"HEAD /v2 HTTP/1.0\r\n\r\n"
    exchanges = {
        expecting + chunked + upgrading + endless + plain * 9 + last: [
            100,
            *[200] * 3,
            413,
            *[200] * 10,
        ],
        plain + b"nonsense\r\n\r\n": [200, 400],
        start + b"Expect: 100-continue\r\n" + length % 10**9 + b"\r\n": [413],
        start + b"X: " + b"x" * 70_000: [431],
    }
    for sent, statuses in exchanges.items():
        with socket.create_connection(server.address.split(":"), 20) as connection:
            connection.sendall(sent)
            received = connection.makefile("rb").read()
        assert list(map(int, re.findall(rb"HTTP/1.1 (\d+) [A-Z]", received))) == statuses


def test_a_request_that_raises_fails_alone_and_a_full_queue_refuses(server):
    inputs = [request_of(rows(RAISE if n == 2 else 0)) for n in range(8)]
    with server.occupied():
        queued = [server.send(f"{server.model}/infer", each) for each in inputs]
        server.wait_for_queue(8)
        refused = server.infer(rows())
    replies = list(map(reply_on, queued))
    assert sorted(reply.status for reply in replies) == [200] * 7 + [500]
    assert "ValueError: the kettle is empty" in replies[2].json["error"]
    assert (refused.status, refused.headers["Retry-After"]) == (503, "1")


def test_work_for_a_client_that_left_is_dropped(server):
    with server.occupied():
        leaving = server.send(f"{server.model}/infer", request_of(rows(count=3)))
        server.wait_for_queue(1)
        leaving.close()
        before = server.metric("dlctl_batch_rows_sum")
    assert server.infer(rows()).status == 200
    assert server.metric("dlctl_batch_rows_sum") == before + 2


def test_kills_and_updates_under_load_fail_no_request(server, folder):
    weights, request = load_file(folder / "model.safetensors"), rows()
    plain, load = model_in(folder, Moody)(request), "/v2/repository/models/test/load"

    def keep_requesting():
        replies = [server.infer(request)]
        while not is_done:
            replies.append(server.infer(request))
        return replies

    is_done = False
    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(keep_requesting) for _ in range(3)]
        try:
            for version in range(2, 6):
                os.kill(int(server.infer(request)["pid"]), signal.SIGKILL)
                save_file(
                    weights | {"bias": weights["bias"] + version - 1}, folder / "model.safetensors"
                )
                assert server.ask(load, {}).json["version"] == str(version)
            (folder / "model.safetensors").write_bytes(b"torn")
            assert "model.safetensors is damaged" in server.ask(load, {}).json["error"]
            os.kill(int(server.infer(request)["pid"]), signal.SIGKILL)
            assert server.infer(request).json["model_version"] == "5"
        finally:
            is_done = True
            save_file(weights, folder / "model.safetensors")
    for reply in (reply for client in clients for reply in client.result()):
        assert_close(reply["scores"], plain + int(reply.json["model_version"]) - 1)
    triton.InferenceServerClient(server.address).load_model("test")
    assert_close(server.infer(request)["scores"], plain)


def test_unload_answers_what_is_under_way_and_load_brings_the_model_back(server):
    client, pid = triton.InferenceServerClient(server.address), int(server.infer(rows())["pid"])
    with ThreadPoolExecutor() as pool, server.occupied():
        unloading = pool.submit(server.ask, "/v2/repository/models/test/unload", b"")
        wait_until(lambda: not client.is_model_ready("test"))
    assert unloading.result().status == 200
    wait_until(lambda: is_gone(pid))
    assert client.is_server_live() and not client.is_model_ready("test")
    assert client.get_model_repository_index()[0]["reason"] == "unloaded"
    assert server.ask("/v2/repository/index", {"ready": True}).json == []
    assert "the model is unloaded" in server.infer(rows()).json["error"]
    client.unload_model("test")
    client.load_model("test")
    assert client.is_model_ready("test") and server.infer(rows()).status == 200


def test_readiness_follows_the_replicas_and_sigterm_drains(folder):
    with serve(folder, *QUICK, "--timeout=3s", env={"DLCTL_TOKEN": "secret"}) as server:
        bearer = {"Authorization": "Bearer secret"}
        assert server.infer(rows(), Authorization="Bearer other").status == 401
        assert server.ask("/metrics").status == 401
        assert "secret" not in server.said
        assert curl_line_of(server, {"DLCTL_TOKEN": "secret"})["model_version"] == "1"
        replica = psutil.Process(int(server.infer(rows(), **bearer)["pid"]))
        forkserver = replica.parent()
        forkserver.suspend()  # so that no replica can be forked
        replica.kill()
        wait_until(lambda: server.ask("/v2/health/ready").status == 503)
        assert server.ask("/v2/health/live").json == {"live": True}
        forkserver.resume()
        wait_until(lambda: server.ask("/v2/health/ready").json["ready"])

        with server.occupied(**bearer):
            under_way = server.send(f"{server.model}/infer", request_of(rows(count=40)), **bearer)
            server.wait_for_queue(1, **bearer)
            too_slow = server.send(f"{server.model}/infer", request_of(rows(SLOW, 320)), **bearer)
            server.wait_for_queue(2, **bearer)
            server.process.terminate()
        assert reply_on(under_way)["scores"].shape == (40, 3)
        assert reply_on(too_slow).status == 503
        assert server.process.wait() == 143
    assert is_gone(forkserver.pid)


def test_replicas_run_on_hosts_and_end_when_the_server_is_killed(lab, folder):
    model, request = model_in(folder, Moody), rows(count=2)
    with ServeProcess(
        lab.start("serve", folder, *QUICK, "--hosts=h1,h2,localhost", cwd=folder)
    ) as server:
        replies = [server.infer(request) for _ in range(3)]
        for reply in replies:
            assert_close(reply["scores"], model(request))
        replicas = [psutil.Process(int(reply["pid"][0])) for reply in replies]
        homes = {each.environ()["HOME"] for each in replicas}
        assert homes == {str(each.home) for each in (lab, *lab.servers.values())}
        server.process.kill()
        wait_until(lambda: not lab.processes(), 10)
    assert lab.agent_folders() == []


POLLING_CLIENT = """
import json, os, sys, time, urllib.request
def ask(path, body=None):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(sys.argv[1] + path, body).read()
body = ask("/example")
while not os.path.exists(sys.argv[2]):
    print(json.loads(ask("/infer", body))["outputs"][1]["data"][0], flush=True)
    time.sleep(0.02)
"""


def test_a_lost_host_is_routed_around_and_taken_back(folder, tmp_path):
    with (
        NetworkLab(tmp_path / "lab") as lab,
        (tmp_path / "pids").open("w") as pids,
        ServeProcess(lab.start("serve", folder, *QUICK, "--hosts=h1,h2", cwd=folder)) as server,
    ):
        polling = [sys.executable, "-c", POLLING_CLIENT, f"http://{server.address}{server.model}"]
        client = subprocess.Popen([*lab.inside("head"), *polling, tmp_path / "end"], stdout=pids)

        def answering(host):
            last = map(int, (tmp_path / "pids").read_text().split()[-4:])
            return set(last) & set(lab.network.processes_of(host))

        wait_until(lambda: answering("h2"))
        lab.crash("h2")
        wait_until(lambda: "worker:1 on h2 is cut off" in server.said)
        lab.boot("h2")
        wait_until(lambda: answering("h2"))
        (tmp_path / "end").touch()
        assert client.wait() == 0


def test_a_hugging_face_model_with_a_varying_axis_in_place(local_cluster, tmp_path):
    example = {name: {"shape": [{"max": 99}], "dtype": "int64"} for name in ("input_ids", "labels")}
    settings = {"model": "served.py:tiny_bert", "data.train": "sets.py:mappings", "name": "my bert"}
    folder = run_folder(
        local_cluster, tmp_path, settings | {"example": example, "training.epochs": 1}
    )
    flags = [*QUICK, "--inference-mode=inplace"]
    with ServeProcess(command.start("serve", folder, *flags, cwd=tmp_path), "my bert") as server:
        assert server.ask(server.model).json["outputs"][0]["shape"] == [-1, -1, 7]
        assert curl_line_of(server)["model_name"] == "my bert"
        for length, status in (513, 400), (512, 200), (4, 200):
            tokens = torch.randint(7, (2, length))
            request = request_of(tokens, name="input_ids", datatype="INT64")
            reply = server.ask(f"{server.model}/infer", request)
            assert reply.status == status
        assert_close(reply["logits"], model_in(folder, served.tiny_bert)(tokens).logits)
    assert not list(folder.rglob("__pycache__"))


def test_watch_follows_a_run_from_its_checkpoints_to_its_model(lab, project):
    run = LiveRun(lab, project, {"checkpoint.every": "0.5s"})
    launcher = run.start(*run.train)
    wait_until(lambda: run.events("run"))
    with ServeProcess(run.start("serve", "out", *QUICK, "--watch")) as server:
        assert "weights  checkpoint step-" in server.said
        wait_until(lambda: server.infer(rows()).json["model_version"] != "1")
        run.end_mark.touch()
        assert command.finish(launcher).code == 0
        wait_until(lambda: ": model.safetensors" in server.said)
        assert_close(
            server.infer(request := rows())["output_0"], model_in(run.folder, nets.mlp)(request)
        )


@pytest.mark.parametrize(
    ("flags", "code", "expected"),
    [
        (["--bind=0.0.0.0"], 2, "needs a token"),
        (["--port={busy}"], 4, "address already in use"),
        (["--weights=best"], 2, "has no best.safetensors"),
        (["--workers=2", "--hosts=a"], 2, "--workers is for this machine"),
        (["--set=training.epochs=2"], 2, "no effect on serving"),
        (["--set=cluster.defaults.memory=600MiB", "--batch-limit=9000000"], 3, "--batch-limit"),
    ],
)
def test_a_server_that_cannot_start_says_why(folder, flags, code, expected):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        flags = [flag.format(busy=busy.getsockname()[1]) for flag in flags]
        outcome = command.dlctl("serve", folder, "--port=0", *flags, cwd=folder)
    assert (outcome.code, expected in outcome.stderr) == (code, True), outcome
