"""Runs `transformers serve` on a Unix socket: `python transformers_server.py SOCKET OPTIONS`.

Its own command listens only on a port, where anyone on the machine could get past dlctl's token.
"""

import json
import socket
import sys


def main(socket_name: str, options: str) -> None:
    del sys.path[0]  # This folder's modules must not hide others of the same names.
    from transformers.cli.serve import Serve

    listener = socket.socket(socket.AF_UNIX)
    listener.bind(socket_name)
    # Making the object runs the server, so its `run` has to be given the socket beforehand.
    server = Serve.__new__(Serve)
    server.run = lambda: Serve.run(server, listener)
    Serve.__init__(server, **json.loads(options))


if __name__ == "__main__":
    main(*sys.argv[1:])
