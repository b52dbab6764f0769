"""A worker's job: build the data and the model, train, and save."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

from dlctl.data.loader import BatchLoader
from dlctl.distributed.collectives import any_rank
from dlctl.model.activations.policy import apply_cache_settings
from dlctl.model.batches import to_device
from dlctl.model.engine import TrainingEngine, build_model
from dlctl.model.seeding import keep_cudnn_dropout_state
from dlctl.model.step_function import StepFunction
from dlctl.protocol.paths import OUTPUTS, TRAINED
from dlctl.records.folder import MODEL
from dlctl.spec.run.strategy import ALL_REDUCE, AVERAGING, PARAMETER_SERVER
from dlctl.training.checkpointer import Checkpointer
from dlctl.training.checkpoints.weights import save_weights, unsavable_keys
from dlctl.training.checkpoints.worker_state import WorkerStateDict
from dlctl.training.dataloaders import open_feeds
from dlctl.training.evaluation.evaluate import Evaluation, eval_mode
from dlctl.training.evaluation.evaluators import OnEvaluator, OnWorkers, Scorer
from dlctl.training.runtime.task import TaskRuntime
from dlctl.training.strategies.all_reduce import AllReduce
from dlctl.training.strategies.averaging.local_sgd import Averaging
from dlctl.training.strategies.base import Strategy
from dlctl.training.strategies.parameter_server.worker import ParameterServerWorker
from dlctl.training.trainer import Trainer
from dlctl.training.worker_state import Trainee

_STRATEGIES: dict[str, Callable[[Trainee], Strategy]] = {
    ALL_REDUCE: AllReduce,
    AVERAGING: Averaging,
    PARAMETER_SERVER: ParameterServerWorker,
}


def work(post: TaskRuntime) -> None:
    config, reporter = post.config, post.reporter
    has_evaluator = bool(post.with_role("evaluator"))

    reporter.doing("loading data")
    scores_here = config.data.eval and not has_evaluator
    feed, *held_out = (
        open_feeds(post, "train", "eval") if scores_here else open_feeds(post, "train")
    )

    reporter.doing("building model")
    learner = TrainingEngine(config, _prepare_model(post, feed), post.device)
    if names := learner.step_function.untrained_parameters():
        text = f"the loss's own {names[0]} is not trained; put it in the model, and use `step`"
        reporter.once("warning", text=text)
    scorer: Scorer | None = None
    if held_out:
        scorer = OnWorkers(
            post, Evaluation(post, held_out[0], learner.model, learner.step_function)
        )
    elif has_evaluator:
        scorer = OnEvaluator(post, learner.model)
    output_dir = post.folder / OUTPUTS / post.name.file_stem
    output_dir.mkdir(parents=True, exist_ok=True)
    trainee = Trainee(post, learner, feed, output_dir)
    parameters = sum(parameter.numel() for parameter in learner.model.parameters())
    state = WorkerStateDict(trainee)
    state.own()  # a hook whose state cannot be saved should fail now
    saved = state.restore(post.origin) if post.origin else {}
    strategy = _STRATEGIES[config.strategy.kind](trainee)
    strategy.restore(saved)
    progress = trainee.progress
    reporter.once(
        "plan",
        steps=trainee.steps,
        epochs=trainee.epochs,
        parameters=parameters,
        start={"step": progress.step, "epoch": progress.epoch, "examples": progress.examples},
        metrics=progress.metrics,
    )
    Trainer(trainee, strategy, scorer, Checkpointer(trainee, strategy, state)).run()

    any_rank(True)  # a model is saved only if every worker came through
    if post.rank == 0:
        reporter.doing("saving")
        save_weights(learner.model, post.folder / TRAINED / MODEL)


def _prepare_model(post: TaskRuntime, feed: BatchLoader) -> nn.Module:
    config, device = post.config, post.device
    model = build_model(config).to(device)
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        # Lazy layers take their shapes from a first batch, which DDP cannot wait for.
        random_state = torch.get_rng_state()
        if first := feed.first_batch():
            torch.set_rng_state(random_state)
            with eval_mode(model):
                StepFunction(config, device)(model, to_device(first.data, device))
    keep_cudnn_dropout_state(model, device)
    for warning in apply_cache_settings(model, config.cache, device):
        post.reporter.once("warning", text=warning)
    if keys := unsavable_keys(model):
        post.reporter.once("warning", text=f"{MODEL} holds tensors only, and will lack {keys[0]}")
    if config.training.compile:
        model.compile()  # in place, which keeps its class and the names of its weights
    return model
