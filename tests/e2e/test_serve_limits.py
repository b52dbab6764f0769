"""Tests `dlctl serve` with requests and clients that would take too much memory or time."""

import contextlib
import gzip
import http.client
import json
import resource
import socket

import psutil
import pytest
from torch.testing import assert_close

from tests.support import wait_until
from tests.support.project.served import Moody, rows
from tests.support.serving import QUICK, Reply, model_in, request_of, run_folder, serve

MIB = 1 << 20


@pytest.fixture(scope="module")
def folder(local_cluster, tmp_path_factory):
    settings = {"model": "served.py:Moody", "predict": "served.py:chatty"}
    return run_folder(local_cluster, tmp_path_factory.mktemp("served"), settings)


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--max-request-size=8MiB", "--queue-timeout=0.3s", "--timeout=10m"]
    with serve(folder, *QUICK, *flags) as server:
        yield server


def connect(server):
    return socket.create_connection(server.address.split(":"), 20)


def half_sent(server, sent, length):
    connection = connect(server)
    head = f"POST {server.model}/infer HTTP/1.1\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode() + b" " * sent)
    return connection


def reply_from(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return Reply(response)


@pytest.mark.parametrize(
    ("shape", "data", "status", "expected"),
    [
        ([700_000, 5], [0] * 3_500_000, 413, "once its numbers are decoded"),
        ([1, 5], [0] * 3_500_000, 400, "has 3500000 values"),
        ([1, 5], [[]] * 2_000_000, 400, "neither flat nor nested"),
        ([1, 5], [{}] * 2_000_000, 413, "besides its tensors' numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_small_gzip_that_decodes_to_much_is_refused(server, shape, data, status, expected):
    text = json.dumps(request_of(rows(), shape=shape, data=data), separators=(",", ":"))
    reply = server.ask(
        f"{server.model}/infer", gzip.compress(text.encode()), Content_Encoding="gzip"
    )
    assert (reply.status, expected in reply.json["error"]) == (status, True), reply.json


def test_a_large_json_request_gets_its_own_results(server, folder):
    inputs = rows(count=5000)
    body = gzip.compress(json.dumps(request_of(inputs), indent=1).encode())
    reply = server.ask(f"{server.model}/infer", body, Content_Encoding="gzip")
    assert_close(reply["output_0"], model_in(folder, Moody)(inputs))


def test_bodies_in_flight_are_limited_and_small_requests_still_pass(server):
    large = json.dumps(request_of(rows())).ljust(MIB)
    with contextlib.ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(half_sent(server, 8 * MIB - 1, 8 * MIB))
        wait_until(lambda: server.ask(f"{server.model}/infer", large).status == 503)
        assert "requests in flight" in server.ask(f"{server.model}/infer", large).json["error"]
        assert server.infer(rows()).status == 200
    wait_until(lambda: server.ask(f"{server.model}/infer", large).status == 200)
    # Together these exceed the budget, so they pass only if each one releases its share.
    assert {server.ask(f"{server.model}/infer", large).status for _ in range(70)} == {200}


def test_a_request_that_waits_too_long_is_refused(server):
    with server.occupied():
        late = server.infer(rows())
    assert (late.status, "queue timeout of 0.3s" in late.json["error"]) == (503, True)


def test_what_a_replica_prints_does_not_pile_up_on_its_host(server):
    assert server.infer(rows(-1001)).status == 200
    wait_until(lambda: "that is all" in server.said[-100:])
    files = [
        f.path for p in psutil.Process(server.process.pid).children(True) for f in p.open_files()
    ]
    [spool] = {path for path in files if "spool" in path}
    with open(spool, "rb") as file:
        assert len(file.read()) < 5 * MIB


def test_running_out_of_descriptors_is_logged_and_survived(server):
    process = psutil.Process(server.process.pid)
    before = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (process.num_fds() + 40, before[1]))
    try:
        with contextlib.ExitStack() as stack:
            idle = [stack.enter_context(connect(server)) for _ in range(100)]
            wait_until(lambda: "out of file descriptors" in server.said)

            def is_answering():
                with contextlib.suppress(OSError):
                    return server.infer(rows()).status == 200

            wait_until(is_answering)  # while the idle clients are still there
            assert server.ask("/v2/repository/models/test/load", {}).status == 200
            assert len(idle) > process.num_fds()
    finally:
        process.rlimit(resource.RLIMIT_NOFILE, before)


def test_half_sent_requests_do_not_delay_sigterm(server):
    """This test ends the server, so it comes last."""
    with (
        half_sent(server, 5, 100) as in_body,
        connect(server) as in_head,
    ):
        in_head.sendall(b"POST /v2/models/test/infer HTTP/1.1\r\nContent-")
        assert server.infer(rows()).status == 200
        server.process.terminate()
        assert server.process.wait(25) == 143
        assert reply_from(in_body).status == reply_from(in_head).status == 503
