"""Stand-ins that restrict a run on CPUs to what a GPU and NCCL would allow."""

import itertools
import json
import os
import time

import torch
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

aten = torch.ops.aten


class StuckGpuTensor(torch.Tensor):
    """A tensor on a GPU that can run no kernel. It can be viewed, and copied if it is dense."""

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device="meta", **layout
        )
        made.on_host = values
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        values = args[0].on_host
        if func.is_view:
            views = func(values, *args[1:], **kwargs or {})
            return cls(views) if isinstance(views, torch.Tensor) else list(map(cls, views))
        is_dense = values.clone().stride() == values.stride()
        if func is aten._to_copy.default and kwargs["device"].type == "cpu" and is_dense:
            return values.clone()
        raise AssertionError(f"{func} would run a kernel")


_optimizers = []


class KeepsTheOptimizer:
    def post_update(self, context):
        _optimizers[:] = [context.optimizer]


def step_that_sticks(call, mark):
    """At that call, and only once in the run, the GPU gets stuck and the step fails."""
    calls = itertools.count(1)

    def step(model, batch):
        if next(calls) != call or os.path.exists(mark):
            return cross_entropy(model(batch[0]), batch[1])
        os.mkdir(mark)
        for state in _optimizers[0].state.values():
            state.update({name: StuckGpuTensor(value) for name, value in state.items()})
        for parameter in model.parameters():
            stuck = StuckGpuTensor(parameter.detach().clone()).requires_grad_()
            torch.utils.swap_tensors(parameter, stuck)
        raise ConnectionError("a peer is gone")

    return step


class _Operations(TorchDispatchMode):
    """Logs operations as if the model, and all that is computed from it, were on a GPU."""

    def __init__(self, log):
        super().__init__()
        self.log, self.on_device = log, WeakIdKeyDictionary()

    def put_on_device(self, values):
        for each in tree_leaves(values):
            if isinstance(each, torch.Tensor) and not each.is_sparse:
                self.on_device[each.untyped_storage()] = True

    def is_on_device(self, values):
        tensors = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor))
        return any(not t.is_sparse and t.untyped_storage() in self.on_device for t in tensors)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        if func.namespace == "c10d":
            assert not any(each.is_sparse for each in tensors), "NCCL takes no sparse tensor"
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        if name == "copy_" and args[0].dtype == torch.int32:
            # DDP's map of the parameters that were used goes to the device, and may come back.
            self.log.append("read" if self.is_on_device(args[1]) else "map")
            if self.log[-1] == "map":
                self.put_on_device(args[0])
        elif self.is_on_device(args):
            self.put_on_device(result)
            if name in ("_local_scalar_dense", "equal", "nonzero"):
                self.log.append("read")
            elif name in ("clone", "copy_"):
                self.log.append("copy")
        return result


class _Calls(TorchFunctionMode):
    def __init__(self, operations):
        super().__init__()
        self.operations = operations

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name in ("tolist", "numpy", "cpu", "backward") and self.operations.is_on_device(args[0]):
            self.operations.log.append("backward" if name == "backward" else "read")
        return func(*args, **kwargs or {})


class WatchesTheDevice:
    """A hook that logs each backward pass, copy and read from the device, in the second step."""

    def post_update(self, context):
        if context.step == 1:
            operations = _Operations([])
            operations.put_on_device(list(context.model.state_dict().values()))
            self.modes = [operations.__enter__(), _Calls(operations).__enter__()]
        elif context.step == 2:
            for mode in reversed(self.modes):
                mode.__exit__(None, None, None)
            log = self.modes[0].log
            (context.output_dir / f"diary-{context.rank}.json").write_text(json.dumps(log))


class _Event:
    def query(self):
        return True

    def elapsed_time(self, later):
        return 0.0


class SlowBackward:
    """Simulates a GPU that takes `seconds` more for a backward pass, and none to communicate."""

    def __init__(self, seconds):
        from dlctl.model.engine import TrainingEngine
        from dlctl.training.runtime.cuda_streams import CudaStreams

        read = TrainingEngine.read
        TrainingEngine.read = lambda *args: time.sleep(seconds) or read(*args)
        CudaStreams.record_event = lambda self: _Event()
        CudaStreams.wait_for = lambda *args: True

    def on_end(self, context):
        pass
