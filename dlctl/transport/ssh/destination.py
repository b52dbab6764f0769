"""Resolves a host's name to its SSH settings, from the cluster spec and then ~/.ssh/config."""

from __future__ import annotations

import getpass
import hashlib
import math
import os
import re
import shlex
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from dlctl.errors import HostError
from dlctl.spec.base import InvalidValue
from dlctl.spec.cluster.address import Address
from dlctl.spec.cluster.config import HostSettings
from dlctl.spec.units import parse_duration
from dlctl.transport.ssh.config import (
    Options,
    has_openssh,
    query_openssh,
    read_options,
    ssh_arguments,
)

CONNECT_SECONDS = 10
OPENSSH_HINT = "`transport: openssh` in the cluster spec logs in with the system's ssh"
_FAMILIES = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}
_MAX_JUMPS = 16
_DEFAULT_KEYS = ["~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa"]
_NewKeyPolicy = Literal["accept", "ask", "refuse"]
_NEW_KEY_POLICIES: dict[str, _NewKeyPolicy] = {"ask": "ask", "yes": "refuse", "true": "refuse"}


@dataclass(frozen=True)
class Destination:
    """An SSH host, with all the settings that a login to it needs."""

    name: str
    """The host's name in the cluster spec, which may be an ssh_config alias."""
    hostname: str
    port: int
    user: str
    identity_files: tuple[Path, ...]
    certificate_files: tuple[Path, ...]
    identities_only: bool
    agent_socket: str | None
    known_hosts_files: tuple[Path, ...]
    """New host keys are added to the first of these files."""
    known_hosts_name: str
    """The host's name in known_hosts."""
    new_key_policy: _NewKeyPolicy
    """What StrictHostKeyChecking says to do with a host that is not in known_hosts."""
    hash_known_hosts: bool
    proxy_command: str | None
    arguments: tuple[str, ...]
    """The arguments with which the system's ssh sees the same options."""
    options: Options = field(compare=False, repr=False)
    jump: Destination | None = None
    """The jump host through which this host is reached."""

    def option(self, keyword: str, default: str = "") -> str:
        return self.options.get(keyword.lower(), [default])[0]

    def number(self, keyword: str, default: int) -> int:
        return int(text) if (text := self.option(keyword)).isdecimal() else default

    @property
    def connect_seconds(self) -> int:
        try:
            return math.ceil(parse_duration(self.option("ConnectTimeout")))
        except InvalidValue:  # it is `none` or 0, with which ssh would wait forever
            return CONNECT_SECONDS

    @property
    def address_family(self) -> socket.AddressFamily:
        return _FAMILIES.get(self.option("AddressFamily").lower(), socket.AF_UNSPEC)

    @property
    def has_control_master(self) -> bool:
        """Whether ssh holds an open connection to the host, which needs no new login."""
        path = self.option("ControlPath")
        return bool(path) and os.path.exists(path)

    @property
    def is_tunnelled(self) -> bool:
        return bool(self.jump or self.proxy_command)

    @property
    def hops(self) -> list[Destination]:
        """The host's jump hosts, starting with the one nearest to this machine."""
        return [*self.jump.hops, self.jump] if self.jump else []

    @property
    def first_hop(self) -> str:
        """The address to which this machine connects directly."""
        return self.jump.first_hop if self.jump else f"{self.hostname}:{self.port}"

    @property
    def login(self) -> str:
        """The user, address and route, for the debug log."""
        via = f" through {self.jump.name}" if self.jump else ""
        return f"{self.user}@{self.hostname} port {self.port}{via}"

    @property
    def ssh_command(self) -> str:
        """The command with which the user can log in by hand, for hints."""
        port = [] if self.port == 22 else ["-p", str(self.port)]
        return shlex.join(["ssh", *port, f"{self.user}@{self.name}"])

    @property
    def trust_hint(self) -> str:
        return f"accept it once with `{self.ssh_command}`, or add --accept-new-host-keys"


def resolve(name: str, settings: HostSettings) -> Destination:
    """Resolve a host's name, together with the chain of jump hosts that leads to it."""
    key = settings.identity_file
    if key and not _path(key).is_file():
        hint = "correct identity_file in the cluster spec"
        raise HostError(f"{name}: the key file {key} does not exist", hint, host=name)
    return _resolve_with_jumps(name, settings, None, 0)


