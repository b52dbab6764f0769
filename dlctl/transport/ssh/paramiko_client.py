"""Logs in to a host with paramiko, which is the default SSH transport."""

from __future__ import annotations

import contextlib
import logging
import socket
import threading
import time

import paramiko
from paramiko.ssh_exception import IncompatiblePeer

from dlctl.errors import HostError
from dlctl.spec.cluster.config import HostSettings
from dlctl.transport.process import ProcessStream
from dlctl.transport.prompter import Prompter
from dlctl.transport.ssh.algorithms import is_key_too_short, restrict_algorithms
from dlctl.transport.ssh.auth import Keyring, KeysRefusedError
from dlctl.transport.ssh.destination import CONNECT_SECONDS, Destination, resolve
from dlctl.transport.ssh.fallback import NeedsOpenSshError, check_paramiko_suffices
from dlctl.transport.ssh.jump_hosts import WINDOW_BYTES, ForwardingError, JumpHostPool
from dlctl.transport.ssh.known_hosts import KnownHosts, UnknownKeyError
from dlctl.transport.ssh.login_limit import LOGIN_ATTEMPTS, login_semaphore
from dlctl.transport.ssh.paramiko_compat import CloseSafeTransport
from dlctl.transport.ssh.tcp import connect_tcp, start_proxy_command
from dlctl.transport.stream import Stream

# Without a handler, paramiko prints a traceback for each failure that is reported here anyway.
logging.getLogger("paramiko").addHandler(logging.NullHandler())

_log = logging.getLogger(__name__)

_CONNECTION_ERRORS = (OSError, EOFError, paramiko.SSHException, ForwardingError)


class ParamikoStream(Stream):
    """A stream to a remote command. Closing the stream also closes its SSH connection."""

    def __init__(self, channel: paramiko.Channel, cleanup: contextlib.ExitStack) -> None:
        self._channel, self._cleanup = channel, cleanup
        self._close_lock = threading.Lock()
        super().__init__(channel.recv_stderr)

    def receive(self, limit: int) -> bytes:
        return self._channel.recv(limit)

    def send(self, data: bytes) -> None:
        try:
            self._channel.sendall(data)
        except (EOFError, paramiko.SSHException) as error:
            raise ConnectionError(str(error)) from None

    def close(self) -> None:
        with self._close_lock:
            self._cleanup.close()


