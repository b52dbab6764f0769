"""sshd.py runs this SSH server where OpenSSH's is not installed."""

import asyncio
import contextlib
import json
import os
import sys
from asyncio.subprocess import PIPE

import asyncssh

address, port, host_keys, authorized_keys, variables = json.loads(sys.argv[1])


class Server(asyncssh.SSHServer):
    def connection_made(self, connection):
        connection.set_authorized_keys(authorized_keys)

    def auth_completed(self):
        print("Accepted publickey", file=sys.stderr, flush=True)


async def carry(source, sink):
    with contextlib.suppress(OSError, asyncssh.Error):
        while data := await source.read(1 << 16):
            sink.write(data)
            await sink.drain()


async def run(session):
    environment = {"PATH": os.defpath, "SHELL": "/bin/bash", **variables}
    environment["SSH_CONNECTION"] = f"{address} 0 {address} {port}"
    child = await asyncio.create_subprocess_shell(
        session.command,
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
        env=environment,
        cwd=variables["HOME"],
    )
    feeding = asyncio.create_task(carry(session.stdin, child.stdin))
    feeding.add_done_callback(lambda _: child.stdin.close())
    await asyncio.gather(carry(child.stdout, session.stdout), carry(child.stderr, session.stderr))
    session.exit(await child.wait() & 255)


async def main():
    await asyncssh.create_server(
        Server, address, port, server_host_keys=host_keys, process_factory=run, encoding=None
    )
    print("Server listening", file=sys.stderr, flush=True)
    await asyncio.Future()


asyncio.run(main())
