"""A host reached by SSH, through paramiko."""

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
from dlctl.transport.ssh.algorithms import is_too_short, restrict
from dlctl.transport.ssh.auth import Keyring, KeysRefusedError
from dlctl.transport.ssh.destination import CONNECT_SECONDS, Destination, resolve
from dlctl.transport.ssh.fallback import NeedsOpenSshError, check_paramiko_suffices
from dlctl.transport.ssh.jump_hosts import WINDOW_BYTES, Jumps, NotForwarded
from dlctl.transport.ssh.known_hosts import KnownHosts, UnknownKeyError
from dlctl.transport.ssh.login_limit import ATTEMPTS, turn_at
from dlctl.transport.ssh.paramiko_compat import OrderlyTransport
from dlctl.transport.ssh.tcp import dial, start_proxy
from dlctl.transport.stream import Stream

# Without a handler, paramiko prints a traceback for each failure that is reported here anyway.
logging.getLogger("paramiko").addHandler(logging.NullHandler())

_FAILURES = (OSError, EOFError, paramiko.SSHException, NotForwarded)


class ParamikoStream(Stream):
    def __init__(self, channel: paramiko.Channel, ending: contextlib.ExitStack) -> None:
        self._channel, self._ending = channel, ending
        self._closing = threading.Lock()
        super().__init__(channel.recv_stderr)

    def receive(self, limit: int) -> bytes:
        return self._channel.recv(limit)

    def send(self, data: bytes) -> None:
        try:
            self._channel.sendall(data)
        except (EOFError, paramiko.SSHException) as error:
            raise ConnectionError(str(error)) from None

    def close(self) -> None:
        with self._closing:
            self._ending.close()


class ParamikoClient:
    def __init__(
        self, terminal: Prompter | None, accept_new_keys: bool, passphrases: dict[str, str]
    ) -> None:
        self._terminal = terminal
        self._known = KnownHosts(accept_new_keys)
        self._keys = Keyring(passphrases)
        self._jumps = Jumps(self._log_in)

    def open(self, name: str, settings: HostSettings, command: str) -> ParamikoStream:
        with contextlib.ExitStack() as ending:
            try:
                destination = resolve(name, settings)
                check_paramiko_suffices(destination)
                transport = self._log_in(destination, ending)
                channel = transport.open_session(WINDOW_BYTES, timeout=transport.auth_timeout)
                channel.exec_command(command)
            except _FAILURES as error:
                raise _explain(error, destination) from None
            except HostError as error:
                if error.host == name:
                    raise
                if isinstance(error, NeedsOpenSshError):
                    reason = f"{error.reason}, for its jump host {error.host},"
                    raise NeedsOpenSshError(name, reason) from None
                problem = f"{name}: its jump host {error.message}"
                raise HostError(problem, *error.hints, host=name) from None
            stream = ParamikoStream(channel, ending.pop_all())
            stream.is_tunnelled = destination.is_tunnelled
            return stream

    def _log_in(self, destination: Destination, ending: contextlib.ExitStack) -> paramiko.Transport:
        """A question is asked between two connections, as sshd would not wait for the answer."""
        is_batch = destination.option("BatchMode").lower() == "yes"
        terminal = None if is_batch else self._terminal
        while True:
            try:
                with contextlib.ExitStack() as attempt:
                    transport = self._try(destination, attempt)
                    ending.push(attempt.pop_all())
                    return transport
            except UnknownKeyError as error:
                is_own = error.destination == destination
                if not (is_own and terminal and self._known.ask(error, terminal)):
                    raise
            except KeysRefusedError as error:
                is_own = error.host == destination.name
                if is_own and destination.has_control_master:
                    raise NeedsOpenSshError(destination.name, "its ControlMaster") from None
                if not (is_own and terminal and self._keys.unlock(error.locked, terminal)):
                    raise
            except _FAILURES as error:
                raise _explain(error, destination) from None

    def _try(self, destination: Destination, ending: contextlib.ExitStack) -> paramiko.Transport:
        with turn_at(f"{destination.hostname}:{destination.port} {destination.first_hop}"):
            for attempt in range(1, ATTEMPTS + 1):
                try:
                    transport = self._shake_hands(destination, ending)
                    break
                except IncompatiblePeer:
                    reason = "a server that shares no algorithm with paramiko and ssh_config"
                    raise NeedsOpenSshError(destination.name, reason) from None
                except (paramiko.SSHException, EOFError, ConnectionResetError):
                    if attempt == ATTEMPTS:
                        raise
                    time.sleep(0.2 * attempt)
            key = transport.get_remote_server_key()
            if is_too_short(key, destination):
                raise HostError(
                    f"{destination.name}: its RSA host key has only {key.get_bits()} bits",
                    "ask its administrator for a longer key, or lower RequiredRSASize",
                    host=destination.name,
                )
            self._known.check(destination, key.get_name(), key.asbytes())
            transport.auth_timeout = max(CONNECT_SECONDS, destination.connect_seconds)
            self._keys.authenticate(transport, destination)
        return transport

    def _shake_hands(
        self, destination: Destination, ending: contextlib.ExitStack
    ) -> paramiko.Transport:
        proxy = None
        route: socket.socket | paramiko.Channel
        if destination.jump:
            route = ending.enter_context(self._jumps.tunnel(destination.jump, destination))
        if destination.proxy_command:
            proxy = ending.enter_context(contextlib.closing(start_proxy(destination.proxy_command)))
            route = proxy.socket
        elif not destination.jump:
            route = ending.enter_context(dial(destination))
        transport = OrderlyTransport(route)
        ending.callback(_close, transport)
        restrict(transport, destination, self._known.key_types(destination))
        # paramiko's own limits must not end the wait first.
        transport.banner_timeout = transport.handshake_timeout = destination.connect_seconds + 5
        settled = threading.Event()
        transport.start_client(settled)
        if not settled.wait(destination.connect_seconds):
            raise TimeoutError
        if not transport.is_active():
            raise _why_closed(transport, proxy)
        return transport


