"""The entry point of a language model's replica. It runs an engine, and relays requests to it."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
import sys
import threading
from typing import NoReturn

import torch

from dlctl.hf.hub import use_shipped_model
from dlctl.model.factories import enter_project
from dlctl.protocol.frames import LENGTHS, encode_frame
from dlctl.protocol.paths import CODE
from dlctl.protocol.serving import Reply, StreamFrame
from dlctl.protocol.task_context import TaskContext
from dlctl.protocol.task_specs import ReplicaTaskSpec
from dlctl.serving.tensors import RawTensors, encode_reply
from dlctl.serving.worker.engine_model import prepare_model
from dlctl.serving.worker.engine_process import Engine, start_engine
from dlctl.serving.worker.entry import accept_server
from dlctl.serving.worker.model_runner import reply_or_error
from dlctl.spec.run.config import RunConfig

_READ_BYTES = 1 << 16
_EXIT_SECONDS = 1
"""If the engine has hung up because it died, this replica exits within this time."""


def serve(context: TaskContext[ReplicaTaskSpec]) -> None:
    """Accept the server's connection, start the engine, and relay until either of them ends."""
    spec = context.spec
    assert "config" in spec["model_source"]
    config = RunConfig.from_yaml(spec["model_source"]["config"])
    files = {name: str(context.folder / path) for name, path in spec["files"].items()}
    engines: list[Engine] = []

    def start() -> tuple[Reply, RawTensors]:
        torch.set_num_threads(spec["threads"])
        use_shipped_model(context.folder)
        enter_project(context.folder / CODE)
        model = prepare_model(config, files, spec["weights_source"], spec["device"] != "cpu")
        os.chdir(context.folder)  # A socket's path may have only about 100 bytes.
        engines.append(start_engine(config, model, spec))
        return {"type": "ready", "signature": None, "engine": engines[0].info}, {}

    with contextlib.suppress(OSError, EOFError), accept_server(context) as connection:
        connection.sendall(b"".join(encode_reply(*reply_or_error(start))))
        if engines:
            threading.Thread(target=_exit_with, args=engines, daemon=True).start()
            asyncio.run(_relay(connection, engines[0].socket))
        connection.recv(1)  # After a failed start, the server reads the reply and then closes.
    os._exit(0)  # The fork server then kills the engine, which is in this process group.


def _exit_with(engine: Engine) -> NoReturn:
    code = engine.process.wait()
    print(f"the engine exited with code {code}; its last output:\n{engine.last_output()}")
    sys.stdout.flush()
    os._exit(1)


async def _relay(connection: socket.socket, engine_socket: str) -> None:
    """Give each of the server's streams a connection to the engine."""
    reader, writer = await asyncio.open_connection(sock=connection)
    streams: dict[int, asyncio.Task[None]] = {}

    def send(frame: StreamFrame, data: bytes = b"") -> None:
        writer.write(encode_frame(frame, data))

    async def relay(stream: int, request: bytes) -> None:
        try:
            with contextlib.suppress(OSError):
                reply, to_engine = await asyncio.open_unix_connection(engine_socket)
                with contextlib.closing(to_engine):  # The engine stops for a client that leaves.
                    to_engine.write(request)
                    while data := await reply.read(_READ_BYTES):
                        send({"stream": stream, "is_last": False}, data)
                        await writer.drain()
            await asyncio.sleep(_EXIT_SECONDS)
            send({"stream": stream, "is_last": True})
        finally:
            del streams[stream]

    while True:
        text_length, data_length = LENGTHS.unpack(await reader.readexactly(LENGTHS.size))
        frame: StreamFrame = json.loads(await reader.readexactly(text_length))
        data, stream = await reader.readexactly(data_length), frame["stream"]
        if not frame["is_last"]:
            streams[stream] = asyncio.create_task(relay(stream, data))
            await asyncio.sleep(0)  # A task that is cancelled before it starts would not clean up.
        elif task := streams.get(stream):
            task.cancel()
