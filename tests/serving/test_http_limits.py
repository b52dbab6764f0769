"""Tests the HTTP server's limits on loopback, in this process, with a fake replica."""

import asyncio
import contextlib
import json
import re
import socket

import pytest
import uvloop

from dlctl.serving.batcher import Batcher
from dlctl.serving.http import connection_limits, size_limits
from dlctl.serving.http.auth import AccessRules, Endpoint
from dlctl.serving.http.listener import listening
from dlctl.serving.http.messages import Request, Response
from dlctl.serving.http.processes.channel import Channel, ProcessSetup
from dlctl.serving.http.processes.entry import ForwardingRoutes
from dlctl.serving.http.request_counts import RequestCounts
from dlctl.serving.http.routes import Routes
from dlctl.serving.http.size_limits import SizeLimits
from dlctl.serving.placement import local_cluster, place_replicas
from dlctl.serving.replica_manager import ReplicaManager
from dlctl.serving.replicas.base import Replica, ReplicaLauncher
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.tensors import RawTensor, count_rows
from dlctl.serving.weights import Weights
from dlctl.spec.placement.resources import Resources

MAX_REQUEST_BYTES = 1 << 16
WIDTH = 1024
"""Each input row gives this many float32 values, so 64 rows make the largest binary reply."""
SIGNATURE = {
    "inputs": [
        {"key": "x", "dtype": "float32", "shape": [-1], "max_shape": [1]}
        | {"sample_shape": [1], "sample_value": 0}
    ],
    "outputs": [{"key": "y", "dtype": "float32", "shape": [-1, WIDTH], "max_shape": [1, WIDTH]}],
    "has_rows": True,
}


class WideReplica(Replica):
    """A fake replica that returns rows of zeros, but only while `may_reply` is set."""

    def __init__(self, slot, version):
        super().__init__(slot, version, timeout=60)
        self.rows_received = 0
        self.may_reply = asyncio.Event()
        self.may_reply.set()
        self._tasks = []
        self.on_reply({"type": "ready", "signature": SIGNATURE}, {})

    def _send(self, inputs):
        self.rows_received += count_rows(inputs)
        self._tasks.append(asyncio.create_task(self._reply(count_rows(inputs))))

    async def _reply(self, rows):
        await self.may_reply.wait()
        output = RawTensor("float32", (rows, WIDTH), bytes(4 * rows * WIDTH))
        self.on_reply({"type": "output", "structure": "y"}, {"y": output})

    def _stop(self):
        pass


class WideLauncher(ReplicaLauncher):
    async def start(self, slot, version):
        self.replica = WideReplica(slot, version.number)
        await self.replica.wait_until_ready()
        return self.replica


class Server:
    """A server for the model `wide`, with a client's methods."""

    @contextlib.asynccontextmanager
    async def running(self):
        settings, here = InferenceSettings(device="cpu", batch_limit=128), Resources(machine="test")
        slots = place_replicas(local_cluster(settings, here), {"localhost": here}, settings).tasks
        manager = ReplicaManager(
            Batcher(settings), launcher := WideLauncher(), slots, settings, pytest.fail
        )
        await manager.start(Weights("the test", {}))
        self.replica, self.limits = launcher.replica, SizeLimits(MAX_REQUEST_BYTES)
        self._endpoint = Endpoint("127.0.0.1", 0, token_file=None, no_auth=True)
        routes = Routes("wide", manager, self._endpoint, self.limits, load=None, unload=None)
        async with listening(routes, self._endpoint, drain_seconds=0, warn=pytest.fail):
            yield self

    async def exchange(self, data):
        """Send bytes, and return the status and body that arrive before the connection closes."""
        reader, writer = await asyncio.open_connection(*self._endpoint.socket.getsockname())
        with contextlib.closing(writer):
            writer.write(data)
            head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        return int(re.match(rb"HTTP/1.1 (\d+)", head)[1]), body

    async def infer(self, rows, binary):
        return await self.exchange(infer_request(rows, binary))


def infer_request(rows, binary):
    tensor = {"name": "x", "datatype": "FP32", "shape": [rows], "data": [0] * rows}
    body = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": binary}})
    headers = f"Connection: close\r\nContent-Length: {len(body)}\r\n"
    return f"POST /v2/models/wide/infer HTTP/1.1\r\n{headers}\r\n{body}".encode()


def run_with_server(scenario):
    async def main():
        async with Server().running() as server:
            await asyncio.wait_for(scenario(server), 30)

    uvloop.run(main())


def test_a_half_sent_request_gets_408_and_a_slow_model_does_not(monkeypatch):
    monkeypatch.setattr(connection_limits, "_STALLED_SECONDS", 1)

    async def scenario(server):
        server.replica.may_reply.clear()
        request = infer_request(1, binary=True)
        complete = asyncio.create_task(server.exchange(request))
        cut_in_headers, cut_in_body = request[:50], request[:-1]
        for status, body in await asyncio.gather(
            server.exchange(cut_in_headers), server.exchange(cut_in_body)
        ):
            assert status == 408
            assert json.loads(body) == {"error": "the rest of the request did not come in 1 s"}
        server.replica.may_reply.set()
        assert (await complete)[0] == 200

    run_with_server(scenario)


@pytest.mark.parametrize(("binary", "max_rows"), [(True, 64), (False, 12)])
def test_a_reply_over_four_times_the_request_limit_is_refused_before_it_is_computed(
    binary, max_rows
):
    async def scenario(server):
        status, body = await server.infer(max_rows + 1, binary)
        assert (status, server.replica.rows_received) == (413, 0)
        assert "may have 256.0 KiB (four times --max-request-size)" in json.loads(body)["error"]
        assert (await server.infer(max_rows, binary))[0] == 200

    run_with_server(scenario)


def test_replies_in_flight_share_a_budget_that_small_replies_are_exempt_from(monkeypatch):
    monkeypatch.setattr(size_limits, "_MIN_BUDGET_BYTES", 0)

    async def scenario(server):
        server.replica.may_reply.clear()
        accepted = [asyncio.create_task(server.infer(64, binary=True)) for _ in range(2)]
        while server.limits.replies.used < 8 * MAX_REQUEST_BYTES:
            await asyncio.sleep(0.01)
        status, body = await server.infer(17, binary=True)
        assert (status, b"replies in flight" in body) == (503, True)
        accepted.append(asyncio.create_task(server.infer(16, binary=True)))
        await asyncio.sleep(0.1)
        server.replica.may_reply.set()
        assert [status for status, _ in await asyncio.gather(*accepted)] == [200] * 3
        assert (await server.infer(64, binary=True))[0] == 200

    run_with_server(scenario)


def test_replies_that_another_process_relays_count_against_its_budget(monkeypatch):
    monkeypatch.setattr(size_limits, "_MIN_BUDGET_BYTES", 0)
    largest = Response(bytes(4 * MAX_REQUEST_BYTES), {})

    async def statuses():
        loop, (ours, theirs) = asyncio.get_running_loop(), socket.socketpair()
        setup = ProcessSetup("wide", SIGNATURE, AccessRules(None, True), MAX_REQUEST_BYTES)
        routes = ForwardingRoutes(setup, RequestCounts())
        main = Channel(lambda message: main.send(("response", message[1], largest)))
        await loop.connect_accepted_socket(lambda: routes.channel, ours)
        await loop.connect_accepted_socket(lambda: main, theirs)
        path = "/v2/models/wide/versions/1/infer"
        requests = [Request("POST", path, {}, routes.limits) for _ in range(3)]
        return [(await routes.handle(request)).status for request in requests]

    assert uvloop.run(statuses()) == [200, 200, 503]
