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

from dlctl.agent.folders import CODE
from dlctl.agent.frames import Message, read_frame
from dlctl.agent.link import TaskLink
from dlctl.model.randomness import seed_everything
from dlctl.serving.inside.recipes import Recipe, recipe_in_project, recipe_of_caller
from dlctl.serving.inside.runner import Runner, reply_to
from dlctl.serving.tensors import RawTensor, Tensors, on_the_wire
from dlctl.spec.run import RunConfig
from dlctl.training.footprint import prepare_allocator

FUNCTIONS = "functions.pickle"
"""A Python caller's own, written by the process that started this one, on this machine."""
_CONNECT_SECONDS = 60
_SMALL_BYTES = 1 << 16


def serve(link: TaskLink) -> None:
    order, device = link.order, torch.device(link.order["device"])
    files = {name: str(link.folder / path) for name, path in order["files"].items()}
    with contextlib.suppress(OSError, EOFError), _accept(link) as connection:
        prepare_allocator(device, None)
        torch.set_num_threads(order["threads"])
        runners: list[Runner] = []

        def load() -> tuple[Message, Tensors]:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            recipe = _recipe(order["recipe"], link.folder, files)
            runners.append(Runner(recipe, files, order["origin"], device, order["batch_limit"]))
            seed_everything(secrets.randbits(63))  # or replicas that sample would all draw the same
            return {"signature": runners[0].signature}, {}

        _send(connection, *reply_to(load))
        reader = io.BufferedReader(socket.SocketIO(connection, "rb"), _SMALL_BYTES)
        while inputs := _receive(reader):
            # After a CUDA fault the server ends this process. An exit could overtake the reply.
            _send(connection, *reply_to(functools.partial(runners[0].run, inputs)))
    os._exit(0)


def _accept(link: TaskLink) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(link.order["socket"])
        try:
            listener.listen()
            listener.settimeout(_CONNECT_SECONDS)
            link.emit("listening")
            return listener.accept()[0]
        finally:
            os.unlink(link.order["socket"])


def _recipe(order: Message, folder: Path, files: dict[str, str]) -> Recipe:
    if "config" in order:
        return recipe_in_project(RunConfig.from_yaml(order["config"]), folder / CODE)
    os.chdir(order["folder"])
    sys.path[:] = order["path"]
    return recipe_of_caller(*pickle.loads(Path(files[FUNCTIONS]).read_bytes()))


def _receive(reader: io.BufferedIOBase) -> Tensors:
    tensors = {}
    for name, dtype, shape, size in read_frame(reader.read)[0]["tensors"]:
        if reader.readinto(data := bytearray(size)) != size:
            raise EOFError
        tensors[name] = RawTensor.from_bytes(dtype, tuple(shape), data)
    return tensors


def _send(connection: socket.socket, message: Message, tensors: Tensors) -> None:
    parts = on_the_wire(message, tensors)
    for part in [b"".join(parts)] if sum(map(len, parts)) < _SMALL_BYTES else parts:
        connection.sendall(part)
