"""Logs in with the user's keys and certificates: the configured ones first, then the agent's."""

from __future__ import annotations

import contextlib
import copy
import socket
from collections.abc import Iterator
from pathlib import Path

import paramiko
from paramiko.agent import AgentKey, AgentSSH
from paramiko.pkey import PublicBlob

from dlctl.errors import HostError
from dlctl.transport.prompter import Prompter
from dlctl.transport.ssh.algorithms import keyword_against
from dlctl.transport.ssh.destination import CONNECT_SECONDS, OPENSSH_HINT, Destination

_CERTIFICATE = "-cert-v01@openssh.com"
_PASSPHRASE_TRIES = 3


class KeysRefusedError(HostError):
    locked: list[Path]
    """The key files that were not tried for want of a passphrase."""


class Keyring:
    def __init__(self, passphrases: dict[str, str]) -> None:
        self._passphrases = passphrases
        self._loaded: dict[Path, paramiko.PKey] = {}
        self._declined: set[Path] = set()

    def authenticate(self, transport: paramiko.Transport, destination: Destination) -> None:
        tried: list[str] = []
        locked: list[Path] = []
        remarks: list[str] = []
        refusal = f"refused the keys for {destination.user}"
        with _agent_keys(destination.agent_socket) as held:
            for label, key in self._in_order(destination, held, locked, remarks):
                if keyword := keyword_against(key, destination):
                    remarks.append(f"{keyword} in ssh_config rules out {label}")
                    continue
                tried.append(label)
                try:
                    more = transport.auth_publickey(destination.user, key)
                except paramiko.BadAuthenticationType as error:
                    more = error.allowed_types
                except paramiko.SSHException as error:
                    if "timeout" in str(error).lower():
                        raise TimeoutError from None
                    more = []
                if transport.is_authenticated():
                    return
                if more:
                    refusal = f"asks for {' or '.join(more)}, and dlctl itself has only keys"
                    locked.clear()
                    break
                if not transport.is_active():  # it has had its MaxAuthTries
                    break
        if not tried and not locked:
            refusal = f"there is no SSH key to log in with as {destination.user}"
            remarks.append("make one with ssh-keygen")
        failure = KeysRefusedError(
            f"{destination.name}: {refusal}",
            f"tried {', '.join(tried)}" if tried else "",
            *(f"{path} has a passphrase: unlock it with ssh-add {path}" for path in locked),
            *remarks,
            f"add yours with {destination.ssh_command.replace('ssh', 'ssh-copy-id', 1)}, "
            "or set user and identity_file in the cluster spec",
            f"for passwords, Kerberos or FIDO keys, {OPENSSH_HINT}",
            host=destination.name,
        )
        failure.locked = locked
        raise failure

    def unlock(self, paths: list[Path], terminal: Prompter) -> bool:
        """Whether one of them can now be used. Each is asked about once."""
        with terminal.held():
            for path in paths:
                for _ in range(0 if path in self._declined else _PASSPHRASE_TRIES):
                    if path in self._loaded:
                        return True
                    if not (passphrase := terminal.secret(f"Passphrase for {path}: ")):
                        break
                    with contextlib.suppress(ValueError, paramiko.SSHException):
                        self._loaded[path] = _read_key(path, passphrase)
                        self._passphrases[str(path)] = passphrase
                        return True
                self._declined.add(path)
        return False

    def _in_order(
        self, destination: Destination, held: list[AgentKey], locked: list[Path], remarks: list[str]
    ) -> Iterator[tuple[str, paramiko.PKey]]:
        files = [path for path in dict.fromkeys(destination.identity_files) if path.is_file()]
        paths = [*destination.certificate_files, *(Path(f"{path}-cert.pub") for path in files)]
        certificates = list(filter(None, map(_public_blob, paths)))
        unoffered = list(held)

        def offers(label: str, key: paramiko.PKey) -> Iterator[tuple[str, paramiko.PKey]]:
            for certificate in certificates:
                if _certifies(certificate.key_blob, key.asbytes()):
                    certified = copy.copy(key) if not isinstance(key, AgentKey) else _same(key)
                    certified.public_blob = certificate
                    yield f"{label} with its certificate", certified
            yield label, key

        for path in files:
            public = _public_blob(Path(str(path).removesuffix(".pub") + ".pub"))
            from_agent = [each for each in unoffered if public and _holds(each, public.key_blob)]
            unoffered = [each for each in unoffered if all(each is not k for k in from_agent)]
            for each in from_agent:
                yield from offers(str(path), each)
            if not from_agent and (key := self._load(path, locked, remarks)):
                unoffered = [each for each in unoffered if each.blob != key.asbytes()]
                yield from offers(str(path), key)
        for each in () if destination.identities_only else unoffered:
            yield from offers(f"the agent's {each.comment or each.fingerprint}", each)

    def _load(self, path: Path, locked: list[Path], remarks: list[str]) -> paramiko.PKey | None:
        try:
            if str(path) not in self._passphrases:
                return _read_key(path, None)
            if path not in self._loaded:  # unlocking is slow on purpose
                self._loaded[path] = _read_key(path, self._passphrases[str(path)])
            return self._loaded[path]
        except Exception as error:  # paramiko passes on whatever cryptography raises
            if "password" in str(error).lower() or "encrypted" in str(error).lower():
                locked.append(path)
            else:
                remarks.append(f"{path} is not a private key that dlctl can read")
        return None


class _HeldKey(AgentKey):
    """paramiko would name a certificate to the agent, and to the host, by its bare key."""

    def asbytes(self) -> bytes:
        return self.blob


def _same(key: AgentKey) -> AgentKey:
    held = _HeldKey(key.agent, key.blob, key.comment)
    if held.name.endswith(_CERTIFICATE):
        held.public_blob = PublicBlob(held.name, held.blob)  # type: ignore[assignment]
    return held


def _holds(key: AgentKey, public: bytes) -> bool:
    return public == key.blob or _certifies(key.blob, public)


@contextlib.contextmanager
def _agent_keys(path: str | None) -> Iterator[list[AgentKey]]:
    # paramiko.Agent knows no IdentityAgent.
    agent = AgentSSH()
    with socket.socket(socket.AF_UNIX) as connection:
        with contextlib.suppress(paramiko.SSHException, OSError):
            connection.settimeout(6 * CONNECT_SECONDS)  # it may ask its user to confirm
            connection.connect(path or "")
            agent._connect(connection)  # type: ignore[attr-defined]
        yield list(map(_same, agent.get_keys()))


def _read_key(path: Path, passphrase: str | None) -> paramiko.PKey:
    key = paramiko.PKey.from_path(path, passphrase.encode() if passphrase else None)  # type: ignore[arg-type]
    key.public_blob = None  # a certificate beside it is offered apart, as it may have expired
    return key


def _public_blob(path: Path) -> PublicBlob | None:
    with contextlib.suppress(OSError, ValueError):
        return PublicBlob.from_file(str(path))
    return None


def _certifies(certificate: bytes, key: bytes) -> bool:
    """After its type and a nonce, a certificate has the same fields as its key after its type."""
    signed, bare = paramiko.Message(certificate), paramiko.Message(key)
    if signed.get_string() != bare.get_string() + _CERTIFICATE.encode():
        return False
    signed.get_string()
    return signed.get_remainder().startswith(bare.get_remainder())
