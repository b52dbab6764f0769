"""Tests of dlctl.ParameterServerTrainer, with each task in a thread."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import dlctl
from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, classify
from tests.support.sshd import free_port

SGD = functools.partial(torch.optim.SGD, lr=0.1)


def cluster_of(workers, ps_tasks):
    ps = [f"127.0.0.1:{free_port()}" for _ in range(ps_tasks)]
    return dlctl.ClusterConfig(jobs={"worker": [f"127.0.0.1*{workers}"], "ps": ps})


def run_all(cluster, work, **settings):
    """Run every task, each from different initial weights, and return their final models."""
    models = {task: nets.mlp() for task in cluster.tasks()}

    def task(name):
        with dlctl.Server(cluster.server_def(name.job, name.index)) as server:
            trainer = dlctl.ParameterServerTrainer(
                server, models[name], loss=nn.CrossEntropyLoss(), optimizer=SGD, **settings
            )
            with trainer:
                trainer.run() if name.job == "ps" else work(trainer, name.index)
            return trainer.model

    with ThreadPoolExecutor(len(models)) as pool:
        return list(pool.map(task, models))


def test_sync_workers_with_unequal_data_equal_one_process():
    points = sets.points()
    steps = [(slice(0, 4), slice(4, 7)), (slice(7, 9), slice(9, 20)), (slice(20, 30),)]
    torch.manual_seed(0)
    plain = nets.mlp()
    for step in steps:
        plain.zero_grad()
        classify(plain, points[step[0].start : step[-1].stop]).backward()
        SGD(plain.parameters()).step()

    def work(trainer, index):
        for step in steps:
            if index < len(step):
                assert trainer.feed(points[step[index]]) > 0

    torch.manual_seed(0)
    first, _, *ps_tasks = run_all(cluster_of(2, 2), work, mode="sync")
    for model in (first, *ps_tasks):
        assert_same_weights(model.state_dict(), plain)


def test_update_model_reaches_the_ps_and_mistakes_are_named():
    other = nets.mlp()

    def work(trainer, _):
        trainer.feed(sets.points()[:4])
        with pytest.raises(dlctl.SpecError, match=r"0\.weight is \[9, 5\]"):
            trainer.update_model(nets.mlp(9))
        with pytest.raises(dlctl.DlctlError, match="is for ps tasks"):
            trainer.run()
        trainer.update_model(other)
        trainer.close()
        with pytest.raises(dlctl.DlctlError, match="is closed"):
            trainer.feed(sets.points()[:4])

    for model in run_all(cluster_of(1, 1), work):
        assert_same_weights(model.state_dict(), other, 0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"mode": "asinc"}, "did you mean async?"), ({}, "needs a ps job")],
)
def test_wrong_settings(settings, words):
    with dlctl.Server.local() as server, pytest.raises(dlctl.SpecError) as caught:
        dlctl.ParameterServerTrainer(server, nets.mlp(), **settings)
    assert words in str(caught.value)


def test_servers_can_train_one_model_after_another():
    cluster = cluster_of(1, 1)

    def task(job):
        with dlctl.Server(cluster.server_def(job)) as server:
            for _ in range(2):
                with dlctl.ParameterServerTrainer(server, nets.mlp(), timeout=20) as trainer:
                    loss = trainer.run() if job == "ps" else trainer.feed(sets.points()[:4])
        return loss

    with ThreadPoolExecutor(2) as pool:
        assert next(pool.map(task, ["worker", "ps"])) > 0


def test_a_worker_waits_for_its_ps_only_so_long():
    with (
        dlctl.Server(cluster_of(1, 1).server_def("worker")) as server,
        pytest.raises(dlctl.HostError, match="for ps:0 to listen"),
    ):
        dlctl.ParameterServerTrainer(server, nets.mlp(), timeout=0.1)
