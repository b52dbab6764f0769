"""These helpers make memory reports in the test's process, which saves an import of torch."""

from dlctl.memory.accounting import TaskBudget, task_budgets
from dlctl.memory.analysis.estimator import Estimator
from dlctl.memory.input_tracking import TraceInputs
from dlctl.memory.messages import EstimateReply, EstimateRequest
from dlctl.memory.report import MemoryReport
from dlctl.memory.strategy_overhead import TaskRole
from dlctl.spec.placement.api import place_offline
from dlctl.spec.run.config import RunConfig
from tests.memory.zoo import CASES

NUMBERS = [{"shape": [64]}, {"shape": [], "dtype": "int64"}]
LLAMA_8B = {
    "factory": "tests.memory.zoo:from_transformers",
    "args": {
        "model": "LlamaForCausalLM",
        "config": "LlamaConfig",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "use_cache": False,
    },
}


def report_of(
    settings, *, mode="training", device="cpu", budget=None, workers=1, per_host=1, **options
):
    on_gpu = device == "cuda"
    sizes = (budget, None) if on_gpu else (None, budget)
    budgets = [
        TaskBudget(
            f"worker:{n}",
            f"host{n // per_host}",
            "cuda:0" if on_gpu else "cpu",
            *sizes,
            1,
            TaskRole(workers=workers, workers_on_host=per_host),
        )
        for n in range(workers)
    ]
    config = RunConfig.model_validate(settings).to_yaml()
    request = EstimateRequest(
        config=config, mode=mode, device=device, threads=1, budgets=budgets, **options
    )
    return MemoryReport(Estimator(request).estimate(), budgets)


def report_for_cluster(settings, *, mode="training", device="cpu"):
    """Return the report for the tasks and budgets of the cluster in these settings."""
    config = RunConfig.model_validate(settings)
    budgets = task_budgets(place_offline(config), config)
    request = EstimateRequest(
        config=config.to_yaml(), mode=mode, device=device, threads=1, budgets=budgets
    )
    return MemoryReport(Estimator(request).estimate(), budgets)


def reply_that_read(*paths):
    """Return a tracing process's reply for a tiny model, whose trace read these files."""
    model = {"factory": "torch.nn:Linear", "args": {"in_features": 64, "out_features": 2}}
    config = RunConfig.model_validate({"model": model, "example": NUMBERS}).to_yaml()
    budgets = [TaskBudget("worker:0", "host0", "cpu", None, None, 1)]
    request = EstimateRequest(config=config, device="cpu", threads=1, budgets=budgets)
    return EstimateReply(estimate=Estimator(request).estimate(), inputs=TraceInputs([*paths], []))


def settings_of(case, training=None, **others):
    """Return the run file for one of the zoo's cases."""
    return {
        "model": {"factory": "tests.memory.zoo:model", "args": {"case": case}},
        "data": {"train": {"factory": "tests.memory.zoo:examples", "args": {"case": case}}},
        "training": {"batch_size": CASES[case].batch_size, **(training or {})},
        **others,
    }


def shallow_settings(batch_size, **others):
    """Return the run file for ten blocks of the deep MLP, which are quick to trace."""
    model = {"factory": "tests.memory.zoo:deep_mlp", "args": {"depth": 10}}
    return {**settings_of("deep mlp", {"batch_size": batch_size}), "model": model, **others}


def unusual_settings(name, batch_size=512):
    return {
        "model": {"factory": "tests.memory.unusual_models:build", "args": {"name": name}},
        "example": NUMBERS,
        "optimizer": {"factory": "torch.optim:SGD"},
        "training": {"batch_size": batch_size},
    }


def sharded_report(case, workers, training=None, over="all", **options):
    """Report on a model of the zoo, sharded over these workers with a fused AdamW."""
    optimizer = {"factory": "torch.optim:AdamW", "args": {"fused": True}}
    settings = settings_of(case, training, optimizer=optimizer, sharding={"over": over})
    return report_of(settings, workers=workers, **options)
