"""Binds the server's port, and authorizes requests.

If there is a bearer token, a request must have it. Without one, a server on loopback accepts only
this machine's programs, and no web pages.
"""

from __future__ import annotations

import errno
import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from dlctl.errors import HostError, SpecError
from dlctl.records.debug_log import add_secrets
from dlctl.serving.http.errors import HTTPError, short_repr
from dlctl.spec.cluster.address import Address
from dlctl.spec.parse.document import read_text

TOKEN_VARIABLE = "DLCTL_TOKEN"
_LOOPBACK_HOST = re.compile(r"(localhost\.?|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)


class AccessRules(NamedTuple):
    """Who may send requests to the server."""

    token: str | None
    is_loopback: bool

    def authorize(self, headers: Mapping[str, str], needs_token: bool) -> None:
        """Raise 401 or 403 if a request with these headers is not allowed."""
        if self.token:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            offered = given.strip().encode(errors="replace")
            is_valid = scheme.lower() == "bearer" and hmac.compare_digest(
                offered, self.token.encode()
            )
            if needs_token and not is_valid:
                problem = "expected the header `Authorization: Bearer TOKEN`, with the right token"
                raise HTTPError(problem, 401, WWW_Authenticate="Bearer")
        elif self.is_loopback:
            # A web page can make a browser send requests to loopback, even under another host name
            # (CSRF and DNS rebinding).
            host = headers.get("host", "localhost")
            if not _LOOPBACK_HOST.fullmatch(host):
                raise HTTPError(
                    f"Host is {short_repr(host)}; with no token, expected localhost", 403
                )
            if (origin := headers.get("origin")) is not None and origin != f"http://{host}":
                raise HTTPError(f"Origin is {short_repr(origin)}; a web page needs a token", 403)


class Endpoint:
    """The server's address and its access rules.

    The port is bound at once, so that a busy port is reported before any model is loaded.
    """

    def __init__(self, bind: str, port: int, token_file: Path | None, no_auth: bool) -> None:
        if token_file and no_auth:
            raise SpecError("--token-file and --no-auth contradict each other", "keep one of them")
        self.token_file = token_file
        self.token = None if no_auth else _read_token(token_file)
        if self.token:
            add_secrets([self.token])
        family, socket_address = _resolve(bind, port)
        address = ipaddress.ip_address(socket_address[0].partition("%")[0])
        self.access = AccessRules(self.token, address.is_loopback)
        if not (address.is_loopback or self.token or no_auth):
            raise SpecError(
                f"--bind {bind} lets other machines connect, so it needs a token",
                f"set {TOKEN_VARIABLE} or give --token-file; or add --no-auth to let anyone in",
            )
        self.socket = _bind(family, socket_address)
        loopback = (
            ("::1" if address.version == 6 else "127.0.0.1") if address.is_unspecified else ""
        )
        self.url = f"http://{Address(loopback or socket_address[0], self.socket.getsockname()[1])}"


def _read_token(file: Path | None) -> str | None:
    text = read_text(file) if file else os.environ.get(TOKEN_VARIABLE)
    if text is not None and not re.fullmatch(r"[!-~]+", text.strip()):
        hint = "make one with: python -c 'import secrets; print(secrets.token_hex())'"
        raise SpecError(f"{file or TOKEN_VARIABLE} does not hold a token: one word of ASCII", hint)
    return text and text.strip()


def _resolve(bind: str, port: int) -> tuple[int, tuple[str, int]]:
    try:
        found = socket.getaddrinfo(bind.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        hint = "write it like 127.0.0.1 or 0.0.0.0, and give the port with --port"
        raise SpecError(f"--bind {bind}: not an address", hint) from None
    family, _, _, _, socket_address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, socket_address  # type: ignore[return-value]


def _bind(family: int, socket_address: tuple[str, int]) -> socket.socket:
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(socket_address)
    except OSError as error:
        listener.close()
        raise listen_error(Address(*socket_address[:2]), error) from None
    return listener


def listen_error(socket_address: object, error: OSError) -> HostError:
    is_foreign = error.errno == errno.EADDRNOTAVAIL
    hint = "give --bind an address of this machine" if is_foreign else "choose another --port"
    return HostError(
        f"cannot listen on {socket_address}: {os.strerror(error.errno or 0).lower()}", hint
    )
