"""This module measures the true peak of a hand-written FSDP2 step, on real gloo processes."""

import os
import tempfile
import time
import warnings
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.memory.reference_steps import training_step, true_peak
from tests.memory.zoo import CASES

_REPEATS = 3


def true_sharded_peaks(runs, mesh_shape):
    """Return the first worker's peak for each run, given as (name, batch size, layers, dtype)."""
    workers = torch.Size(mesh_shape).numel()
    peaks = torch.zeros(len(runs), dtype=torch.int64).share_memory_()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_measure, (runs, mesh_shape, folder, peaks), workers)
    return peaks.tolist()


def _measure(rank, runs, mesh_shape, folder, peaks):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    workers = torch.Size(mesh_shape).numel()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=workers)
    names = ("replicate", "shard")[-len(mesh_shape) :]
    mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=names)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    _free_buffers_on_this_thread()
    for number, run in enumerate(runs):
        peak = min(true_peak(lambda run=run: _make_step(mesh, *run)) for _ in range(_REPEATS))
        if rank == 0:
            peaks[number] = peak
    dist.barrier()
    os._exit(0)  # gloo may abort in an orderly exit


def _free_buffers_on_this_thread():
    """Pause after each collective, so that gloo's thread is not the last to hold its buffers.

    The profiler misses a free on that thread, and so counts too much. It never counts too little,
    which is why the least of several runs is taken.
    """
    wait = dist.Work.wait

    def wait_and_pause(*arguments):
        result = wait(*arguments)
        time.sleep(0.004)
        return result

    dist.Work.wait = wait_and_pause


def _make_step(mesh, name, batch_size, layers, dtype):
    case = replace(CASES[name], batch_size=batch_size)
    model = case.model()
    policy = MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False)
    for module in [*map(model.get_submodule, layers), model]:
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=module is not model)
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), fused=True)
    return training_step(model, case.batch(), optimizer, dtype)
