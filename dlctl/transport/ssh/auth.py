"""Authenticates with the user's keys and certificates: the configured ones, then ssh-agent's."""

from __future__ import annotations

import contextlib
import copy
import logging
import socket
from collections.abc import Iterator
from pathlib import Path

import paramiko
from paramiko.agent import AgentKey, AgentSSH
from paramiko.pkey import PublicBlob

from dlctl.errors import HostError
from dlctl.transport.prompter import Prompter
from dlctl.transport.ssh.algorithms import CERTIFICATE_SUFFIX, forbidding_option
from dlctl.transport.ssh.destination import CONNECT_SECONDS, OPENSSH_HINT, Destination

_log = logging.getLogger(__name__)

_PASSPHRASE_TRIES = 3


class KeysRefusedError(HostError):
    """The host accepted none of the user's keys."""

    locked: list[Path]
    """The key files that were not tried, because they need a passphrase."""


class Keyring:
    """The user's private keys. A key that has been unlocked once stays unlocked."""

    def __init__(self, passphrases: dict[str, str]) -> None:
        self._passphrases = passphrases
        self._loaded: dict[Path, paramiko.PKey] = {}
        self._declined: set[Path] = set()

    def authenticate(self, transport: paramiko.Transport, destination: Destination) -> None:
        """Offer each key in turn. Raises KeysRefusedError if the host accepts none."""
        tried: list[str] = []
        locked: list[Path] = []
        remarks: list[str] = []
        problem = f"refused the keys for {destination.user}"
        with _agent_keys(destination.agent_socket) as in_agent:
            for label, key in self._keys_to_offer(destination, in_agent, locked, remarks):
                if keyword := forbidding_option(key, destination):
                    remarks.append(f"{keyword} in ssh_config rules out {label}")
                    continue
                tried.append(label)
                try:
                    other_methods = transport.auth_publickey(destination.user, key)
                except paramiko.BadAuthenticationType as error:
                    other_methods = error.allowed_types
                except paramiko.SSHException as error:
                    if "timeout" in str(error).lower():
                        raise TimeoutError from None
                    other_methods = []
                if transport.is_authenticated():
                    _log.info(
                        "%s: logged in to %s with %s", destination.name, destination.login, label
                    )
                    return
                if other_methods:
                    problem = (
                        f"asks for {' or '.join(other_methods)}, and dlctl itself has only keys"
                    )
                    locked.clear()
                    break
                if not transport.is_active():  # sshd disconnects after MaxAuthTries
                    break
        if not tried and not locked:
            problem = f"there is no SSH key to log in with as {destination.user}"
            remarks.append("make one with ssh-keygen")
        failure = KeysRefusedError(
            f"{destination.name}: {problem}",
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

    def unlock(self, paths: list[Path], prompter: Prompter) -> bool:
        """Ask for passphrases until one of these keys is unlocked, and return whether one is.

        The user is not asked again about a key that they did not unlock.
        """
        with prompter.exclusive():
            for path in paths:
                for _ in range(0 if path in self._declined else _PASSPHRASE_TRIES):
                    if path in self._loaded:
                        return True
                    if not (passphrase := prompter.ask_secret(f"Passphrase for {path}: ")):
                        break
                    with contextlib.suppress(ValueError, paramiko.SSHException):
                        self._loaded[path] = _read_key(path, passphrase)
                        self._passphrases[str(path)] = passphrase
                        return True
                self._declined.add(path)
        return False

    def _keys_to_offer(
        self,
        destination: Destination,
        in_agent: list[AgentKey],
        locked: list[Path],
        remarks: list[str],
    ) -> Iterator[tuple[str, paramiko.PKey]]:
        """Yield the keys to offer, each with a label for messages.

        Key files that need a passphrase are added to `locked`, and other problems to `remarks`.
        """
        files = [path for path in dict.fromkeys(destination.identity_files) if path.is_file()]
        paths = [*destination.certificate_files, *(Path(f"{path}-cert.pub") for path in files)]
        certificates = list(filter(None, map(_public_blob, paths)))
        remaining = list(in_agent)

        def with_certificates(
            label: str, key: paramiko.PKey
        ) -> Iterator[tuple[str, paramiko.PKey]]:
            for certificate in certificates:
                if _certifies(certificate.key_blob, key.asbytes()):
                    certified = (
                        copy.copy(key) if not isinstance(key, AgentKey) else _copy_agent_key(key)
                    )
                    certified.public_blob = certificate
                    yield f"{label} with its certificate", certified
            yield label, key

        for path in files:
            public = _public_blob(Path(str(path).removesuffix(".pub") + ".pub"))
            from_agent = [
                each
                for each in remaining
                if public and _is_key_or_certificate(each, public.key_blob)
            ]
            remaining = [each for each in remaining if all(each is not k for k in from_agent)]
            for each in from_agent:
                yield from with_certificates(str(path), each)
            if not from_agent and (key := self._load(path, locked, remarks)):
                remaining = [each for each in remaining if each.blob != key.asbytes()]
                yield from with_certificates(str(path), key)
        for each in () if destination.identities_only else remaining:
            yield from with_certificates(f"the agent's {each.comment or each.fingerprint}", each)

    def _load(self, path: Path, locked: list[Path], remarks: list[str]) -> paramiko.PKey | None:
        try:
            if str(path) not in self._passphrases:
                return _read_key(path, None)
            if path not in self._loaded:  # key derivation is slow by design
                self._loaded[path] = _read_key(path, self._passphrases[str(path)])
            return self._loaded[path]
        except Exception as error:  # paramiko passes on whatever cryptography raises
            if "password" in str(error).lower() or "encrypted" in str(error).lower():
                locked.append(path)
            else:
                remarks.append(f"{path} is not a private key that dlctl can read")
        return None


class _AgentKey(AgentKey):
    """A key or certificate in ssh-agent.

    paramiko's own class would present a certificate as its bare key, to the agent and to the host.
    """

    def asbytes(self) -> bytes:
        return self.blob


def _copy_agent_key(key: AgentKey) -> AgentKey:
    copied = _AgentKey(key.agent, key.blob, key.comment)
    if copied.name.endswith(CERTIFICATE_SUFFIX):
        copied.public_blob = PublicBlob(copied.name, copied.blob)  # type: ignore[assignment]
    return copied


def _is_key_or_certificate(key: AgentKey, public: bytes) -> bool:
    return public == key.blob or _certifies(key.blob, public)


@contextlib.contextmanager
def _agent_keys(path: str | None) -> Iterator[list[AgentKey]]:
    # paramiko.Agent is not used, because it does not support IdentityAgent.
    agent = AgentSSH()
    with socket.socket(socket.AF_UNIX) as connection:
        with contextlib.suppress(paramiko.SSHException, OSError):
            connection.settimeout(6 * CONNECT_SECONDS)  # the agent may ask the user to confirm
            connection.connect(path or "")
            agent._connect(connection)  # type: ignore[attr-defined]
        yield list(map(_copy_agent_key, agent.get_keys()))


def _read_key(path: Path, passphrase: str | None) -> paramiko.PKey:
    key = paramiko.PKey.from_path(path, passphrase.encode() if passphrase else None)  # type: ignore[arg-type]
    key.public_blob = None  # its certificate may have expired, so that is offered separately
    return key


def _public_blob(path: Path) -> PublicBlob | None:
    with contextlib.suppress(OSError, ValueError):
        return PublicBlob.from_file(str(path))
    return None


def _certifies(certificate: bytes, key: bytes) -> bool:
    """Whether this is a certificate for this key."""
    # A certificate starts with its type and a nonce, and then repeats the key's fields.
    signed, bare = paramiko.Message(certificate), paramiko.Message(key)
    if signed.get_string() != bare.get_string() + CERTIFICATE_SUFFIX.encode():
        return False
    signed.get_string()
    return signed.get_remainder().startswith(bare.get_remainder())
