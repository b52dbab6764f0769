"""Tests `dlctl serve --http-processes`. Its processes take new connections in turn."""

import gzip
import http.client
import json
import subprocess
import sys

import psutil
import pytest
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from dlctl.serving.serve import default_http_processes
from tests.support import wait_until
from tests.support.live_run import is_gone
from tests.support.processes import read
from tests.support.project.served import RAISE, SLOW, Moody, rows
from tests.support.serving import QUICK, Reply, model_in, reply_on, request_of, run_folder, serve

COUNT = 3
FLAGS = [*QUICK, f"--http-processes={COUNT}", "--batch-limit=8", "--queue-limit=4"]
INFER = "/v2/models/test/infer"


@pytest.fixture(scope="module")
def folder(local_cluster, tmp_path_factory):
    settings = {"model": "served.py:Moody", "predict": "served.py:with_facts"}
    return run_folder(local_cluster, tmp_path_factory.mktemp("served"), settings)


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, *FLAGS, "--max-request-size=1MiB") as server:
        yield server


def other_processes(server):
    children = psutil.Process(server.process.pid).children()
    return [each for each in children if "processes.entry" in read(each, "cmdline")]


def clients_by_process(server):
    port = int(server.address.rpartition(":")[2])
    return [
        sum(
            each.laddr.port == port and each.status == "ESTABLISHED" for each in p.net_connections()
        )
        for p in (psutil.Process(server.process.pid), *other_processes(server))
    ]


def test_the_processes_share_the_clients_and_all_give_the_models_results(server, folder):
    model, clients = model_in(folder, Moody), []
    for count in range(1, 2 * COUNT + 1):
        clients.append(client := http.client.HTTPConnection(server.address))
        for inputs in rows(count=count), rows(count=3000):
            client.request("POST", INFER, json.dumps(request_of(inputs)))
            assert_close(Reply(client.getresponse())["scores"], model(inputs))
    assert clients_by_process(server) == [2] * COUNT
    for client in clients:
        client.close()


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "words"),
    [
        (INFER, b"{", {}, 400, "not JSON"),
        (INFER, request_of(rows(RAISE)), {}, 500, "the kettle is empty"),
        (INFER, b" " * (2 << 20), {}, 413, "--max-request-size"),
        (INFER, gzip.compress(b" " * (2 << 20)), {"Content_Encoding": "gzip"}, 413, "unpacked"),
        (INFER, request_of(rows()), {"Origin": "http://example.com"}, 403, "a web page"),
        (INFER, None, {}, 405, "takes POST"),
        ("/v2/models/test/versions/99/infer", request_of(rows()), {}, 404, "is not served"),
        (f"{INFER}/", request_of(rows()), {}, 200, "scores"),
        ("/nothing", None, {}, 404, "there is no"),
        ("/v2/health/ready", None, {}, 200, "true"),
    ],
    ids=lambda value: None if isinstance(value, str | int) else "",  # gzip holds the time
)
def test_every_process_answers_and_counts_alike(server, path, body, headers, status, words):
    counters = [f'dlctl_requests_total{{code="{status}"}}', "dlctl_request_seconds_count"]
    before = list(map(server.metric, counters))
    replies = [server.ask(path, body, **headers) for _ in range(COUNT)]
    assert {(each.status, each.body) for each in replies} == {(status, replies[0].body)}
    assert words in replies[0].body.decode()
    added = [server.metric(name) - count for name, count in zip(counters, before, strict=True)]
    assert added == [COUNT * path.endswith("/infer"), COUNT * (words == "scores")]


def test_the_processes_share_one_queue_and_its_batches(server):
    with server.occupied():
        queued = [server.send(INFER, request_of(rows())) for _ in range(4)]
        server.wait_for_queue(4)
        assert [server.infer(rows()).status for _ in range(COUNT)] == [503] * COUNT
    assert [int(reply_on(each)["batch"]) for each in queued] == [4] * 4


