"""Decides when to fall back from paramiko to the system's ssh, which supports more options."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dlctl.errors import HostError
from dlctl.transport.ssh.destination import Destination

_OFF = ("", "no", "false", "none")
_OPENSSH_ONLY_OPTIONS = (
    *("RevokedHostKeys", "KnownHostsCommand", "CheckHostIP", "VerifyHostKeyDNS"),
    *("BindAddress", "BindInterface", "ProxyUseFdpass", "SetEnv"),
    *("PKCS11Provider", "HostbasedAuthentication"),
    *("GSSAPIKeyExchange", "GSSAPIDelegateCredentials"),
)
_LOOPBACK = re.compile(r"localhost|127\.[0-9.]+|::1")


class NeedsOpenSshError(HostError):
    """paramiko cannot log in the way ssh would. The user sees this error only if ssh is missing."""

    def __init__(self, host: str, reason: str) -> None:
        problem = f"{host}: {reason} needs the system's ssh, and there is none here"
        super().__init__(problem, "install OpenSSH's client", host=host)
        self.reason = reason


def check_paramiko_suffices(destination: Destination) -> None:
    """Raise NeedsOpenSshError if the host or a jump host has an option that paramiko lacks."""
    for hop in (destination, *destination.hops):
        for keyword in _unsupported_keywords(hop):
            whose = "" if hop is destination else f" of its jump host {hop.name}"
            raise NeedsOpenSshError(destination.name, f"the ssh_config option {keyword}{whose}")


def _unsupported_keywords(hop: Destination) -> Iterator[str]:
    yield from (
        keyword for keyword in _OPENSSH_ONLY_OPTIONS if hop.option(keyword).lower() not in _OFF
    )
    if hop.option("PubkeyAuthentication").lower() in ("no", "false", "host-bound"):
        yield "PubkeyAuthentication"
    if "publickey" not in hop.option("PreferredAuthentications", "publickey").split(","):
        yield "PreferredAuthentications"
    keyword = "NoHostAuthenticationForLocalhost"
    if hop.option(keyword).lower() not in _OFF and _LOOPBACK.fullmatch(hop.hostname):
        yield keyword
