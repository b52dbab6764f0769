"""Patches torch so that it runs `cuda` on the CPU. fake_cuda.py has other processes call it.

It is as strict as CUDA about an index out of range. The call itself returns wrong values and
raises nothing. From then on every kernel, copy and wait in that process fails, on any thread.
"""

from types import SimpleNamespace

import torch
from torch import Tensor, nn

ASSERTED = "CUDA error: device-side assert triggered\nCUDA kernel errors might be asynchronous"


def patch_torch():
    failed = []

    def needing_context(call, message=ASSERTED):
        def strict(*args, **kwargs):
            if failed:
                raise RuntimeError(message)
            return call(*args, **kwargs)

        return strict

    def on_cpu(move):
        def to(self, *args, **kwargs):
            is_cuda = [isinstance(a, str | torch.device) and "cuda" in str(a) for a in args]
            return move(
                self, *("cpu" if c else a for a, c in zip(args, is_cuda, strict=True)), **kwargs
            )

        return needing_context(to)

    def asserting(indices, rows):
        if ((indices < 0) | (indices >= rows)).any():
            failed.append(indices)
        return indices.clamp(0, rows - 1)

    embedding, select = torch.embedding, Tensor.index_select
    torch.embedding = lambda table, ids, *rest: embedding(table, asserting(ids, len(table)), *rest)
    Tensor.index_select = lambda x, axis, ids: select(x, axis, asserting(ids, x.shape[axis]))
    Tensor.to, nn.Module.to = on_cpu(Tensor.to), on_cpu(nn.Module.to)
    Tensor.numpy, Tensor.tolist = needing_context(Tensor.numpy), needing_context(Tensor.tolist)
    # The first call to notice is often a library's, whose message does not name the cause.
    cublas = "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`"
    nn.functional.linear = needing_context(nn.functional.linear, cublas)
    torch.cuda.synchronize = wait = needing_context(lambda device=None: None)
    torch.cuda.current_stream = lambda device=None: SimpleNamespace(synchronize=wait)
    torch.cuda.set_device = needing_context(lambda device: None)
