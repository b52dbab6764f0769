"""A host reached by the system's ssh: Kerberos, FIDO keys, passwords, host certificates."""

from __future__ import annotations

import contextlib
import re
import shlex
import shutil
import socket
import time

from dlctl.errors import HostError
from dlctl.spec.address import Address
from dlctl.spec.cluster import HostSettings
from dlctl.transport.process import ProcessStream
from dlctl.transport.ssh_config import CONNECT_SECONDS, Destination, resolve, ssh_arguments
from dlctl.transport.terminal import Terminal
from dlctl.transport.turns import ATTEMPTS, turn_at

_PERSON_SECONDS = 300
_OPTIONS = ("ClearAllForwardings=yes", "RemoteCommand=none", "ForwardX11=no")
_UNTRUSTED = "Host key verification failed"
_NEEDS_A_PERSON = re.compile(f"Permission denied|{_UNTRUSTED}")
_CHANGED = re.compile("IDENTIFICATION HAS CHANGED|REVOKED HOST KEY")
_DROPPED = re.compile("kex_exchange_identification")


class _Refused(Exception):
    """With what ssh said."""


def open_with_ssh(
    host: str, settings: HostSettings, command: str, terminal: Terminal | None, accept_new: bool
) -> ProcessStream:
    """It first tries with no questions, so that hosts that need none connect at the same time."""
    if not shutil.which("ssh"):
        hint = "install OpenSSH's client, or use transport: paramiko"
        raise HostError(f"{host}: transport is openssh, and there is no ssh here", hint, host=host)
    destination = resolve(host, settings)
    stream = _open(destination, settings, command, terminal, accept_new)
    stream.is_tunnelled = destination.is_tunnelled
    return stream


def _open(
    destination: Destination,
    settings: HostSettings,
    command: str,
    terminal: Terminal | None,
    accept_new: bool,
) -> ProcessStream:
    options = [*_OPTIONS, f"ConnectTimeout={CONNECT_SECONDS}"]
    if accept_new or destination.new_keys == "accept":  # `no` would let a changed key through
        options.append("StrictHostKeyChecking=accept-new")
    ssh = ["ssh", "-T", *ssh_arguments(settings), *(f"-o{option}" for option in options)]
    target = [
        "--",
        destination.name,
        f"echo; {command}",
    ]  # the empty line tells that it has logged in
    try:
        try:
            return _unattended([*ssh, "-oBatchMode=yes", *target], destination)
        except _Refused as refusal:
            said = str(refusal)
            if accept_new and destination.jump and _UNTRUSTED in said and not _CHANGED.search(said):
                _accept_keys_of(destination.hops)
                return _unattended([*ssh, "-oBatchMode=yes", *target], destination)
            if not terminal or _CHANGED.search(said) or not _NEEDS_A_PERSON.search(said):
                raise
        with terminal.held():
            return _logged_in(ProcessStream([*ssh, *target], keeps_terminal=True), _PERSON_SECONDS)
    except _Refused as refusal:
        raise _explain(str(refusal), destination) from None


def _accept_keys_of(hops: list[Destination]) -> None:
    """ssh passes none of its options on to the ssh that it starts for a jump host."""
    named = [str(Address(hop.name, hop.port, hop.user)) for hop in hops]
    for number, hop in enumerate(hops):
        own = ssh_arguments(HostSettings(user=hop.user, ssh_port=hop.port))
        own += ["-J", ",".join(named[:number])] if number else []
        options = ["-oBatchMode=yes", "-oStrictHostKeyChecking=accept-new"]
        with contextlib.suppress(_Refused):  # a jump host may run no commands
            _unattended(["ssh", "-T", *own, *options, "--", hop.name, "echo"], hop).close()


def _unattended(command: list[str], destination: Destination, attempt: int = 1) -> ProcessStream:
    try:
        with turn_at(destination.first_hop):
            return _logged_in(ProcessStream(command), 3 * CONNECT_SECONDS)
    except _Refused as refusal:
        if attempt == ATTEMPTS or not _DROPPED.search(str(refusal)):
            raise
    time.sleep(0.2 * attempt)
    return _unattended(command, destination, attempt + 1)


def _logged_in(stream: ProcessStream, seconds: float) -> ProcessStream:
    said = f"no answer in {seconds:g} s"
    stream.socket.settimeout(seconds)
    with contextlib.suppress(OSError):
        if stream.socket.recv(1, socket.MSG_PEEK):
            stream.socket.settimeout(None)
            return stream
        said = stream.errors()
    stream.close()
    raise _Refused(said)


def _explain(said: str, destination: Destination) -> HostError:
    name, lines = destination.name, [line.strip() for line in said.splitlines() if line.strip()]
    problem = f"ssh failed: {' '.join(lines[-2:]) or 'it ended without a word'}"
    hint = f"check that `{destination.ssh_command}` works from here with no questions"
    if "REVOKED" in said:
        problem, hint = "its host key is revoked", "ask its administrator for a new key"
    elif _CHANGED.search(said):
        problem = "its host key has changed; someone may be intercepting the connection"
        remove = shlex.join(["ssh-keygen", "-R", destination.known_as])
        hint = f"if the host was reinstalled, forget the old key with: {remove}"
    elif _UNTRUSTED in said:
        whose = ", or that of a jump host," if destination.jump else ""
        problem, hint = f"its host key{whose} is unknown", destination.how_to_trust
    return HostError(f"{name}: {problem}", hint, host=name)