def test_work_for_clients_that_left_is_dropped(server):
    with server.occupied():
        leaving = [server.send(INFER, request_of(rows())) for _ in range(COUNT)]
        server.wait_for_queue(COUNT)
        for client in leaving:
            client.close()
        # Once a process has relayed a later request, it has also reported its client's leaving.
        [before] = {server.metric("dlctl_batch_rows_sum") for _ in range(COUNT)}
    assert server.infer(rows()).status == 200
    assert server.metric("dlctl_batch_rows_sum") == before + 2


def test_an_update_reaches_the_clients_of_every_process(server, folder):
    weights, inputs = load_file(folder / "model.safetensors"), rows()
    expected = model_in(folder, Moody)(inputs)
    try:
        for change in range(COUNT):  # Each process takes one of the load requests.
            save_file(weights | {"bias": weights["bias"] + change}, folder / "model.safetensors")
            version = server.ask("/v2/repository/models/test/load", {}).json["version"]
            for reply in [server.infer(inputs) for _ in range(COUNT)]:
                assert reply.json["model_version"] == version
                assert_close(reply["scores"], expected + change)
    finally:
        save_file(weights, folder / "model.safetensors")
        server.ask("/v2/repository/models/test/load", {})


def test_a_killed_process_is_replaced_and_its_counts_stay(server):
    before = server.metric('dlctl_requests_total{code="200"}')
    assert [server.infer(rows()).status for _ in range(COUNT)] == [200] * COUNT
    killed, survivor = other_processes(server)
    killed.kill()
    wait_until(lambda: is_gone(killed.pid))
    assert [server.infer(rows()).status for _ in range(COUNT)] == [200] * COUNT
    assert server.metric('dlctl_requests_total{code="200"}') == before + 2 * COUNT
    [starting] = wait_until(lambda: [p for p in other_processes(server) if p != survivor])
    starting.kill()
    wait_until(lambda: server.said.count("starting another") == 2)
    wait_until(lambda: len(other_processes(server)) == COUNT - 1)
    assert "an HTTP process died" in server.said


def test_all_processes_need_the_token_and_finish_their_requests_at_sigterm(folder):
    with serve(folder, *FLAGS, env={"DLCTL_TOKEN": "secret"}) as server:
        assert [server.infer(rows()).status for _ in range(COUNT)] == [401] * COUNT
        others, bearer = other_processes(server), {"Authorization": "Bearer secret"}
        with server.occupied(**bearer):
            under_way = [server.send(INFER, request_of(rows(SLOW)), **bearer) for _ in range(COUNT)]
            server.wait_for_queue(COUNT, **bearer)
            for each in server.process, *others:  # as systemd does
                each.terminate()
        assert [reply_on(each).status for each in under_way] == [200] * COUNT
        assert server.process.wait() == 143
    assert [is_gone(each.pid) for each in others] == [True] * (COUNT - 1)
    assert "died" not in server.said


def test_the_processes_end_when_the_server_is_killed(folder):
    with serve(folder, *FLAGS) as server:
        others = other_processes(server)
        assert len(others) == COUNT - 1
        server.process.kill()
        wait_until(lambda: all(is_gone(each.pid) for each in others), 10)


@pytest.mark.parametrize(
    ("replicas", "cores", "count"), [(2, 2, 1), (2, 7, 1), (2, 8, 2), (1, 64, 1), (8, 64, 4)]
)
def test_the_default_is_one_for_each_replica_up_to_4_and_a_quarter_of_the_cores(
    replicas, cores, count
):
    assert default_http_processes(replicas, cores) == count


def test_several_processes_are_refused_where_connections_cannot_be_passed(folder):
    as_on_macos = (
        "import runpy, dlctl.serving.serve as serve; serve._CAN_PASS_CONNECTIONS = False; "
        "runpy.run_module('dlctl', run_name='__main__')"
    )
    arguments = [sys.executable, "-c", as_on_macos, "serve", folder, "--port=0", *FLAGS]
    outcome = subprocess.run(arguments, capture_output=True, text=True, timeout=60, check=False)
    assert (outcome.returncode, "--http-processes needs Linux" in outcome.stderr) == (2, True)
