"""This module fakes a GPU machine for serving tests, with an nvidia-smi and a patched torch."""

import contextlib
import os
from pathlib import Path

import torch

from tests.support import fake_cuda_torch
from tests.support.gpu_hosts import torch_files, write_files, write_nvidia_smi

_IMPORT_REAL_TORCH = """
import importlib.util, runpy, sys
spec = importlib.util.spec_from_file_location("torch", {torch!r})
sys.modules["torch"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["torch"])
spec.origin = __file__  # so that dlctl reads the version.py beside this file
runpy.run_path({stand_in!r})["patch_torch"]()
"""


@contextlib.contextmanager
def machine_with(cards, folder):
    """Yield the variables under which a process has these GPUs, and the GPUs' UUIDs."""
    release = torch.__version__.partition("+")[0]
    shim = _IMPORT_REAL_TORCH.format(torch=torch.__file__, stand_in=fake_cuda_torch.__file__)
    files = torch_files(f"{release}+cu126", cuda="12.6", architectures="sm_80 sm_90")
    write_files(folder, files | {"torch/__init__.py": shim})
    uuids = write_nvidia_smi(folder, cards)
    paths = {name: [str(folder), os.environ.get(name)] for name in ("PATH", "PYTHONPATH")}
    variables = {name: os.pathsep.join(filter(None, parts)) for name, parts in paths.items()}
    try:
        yield variables | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(cards))))}, uuids
    finally:
        for uuid in uuids:
            Path(f"/tmp/dlctl-{uuid}.lock").unlink(missing_ok=True)
