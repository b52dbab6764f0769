"""Train PyTorch models on the SSH machines you already have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Each name is imported on first use, so that `import dlctl` does not import torch.
_MODULE_OF = {
    "CacheMode": "dlctl.spec.run.activations",
    "ClusterConfig": "dlctl.spec.cluster.config",
    "Comparison": "dlctl.views.comparison",
    "DlctlError": "dlctl.errors",
    "DoesNotFitError": "dlctl.errors",
    "ExportResult": "dlctl.export.api",
    "Hook": "dlctl.training.hooks",
    "HookContext": "dlctl.training.hooks",
    "HostError": "dlctl.errors",
    "HostUsage": "dlctl.launch.gpu_queue.ps",
    "InferenceError": "dlctl.errors",
    "MemoryReport": "dlctl.memory.report",
    "ParallelInference": "dlctl.serving.parallel_inference",
    "ParameterServerTrainer": "dlctl.training.strategies.parameter_server.trainer",
    "PlanOption": "dlctl.planning.result",
    "PlanResult": "dlctl.planning.result",
    "QueueFullError": "dlctl.errors",
    "RequirementError": "dlctl.errors",
    "RunResult": "dlctl.records.result",
    "Server": "dlctl.distributed.server",
    "ServerDef": "dlctl.spec.cluster.config",
    "SpecError": "dlctl.errors",
    "StoppedError": "dlctl.errors",
    "SweepResult": "dlctl.sweeps.result",
    "TaskStack": "dlctl.launch.stacks",
    "TrainingError": "dlctl.errors",
    "UnavailableError": "dlctl.errors",
    "compare": "dlctl.views.comparison",
    "export_model": "dlctl.export.api",
    "memory_report": "dlctl.launch.memory_report",
    "plan": "dlctl.planning.api",
    "ps": "dlctl.launch.gpu_queue.ps",
    "runs": "dlctl.launch.list_runs",
    "set_cache_mode": "dlctl.model.activations.policy",
    "stacks": "dlctl.launch.stacks",
    "sweep": "dlctl.sweeps.api",
    "train": "dlctl.launch.api",
}
__all__ = list(_MODULE_OF)

if TYPE_CHECKING:
    from dlctl.distributed.server import Server as Server
    from dlctl.errors import DlctlError as DlctlError
    from dlctl.errors import DoesNotFitError as DoesNotFitError
    from dlctl.errors import HostError as HostError
    from dlctl.errors import InferenceError as InferenceError
    from dlctl.errors import QueueFullError as QueueFullError
    from dlctl.errors import RequirementError as RequirementError
    from dlctl.errors import SpecError as SpecError
    from dlctl.errors import StoppedError as StoppedError
    from dlctl.errors import TrainingError as TrainingError
    from dlctl.errors import UnavailableError as UnavailableError
    from dlctl.export.api import ExportResult as ExportResult
    from dlctl.export.api import export_model as export_model
    from dlctl.launch.api import train as train
    from dlctl.launch.gpu_queue.ps import HostUsage as HostUsage
    from dlctl.launch.gpu_queue.ps import ps as ps
    from dlctl.launch.list_runs import runs as runs
    from dlctl.launch.memory_report import memory_report as memory_report
    from dlctl.launch.stacks import TaskStack as TaskStack
    from dlctl.launch.stacks import stacks as stacks
    from dlctl.memory.report import MemoryReport as MemoryReport
    from dlctl.model.activations.policy import set_cache_mode as set_cache_mode
    from dlctl.planning.api import plan as plan
    from dlctl.planning.result import PlanOption as PlanOption
    from dlctl.planning.result import PlanResult as PlanResult
    from dlctl.records.result import RunResult as RunResult
    from dlctl.serving.parallel_inference import ParallelInference as ParallelInference
    from dlctl.spec.cluster.config import ClusterConfig as ClusterConfig
    from dlctl.spec.cluster.config import ServerDef as ServerDef
    from dlctl.spec.run.activations import CacheMode as CacheMode
    from dlctl.sweeps.api import sweep as sweep
    from dlctl.sweeps.result import SweepResult as SweepResult
    from dlctl.training.hooks import Hook as Hook
    from dlctl.training.hooks import HookContext as HookContext
    from dlctl.training.strategies.parameter_server.trainer import (
        ParameterServerTrainer as ParameterServerTrainer,
    )
    from dlctl.views.comparison import Comparison as Comparison
    from dlctl.views.comparison import compare as compare


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'dlctl' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
