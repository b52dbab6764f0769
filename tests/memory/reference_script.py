"""This module measures the true tensor peak of a script's first steps, on real gloo processes.

Run as a program, it is one rank: `python reference_script.py STORE SCRIPT ARGS...`.
"""

import os
import runpy
import subprocess
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path

STEPS = 3


def true_script_peak(script, args, workers=2):
    """Return the most that torch's allocator held on rank 0, up to the end of the third step."""
    sizes = {"WORLD_SIZE": workers, "LOCAL_WORLD_SIZE": workers, "GROUP_WORLD_SIZE": 1}
    common = sizes | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, "OMP_NUM_THREADS": 1}
    common |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHELASTIC_RESTART_COUNT": 0}
    common |= {"TORCHELASTIC_RUN_ID": 0}
    with tempfile.TemporaryDirectory() as folder:
        ranks = []
        for rank in range(workers):
            variables = common | {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0}
            env = os.environ | {name: str(value) for name, value in variables.items()}
            command = [sys.executable, __file__, f"{folder}/store", script, *args]
            ranks.append(subprocess.Popen(command, cwd=folder, env=env))
        try:
            assert [rank.wait(200) for rank in ranks] == [0] * workers
        finally:
            for rank in ranks:
                rank.kill()
        return int(Path(folder, "peak-0").read_text())


def main():
    import torch
    import torch.distributed as dist
    from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
    from torch.optim.optimizer import register_optimizer_step_post_hook

    store, *sys.argv[:] = sys.argv[1:]
    rank, workers, steps = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), []
    wait = dist.Work.wait

    def wait_and_pause(*arguments):  # The profiler would miss a free on gloo's own thread.
        result = wait(*arguments)
        time.sleep(0.01)
        return result

    def broadcast_each(group, tensors, *_):  # torch's own would wait in C++, without the pause.
        for tensor in tensors:
            dist.broadcast(tensor, 0, group)

    def after_step(optimizer, *_):
        steps.append(optimizer)
        if steps.count(steps[0]) == STEPS:
            events = max(torch.autograd._disable_profiler_legacy(), key=len)
            changes = [e.cpu_memory_usage() for e in events if str(e.kind()) == "memory_alloc"]
            Path(f"peak-{rank}").write_text(str(max(accumulate(changes))))
            dist.barrier()
            os._exit(0)

    def file_rendezvous(*_, **__):  # A TCPStore would listen on every address.
        yield dist.FileStore(store, workers), rank, workers

    dist.Work.wait, dist._broadcast_coalesced = wait_and_pause, broadcast_each
    dist.distributed_c10d.rendezvous = file_rendezvous
    register_optimizer_step_post_hook(after_step)
    options = ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()
    torch.autograd._enable_profiler_legacy(ProfilerConfig(*options))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
