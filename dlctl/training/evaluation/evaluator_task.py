"""The main function of the evaluator task, which scores snapshots from the first worker."""

from __future__ import annotations

from dlctl.model.engine import build_model
from dlctl.model.frozen_weights import frozen_checksums
from dlctl.model.packing import pack, unpack
from dlctl.model.step_function import StepFunction
from dlctl.model.tensors import ModelTensors
from dlctl.training.checkpoints.best import BestWeights
from dlctl.training.checkpoints.manager import CheckpointManager
from dlctl.training.dataloaders import build_loaders
from dlctl.training.evaluation.evaluate import Evaluation
from dlctl.training.evaluation.evaluators import SNAPSHOT_CHANNEL
from dlctl.training.progress import Progress
from dlctl.training.runtime.task import TaskRuntime


def run_evaluator(runtime: TaskRuntime, checkpoints: CheckpointManager) -> None:
    config, reporter, timeline = runtime.config, runtime.reporter, runtime.timeline
    reporter.set_activity("loading data")
    [loader] = build_loaders(runtime, "eval")
    reporter.set_activity("building model")
    model = build_model(config)
    checksums = frozen_checksums(model, config)
    model.to(runtime.device)
    tensors = ModelTensors(model)
    evaluation = Evaluation(runtime, loader, model, StepFunction(config, runtime.device))
    first_worker = runtime.with_role("worker")[0]
    channel = runtime.open_channel(runtime.name, first_worker.name, SNAPSHOT_CHANNEL)
    base_weights = set(checksums if config.pretrained else ())
    best = BestWeights(runtime, checkpoints.storage, model, lambda: base_weights)
    channel.send(pack(checksums))  # Each message also says that the evaluator is ready.
    while True:
        timeline.enter("waiting")
        reporter.set_activity("waiting")
        if (snapshot := unpack(channel.receive())) is None:
            channel.send(pack(None))
            return
        timeline.begin_phase("evaluation")
        timeline.enter("evaluation")
        step, epoch, values = snapshot
        tensors.load(values)
        base_weights -= values.keys()
        del snapshot, values
        reporter.track(progress := Progress(step=step, epoch=epoch))
        reporter.set_activity("evaluating")
        scores = evaluation.run()
        reporter.report_metrics("evaluator", scores)
        best.save_if_best(scores, progress, complete=True)
        channel.send(pack(scores))