def _close(transport: paramiko.Transport) -> None:
    with contextlib.suppress(OSError, EOFError):  # the tunnel under it may have gone first
        transport.close()


def _why_closed(transport: paramiko.Transport, proxy: ProcessStream | None) -> BaseException:
    if proxy:
        return paramiko.SSHException(f"its ProxyCommand ended: {proxy.last_error_line()}")
    return transport.get_exception() or paramiko.SSHException("the connection closed")


def _explain(error: Exception, destination: Destination) -> HostError:
    name = destination.name
    where = f"port {destination.port} of {destination.hostname}"
    check = f"check that `{destination.ssh_command}` works from here"
    if isinstance(error, NotForwarded) and destination.jump:
        problem = f"{destination.jump.name} cannot reach {where}: {error}"
    elif isinstance(error, socket.gaierror):
        problem = f"the name {destination.hostname} does not resolve"
        check = "check its spelling, or give it a HostName in ~/.ssh/config"
        if destination.address_family:
            problem += f" with AddressFamily {destination.option('AddressFamily')}"
    elif isinstance(error, TimeoutError):
        problem = f"no SSH answer from {where} in {destination.connect_seconds} s"
        check += ", or raise ConnectTimeout in ~/.ssh/config"
    elif isinstance(error, ConnectionRefusedError):
        problem = f"{where} refused the connection"
        check = "start its sshd, or set ssh_port: a port in a task's address is not SSH's"
    elif isinstance(error, OSError):
        problem = f"{where} is unreachable: {str(error.strerror or error).lower()}"
    else:
        problem = f"SSH to {where} failed: {str(error).strip(': ') or 'the connection closed'}"
    return HostError(f"{name}: {problem}", check, host=name)
