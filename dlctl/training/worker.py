"""The main function of a worker: build the data, the model and the optimizer, train, and save."""

from __future__ import annotations

import torch
from torch import nn

from dlctl.data.loader import BatchLoader
from dlctl.distributed.collectives import any_rank
from dlctl.hf.half_on_cpu import widen_slow_layers
from dlctl.model.activations.policy import apply_cache_settings
from dlctl.model.batches import to_device
from dlctl.model.engine import TrainingEngine
from dlctl.model.frozen_weights import Checksums, FrozenWeights
from dlctl.model.seeding import keep_cudnn_dropout_state
from dlctl.model.step_function import StepFunction
from dlctl.protocol.paths import OUTPUTS
from dlctl.records.folder import MODEL
from dlctl.spec.run.strategy import ALL_REDUCE, AVERAGING, PARAMETER_SERVER
from dlctl.training.checkpointer import Checkpointer
from dlctl.training.checkpoints.manager import CheckpointManager
from dlctl.training.checkpoints.weights import unsavable_keys
from dlctl.training.dataloaders import build_loaders
from dlctl.training.evaluation.evaluate import Evaluation, eval_mode
from dlctl.training.evaluation.evaluators import Evaluator, InlineEvaluator, RemoteEvaluator
from dlctl.training.final_model import save_final_model
from dlctl.training.model_building import agreed_by_all_workers, build_with_checksums
from dlctl.training.runtime.task import TaskRuntime
from dlctl.training.sharding.build import build_sharded_model, replicas_of
from dlctl.training.sharding.engine import ShardedEngine
from dlctl.training.strategies.all_reduce import AllReduceStrategy
from dlctl.training.strategies.averaging.local_sgd import AveragingStrategy
from dlctl.training.strategies.averaging.streaming import StreamingStrategy
from dlctl.training.strategies.base import Strategy
from dlctl.training.strategies.parameter_server.worker import ParameterServerStrategy
from dlctl.training.trainer import Trainer
from dlctl.training.worker_state import WorkerState
from dlctl.training.worker_state_dict import WorkerStateDict

_STRATEGIES: dict[str, type[Strategy]] = {
    ALL_REDUCE: AllReduceStrategy,
    AVERAGING: AveragingStrategy,
    PARAMETER_SERVER: ParameterServerStrategy,
}


def run_worker(runtime: TaskRuntime, checkpoints: CheckpointManager) -> None:
    worker, trainer = build_worker(runtime, checkpoints, make_strategy(runtime))
    _report_plan(worker)
    trainer.train()

    any_rank(True)  # This is a barrier: the model is saved only if every worker has finished.
    if runtime.rank == 0 or worker.sharded:
        runtime.reporter.set_activity("saving")
        save_final_model(worker)
    worker.hooks.release()


def make_strategy(runtime: TaskRuntime) -> Strategy:
    settings = runtime.config.strategy
    return (StreamingStrategy if settings.is_streaming else _STRATEGIES[settings.kind])(runtime)


def build_worker(
    runtime: TaskRuntime, checkpoints: CheckpointManager, strategy: Strategy
) -> tuple[WorkerState, Trainer]:
    """Build all that training needs, and restore any checkpoint. This is a collective."""
    config, reporter = runtime.config, runtime.reporter
    has_evaluator_task = bool(runtime.with_role("evaluator"))

    reporter.set_activity("loading data")
    if config.data.eval and not has_evaluator_task:
        loader, eval_loader = build_loaders(runtime, "train", "eval")
    else:
        [loader], eval_loader = build_loaders(runtime, "train"), None

    reporter.set_activity("building model")
    engine, checksums = _build_engine(runtime, strategy, loader, checkpoints.rebuilt)
    frozen = FrozenWeights(engine.named_parameters(), checksums, config)
    frozen.keep_only(agreed_by_all_workers(runtime, checksums))
    model = engine.model
    if names := engine.step_function.untrained_parameters():
        reporter.warn(
            f"the loss's own {names[0]} is not trained; put it in the model, and use `step`"
        )

    if config.data.pack:
        from dlctl.hf.packing import check_keeps_examples_apart

        with eval_mode(model):
            check_keeps_examples_apart(model, runtime.device)

    evaluator: Evaluator | None = None
    if eval_loader:
        evaluation = Evaluation(runtime, eval_loader, model, engine.step_function)
        evaluator = InlineEvaluator(runtime, evaluation)
    elif has_evaluator_task:
        evaluator = RemoteEvaluator(runtime, model, frozen)

    output_dir = runtime.folder / OUTPUTS / runtime.name.file_stem
    output_dir.mkdir(parents=True, exist_ok=True)
    worker = WorkerState(runtime, checkpoints, engine, frozen, loader, output_dir)
    state = WorkerStateDict(worker)
    state.snapshot()  # A hook whose state cannot be saved should fail now, and not hours later.
    shared, own = state.restore(checkpoints.resume_point) if checkpoints.resume_point else ({}, {})
    strategy.setup(worker)
    strategy.load_state_dict(shared)
    strategy.load_rank_state_dict(own)
    return worker, Trainer(worker, strategy, evaluator, Checkpointer(worker, strategy, state))


def _build_engine(
    runtime: TaskRuntime, strategy: Strategy, loader: BatchLoader, left_out: Checksums
) -> tuple[TrainingEngine, Checksums]:
    """Build the model, shard or wrap it, and then build the optimizer over its parameters.

    The checksums are those of the model's frozen weights, and of any that a checkpoint `left_out`.
    """
    if replicas := replicas_of(runtime):
        sharded, checksums = build_sharded_model(runtime, replicas, left_out)
        _prepare_model(runtime, sharded.model, loader)
        return ShardedEngine(runtime.config, sharded), checksums
    model, checksums = build_with_checksums(runtime, left_out)
    model = strategy.wrap_model(model)
    _prepare_model(runtime, model, loader)
    return TrainingEngine(runtime.config, model, runtime.device), checksums


def _prepare_model(runtime: TaskRuntime, model: nn.Module, loader: BatchLoader) -> None:
    """Initialize lazy layers, then apply activation checkpointing and compilation in place."""
    config, device = runtime.config, runtime.device
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        # Lazy layers take their shapes from a first batch, and DDP needs the shapes before that.
        random_state = torch.get_rng_state()
        if first := loader.first_batch():
            torch.set_rng_state(random_state)
            with eval_mode(model):
                StepFunction(config, device)(model, to_device(first.data, device))
    if config.pretrained and device.type == "cpu":
        widen_slow_layers(model)
    keep_cudnn_dropout_state(model, device)
    for warning in apply_cache_settings(model, config.cache, device):
        runtime.reporter.warn(warning)
    if keys := unsavable_keys(model):
        runtime.reporter.warn(f"{MODEL} holds tensors only, and will lack {keys[0]}")
    if config.training.compile:
        model.compile()  # Compiling in place keeps the model's class and the names of its weights.


def _report_plan(worker: WorkerState) -> None:
    progress = worker.progress
    worker.runtime.reporter.emit_for_run(
        {
            "type": "plan",
            "steps": worker.total_steps,
            "epochs": worker.total_epochs,
            "parameters": sum(each.numel() for each in worker.engine.model.parameters()),
            "start": {
                "step": progress.step,
                "epoch": progress.epoch,
                "examples": progress.examples,
            },
            "metrics": progress.metrics,
        }
    )
