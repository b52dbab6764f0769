"""This module patches what a script does that a trace cannot: loader processes, and using a GPU.

The script's own code is told that there is a GPU. Libraries are not, so they keep every tensor on
the CPU, where memory/cuda/emulation.py gives it CUDA's kernels.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from dlctl.memory.trace.unbacked_tensor import UntraceableError
from dlctl.memory.trace.user_errors import is_in_project
from dlctl.watcher.import_hook import after_import

_IN_PROCESS = {"num_workers": 0, "persistent_workers": False, "pin_memory": False, "timeout": 0}
_PROPERTIES = SimpleNamespace(
    name="GPU", major=8, minor=0, total_memory=80 << 30, multi_processor_count=108
)
_NO_EFFECT = ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats")
_ZERO = (
    *("current_device", "memory_allocated", "max_memory_allocated"),
    *("memory_reserved", "max_memory_reserved"),
)


@contextlib.contextmanager
def loading_data_in_process() -> Iterator[None]:
    """Make data loaders start no process, which could not share unbacked tensors."""
    iterate = DataLoader.__iter__

    def in_process(loader: DataLoader[Any]) -> Any:
        vars(loader).update(_IN_PROCESS)
        return iterate(loader)

    with patch.object(DataLoader, "__iter__", in_process):
        yield


@contextlib.contextmanager
def refusing_spawn() -> Iterator[None]:
    """Stop at `torch.multiprocessing.spawn`, whose processes would really train."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise UntraceableError("starts its own ranks; leave that to --nproc-per-node")

    with (
        patch.object(sys.modules["torch.multiprocessing.spawn"], "start_processes", refuse),
        patch.object(torch.multiprocessing, "start_processes", refuse),
    ):
        yield


@contextlib.contextmanager
def pretending_cuda(gpus: int, on_gpu: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Let a script name CUDA devices. Each tensor that it puts on one goes through `on_gpu`."""
    move_tensor, move_module = Tensor.to, nn.Module.to

    def tensor_to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        moves = any(map(_is_gpu, [*args[:1], kwargs.get("device")]))
        moved = _with_cpu_device(move_tensor)(tensor, *args, **kwargs)
        return on_gpu(moved) if moves else moved

    functions: dict[str, Any] = dict.fromkeys(_NO_EFFECT, _constant(None)) | dict.fromkeys(
        _ZERO, _constant(0)
    )
    functions |= {"is_available": _only_for_project(True), "device_count": _only_for_project(gpus)}
    functions |= {"get_device_name": _constant("GPU"), "get_device_capability": _constant((8, 0))}
    functions |= {"get_device_properties": _constant(_PROPERTIES), "Event": _Event}
    set_default_device = torch.set_default_device
    tensor_methods: dict[str, Any] = {
        "to": tensor_to,
        "cuda": lambda tensor, *args, **kwargs: on_gpu(tensor),
        "pin_memory": lambda tensor, *args: tensor,
    }
    os.environ["ACCELERATE_USE_CPU"] = "true"
    after_import("transformers.training_args", _keep_trainer_on_cpu)
    after_import("transformers.modeling_utils", _load_pretrained_on_cpu)
    for name in ("lightning.pytorch", "pytorch_lightning"):
        after_import(name, functools.partial(_keep_lightning_on_cpu, name))
    with (
        patch.multiple(torch.cuda, **functions),
        patch.multiple(Tensor, **tensor_methods),
        patch.object(nn.Module, "to", _with_cpu_device(move_module)),
        patch.object(DeviceMesh, "__init__", _with_cpu_device(DeviceMesh.__init__)),
        _overriding(DistributedDataParallel, device_ids=None, output_device=None),
        patch("torch.set_default_device", lambda d: set_default_device("cpu" if _is_gpu(d) else d)),
        _CpuFactories(on_gpu),
    ):
        yield


class _Event:
    """This stands in for the CUDA events with which a script times its steps."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record = self.wait = self.synchronize = _constant(None)
        self.query, self.elapsed_time = _constant(True), _constant(1.0)


class _CpuFactories(TorchFunctionMode):
    """This mode makes `torch.zeros(..., device="cuda")` and its like on the CPU."""

    def __init__(self, on_gpu: Callable[[Tensor], Tensor]) -> None:
        self._on_gpu = on_gpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (kwargs and _is_gpu(kwargs.get("device"))):
            return func(*args, **kwargs or {})
        result = func(*args, **kwargs | {"device": "cpu"})
        return self._on_gpu(result) if isinstance(result, Tensor) else result


def _is_gpu(device: object) -> bool:
    is_named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return is_named or type(device) is int


def _with_cpu_device(method: Callable[..., Any]) -> Callable[..., Any]:
    def on_cpu(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and _is_gpu(args[0]):
            args = ("cpu", *args[1:])
        kwargs |= {name: "cpu" for name in ("device", "device_type") if _is_gpu(kwargs.get(name))}
        return method(self, *args, **kwargs)

    return on_cpu


def _constant(value: object) -> Callable[..., object]:
    return lambda *args, **kwargs: value


def _only_for_project(value: int) -> Callable[[], int]:
    return lambda: value if is_in_project(sys._getframe(1).f_code.co_filename) else type(value)()


def _overriding(cls: type, **fixed: object) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which the class's constructor gets these arguments."""
    construct = cls.__init__  # type: ignore[misc]

    @functools.wraps(construct)
    def with_fixed(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(construct).bind(*args, **kwargs)
        call.arguments |= fixed
        construct(*call.args, **call.kwargs)

    return patch.object(cls, "__init__", with_fixed)


def _load_pretrained_on_cpu() -> None:
    model = sys.modules["transformers.modeling_utils"].PreTrainedModel
    load = model.from_pretrained.__func__

    def on_cpu(cls: type, *args: Any, device_map: Any = None, **options: Any) -> Any:
        return load(cls, *args, **options)

    model.from_pretrained = classmethod(on_cpu)


def _keep_trainer_on_cpu() -> None:
    """Without `use_cpu`, a Trainer that finds no GPU refuses half precision, and skips DDP."""
    arguments = sys.modules["transformers.training_args"].TrainingArguments
    check = arguments.__post_init__

    def on_cpu(self: Any) -> None:
        if self.fsdp or self.deepspeed:
            raise UntraceableError("asks Trainer for FSDP or DeepSpeed, which needs a real GPU")
        self.use_cpu, self.tf32 = True, None
        self.bf16, self.fp16 = self.bf16 or self.fp16, False  # the two take the same memory
        check(self)

    arguments.__post_init__ = on_cpu


def _keep_lightning_on_cpu(package: str) -> None:
    trainer = sys.modules[package].Trainer
    construct = trainer.__init__

    @functools.wraps(construct)
    def on_cpu(self: Any, **options: Any) -> None:
        devices = {"accelerator": "cpu", "devices": int(os.environ["LOCAL_WORLD_SIZE"])}
        construct(self, **options | devices)

    trainer.__init__ = on_cpu
