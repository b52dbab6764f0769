"""Restricts paramiko to the algorithms and key sizes that ssh_config allows."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence

import paramiko

from dlctl.transport.ssh.destination import Destination
from dlctl.transport.ssh.fallback import NeedsOpenSshError

_SECURITY_OPTIONS = {
    "KexAlgorithms": "kex",
    "Ciphers": "ciphers",
    "MACs": "digests",
    "HostKeyAlgorithms": "key_types",
}
CERTIFICATE_SUFFIX = "-cert-v01@openssh.com"


def restrict_algorithms(
    transport: paramiko.Transport, destination: Destination, known: set[str]
) -> None:
    """Set the algorithms to offer. `known` has the host's key types in known_hosts."""
    options = transport.get_security_options()
    for keyword, attribute in _SECURITY_OPTIONS.items():
        allowed = _allowed(destination.option(keyword), getattr(options, attribute))
        if not allowed:
            raise NeedsOpenSshError(destination.name, f"the ssh_config option {keyword}")
        setattr(options, attribute, allowed)
    # A host has several keys, so ask first for a type that is in known_hosts.
    options.key_types = sorted(
        options.key_types,
        key=lambda kind: ("ssh-rsa" if kind.startswith("rsa-") else kind) not in known,
    )
    transport.disabled_algorithms["pubkeys"] = [  # type: ignore[index]
        name
        for name in transport.preferred_pubkeys
        if not _allowed(_user_key_algorithms(destination), [name, name + CERTIFICATE_SUFFIX])
    ]


def is_key_too_short(key: paramiko.PKey, destination: Destination) -> bool:
    """Whether this is an RSA key of fewer bits than RequiredRSASize."""
    bits = key.get_bits() if key.get_name().startswith("ssh-rsa") else None
    return bits is not None and 0 < bits < destination.number("RequiredRSASize", 1024)


def forbidding_option(key: paramiko.PKey, destination: Destination) -> str | None:
    """Return the ssh_config option, if any, that forbids logging in with this key."""
    name = key.public_blob.key_type if key.public_blob else key.get_name()
    names = {name.replace("ssh-rsa", each) for each in ("ssh-rsa", "rsa-sha2-256", "rsa-sha2-512")}
    if not _allowed(_user_key_algorithms(destination), list(names)):
        return "PubkeyAcceptedAlgorithms"
    return "RequiredRSASize" if is_key_too_short(key, destination) else None


def _user_key_algorithms(destination: Destination) -> str:
    older_name = destination.option("PubkeyAcceptedKeyTypes")
    return destination.option("PubkeyAcceptedAlgorithms", older_name)


def _allowed(setting: str, supported: Sequence[str]) -> list[str]:
    """Apply an ssh_config list, which may start with +, - or ^, to the `supported` names."""
    # `ssh -G` lists some 60 names, and compiling them all as patterns would delay each launch.
    patterns = [
        each
        for each in setting.lstrip("+-^").split(",")
        if each in supported or "*" in each or "?" in each
    ]
    named = [name for pattern in patterns for name in fnmatch.filter(supported, pattern)]
    others = [name for name in supported if name not in named]
    by_prefix = {"": supported, "+": supported, "-": others, "^": named + others}
    return list(dict.fromkeys(by_prefix.get(setting[:1], named)))
