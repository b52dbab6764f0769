"""These tests check which factory arguments the launcher refuses, and which it leaves to hosts."""

import sys

import pytest

from dlctl.errors import SettingError, format_key
from dlctl.memory.analysis.factory_check import FactoryCheck
from dlctl.memory.trace.sample_batches import DatasetCache
from dlctl.spec.load.run_file import load_run_file

PROJECT = """
import dataclasses, os, pathlib
import torch
import dlctl

def model(width=4, dtype="float32", weights=None, kernels="plain", **options):
    if weights and not os.path.exists(weights):
        raise ValueError(f"cannot read {weights}")
    if kernels == "fast":
        import only_on_the_hosts
    if kernels == "optional":
        None.optional
    if kernels == "BY_VARIABLE":
        os.environ[kernels]
    if kernels == "flash":
        raise ValueError("kernels=flash needs a GPU")
    return torch.nn.Linear(4, width, dtype=getattr(torch, dtype), **options)

def rows(count, rank=0):
    pathlib.Path("rows-ran").touch()
    return [(torch.zeros(4), 0)] * count

def grouped(model, lr=0.1):
    return torch.optim.SGD([{"params": [each]} for each in model.parameters()], lr)

def scaled(factor: float = 1.0):
    return lambda *arguments: 0.0

def sized(size: int = 1):
    return scaled() if size == "auto" else scaled(size)

class Diary(dlctl.Hook):
    def __init__(self, name, every: int = 1):
        pathlib.Path("hook-ran").touch()

class Plain(dlctl.Hook):
    pass

@dataclasses.dataclass
class Timer(dlctl.Hook):
    seconds: float = 1.0
"""
RUN_FILE = """
model: factories_to_check.py:model
data:
  train: {factory: factories_to_check.py:rows, args: {count: 8}}
  eval: {factory: factories_to_check.py:rows, args: {count: 4}}
"""


def own(name, args="{}"):
    return f"{{factory: factories_to_check.py:{name}, args: {args}}}"


def step_rate(args):
    return f"scheduler={{factory: torch.optim.lr_scheduler:StepLR, interval: step, args: {args}}}"


@pytest.fixture
def check(tmp_path, monkeypatch):
    (tmp_path / "factories_to_check.py").write_text(PROJECT)
    (tmp_path / "run.yaml").write_text(RUN_FILE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(*overrides, will_trace=True):
        config = load_run_file("run.yaml", overrides=overrides).config
        FactoryCheck(config, DatasetCache() if will_trace else None).run()

    yield run
    sys.modules.pop("factories_to_check", None)


WRONG_WITHOUT_RUNNING_THE_PROJECT = [
    ("optimizer.args.lr=abc", "optimizer.args.lr"),
    ("optimizer.args.lr=-1", "optimizer.args.lr"),
    ("optimizer.args.lr=null", "optimizer.args.lr"),
    ("optimizer.args={lr: abc, betas: xyz}", "optimizer.args.lr"),
    ("optimizer.args.betas=[0.9, 2]", "optimizer.args.betas"),
    ("optimizer.args.momentum=0.9", "optimizer.args.momentum"),
    (step_rate("{}"), "scheduler"),
    (step_rate("{step_size: abc}"), "scheduler.args.step_size"),
    (
        "loss={factory: torch.nn:CrossEntropyLoss, args: {label_smoothing: abc}}",
        "loss.args.label_smoothing",
    ),
    ("data.eval.args.cuont=3", "data.eval.args.cuont"),
    (f"data.train={own('rows')}", "data.train"),
    (f"data.collate={own('scaled', '{by: 2}')}", "data.collate.args.by"),
    (f"step={own('scaled', '{factor: abc}')}", "step.args.factor"),
    (f"predict={own('rows')}", "predict"),
    (f"metrics.top={own('scaled', '{k: 5}')}", "metrics.top.args.k"),
    (f"hooks=[{own('Diary')}]", "hooks[0]"),
    (f"hooks=[{own('Diary', '{name: a, every: abc}')}]", "hooks[0].args.every"),
    (f"hooks=[{own('Plain', '{every: 1}')}]", "hooks[0].args.every"),
]
WRONG_WHEN_RUN = [
    ("model.args.width=abc", "model.args.width"),
    ("model.args.width=-3", "model.args.width"),
    ("model.args.dtype=flaot", "model.args.dtype"),
    ("model.args.bais=false", "model.args.bais"),
    ("data.train.args.count=abc", "data.train.args.count"),
    ("data.eval.args.count=2.5", "data.eval.args.count"),
    (f"optimizer={own('grouped', '{lr: abc}')}", "optimizer.args.lr"),
    (f"hooks=[{own('Timer', '{minutes: 1}')}]", "hooks[0].args.minutes"),
]


@pytest.mark.parametrize(
    ("override", "key", "will_trace"),
    [(*each, False) for each in WRONG_WITHOUT_RUNNING_THE_PROJECT]
    + [(*each, True) for each in WRONG_WHEN_RUN],
)
def test_a_wrong_argument_is_named(check, override, key, will_trace):
    with pytest.raises(SettingError) as raised:
        check(override, will_trace=will_trace)
    assert format_key(raised.value.key) == key
    assert will_trace or "factories_to_check" not in sys.modules


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.args.weights=/only/on/the/hosts"],
        ["model.args.kernels=fast"],
        ["optimizer.factory=torch.optim:OfNextYear"],
        ["model.args.kernels=flash"],
        ["model.args.kernels=optional"],
        ["model.args.kernels=BY_VARIABLE"],
        ["model={factory: only_on_the_hosts:build, args: {any: thing}}"],
        [f"step={own('sized', '{size: auto}')}"],
        ["optimizer.args.newer=true", "environment.requirements=[torch==99.0]"],
        [
            f"optimizer={own('grouped')}",
            "scheduler={factory: torch.optim.lr_scheduler:OneCycleLR, interval: step}",
            "scheduler.args.max_lr=[0.1, 0.2]",
        ],
    ],
)
def test_what_may_work_on_the_hosts_passes_and_no_hook_is_made(check, tmp_path, overrides):
    check(*overrides, f"hooks=[{own('Diary', '{name: a}')}]")
    assert not (tmp_path / "hook-ran").exists()


def test_data_is_built_only_where_the_trace_would_build_it(check, tmp_path):
    check(will_trace=False)
    check("example=[{shape: [4]}, {shape: [], dtype: int64}]")
    assert not (tmp_path / "rows-ran").exists()
    check()
    assert (tmp_path / "rows-ran").exists()
