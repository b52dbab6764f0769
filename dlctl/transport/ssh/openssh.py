"""A host reached by the system's ssh: Kerberos, FIDO keys, passwords, host certificates."""

from __future__ import annotations

import contextlib
import re
import shlex
import socket
import time

from dlctl.errors import HostError
from dlctl.spec.cluster.config import HostSettings
from dlctl.transport.process import ProcessStream
from dlctl.transport.prompter import Prompter
from dlctl.transport.ssh.config import has_openssh
from dlctl.transport.ssh.destination import CONNECT_SECONDS, Destination, resolve
from dlctl.transport.ssh.login_limit import ATTEMPTS, turn_at
from dlctl.transport.ssh.openssh_command import SshCommand

_PERSON_SECONDS = 300
_UNTRUSTED = "Host key verification failed"
_NEEDS_A_PERSON = re.compile(f"Permission denied|{_UNTRUSTED}")
_CHANGED = "IDENTIFICATION HAS CHANGED"
_REVOKED = re.compile("REVOKED HOST KEY|revoked by file (.*)")
_UNREADABLE_LIST = re.compile("Error checking host key .* in revoked keys file (.*)")
_FINAL = re.compile(f"{_CHANGED}|{_REVOKED.pattern}|{_UNREADABLE_LIST.pattern}")
_DROPPED = re.compile("kex_exchange_identification")


class _Refused(Exception):
    """With what ssh said."""


def open_with_openssh(
    host: str, settings: HostSettings, command: str, terminal: Prompter | None, accept_new: bool
) -> ProcessStream:
    """It first tries with no questions, so that hosts that need none connect at the same time."""
    if not has_openssh():
        hint = "install OpenSSH's client, or use transport: paramiko"
        raise HostError(f"{host}: transport is openssh, and there is no ssh here", hint, host=host)
    destination = resolve(host, settings)
    ssh = SshCommand(destination, settings, accept_new)
    try:
        stream = _open(ssh, f"echo; {command}", terminal)  # the empty line shows it has logged in
    except _Refused as refusal:
        raise _explain(str(refusal), destination) from None
    stream.is_tunnelled = destination.is_tunnelled
    return stream


def _open(ssh: SshCommand, command: str, terminal: Prompter | None) -> ProcessStream:
    try:
        return _unattended(ssh.arguments(command, may_ask=False), ssh.destination)
    except _Refused as refusal:
        said = str(refusal)
        if not terminal or _FINAL.search(said) or not _NEEDS_A_PERSON.search(said):
            raise
    with terminal.held():
        process = ProcessStream(ssh.arguments(command, may_ask=True), keeps_terminal=True)
        return _logged_in(process, _PERSON_SECONDS)


def _unattended(command: list[str], destination: Destination, attempt: int = 1) -> ProcessStream:
    connecting = (destination.connect_seconds + 1) * destination.number("ConnectionAttempts", 1)
    try:
        with turn_at(destination.first_hop):
            return _logged_in(ProcessStream(command), connecting + 2 * CONNECT_SECONDS)
    except _Refused as refusal:
        said = str(refusal)
        if attempt == ATTEMPTS or _FINAL.search(said) or not _DROPPED.search(said):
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
        said = stream.stderr_tail()
    stream.close()
    raise _Refused(said)


def _explain(said: str, destination: Destination) -> HostError:
    name, lines = destination.name, [line.strip() for line in said.splitlines() if line.strip()]
    problem = f"ssh failed: {' '.join(lines[-2:]) or 'it ended without a word'}"
    hint = f"check that `{destination.ssh_command}` works from here with no questions"
    whose = ", or that of a jump host," if destination.jump else ""
    if revoked := _REVOKED.search(said):
        where = revoked[1].strip() if revoked[1] else "known_hosts"
        problem = f"its host key{whose} is revoked in {where}"
        hint = "ask its administrator for a new key"
    elif unreadable := _UNREADABLE_LIST.search(said):
        problem = f"cannot read the RevokedHostKeys file {unreadable[1].strip()}"
        hint = "no host is trusted without it: restore it, or correct ssh_config"
    elif _CHANGED in said:
        problem = f"its host key{whose} has changed; someone may be intercepting the connection"
        remove = shlex.join(["ssh-keygen", "-R", destination.known_hosts_name])
        hint = f"if the host was reinstalled, forget the old key with: {remove}"
    elif _UNTRUSTED in said:
        problem, hint = f"its host key{whose} is unknown", destination.trust_hint
    return HostError(f"{name}: {problem}", hint, host=name)
