"""This DDP script stalls on one rank: `stalls.py KIND RANK STEP SECONDS`."""

import ctypes
import os
import queue
import signal
import sys
import threading
import time

kind, (culprit, stalling_step, seconds) = sys.argv[1], map(int, sys.argv[2:])
rank, step = int(os.environ["RANK"]), -1


def stalls(*kinds):
    return kind in kinds and rank == culprit and step in (stalling_step, -1)


if stalls("before importing torch"):
    time.sleep(seconds)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


class Model(torch.nn.Linear):
    def forward(self, inputs):
        if stalls("in the forward pass"):
            time.sleep(seconds)
        outputs = super().forward(inputs)
        outputs.register_hook(lambda _: time.sleep(seconds * stalls("in the backward pass")))
        return outputs


class Examples(torch.utils.data.IterableDataset):
    def __iter__(self):
        for index in range(30):
            if (kind, rank, index) == ("in a loader process", culprit, stalling_step):
                time.sleep(seconds)
            yield torch.ones(4)


def keep_busy():
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        torch.ones(50, 50) @ torch.ones(50, 50)


def wait_for_a_lock():
    (lock := threading.Lock()).acquire()
    lock.acquire(timeout=seconds)


ACTIONS = {
    "sleeps": lambda: time.sleep(seconds),
    "computes": keep_busy,
    "waits for a lock": wait_for_a_lock,
    "waits for a queue": lambda: queue.Queue().get(),
    "holds the GIL": lambda: ctypes.PyDLL(None).sleep(seconds),
    "waits for a child": lambda: os.system(f"sleep {seconds}"),
    "is frozen": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "calls a barrier alone": dist.barrier,
    "receives from nobody": lambda: dist.recv(torch.ones(1), (rank + 1) % 3),
    "gathers objects alone": lambda: dist.all_gather_object([None] * 3, 1),
    "exits early": sys.exit,
}

if stalls("before joining"):
    time.sleep(seconds)
dist.init_process_group("gloo")
partner = (culprit + 1) % 3
pair = dist.new_group([culprit, partner])
if stalls("before wrapping the model"):
    time.sleep(seconds)
model = torch.nn.parallel.DistributedDataParallel(Model(4, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(Examples(), num_workers=int(kind == "in a loader process"))
for step, batch in enumerate(loader):
    if stalls(*ACTIONS):
        ACTIONS[kind]()
    if (kind, step) == ("all ranks pause", stalling_step):
        time.sleep(seconds)
    model(batch).sum().backward()
    optimizer.step()
    if stalls("before a subgroup's collective", "before an async collective", "before sending"):
        time.sleep(seconds)
    if kind == "before a subgroup's collective" and rank in (culprit, partner):
        dist.all_reduce(torch.ones(1), group=pair)
    elif kind == "before an async collective":
        dist.all_reduce(torch.ones(1), async_op=True).wait()
    elif kind == "before sending" and rank == culprit:
        dist.send(torch.ones(1), partner)
    elif kind == "before sending" and rank == partner:
        dist.recv(torch.ones(1), culprit)
dist.destroy_process_group()
