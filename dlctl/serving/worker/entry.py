"""The entry point of a replica's process, which runs batches until the server's socket closes."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
import secrets
import socket
import sys
from pathlib import Path
from typing import cast

import torch

from dlctl.hf.hub import use_shipped_model
from dlctl.model.seeding import seed_everything
from dlctl.protocol.frames import read_frame
from dlctl.protocol.paths import CODE
from dlctl.protocol.serving import BatchFrame, Reply
from dlctl.protocol.task_context import TaskContext
from dlctl.protocol.task_specs import ModelSource, ReplicaTaskSpec
from dlctl.serving.tensors import RawTensor, RawTensors, encode_reply
from dlctl.serving.worker.model_runner import ModelRunner, reply_or_error
from dlctl.serving.worker.model_spec import (
    ModelSpec,
    model_spec_from_config,
    model_spec_from_functions,
)
from dlctl.spec.run.config import RunConfig
from dlctl.training.runtime.allocator import configure_allocator

FUNCTIONS_FILE = "functions.pickle"
"""The model factory and `predict` of a ParallelInference.

It is safe to unpickle, because the process that started this replica wrote it, on this machine.
"""
_CONNECT_SECONDS = 60
_BUFFER_BYTES = 1 << 16


def serve(context: TaskContext[ReplicaTaskSpec]) -> None:
    """Accept the server's connection, load the model, and answer batches."""
    spec, device = context.spec, torch.device(context.spec["device"])
    files = {name: str(context.folder / path) for name, path in spec["files"].items()}
    with contextlib.suppress(OSError, EOFError), accept_server(context) as connection:
        configure_allocator(device, None)
        torch.set_num_threads(spec["threads"])
        runner: ModelRunner | None = None

        def load() -> tuple[Reply, RawTensors]:
            nonlocal runner
            if device.type == "cuda":
                torch.cuda.set_device(device)
            model_spec = _model_spec(spec["model_source"], context.folder, files)
            runner = ModelRunner(
                model_spec, files, spec["weights_source"], device, spec["batch_limit"]
            )
            seed_everything(secrets.randbits(63))  # or all replicas would draw the same samples
            return {"type": "ready", "signature": runner.signature}, {}

        _send_reply(connection, *reply_or_error(load))
        reader = io.BufferedReader(socket.SocketIO(connection, "rb"), _BUFFER_BYTES)
        # After a failed load or a CUDA fault, this process waits for the server to end it. If it
        # exited by itself, the report of the exit could reach the server before the error reply.
        while inputs := _receive_batch(reader):
            assert runner
            _send_reply(connection, *reply_or_error(functools.partial(runner.run, inputs)))
    os._exit(0)  # a normal exit would wait for any thread that the model's code has started


def accept_server(context: TaskContext[ReplicaTaskSpec]) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(context.spec["socket"])
        try:
            listener.listen()
            listener.settimeout(_CONNECT_SECONDS)
            context.emit({"type": "listening"})
            return listener.accept()[0]
        finally:
            os.unlink(context.spec["socket"])


def _model_spec(source: ModelSource, agent_folder: Path, files: dict[str, str]) -> ModelSpec:
    if "config" in source:
        use_shipped_model(agent_folder)
        return model_spec_from_config(RunConfig.from_yaml(source["config"]), agent_folder / CODE)
    os.chdir(source["folder"])
    sys.path[:] = source["path"]
    return model_spec_from_functions(*pickle.loads(Path(files[FUNCTIONS_FILE]).read_bytes()))


def _receive_batch(reader: io.BufferedIOBase) -> RawTensors:
    frame = cast(BatchFrame, read_frame(reader.read)[0])
    tensors = {}
    for name, dtype, shape, size in frame["tensors"]:
        if reader.readinto(data := bytearray(size)) != size:
            raise EOFError
        tensors[name] = RawTensor.from_bytes(dtype, tuple(shape), data)
    return tensors


def _send_reply(connection: socket.socket, reply: Reply, outputs: RawTensors) -> None:
    buffers = encode_reply(reply, outputs)
    if sum(map(len, buffers)) < _BUFFER_BYTES:  # one copy is cheaper than several system calls
        buffers = [b"".join(buffers)]
    for buffer in buffers:
        connection.sendall(buffer)
