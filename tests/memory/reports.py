"""Asks the estimator in this process, which spares each test an import of torch."""

from dlctl.memory.accounting import TaskBudget
from dlctl.memory.analysis.estimator import Estimator
from dlctl.memory.messages import EstimateRequest
from dlctl.memory.report import MemoryReport
from dlctl.memory.strategy_overhead import TaskRole
from dlctl.spec.run.config import RunConfig
from tests.memory.zoo import CASES

NUMBERS = [{"shape": [64]}, {"shape": [], "dtype": "int64"}]


def report_of(settings, *, mode="training", device="cpu", budget=None, workers=1, **options):
    on_gpu = device == "cuda"
    budgets = (budget, None) if on_gpu else (None, budget)
    seats = [
        TaskBudget(
            f"worker:{n}",
            f"host{n}",
            "cuda:0" if on_gpu else "cpu",
            *budgets,
            1,
            TaskRole(workers=workers),
        )
        for n in range(workers)
    ]
    config = RunConfig.model_validate(settings).to_yaml()
    question = EstimateRequest(
        config=config, mode=mode, device=device, threads=1, seats=seats, **options
    )
    return MemoryReport(Estimator(question).estimate(), seats)


def settings_of(case, training=None, **others):
    """The run file of one of the zoo's cases."""
    return {
        "model": {"factory": "tests.memory.zoo:model", "args": {"case": case}},
        "data": {"train": {"factory": "tests.memory.zoo:examples", "args": {"case": case}}},
        "training": {"batch_size": CASES[case].batch_size, **(training or {})},
        **others,
    }


def shallow_settings(batch_size, **others):
    """Ten blocks of the deep MLP, which trace in a moment."""
    model = {"factory": "tests.memory.zoo:deep_mlp", "args": {"depth": 10}}
    return {**settings_of("deep mlp", {"batch_size": batch_size}), "model": model, **others}


def unusual_settings(name, batch_size=512):
    return {
        "model": {"factory": "tests.memory.odd_models:build", "args": {"name": name}},
        "example": NUMBERS,
        "optimizer": {"factory": "torch.optim:SGD"},
        "training": {"batch_size": batch_size},
    }
