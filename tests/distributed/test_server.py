"""`dlctl.Server` starts, stops and forms process groups."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import psutil
import pytest
import torch
import torch.distributed as dist

import dlctl
from tests.support.sshd import free_port


def cluster_of(**counts):
    return dlctl.ClusterConfig(
        jobs={job: [f"127.0.0.1:{free_port()}" for _ in range(n)] for job, n in counts.items()}
    )


def port_of(server):
    return urlsplit(server.target).port


def test_a_stock_client_connects_and_the_port_is_free_at_once():
    with dlctl.Server.local() as server:
        port = port_of(server)
        client = dist.TCPStore("127.0.0.1", port)
        client.set("key", "value")
        assert dist.TCPStore("127.0.0.1", port).get("key") == b"value"
        listening = [
            each.laddr.ip
            for each in psutil.Process().net_connections()
            if each.status == "LISTEN" and each.laddr.port == port
        ]
        assert listening == ["127.0.0.1"]
        server.process_group()
    with socket.socket() as plain:  # with no SO_REUSEADDR
        plain.bind(("127.0.0.1", port))
    assert not dist.is_initialized()


def test_start_stop_join_and_close():
    server = dlctl.Server(cluster_of(worker=1).server_def(), start=False)
    where = ("127.0.0.1", port_of(server))
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(where)
    for _ in range(2):
        server.start()
        server.start()
        socket.create_connection(where).close()
        assert server.join(0.01) is False
        with ThreadPoolExecutor() as pool:
            joined = pool.submit(server.join)
            server.stop()
            assert joined.result(10) is True
    server.close()
    server.close()
    with pytest.raises(dlctl.DlctlError, match="is closed"):
        server.start()


def test_a_busy_port():
    with dlctl.Server.local() as first:
        cluster = dlctl.ClusterConfig(jobs={"worker": [f"127.0.0.1:{port_of(first)}"]})
        with pytest.raises(dlctl.HostError, match=f"{port_of(first)}: address already in use"):
            dlctl.Server(cluster.server_def())
        with dlctl.Server(dlctl.ServerDef(cluster=cluster, port=0)) as second:
            assert port_of(second) != port_of(first)


def test_groups_over_the_cluster_and_over_jobs_in_one_process():
    cluster = cluster_of(ps=1, worker=2)

    def sums(server):
        groups = [server.process_group()]
        if server.server_def.job_name == "worker":
            groups.append(server.process_group("worker"))
        assert server.process_group() is groups[0]
        values = [torch.tensor([10.0 ** group.rank()]) for group in groups]
        for value, group in zip(values, groups, strict=True):
            dist.all_reduce(value, group=group)
        return groups[0].rank(), [value.item() for value in values]

    with ExitStack() as stack, ThreadPoolExecutor(3) as pool:
        tasks = [("worker", 0), ("worker", 1), ("ps", 0)]
        servers = [stack.enter_context(dlctl.Server(cluster.server_def(*task))) for task in tasks]
        assert list(pool.map(sums, servers)) == [(0, [111, 11]), (1, [111, 11]), (2, [111])]
        with pytest.raises(dlctl.SpecError, match="ps:0 is not in a group of worker"):
            servers[2].process_group("worker")


@pytest.mark.parametrize(
    ("index", "words"), [(0, "worker:1 to ask for the same group"), (1, "worker:0 to listen on")]
)
def test_a_missing_peer_is_named(index, words):
    with dlctl.Server(cluster_of(worker=2).server_def("worker", index)) as server:
        with pytest.raises(dlctl.HostError, match=words):
            server.process_group(timeout=0.2)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(server.process_group)
            server.stop()
            assert isinstance(waiting.exception(10), dlctl.DlctlError)


def test_devices_are_handed_out_in_order():
    cluster = dlctl.ClusterConfig(jobs={"w": ["a*3"]}, defaults={"devices": ["cuda:3", "cuda:1"]})
    devices = [dlctl.Server(cluster.server_def("w", n), start=False).devices for n in range(3)]
    assert devices == [[torch.device(name)] for name in ("cuda:3", "cuda:1", "cpu")]


SCRIPT = """
import dlctl, torch, torch.distributed as dist
with dlctl.Server.from_env() as server:
    group = server.process_group()
    value = torch.tensor([dist.get_rank(group) + 5.0])
    dist.broadcast(value, src=1, group=group)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    model(torch.tensor([2.0 * group.rank()])).backward()
    print(value.item(), model.module.weight.grad.item(), flush=True)  # gloo may abort at exit
"""


def test_from_env_in_two_processes_with_ddp(monkeypatch):
    jobs = {"worker": list(cluster_of(worker=2).jobs["worker"].values())}
    processes = []
    for index in (1, 0):
        task = {"type": "worker", "index": index}
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": jobs, "task": task}))
        processes.append(subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE))
    assert [process.communicate()[0] for process in processes] == [b"6.0 1.0\n"] * 2


@pytest.mark.parametrize("value", ["", "{", "[]", '{"cluster": {"worker": ["a:0"]}}'])
def test_from_env_with_a_bad_variable(monkeypatch, value):
    monkeypatch.setenv("TF_CONFIG", value)
    with pytest.raises(dlctl.SpecError, match="TF_CONFIG"):
        dlctl.Server.from_env()


def test_an_interface_in_nccls_own_file_is_not_overridden(tmp_path, monkeypatch):
    (tmp_path / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=ib0\n")
    monkeypatch.setattr(os, "environ", {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")})
    with dlctl.Server.local() as server:
        server.init_process_group()
    assert (os.environ["GLOO_SOCKET_IFNAME"], os.environ.get("NCCL_SOCKET_IFNAME")) == ("lo", None)
