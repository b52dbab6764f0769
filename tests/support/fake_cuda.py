"""A stand-in for GPUs in `dlctl serve`: an nvidia-smi, and a torch that runs `cuda` on the CPU.

It is as strict as CUDA about an index out of range. The call itself returns wrong values and
raises nothing. From then on every kernel, copy and wait in that process fails, on any thread.
"""

import os
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

ASSERTED = "CUDA error: device-side assert triggered\nCUDA kernel errors might be asynchronous"
_IMPORT_REAL_TORCH = """
import importlib.util, runpy, sys
spec = importlib.util.spec_from_file_location("torch", {torch!r})
sys.modules["torch"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["torch"])
spec.origin = __file__  # so that dlctl reads the version.py beside this file
runpy.run_path({stand_in!r})["patch_torch"]()
"""
_NVIDIA_SMI = """#!{python} -S
import sys
fields = sys.argv[1].partition("=")[2].split(",")
for gpu in {gpus!r}:
    print(", ".join(gpu[field] for field in fields))
"""


def variables_for(folder, free_mib):
    """Return the environment of a machine with these GPUs, given as {UUID: free MiB}."""
    (folder / "torch").mkdir(parents=True)
    shim = _IMPORT_REAL_TORCH.format(torch=torch.__file__, stand_in=__file__)
    (folder / "torch/__init__.py").write_text(shim)
    release = torch.__version__.partition("+")[0]
    (folder / "torch/version.py").write_text(f"__version__ = '{release}+cu126'\ncuda = '12.6'\n")
    card = {
        "memory.total": "81559",
        "driver_version": "580.1",
        "compute_cap": "9.0",
        "name": "H100",
    }
    gpus = [
        card | {"index": str(index), "uuid": uuid, "memory.free": str(free)}
        for index, (uuid, free) in enumerate(free_mib.items())
    ]
    (folder / "nvidia-smi").write_text(_NVIDIA_SMI.format(python=sys.executable, gpus=gpus))
    (folder / "nvidia-smi").chmod(0o755)
    paths = {name: [str(folder), os.environ.get(name)] for name in ("PATH", "PYTHONPATH")}
    return {name: os.pathsep.join(filter(None, parts)) for name, parts in paths.items()}


def remove_locks(uuids):
    for uuid in uuids:
        Path(f"/tmp/dlctl-{uuid}.lock").unlink(missing_ok=True)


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
    Tensor.numpy = needing_context(Tensor.numpy)
    # The first call to notice is often a library's, whose message does not name the cause.
    cublas = "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`"
    nn.functional.linear = needing_context(nn.functional.linear, cublas)
    torch.cuda.synchronize = needing_context(lambda device=None: None)
    torch.cuda.set_device = needing_context(lambda device: None)
