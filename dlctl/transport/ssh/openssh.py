"""Logs in with the system's ssh, for Kerberos, FIDO keys, passwords and host certificates."""

from __future__ import annotations

import contextlib
import logging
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
from dlctl.transport.ssh.login_limit import LOGIN_ATTEMPTS, login_semaphore
from dlctl.transport.ssh.openssh_command import SshCommand

_log = logging.getLogger(__name__)

_INTERACTIVE_LOGIN_SECONDS = 300
_UNTRUSTED = "Host key verification failed"
_NEEDS_PROMPT = re.compile(f"Permission denied|{_UNTRUSTED}")
_CHANGED = "IDENTIFICATION HAS CHANGED"
_REVOKED = re.compile("REVOKED HOST KEY|revoked by file (.*)")
_UNREADABLE_LIST = re.compile("Error checking host key .* in revoked keys file (.*)")
_PERMANENT = re.compile(f"{_CHANGED}|{_REVOKED.pattern}|{_UNREADABLE_LIST.pattern}")
_DROPPED = re.compile("kex_exchange_identification")


class _LoginFailed(Exception):
    """ssh did not log in. The text is its error output."""


def open_with_openssh(
    host: str, settings: HostSettings, command: str, prompter: Prompter | None, accept_new: bool
) -> ProcessStream:
    """Run a command on a host, and return a stream to it.

    The first attempt cannot prompt, so that hosts which need no prompt can connect in parallel.
    """
    if not has_openssh():
        hint = "install OpenSSH's client, or use transport: paramiko"
        raise HostError(f"{host}: transport is openssh, and there is no ssh here", hint, host=host)
    destination = resolve(host, settings)
    ssh = SshCommand(destination, settings, accept_new)
    _log.debug("%s: logging in to %s with the system's ssh", host, destination.login)
    try:
        stream = _log_in(ssh, f"echo; {command}", prompter)  # the empty line signals the login
    except _LoginFailed as failure:
        raise _explain(str(failure), destination) from None
    _log.info("%s: logged in to %s with the system's ssh", host, destination.login)
    stream.is_tunnelled = destination.is_tunnelled
    return stream


def _log_in(ssh: SshCommand, command: str, prompter: Prompter | None) -> ProcessStream:
    try:
        return _log_in_unattended(ssh.arguments(command, interactive=False), ssh.destination)
    except _LoginFailed as failure:
        stderr = str(failure)
        if not prompter or _PERMANENT.search(stderr) or not _NEEDS_PROMPT.search(stderr):
            raise
    _log.debug("%s: trying again with prompts allowed", ssh.destination.name)
    with prompter.exclusive():
        process = ProcessStream(ssh.arguments(command, interactive=True), keeps_terminal=True)
        return _wait_for_login(process, _INTERACTIVE_LOGIN_SECONDS)


def _log_in_unattended(
    command: list[str], destination: Destination, attempt: int = 1
) -> ProcessStream:
    connect_seconds = (destination.connect_seconds + 1) * destination.number(
        "ConnectionAttempts", 1
    )
    try:
        with login_semaphore(destination.first_hop):
            return _wait_for_login(ProcessStream(command), connect_seconds + 2 * CONNECT_SECONDS)
    except _LoginFailed as failure:
        stderr = str(failure)
        if attempt == LOGIN_ATTEMPTS or _PERMANENT.search(stderr) or not _DROPPED.search(stderr):
            raise
    _log.debug("%s: sshd dropped login attempt %d", destination.name, attempt)
    time.sleep(0.2 * attempt)
    return _log_in_unattended(command, destination, attempt + 1)


def _wait_for_login(stream: ProcessStream, seconds: float) -> ProcessStream:
    """Wait for the first byte of output, which shows that ssh has logged in."""
    stderr = f"no answer in {seconds:g} s"
    stream.socket.settimeout(seconds)
    with contextlib.suppress(OSError):
        if stream.socket.recv(1, socket.MSG_PEEK):
            stream.socket.settimeout(None)
            return stream
        stderr = stream.stderr_tail()
    stream.close()
    raise _LoginFailed(stderr)


def _explain(stderr: str, destination: Destination) -> HostError:
    """Turn ssh's error output into an error with a remedy."""
    name, lines = destination.name, [line.strip() for line in stderr.splitlines() if line.strip()]
    problem = f"ssh failed: {' '.join(lines[-2:]) or 'it exited with no error message'}"
    hint = f"check that `{destination.ssh_command}` works from here with no questions"
    whose = ", or that of a jump host," if destination.jump else ""
    if revoked := _REVOKED.search(stderr):
        where = revoked[1].strip() if revoked[1] else "known_hosts"
        problem = f"its host key{whose} is revoked in {where}"
        hint = "ask its administrator for a new key"
    elif unreadable := _UNREADABLE_LIST.search(stderr):
        problem = f"cannot read the RevokedHostKeys file {unreadable[1].strip()}"
        hint = "no host is trusted without it: restore it, or correct ssh_config"
    elif _CHANGED in stderr:
        problem = f"its host key{whose} has changed; someone may be intercepting the connection"
        remove = shlex.join(["ssh-keygen", "-R", destination.known_hosts_name])
        hint = f"if the host was reinstalled, forget the old key with: {remove}"
    elif _UNTRUSTED in stderr:
        problem, hint = f"its host key{whose} is unknown", destination.trust_hint
    return HostError(f"{name}: {problem}", hint, host=name)