def _resolve_with_jumps(
    name: str, settings: HostSettings, via: list[str] | None, depth: int
) -> Destination:
    """Resolve a host that is reached through the hops `via`, or else by its own ProxyJump.

    As in OpenSSH, only the first hop of a chain uses its own ProxyJump.
    """
    arguments = ssh_arguments(name, settings)
    destination = _from_options(name, settings, arguments, read_options(name, arguments))
    proxy_jump = _expand_tokens(destination.option("ProxyJump", "none"), destination)
    if not (hops := via or ([] if proxy_jump == "none" else proxy_jump.split(","))):
        return destination
    if depth == _MAX_JUMPS:
        hint = f"give the jump host `ProxyJump none` in ~/.ssh/config, or write Host * !{name}"
        raise HostError(f"{name}: its ProxyJump leads round in a circle", hint, host=name)
    try:
        # `ssh -G` puts an IPv4 address in brackets too.
        hop = Address.parse(re.sub(r"\[([^:]*)\]", r"\1", hops[-1].removeprefix("ssh://")))
    except InvalidValue as problem:
        hint = "correct ~/.ssh/config"
        raise HostError(f"{name}: in its ProxyJump, {problem.text}", hint, host=name) from None
    jump = _resolve_with_jumps(
        hop.host, HostSettings(user=hop.user, ssh_port=hop.port), hops[:-1], depth + 1
    )
    return replace(destination, jump=jump, proxy_command=None)


def _from_options(
    name: str, settings: HostSettings, arguments: list[str], options: Options
) -> Destination:
    def first(option: str, default: str = "") -> str:
        return options[option][0] if options.get(option) else default

    hostname, port = first("hostname", name), settings.ssh_port or int(first("port", "22"))
    # Tokens are made from these fields, so the fields that hold tokens are filled in afterwards.
    host = Destination(
        name=name,
        hostname=hostname,
        port=port,
        user=settings.user or first("user") or getpass.getuser(),
        identity_files=(),
        certificate_files=(),
        identities_only=first("identitiesonly").lower() == "yes",
        agent_socket=None,
        known_hosts_files=(),
        known_hosts_name=first("hostkeyalias")
        or (hostname if port == 22 else f"[{hostname}]:{port}"),
        new_key_policy=_NEW_KEY_POLICIES.get(
            first("stricthostkeychecking", "ask").lower(), "accept"
        ),
        hash_known_hosts=first("hashknownhosts").lower() == "yes",
        proxy_command=None,
        arguments=tuple(arguments),
        options=options,
    )

    def paths(texts: list[str]) -> tuple[Path, ...]:
        named = (text for text in texts if text != "none")
        return tuple(_path(os.path.expandvars(_expand_tokens(text, host))) for text in named)

    known_hosts = [
        *_split_paths(first("userknownhostsfile", "~/.ssh/known_hosts")),
        *_split_paths(first("globalknownhostsfile", "/etc/ssh/ssh_known_hosts")),
    ]
    agent = first("identityagent", "SSH_AUTH_SOCK").replace("SSH_AUTH_SOCK", "$SSH_AUTH_SOCK", 1)
    spec_key = [_path(settings.identity_file)] if settings.identity_file else []
    command = first("proxycommand", "none")
    return replace(
        host,
        identity_files=(*spec_key, *paths(options.get("identityfile", _DEFAULT_KEYS))),
        certificate_files=paths(options.get("certificatefile", [])),
        agent_socket=next(map(str, paths([agent.replace("$$", "$")])), None),
        known_hosts_files=paths(known_hosts),
        proxy_command=None if command == "none" else _expand_tokens(command, host, shlex.quote),
    )


def _split_paths(joined: str) -> Iterator[str]:
    """Split a list that `ssh -G` has joined with spaces, which a path may also hold."""
    for text in re.split(" (?=[/~])", joined):
        words = text.split()
        is_list = not os.path.exists(_path(text)) and any(os.path.isfile(_path(w)) for w in words)
        yield from words if is_list else [text]


def _expand_tokens(text: str, host: Destination, quote: Callable[[str], str] = str) -> str:
    """Expand ssh_config's tokens, such as %h and %C."""
    local_name = socket.gethostname()
    tokens = {"h": host.hostname, "p": str(host.port), "r": host.user, "n": host.name, "%": "%"}
    tokens |= {"d": str(Path.home()), "u": getpass.getuser(), "i": str(os.getuid())}
    tokens |= {
        "k": host.option("HostKeyAlias", host.name),
        "l": local_name,
        "L": local_name.partition(".")[0],
    }
    tokens["C"] = hashlib.sha1("".join(tokens[each] for each in "lhpr").encode()).hexdigest()

    def value(token: re.Match[str]) -> str:
        # These two differ between OpenSSH's releases. Recent ones expand them in a ControlPath.
        if token[1] in "Cj" and has_openssh():
            options = query_openssh(host.name, [*host.arguments, f"-oControlPath=/{token[0]}"])
            if (answer := options["controlpath"][0][1:]) != token[0]:
                return quote(answer)
        return quote(tokens[token[1]]) if token[1] in tokens else token[0]

    return re.sub("%(.)", value, text)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))
