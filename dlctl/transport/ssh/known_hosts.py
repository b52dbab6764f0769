"""Checks a host's key against known_hosts.

paramiko's own parser is not used, because it fails on the first line that it does not understand.
"""

from __future__ import annotations

import base64
import contextlib
import hashlib
import hmac
import logging
import os
import re
import shlex
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dlctl.errors import HostError
from dlctl.transport.prompter import Prompter
from dlctl.transport.ssh.destination import Destination
from dlctl.transport.ssh.fallback import NeedsOpenSshError

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Entry:
    """One line of a known_hosts file."""

    marker: str
    """Either @revoked, @cert-authority or empty."""
    key_type: str
    key: bytes
    file: str
    line: int


class UnknownKeyError(HostError):
    """The host is not in known_hosts, so the user has to decide whether to trust its key."""

    def __init__(self, destination: Destination, key_type: str, key: bytes) -> None:
        name = destination.name
        super().__init__(
            f"{name}: its host key is unknown: "
            f"{destination.known_hosts_name} is not in known_hosts",
            f"it offered {_fingerprint(key_type, key)}",
            f"if that is right, {destination.trust_hint}",
            host=name,
        )
        self.destination, self.key_type, self.key = destination, key_type, key


class KnownHosts:
    """Verifies host keys, and adds new ones to known_hosts where that is allowed."""

    def __init__(self, accept_new: bool) -> None:
        self._accept_new = accept_new
        self._decisions: dict[tuple[str, bytes], bool] = {}
        """Whether each new key is trusted. This holds even if known_hosts cannot be written."""
        self._lock = threading.Lock()

    def key_types(self, destination: Destination) -> set[str]:
        """Return the types of the host's keys that are in known_hosts."""
        return {entry.key_type for entry in _entries_for(destination) if not entry.marker} or {
            entry.key_type for entry in _portless_entries(destination)
        }

    def check(self, destination: Destination, key_type: str, key: bytes) -> None:
        """Raise HostError unless the key is trusted, or is new and may be added without asking."""
        host, name_in_file = destination.name, destination.known_hosts_name
        entries = list(_entries_for(destination))
        offered = f"it offered {_fingerprint(key_type, key)}"
        if revoked := next((e for e in _revocations(destination) if e.key == key), None):
            raise HostError(
                f"{host}: its host key is revoked in {revoked.file}:{revoked.line}",
                f"{offered}; ask its administrator for a new key",
                host=host,
            )
        trusted = [entry for entry in entries if not entry.marker]
        if any(entry.key == key for entry in trusted) or self._decisions.get((name_in_file, key)):
            return
        if any(entry.marker == "@cert-authority" for entry in entries):
            raise NeedsOpenSshError(host, "its @cert-authority line in known_hosts")
        if other := next(iter(trusted), None):
            remove = shlex.join(["ssh-keygen", "-f", other.file, "-R", name_in_file])
            raise HostError(
                f"{host}: its host key has changed from the one in {other.file}:{other.line}",
                f"{offered}; someone may be intercepting the connection",
                f"if the host was reinstalled, forget the old key with: {remove}",
                host=host,
            )
        if any((entry.marker, entry.key) == ("", key) for entry in _portless_entries(destination)):
            return
        if not (self._accept_new or destination.new_key_policy == "accept"):
            raise UnknownKeyError(destination, key_type, key)
        self._add(destination, key_type, key)

    def ask(self, unknown: UnknownKeyError, prompter: Prompter) -> bool:
        """Ask the user whether to trust a new key, at most once for each host and key."""
        destination, key_type, key = unknown.destination, unknown.key_type, unknown.key
        if destination.new_key_policy == "refuse":
            return False
        subject = (destination.known_hosts_name, key)
        with prompter.exclusive():
            if subject not in self._decisions:
                question = (
                    f"{destination.name} ({destination.known_hosts_name}) is not in known_hosts. "
                    f"Its key is\n  {_fingerprint(key_type, key)}\nTrust it from now on?"
                )
                if prompter.confirm(question):
                    self._add(destination, key_type, key)
            return self._decisions.setdefault(subject, False)

    def _add(self, destination: Destination, key_type: str, key: bytes) -> None:
        name = destination.known_hosts_name.lower()
        if destination.hash_known_hosts:
            salt = os.urandom(20)
            name = f"|1|{_base64(salt)}|{_base64(hmac.digest(salt, name.encode(), 'sha1'))}"
        with self._lock, contextlib.suppress(OSError, IndexError):
            if self._decisions.get((destination.known_hosts_name, key)):
                return
            self._decisions[destination.known_hosts_name, key] = True
            path = destination.known_hosts_files[0]
            _log.info("%s: adding %s to %s", destination.name, _fingerprint(key_type, key), path)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with path.open("ab") as file:
                lacks_newline = file.tell() and not path.read_bytes().endswith(b"\n")
                file.write(b"\n" * lacks_newline + f"{name} {key_type} {_base64(key)}\n".encode())


def has_revoked_keys(destination: Destination) -> bool:
    return bool(_revocations(destination))


def _revocations(destination: Destination) -> list[_Entry]:
    entries = [*_entries_for(destination), *_portless_entries(destination)]
    return [entry for entry in entries if entry.marker == "@revoked"]


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _fingerprint(key_type: str, key: bytes) -> str:
    return f"{key_type} SHA256:{_base64(hashlib.sha256(key).digest()).rstrip('=')}"


def _entries_for(destination: Destination) -> Iterator[_Entry]:
    for path in destination.known_hosts_files:
        lines: list[str] = []
        with contextlib.suppress(OSError):
            lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        for number, line in enumerate(lines, 1):
            fields = line.split()
            marker = fields.pop(0) if fields and fields[0][0] in "@#" else ""
            if len(fields) >= 3 and not marker.startswith("#"):
                with contextlib.suppress(ValueError):  # a damaged line
                    if _matches_host(fields[0], destination.known_hosts_name.lower()):
                        key = base64.b64decode(fields[2], validate=True)
                        yield _Entry(marker, fields[1], key, str(path), number)


def _portless_entries(destination: Destination) -> Iterator[_Entry]:
    """Yield the entries without a port, which ssh falls back on for a port other than 22."""
    if destination.known_hosts_name.startswith("["):
        yield from _entries_for(replace(destination, known_hosts_name=destination.hostname))


def _matches_host(patterns: str, host: str) -> bool:
    """Whether the first field of a line, which is a hash or a list of patterns, names the host."""
    if patterns.startswith("|1|"):
        salt, digest = map(base64.b64decode, patterns[3:].split("|"))
        return hmac.digest(salt, host.encode(), "sha1") == digest
    matched = [
        each for each in patterns.lower().split(",") if _matches_pattern(each.lstrip("!"), host)
    ]
    return bool(matched) and not any(each.startswith("!") for each in matched)


def _matches_pattern(pattern: str, host: str) -> bool:
    if "*" not in pattern and "?" not in pattern:
        return pattern == host
    # fnmatch would take the brackets in [host]:port for a character class.
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), host))
