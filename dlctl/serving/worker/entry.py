"""A replica as a forked task. It ends with the stream that feeds it."""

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

import torch

from dlctl.model.seeding import seed_everything
from dlctl.protocol.frames import JsonObject, read_frame
from dlctl.protocol.paths import CODE
from dlctl.protocol.task_context import TaskContext
from dlctl.serving.tensors import RawTensor, RawTensors, on_the_wire
from dlctl.serving.worker.model_runner import ModelRunner, reply_to
from dlctl.serving.worker.model_spec import (
    ModelSpec,
    model_spec_from_config,
    model_spec_from_functions,
)
from dlctl.spec.run.config import RunConfig
from dlctl.training.runtime.allocator import configure_allocator

FUNCTIONS_FILE = "functions.pickle"
"""A Python caller's own, written by the process that started this one, on this machine."""
_CONNECT_SECONDS = 60
_SMALL_BYTES = 1 << 16


def serve(link: TaskContext) -> None:
    order, device = link.spec, torch.device(link.spec["device"])
    files = {name: str(link.folder / path) for name, path in order["files"].items()}
    with contextlib.suppress(OSError, EOFError), _accept(link) as connection:
        configure_allocator(device, None)
        torch.set_num_threads(order["threads"])
        runners: list[ModelRunner] = []

        def load() -> tuple[JsonObject, RawTensors]:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            recipe = _recipe(order["recipe"], link.folder, files)
            runners.append(
                ModelRunner(recipe, files, order["origin"], device, order["batch_limit"])
            )
            seed_everything(secrets.randbits(63))  # or replicas that sample would all draw the same
            return {"signature": runners[0].signature}, {}

        _send(connection, *reply_to(load))
        reader = io.BufferedReader(socket.SocketIO(connection, "rb"), _SMALL_BYTES)
        while inputs := _receive(reader):
            # After a CUDA fault the server ends this process. An exit could overtake the reply.
            _send(connection, *reply_to(functools.partial(runners[0].run, inputs)))
    os._exit(0)


def _accept(link: TaskContext) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(link.spec["socket"])
        try:
            listener.listen()
            listener.settimeout(_CONNECT_SECONDS)
            link.emit("listening")
            return listener.accept()[0]
        finally:
            os.unlink(link.spec["socket"])


def _recipe(order: JsonObject, folder: Path, files: dict[str, str]) -> ModelSpec:
    if "config" in order:
        return model_spec_from_config(RunConfig.from_yaml(order["config"]), folder / CODE)
    os.chdir(order["folder"])
    sys.path[:] = order["path"]
    return model_spec_from_functions(*pickle.loads(Path(files[FUNCTIONS_FILE]).read_bytes()))


def _receive(reader: io.BufferedIOBase) -> RawTensors:
    tensors = {}
    for name, dtype, shape, size in read_frame(reader.read)[0]["tensors"]:
        if reader.readinto(data := bytearray(size)) != size:
            raise EOFError
        tensors[name] = RawTensor.from_bytes(dtype, tuple(shape), data)
    return tensors


def _send(connection: socket.socket, message: JsonObject, tensors: RawTensors) -> None:
    parts = on_the_wire(message, tensors)
    for part in [b"".join(parts)] if sum(map(len, parts)) < _SMALL_BYTES else parts:
        connection.sendall(part)
