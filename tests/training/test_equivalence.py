"""Any number of workers must equal one plain PyTorch process with the summed batch."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, AdamW, lr_scheduler

from dlctl.model.optimizers import build_optimizer
from dlctl.spec.load.run_file import load_run_file
from tests.support import PROJECT
from tests.support.project import nets, sets
from tests.support.reference import assert_same_weights, classify, train_plainly

TAGGER = {"model": "nets.py:Tagger", "data.train": "sets.py:sentences"}


def test_one_worker_is_plain_pytorch_bit_for_bit(local_cluster):
    run = local_cluster.train(1, {"optimizer": {"factory": "torch.optim:AdamW"}})
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.points(), 4, optimizer=AdamW), 0)


@pytest.mark.parametrize(
    ("workers", "accumulate", "count"),
    [(2, 1, 37), (3, 1, 37), (3, 1, 31), (1, 3, 37), (2, 3, 37), (3, 2, 53), (4, 1, 2)],
)
def test_uneven_data_and_accumulation(either_cluster, workers, accumulate, count):
    run = either_cluster.train(
        workers, {"training.accumulate": accumulate, "data.train.args.count": count}
    )
    plain = train_plainly(nets.mlp, sets.points(count), workers * 4 * accumulate)
    assert_same_weights(run.weights, plain)
    assert run.state.examples == 2 * count


@pytest.mark.parametrize(("workers", "accumulate"), [(3, 1), (2, 2)])
def test_padded_targets_and_tied_weights(either_cluster, workers, accumulate):
    run = either_cluster.train(workers, TAGGER | {"training.accumulate": accumulate})
    plain = train_plainly(nets.Tagger, sets.sentences(), workers * 4 * accumulate)
    assert_same_weights(run.weights, plain)
    nets.Tagger().load_state_dict(run.weights, strict=True)


def test_a_batch_with_every_target_ignored(either_cluster):
    run = either_cluster.train(2, TAGGER | {"data.train": "sets.py:with_blank_rows"})
    assert_same_weights(run.weights, train_plainly(nets.Tagger, sets.with_blank_rows(), 8))


def test_a_loss_function_with_its_own_ignore_index(local_cluster):
    run = local_cluster.train(
        2, TAGGER | {"data.train.args.filler": 0, "loss": "nets.py:flat_loss"}
    )
    plain = train_plainly(
        nets.Tagger, sets.sentences(filler=0), 8, loss=lambda m, b: nets.flat_loss(m(b[0]), b[1])
    )
    assert_same_weights(run.weights, plain)


@pytest.mark.parametrize(
    ("setting", "loss"),
    [
        ({"factory": "nets.py:class_weighted"}, nets.class_weighted()),
        (
            {"factory": "torch.nn:CrossEntropyLoss", "args": {"reduction": "sum"}},
            nn.CrossEntropyLoss(reduction="sum"),
        ),
        ("torch.nn:MultiMarginLoss", nn.MultiMarginLoss()),
    ],
)
def test_batches_are_combined_by_the_losses_own_denominator(either_cluster, setting, loss):
    run = either_cluster.train(3, {"loss": setting})
    plain = train_plainly(nets.mlp, sets.points(), 12, loss=lambda m, b: loss(m(b[0]), b[1]))
    assert_same_weights(run.weights, plain)


def test_mapping_batches_whose_labels_the_model_shifts(local_cluster):
    run = local_cluster.train(3, {"model": "nets.py:NextToken", "data.train": "sets.py:mappings"})
    plain = train_plainly(nets.NextToken, sets.mappings(), 12, loss=lambda m, b: m(**b)["loss"])
    assert_same_weights(run.weights, plain)


def test_several_inputs(local_cluster):
    run = local_cluster.train(2, {"model": "nets.py:TwoInputs", "data.train": "sets.py:pairs"})
    assert_same_weights(run.weights, train_plainly(nets.TwoInputs, sets.pairs(), 8))


def test_a_custom_step_with_a_weight_and_other_means(either_cluster):
    run = either_cluster.train(
        3, TAGGER | {"step": "nets.py:masked_step", "data.eval": "sets.py:sentences"}
    )
    assert_same_weights(run.weights, train_plainly(nets.Tagger, sets.sentences(), 12))
    tags = sets.sentences().tensors[1]
    mean_tag = pytest.approx(tags[tags != -100].float().mean().item())
    assert run.metrics["tag"] == mean_tag
    assert run.metrics["eval_tag"] == mean_tag


def test_collate(local_cluster):
    run = local_cluster.train(
        2, TAGGER | {"data.train": "sets.py:ragged", "data.collate": "sets.py:pad"}
    )
    plain = train_plainly(nets.Tagger, sets.ragged(), 8, collate_fn=sets.pad)
    assert_same_weights(run.weights, plain)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_unused_parameters_get_no_weight_decay_or_momentum(either_cluster, accumulate):
    args = {"lr": 0.1, "weight_decay": 0.1, "momentum": 0.9}
    run = either_cluster.train(
        2,
        {"model": "nets.py:Branching", "optimizer.args": args, "training.accumulate": accumulate},
    )
    plain = train_plainly(
        nets.Branching, sets.points(), 8 * accumulate, optimizer=lambda p: SGD(p, **args)
    )
    assert_same_weights(run.weights, plain)


def test_frozen_parameters(either_cluster):
    run = either_cluster.train(2, {"model": "nets.py:half_frozen"})
    assert_same_weights(run.weights, train_plainly(nets.half_frozen, sets.points(), 8))


def test_parameters_that_a_hook_thaws_are_synchronised(either_cluster):
    run = either_cluster.train(2, {"model": "nets.py:half_frozen", "hooks": ["watchers.py:Thaw"]})
    first = train_plainly(nets.half_frozen, sets.points(), 8, epochs=1)
    plain = train_plainly(lambda: first.requires_grad_(True), sets.points(), 8, epochs=1)
    assert_same_weights(run.weights, plain)


def test_sparse_gradients_with_an_empty_last_batch(local_cluster):
    run = local_cluster.train(2, TAGGER | {"model.args.sparse": True, "data.train.args.count": 17})
    plain = train_plainly(lambda: nets.Tagger(sparse=True), sets.sentences(17), 8)
    assert_same_weights(run.weights, plain)


def test_lazy_layers(either_cluster):
    def built():
        model = nets.lazy()
        model(torch.zeros(1, 5))
        return model

    run = either_cluster.train(2, {"model": "nets.py:lazy"})
    assert_same_weights(run.weights, train_plainly(built, sets.points(), 8))


def test_clipping_acts_on_the_combined_gradient(either_cluster):
    run = either_cluster.train(3, {"training.clip_norm": 0.05, "hooks": ["watchers.py:Diary"]})
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.points(), 12, clip=0.05))
    assert run.notes(2)["norms"] == pytest.approx([0.05] * 8, rel=1e-3)


@pytest.mark.parametrize(("interval", "total"), [("step", 10), ("epoch", 2)])
def test_schedulers_are_told_how_often_they_will_step(local_cluster, interval, total):
    run = local_cluster.train(2, {"scheduler": {"factory": "nets.py:decay", "interval": interval}})
    plain = train_plainly(
        nets.mlp,
        sets.points(),
        8,
        scheduler=lambda optimizer: lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total),
        per_epoch=interval == "epoch",
    )
    assert_same_weights(run.weights, plain)


def test_an_optimizer_factory_that_takes_the_model(local_cluster):
    run = local_cluster.train(2, {"optimizer": "nets.py:two_rates"})

    def two_rates(parameters):
        return SGD([{"params": parameters[:2], "lr": 0.01}, {"params": parameters[2:]}], lr=0.2)

    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.points(), 8, optimizer=two_rates))


def test_drop_last(local_cluster):
    run = local_cluster.train(2, {"data.drop_last": True})
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.points(), 8, drop_last=True))


def test_a_stream(either_cluster):
    run = either_cluster.train(3, {"data.train": "sets.py:Stream"})
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.points(), 12))
    assert (run.state.step, run.state.examples) == (8, 74)


def test_the_chief_trains_as_rank_0(local_cluster):
    jobs = {"worker": {3: "localhost"}, "chief": ["localhost"], "ps": ["elsewhere"]}
    run = local_cluster.train(0, {"cluster": {"jobs": jobs}})
    assert {name: task.rank for name, task in run.state.tasks.items()} == {
        "chief:0": 0,
        "worker:3": 1,
    }
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.points(), 8))


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 1e-2), ("fp16", 2e-3)])
def test_mixed_precision(either_cluster, precision, tolerance):
    changes = {"training.precision": precision, "step": "nets.py:dtype_step"}
    run = either_cluster.train(
        2, changes | {"training.clip_norm": 0.5, "data.train.args.count": 40}
    )
    plain = train_plainly(nets.mlp, sets.points(40), 8, clip=0.5)
    assert_same_weights(run.weights, plain, tolerance)
    assert run.metrics["bits"] == 16


def test_compile_keeps_the_weights_and_their_names(local_cluster):
    changes = {"training.compile": True, "step": "nets.py:compiling_step"}
    run = local_cluster.train(2, changes | {"data.train.args.count": 8})
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.points(8), 8))
    assert run.metrics["compiled"] == 1


def test_the_reported_loss_is_the_last_epochs_mean(either_cluster):
    seen = []

    def noting(model, batch):
        seen.append((classify(model, batch).item(), len(batch[1])))
        return cross_entropy(model(batch[0]), batch[1])

    train_plainly(nets.mlp, sets.points(), 12, loss=noting)
    run = either_cluster.train(3, {"hooks": ["watchers.py:Diary"]})
    assert run.metrics["loss"] == pytest.approx(sum(loss * n for loss, n in seen[4:]) / 37, 1e-5)
    assert run.notes(1)["losses"] == pytest.approx([loss for loss, _ in seen], 1e-5)


@pytest.mark.gpu
def test_one_worker_on_each_gpu(local_cluster):
    workers = min(2, torch.cuda.device_count())
    run = local_cluster.train(workers, {"training.device": "cuda", "data.eval": "sets.py:points"})
    assert_same_weights(run.weights, train_plainly(nets.mlp, sets.points(), 4 * workers), 1e-4)


def test_adam_is_fused_only_where_several_workers_round_otherwise_anyway():
    def is_fused(hosts, **args):
        settings = {"optimizer": {"factory": "torch.optim:Adam", "args": args}}
        config = load_run_file(PROJECT / "run.yaml", hosts=hosts, overrides=settings).config
        return bool(build_optimizer(config, nets.mlp()).defaults["fused"])

    asked = [
        is_fused("a"),
        is_fused("a,b"),
        is_fused("a,b", fused=False),
        is_fused("a,b", foreach=True),
    ]
    assert asked == [False, True, False, False]
