"""These tests check the `data` settings in real runs."""

from collections import Counter

import pytest
import torch
from safetensors.torch import save_file

from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, train_plainly


def loaded(**args):
    return {"data.train": {"factory": "sets.py:Loaded", "args": args}}


def loads_in(log):
    return [line.split() for line in log.read_text().splitlines()]


def test_a_thread_loads_ahead_unless_prefetch_is_off(local_cluster, tmp_path):
    for prefetch in (0, 2):
        log = tmp_path / str(prefetch)
        run = local_cluster.train(1, loaded(log=str(log)) | {"data.prefetch": prefetch})
        assert_same_weights(run.weights, train_plainly(nets.mlp, sets.numbered(), 4), 0)
        ahead = {int(index) for index, _, in_main in loads_in(log) if in_main == "False"}
        assert ahead == (set(range(4, 37)) if prefetch else set())


def test_how_random_examples_are_loaded_changes_no_weight(local_cluster, tmp_path):
    def weights(log, **settings):
        data = loaded(log=str(tmp_path / log), noise=0.1, count=38) | {"data.shuffle": True}
        data |= {f"data.{name}": value for name, value in settings.items()}
        return local_cluster.train(1, data | {"model": "nets.py:noisy"}).weights

    plain = weights("plain", prefetch=0)
    for other in (weights("ahead", prefetch=3), weights("loaders", loaders=2)):
        torch.testing.assert_close(other, plain, rtol=0, atol=0)
    assert len({process for _, process, _ in loads_in(tmp_path / "loaders")}) == 2 * 2


@pytest.mark.parametrize(("storage", "loaders"), [("memory", 0), ("disk", 2)])
def test_stored_examples_are_loaded_once(local_cluster, tmp_path, storage, loaders):
    changes = {"data.storage": storage, "data.loaders": loaders, "training.epochs": 3}
    run = local_cluster.train(1, loaded(log=str(tmp_path / "log")) | changes)
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.numbered(), 4, epochs=3), 0)
    loads = sorted(int(index) for index, _, _ in loads_in(tmp_path / "log"))
    assert loads == [0, 0, *range(37)], "the first is loaded twice more, to see if it is random"


@pytest.mark.parametrize(
    "changes",
    [
        {"data.train": "sets.py:one_shot", "data.storage": "disk"},
        {"data.train": "sets.py:Stream", "data.loaders": 2},
    ],
)
def test_streams_with_storage_or_loaders(local_cluster, changes):
    assert_same_weights(
        local_cluster.train(2, changes).weights, train_plainly(nets.mlp, sets.points(), 8)
    )


@pytest.mark.parametrize("changes", [{}, {"data.loaders": 1}])
def test_an_error_while_loading_ahead_is_the_root_cause(local_cluster, changes):
    error = local_cluster.train(2, loaded(broken=21) | changes).error
    assert (error.task, "KeyError: 'a torn page'" in error.message) == ("worker:1", True)
    assert 'File "sets.py"' in error.traceback


@pytest.mark.parametrize("stream", [False, True])
def test_prebatched_items_of_any_size_are_cut_to_the_batch_size(local_cluster, stream):
    items = {"factory": "sets.py:in_items", "args": {"stream": stream}}
    run = local_cluster.train(
        2, {"data.train": items, "data.prebatched": True, "data.storage": "memory"}
    )
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.numbered(), 8))
    assert run.state.total_steps == (None if stream else 10)


def test_the_batch_that_shapes_lazy_layers_is_not_lost_from_a_generator(local_cluster):
    items = {"factory": "sets.py:in_items", "args": {"stream": True}}
    changes = {"data.train": items, "data.prebatched": True, "data.storage": "memory"}
    assert local_cluster.train(2, changes | {"model": "nets.py:lazy"}).state.examples == 2 * 37


def test_prebatched_on_single_examples_is_an_error(local_cluster):
    error = local_cluster.train(1, {"data.prebatched": True}).error
    assert (error.key, "turn data.prebatched off" in str(error)) == (("data", "prebatched"), True)


def test_shard_files_on_the_host(local_cluster, tmp_path):
    for number, (x, y) in enumerate(sets.in_items()):
        save_file({"x": x.clone(), "y": y.clone()}, tmp_path / f"{number}.safetensors")
    run = local_cluster.train(2, {"data.train": {"paths": f"{tmp_path}/*.safetensors"}})
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.numbered(), 8))


def test_without_repartition_async_workers_keep_their_examples(local_cluster):
    changes = {"hooks": ["watchers.py:Diary"], "data.train": "sets.py:numbered"}
    changes |= {"data.shuffle": True, "data.repartition": "never"}
    seen = local_cluster.train(2, changes | {"strategy.kind": "parameter-server"}, ps=1).seen()
    assert Counter(seen[0] + seen[1]) == dict.fromkeys(range(37), 2)
    assert not set(seen[0]) & set(seen[1])


def test_bf16_all_reduce_keeps_its_counts_exact(local_cluster):
    changes = {"data.train.args.count": 1001, "training.batch_size": 257}
    run = local_cluster.train(2, changes | {"strategy.compression": "bf16"})
    plain = train_plainly(nets.mlp, sets.points(1001), 514)
    assert_same_weights(run.weights, plain, 1e-3)
    assert not torch.allclose(run.weights["0.weight"], plain[0].weight, rtol=0, atol=1e-6)
    assert run.state.examples == 2002
