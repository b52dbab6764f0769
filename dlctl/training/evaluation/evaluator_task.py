"""The evaluator's job: score the snapshots that the first worker sends."""

from __future__ import annotations

from dlctl.model.engine import build_model
from dlctl.model.packing import pack, unpack
from dlctl.model.step_function import StepFunction
from dlctl.model.tensors import ModelTensors
from dlctl.training.checkpoints.best import BestWeights
from dlctl.training.dataloaders import open_feeds
from dlctl.training.evaluation.evaluate import Evaluation
from dlctl.training.evaluation.evaluators import SNAPSHOTS
from dlctl.training.progress import Progress
from dlctl.training.runtime.task import TaskRuntime


def evaluate(post: TaskRuntime) -> None:
    config, reporter, timeline = post.config, post.reporter, post.reporter.timeline
    reporter.doing("loading data")
    [feed] = open_feeds(post, "eval")
    reporter.doing("building model")
    model = build_model(config).to(post.device)
    tensors = ModelTensors(model)
    evaluation = Evaluation(post, feed, model, StepFunction(config, post.device))
    line = post.line(post.name, post.with_role("worker")[0].name, SNAPSHOTS)
    best = BestWeights(post, model)
    scores: dict[str, float] = {}
    while True:
        line.send(pack(scores))
        timeline.enter("waiting")
        reporter.doing("waiting")
        if (snapshot := unpack(line.receive())) is None:
            line.send(pack(None))
            return
        timeline.begin("evaluation")
        timeline.enter("evaluation")
        step, epoch, values = snapshot
        tensors.load(values)
        del snapshot, values
        reporter.follow(progress := Progress(step=step, epoch=epoch))
        reporter.doing("evaluating")
        scores = evaluation.run()
        reporter.metrics("evaluator", scores)
        best.consider(scores, progress, complete=True)