class ParamikoClient:
    """Opens SSH connections, which share unlocked keys, host key decisions and jump hosts."""

    def __init__(
        self, prompter: Prompter | None, accept_new_keys: bool, passphrases: dict[str, str]
    ) -> None:
        self._prompter = prompter
        self._known_hosts = KnownHosts(accept_new_keys)
        self._keyring = Keyring(passphrases)
        self._jump_hosts = JumpHostPool(self._log_in)

    def open(self, name: str, settings: HostSettings, command: str) -> ParamikoStream:
        """Log in, and run a command. Raises NeedsOpenSshError if only the system's ssh can."""
        with contextlib.ExitStack() as cleanup:
            try:
                destination = resolve(name, settings)
                check_paramiko_suffices(destination)
                transport = self._log_in(destination, cleanup)
                channel = transport.open_session(WINDOW_BYTES, timeout=transport.auth_timeout)
                channel.exec_command(command)
            except _CONNECTION_ERRORS as error:
                raise _explain(error, destination) from None
            except HostError as error:
                if error.host == name:
                    raise
                if isinstance(error, NeedsOpenSshError):
                    reason = f"{error.reason}, for its jump host {error.host},"
                    raise NeedsOpenSshError(name, reason) from None
                problem = f"{name}: its jump host {error.message}"
                raise HostError(problem, *error.hints, host=name) from None
            stream = ParamikoStream(channel, cleanup.pop_all())
            stream.is_tunnelled = destination.is_tunnelled
            return stream

    def _log_in(
        self, destination: Destination, cleanup: contextlib.ExitStack
    ) -> paramiko.Transport:
        """Log in, and prompt for a new host key or a passphrase if necessary.

        A prompt comes between two connections, because sshd would not wait for the answer.
        """
        is_batch = destination.option("BatchMode").lower() == "yes"
        prompter = None if is_batch else self._prompter
        while True:
            try:
                with contextlib.ExitStack() as attempt:
                    transport = self._try_login(destination, attempt)
                    cleanup.push(attempt.pop_all())
                    return transport
            except UnknownKeyError as error:
                is_about_this_host = error.destination == destination
                if not (is_about_this_host and prompter and self._known_hosts.ask(error, prompter)):
                    raise
            except KeysRefusedError as error:
                is_about_this_host = error.host == destination.name
                if is_about_this_host and destination.has_control_master:
                    raise NeedsOpenSshError(destination.name, "its ControlMaster") from None
                if not (
                    is_about_this_host and prompter and self._keyring.unlock(error.locked, prompter)
                ):
                    raise
            except _CONNECTION_ERRORS as error:
                raise _explain(error, destination) from None

    def _try_login(
        self, destination: Destination, cleanup: contextlib.ExitStack
    ) -> paramiko.Transport:
        _log.debug("%s: logging in to %s with paramiko", destination.name, destination.login)
        with login_semaphore(f"{destination.hostname}:{destination.port} {destination.first_hop}"):
            for attempt in range(1, LOGIN_ATTEMPTS + 1):
                try:
                    transport = self._handshake(destination, cleanup)
                    break
                except IncompatiblePeer:
                    reason = "a server that shares no algorithm with paramiko and ssh_config"
                    raise NeedsOpenSshError(destination.name, reason) from None
                except (paramiko.SSHException, EOFError, ConnectionResetError):
                    if attempt == LOGIN_ATTEMPTS:
                        raise
                    _log.debug("%s: sshd dropped login attempt %d", destination.name, attempt)
                    time.sleep(0.2 * attempt)
            key = transport.get_remote_server_key()
            if is_key_too_short(key, destination):
                raise HostError(
                    f"{destination.name}: its RSA host key has only {key.get_bits()} bits",
                    "ask its administrator for a longer key, or lower RequiredRSASize",
                    host=destination.name,
                )
            self._known_hosts.check(destination, key.get_name(), key.asbytes())
            transport.auth_timeout = max(CONNECT_SECONDS, destination.connect_seconds)
            self._keyring.authenticate(transport, destination)
        return transport

    def _handshake(
        self, destination: Destination, cleanup: contextlib.ExitStack
    ) -> paramiko.Transport:
        proxy = None
        sock: socket.socket | paramiko.Channel
        if destination.jump:
            sock = cleanup.enter_context(self._jump_hosts.tunnel(destination.jump, destination))
        elif destination.proxy_command:
            proxy = cleanup.enter_context(
                contextlib.closing(start_proxy_command(destination.proxy_command))
            )
            sock = proxy.socket
        else:
            sock = cleanup.enter_context(connect_tcp(destination))
        transport = CloseSafeTransport(sock)
        cleanup.callback(_close, transport)
        restrict_algorithms(transport, destination, self._known_hosts.key_types(destination))
        # paramiko's own timeouts must be longer than ConnectTimeout.
        transport.banner_timeout = transport.handshake_timeout = destination.connect_seconds + 5
        handshake_done = threading.Event()
        transport.start_client(handshake_done)
        if not handshake_done.wait(destination.connect_seconds):
            raise TimeoutError
        if not transport.is_active():
            raise _why_closed(transport, proxy)
        return transport


def _close(transport: paramiko.Transport) -> None:
    with contextlib.suppress(OSError, EOFError):  # its tunnel may have closed first
        transport.close()


def _why_closed(transport: paramiko.Transport, proxy: ProcessStream | None) -> BaseException:
    if proxy:
        return paramiko.SSHException(f"its ProxyCommand ended: {proxy.last_error_line()}")
    return transport.get_exception() or paramiko.SSHException("the connection closed")


def _explain(error: Exception, destination: Destination) -> HostError:
    """Turn a failure to connect into an error with a remedy."""
    name = destination.name
    where = f"port {destination.port} of {destination.hostname}"
    hint = f"check that `{destination.ssh_command}` works from here"
    if isinstance(error, ForwardingError) and destination.jump:
        problem = f"{destination.jump.name} cannot reach {where}: {error}"
    elif isinstance(error, socket.gaierror):
        problem = f"the name {destination.hostname} does not resolve"
        hint = "check its spelling, or give it a HostName in ~/.ssh/config"
        if destination.address_family:
            problem += f" with AddressFamily {destination.option('AddressFamily')}"
    elif isinstance(error, TimeoutError):
        problem = f"no SSH answer from {where} in {destination.connect_seconds} s"
        hint += ", or raise ConnectTimeout in ~/.ssh/config"
    elif isinstance(error, ConnectionRefusedError):
        problem = f"{where} refused the connection"
        hint = "start its sshd, or set ssh_port: a port in a task's address is not SSH's"
    elif isinstance(error, OSError):
        problem = f"{where} is unreachable: {str(error.strerror or error).lower()}"
    else:
        problem = f"SSH to {where} failed: {str(error).strip(': ') or 'the connection closed'}"
    return HostError(f"{name}: {problem}", hint, host=name)
