"""A sharded run must equal one plain PyTorch process with the summed batch."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.optim import SGD, AdamW

from tests.support.project import nets, sets, sharded
from tests.support.reference import assert_same_weights, train_plainly

pytestmark = pytest.mark.sharding

SHARDED = {"model": "sharded.py:Classifier", "sharding.over": "all"}
ADAMW = {"optimizer": {"factory": "torch.optim:AdamW", "args": {"lr": 0.01, "eps": 1e-4}}}
adamw = functools.partial(AdamW, lr=0.01, eps=1e-4)
TAGGER = SHARDED | {"model": "sharded.py:Transformer", "data.train": "sets.py:sentences"}


@pytest.mark.parametrize(
    ("workers", "accumulate", "count"), [(2, 1, 37), (4, 1, 37), (2, 3, 53), (3, 1, 2)]
)
def test_uneven_data_accumulation_and_clipping(local_cluster, workers, accumulate, count):
    training = {"training.accumulate": accumulate, "training.clip_norm": 0.5}
    run = local_cluster.train(
        workers, SHARDED | ADAMW | training | {"data.train.args.count": count}
    )
    batch = workers * 4 * accumulate
    plain = train_plainly(sharded.Classifier, sets.points(count), batch, optimizer=adamw, clip=0.5)
    assert_same_weights(run.weights, plain)
    assert run.state.examples == 2 * count


@pytest.mark.parametrize(
    "model", ["partly_frozen", "WithTemperature", "Mixture", "Repeated", "InPlace", "Recurrent"]
)
def test_models_that_fsdp_alone_gets_wrong_or_refuses(local_cluster, model):
    settings = {"model": f"sharded.py:{model}", "training.clip_norm": 1}
    run = local_cluster.train(2, SHARDED | ADAMW | settings)
    plain = train_plainly(getattr(sharded, model), sets.points(), 8, optimizer=adamw, clip=1)
    assert_same_weights(run.weights, plain)


def test_tied_weights_and_padded_targets(local_cluster):
    run = local_cluster.train(3, TAGGER)
    assert_same_weights(run.weights, train_plainly(sharded.Transformer, sets.sentences(), 12))
    sharded.Transformer().load_state_dict(run.weights, strict=True)


def test_a_batch_with_no_targets_adds_no_nan(local_cluster):
    def loss(model, batch):
        return nets.divides_by_its_count(model, batch)["loss"]

    settings = {"data.train": "sets.py:with_blank_rows", "step": "nets.py:divides_by_its_count"}
    run = local_cluster.train(2, TAGGER | settings | {"optimizer.args.lr": 0.001})
    optimizer = functools.partial(SGD, lr=0.001)
    plain = train_plainly(
        sharded.Transformer, sets.with_blank_rows(), 8, loss=loss, optimizer=optimizer
    )
    assert_same_weights(run.weights, plain)


@pytest.mark.parametrize(
    "settings",
    [
        {"cache.default": "none"},
        {"cache.layers": {"blocks.*.up": "none"}, "sharding.layers": ["blocks.*.up", "blocks.*"]},
        {"sharding.layers": ["stem", "blocks.0-1"], "sharding.offload": True},
    ],
)
def test_cache_modes_named_layers_and_offload(local_cluster, settings):
    run = local_cluster.train(2, SHARDED | settings)
    assert_same_weights(run.weights, train_plainly(sharded.Classifier, sets.points(), 8))


def test_a_recomputed_segment_of_several_sharded_layers(local_cluster):
    settings = {"model": "sharded.py:InPlace", "cache.layers": {"0-4": "none"}}
    run = local_cluster.train(2, SHARDED | settings)
    assert_same_weights(run.weights, train_plainly(sharded.InPlace, sets.points(), 8))


def test_one_worker_can_offload(local_cluster):
    run = local_cluster.train(1, SHARDED | ADAMW | {"sharding.offload": True})
    plain = train_plainly(sharded.Classifier, sets.points(), 4, optimizer=adamw)
    assert_same_weights(run.weights, plain)


@pytest.mark.slow
def test_compile(local_cluster):
    run = local_cluster.train(2, SHARDED | {"training.compile": True, "training.epochs": 1})
    plain = train_plainly(sharded.Classifier, sets.points(), 8, epochs=1)
    assert_same_weights(run.weights, plain)


@pytest.mark.parametrize("model", ["Classifier", "noisy"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_the_unsharded_run(local_cluster, precision, model):
    settings = {"model": f"sharded.py:{model}", "training.precision": precision}
    settings |= {"data.train.args.count": 40, "training.clip_norm": 1, "optimizer.args.lr": 0.05}
    weights = local_cluster.train(2, SHARDED | settings).weights
    torch.testing.assert_close(weights, local_cluster.train(2, settings).weights, rtol=0, atol=0.02)
    assert weights["head.weight"].dtype == torch.float32
    torch.manual_seed(0)
    assert (weights["head.weight"] - getattr(sharded, model)().head.weight).abs().max() > 0.06


def test_all_workers_skip_an_update_that_overflows_in_one_shard(local_cluster):
    settings = {"step": "sharded.py:overflowing_step", "training.precision": "fp16"}
    run = local_cluster.train(2, SHARDED | settings | {"training.steps": 2})
    torch.manual_seed(0)
    assert_same_weights(run.weights, sharded.Classifier(), 0)


def test_a_step_that_uses_the_model_without_calling_it(local_cluster):
    run = local_cluster.train(2, SHARDED | {"step": "sharded.py:step_by_parts"})
    plain = train_plainly(sharded.Classifier, sets.points(), 8, loss=sharded.step_by_parts)
    assert_same_weights(run.weights, plain)


def test_streams_of_different_lengths(local_cluster):
    settings = {"data.train": "sets.py:own_share"}
    weights = local_cluster.train(2, SHARDED | settings).weights
    unsharded = local_cluster.train(2, SHARDED | settings | {"sharding.over": "none"}).weights
    torch.testing.assert_close(weights, unsharded, rtol=0, atol=1e-5)


def test_evaluation_best_weights_and_hooks(local_cluster):
    settings = {
        "data.eval": {"factory": "sets.py:points", "args": {"count": 13, "seed": 5}},
        "checkpoint.best": {"metric": "eval_loss", "mode": "max"},
        "hooks": ["sharded.py:Inspect"],
    }
    run = local_cluster.train(3, SHARDED | settings)
    first, last = (train_plainly(sharded.Classifier, sets.points(), 12, epochs=n) for n in (1, 2))
    points, labels = sets.points(13, seed=5).tensors
    losses = [cross_entropy(model(points), labels).item() for model in (first, last)]
    assert run.metrics["eval_loss"] == pytest.approx(losses[1], abs=1e-5)
    assert losses[0] > losses[1]
    assert_same_weights(load_file(run.folder.best), first)

    notes = [run.notes(rank) for rank in range(3)]
    assert sum(each["held"] for each in notes) == sum(p.numel() for p in last.parameters())
    assert {each["class"] for each in notes} == {"Classifier"}
    torch.testing.assert_close(torch.tensor(notes[2]["scores"]), last(torch.ones(1, 5)).detach())


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.02)])
def test_a_hook_can_unfreeze_a_layer(local_cluster, precision, tolerance):
    settings = {"model": "sharded.py:partly_frozen", "hooks": ["sharded.py:Thaw"]}
    run = local_cluster.train(2, SHARDED | settings | {"training.precision": precision})
    half_way = train_plainly(sharded.partly_frozen, sets.points(), 8, epochs=1)
    frozen = half_way.blocks[0].requires_grad_(True).up.weight.clone()
    assert_same_weights(
        run.weights, train_plainly(lambda: half_way, sets.points(), 8, epochs=1), tolerance
    )
    assert not torch.equal(run.weights["blocks.0.up.weight"], frozen)


def test_workers_may_have_different_hooks(local_cluster):
    logged = local_cluster.train(2, SHARDED | {"hooks": ["sharded.py:logs_on_the_first_worker"]})
    assert logged.error is None
    torch.testing.assert_close(logged.weights, local_cluster.train(2, SHARDED).weights)


def test_a_hook_can_call_the_model_under_mixed_precision(local_cluster):
    settings = {"hooks": ["sharded.py:Inspect"], "training.precision": "bf16"}
    run = local_cluster.train(2, SHARDED | settings)
    torch.manual_seed(0)
    model = sharded.Classifier()
    model.load_state_dict(run.weights)
    scores = torch.tensor(run.notes(1)["scores"])
    torch.testing.assert_close(scores, model(torch.ones(1, 5)).detach(), rtol=0, atol=0.05)


def test_a_hook_can_gather_a_weight_on_one_host_of_two(two_hosts):
    hook = {"factory": "sharded.py:Gather", "args": {"ranks": [2, 3]}}
    run = two_hosts.train(2, SHARDED | {"sharding.over": "host", "hooks": [hook]})
    assert run.notes(2) == run.notes(3) == run.weights["head.weight"].tolist()


def test_a_hosts_workers_build_the_model_one_after_another(local_cluster, tmp_path):
    model = {"factory": "sharded.py:logged", "args": {"folder": str(tmp_path)}}
    assert local_cluster.train(3, SHARDED | {"model": model}).weights
    times = [each for rank in "012" for each in json.loads((tmp_path / rank).read_text())]
    assert times == sorted(times)


@pytest.mark.parametrize("over", ["host", "all"])
def test_two_hosts_of_two_workers(two_hosts, over):
    settings = {"model": "sharded.py:Mixture", "training.accumulate": 2, "training.clip_norm": 0.5}
    settings |= {"data.train.args.count": 75, "hooks": ["sharded.py:Inspect"]}
    run = two_hosts.train(2, ADAMW | settings | {"sharding.over": over})
    plain = train_plainly(sharded.Mixture, sets.points(75), 32, optimizer=adamw, clip=0.5)
    assert_same_weights(run.weights, plain)
    held = sum(run.notes(rank)["held"] for rank in range(4))
    assert held == sum(p.numel() for p in plain.parameters()) * (2 if over == "host" else 1)


def test_gradients_can_travel_in_bf16(two_hosts):
    settings = {"sharding.over": "host", "strategy.compression": "bf16"}
    weights = two_hosts.train(2, SHARDED | settings).weights
    plain = train_plainly(sharded.Classifier, sets.points(), 16)
    assert_same_weights(weights, plain, 2e-3)
    assert (weights["head.weight"] - plain.head.weight).abs().max() > 1e-5


@pytest.mark.parametrize(
    "strategy", [{"outer": {}}, {"optimizer_state": "average"}, {"optimizer_state": "reset"}]
)
def test_averaging_between_sharded_hosts_equals_averaging_between_whole_ones(two_hosts, strategy):
    settings = ADAMW | {
        "model": "sharded.py:WithTemperature",
        "strategy": {"kind": "parameter-averaging", "averaging_frequency": 2, **strategy},
        "data.train.args.count": 48,
    }
    weights = two_hosts.train(2, settings | {"sharding.over": "host"}).weights
    whole = two_hosts.train(1, settings | {"training.batch_size": 8}).weights
    torch.testing.assert_close(weights, whole, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "sharded.py:Diverging"}, "the workers ran different layers"),
        ({"hooks": ["sharded.py:Clamp"]}, "assigning to .data has no effect"),
        *(
            (
                {"hooks": [{"factory": "sharded.py:InspectAlone", "args": {"point": point}}]},
                f"{point} calls the sharded model on 1 of 2 workers",
            )
            for point in ("post_update", "on_end")
        ),
        (
            {"hooks": [{"factory": "sharded.py:Gather", "args": {"ranks": [0]}}]},
            "on_end calls full_tensor() on 1 of 2 workers",
        ),
        ({"step": "sharded.py:skipping_step"}, "a batch was skipped"),
        ({"step": "sharded.py:step_into_a_block"}, "while that layer is not running"),
    ],
)
def test_a_step_that_cannot_be_sharded_is_an_error(local_cluster, settings, message):
    assert message in local_cluster.train(2, SHARDED | settings).error.message
