"""Where a host's name leads: the spec's settings first, then ~/.ssh/config."""

from __future__ import annotations

import getpass
import os
import pwd
import re
import shlex
import shutil
import socket
import subprocess
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from dlctl.errors import HostError
from dlctl.spec.address import Address
from dlctl.spec.base import Problem
from dlctl.spec.cluster import HostSettings

CONNECT_SECONDS = 10
OPENSSH_HINT = "`transport: openssh` in the cluster spec has the system's ssh log in"
_RESOLVE_SECONDS = 5
_MOST_JUMPS = 16
_DEFAULT_KEYS = ["~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa"]
_NewKeys = Literal["accept", "ask", "refuse"]
_NEW_KEYS: dict[str, _NewKeys] = {"ask": "ask", "yes": "refuse", "true": "refuse"}


@dataclass(frozen=True)
class Destination:
    name: str
    """As the spec has it, which may be an alias."""
    hostname: str
    port: int
    user: str
    identity_files: tuple[Path, ...]
    certificate_files: tuple[Path, ...]
    identities_only: bool
    agent_socket: str | None
    known_hosts_files: tuple[Path, ...]
    """New keys go into the first."""
    known_as: str
    """Its name in known_hosts."""
    new_keys: _NewKeys
    hashes_names: bool
    proxy_command: str | None
    jump: Destination | None = None
    """The host through which it is reached."""

    @property
    def is_tunnelled(self) -> bool:
        return bool(self.jump or self.proxy_command)

    @property
    def hops(self) -> list[Destination]:
        """Its jump hosts, the nearest first."""
        return [*self.jump.hops, self.jump] if self.jump else []

    @property
    def first_hop(self) -> str:
        return self.jump.first_hop if self.jump else f"{self.hostname}:{self.port}"

    @property
    def ssh_command(self) -> str:
        port = [] if self.port == 22 else ["-p", str(self.port)]
        return shlex.join(["ssh", *port, f"{self.user}@{self.name}"])

    @property
    def how_to_trust(self) -> str:
        return f"accept it once with `{self.ssh_command}`, or add --accept-new-host-keys"


def resolve(name: str, settings: HostSettings) -> Destination:
    key = settings.identity_file
    if key and not _path(key).is_file():
        hint = "correct identity_file in the cluster spec"
        raise HostError(f"{name}: the key file {key} does not exist", hint, host=name)
    return _routed(name, settings, None, 0)


def ssh_arguments(settings: HostSettings) -> list[str]:
    """What ssh has to be told so that it sees what dlctl does."""
    arguments = []
    if Path.home() != _account_home():  # ssh takes no notice of $HOME, as all else does
        config = _path("~/.ssh/config")
        arguments += ["-F", str(config) if config.is_file() else os.devnull]
    arguments += ["-l", settings.user] if settings.user else []
    arguments += ["-p", str(settings.ssh_port)] if settings.ssh_port else []
    return arguments + (["-i", str(_path(key))] if (key := settings.identity_file) else [])


def _routed(name: str, settings: HostSettings, via: list[str] | None, depth: int) -> Destination:
    """As in OpenSSH, only the first hop of a chain is reached by its own ProxyJump."""
    options = _ask_openssh(name, settings) if shutil.which("ssh") else _read_config(name)
    destination = _destination(name, settings, options)
    own = options.get("proxyjump", ["none"])[0]
    if not (hops := via or ([] if own == "none" else own.split(","))):
        return destination
    if depth == _MOST_JUMPS:
        hint = f"give the jump host `ProxyJump none` in ~/.ssh/config, or write Host * !{name}"
        raise HostError(f"{name}: its ProxyJump leads round in a circle", hint, host=name)
    try:
        # `ssh -G` puts an IPv4 address in brackets too.
        hop = Address.parse(re.sub(r"\[([^:]*)\]", r"\1", hops[-1].removeprefix("ssh://")))
    except Problem as problem:
        hint = "correct ~/.ssh/config"
        raise HostError(f"{name}: in its ProxyJump, {problem.text}", hint, host=name) from None
    jump = _routed(hop.host, HostSettings(user=hop.user, ssh_port=hop.port), hops[:-1], depth + 1)
    return replace(destination, jump=jump, proxy_command=None)


def _destination(
    name: str, settings: HostSettings, options: Mapping[str, list[str]]
) -> Destination:
    def first(option: str, default: str = "") -> str:
        return options[option][0] if options.get(option) else default

    hostname, port = first("hostname", name), settings.ssh_port or int(first("port", "22"))
    user, alias = settings.user or first("user") or getpass.getuser(), first("hostkeyalias")
    tokens = {"h": hostname, "p": str(port), "r": user, "n": name, "k": alias or name}
    tokens |= {"d": str(Path.home()), "u": getpass.getuser(), "i": str(os.getuid())}
    tokens |= {"l": socket.gethostname(), "L": socket.gethostname().partition(".")[0], "%": "%"}

    def expanded(text: str, quote: Callable[[str], str] = str) -> str:
        return re.sub("%(.)", lambda m: quote(tokens[m[1]]) if m[1] in tokens else m[0], text)

    def paths(texts: list[str]) -> tuple[Path, ...]:
        return tuple(_path(os.path.expandvars(expanded(text))) for text in texts if text != "none")

    # `ssh -G` joins these with spaces, which a path may hold too.
    known_hosts = re.split(" (?=[/~])", first("userknownhostsfile", "~/.ssh/known_hosts"))
    known_hosts += re.split(" (?=[/~])", first("globalknownhostsfile", "/etc/ssh/ssh_known_hosts"))
    agent = first("identityagent", "SSH_AUTH_SOCK").replace("SSH_AUTH_SOCK", "$SSH_AUTH_SOCK", 1)
    own_key = [_path(settings.identity_file)] if settings.identity_file else []
    command = first("proxycommand", "none")
    return Destination(
        name=name,
        hostname=hostname,
        port=port,
        user=user,
        identity_files=(*own_key, *paths(options.get("identityfile", _DEFAULT_KEYS))),
        certificate_files=paths(options.get("certificatefile", [])),
        identities_only=first("identitiesonly") == "yes",
        agent_socket=next(map(str, paths([agent.replace("$$", "$")])), None),
        known_hosts_files=paths(known_hosts),
        known_as=alias or (hostname if port == 22 else f"[{hostname}]:{port}"),
        new_keys=_NEW_KEYS.get(first("stricthostkeychecking", "ask").lower(), "accept"),
        hashes_names=first("hashknownhosts") == "yes",
        proxy_command=None if command == "none" else expanded(command, shlex.quote),
    )


def _ask_openssh(name: str, settings: HostSettings) -> dict[str, list[str]]:
    """`ssh -G` prints the options that it would use, Include and Match resolved."""
    arguments = ssh_arguments(settings.model_copy(update={"identity_file": None}))
    try:
        done = subprocess.run(
            ["ssh", "-G", "-T", *arguments, "--", name],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=_RESOLVE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        problem = f"`ssh -G {name}` gave no answer in {_RESOLVE_SECONDS} s"
        raise HostError(f"{name}: {problem}", "check ~/.ssh/config", host=name) from None
    if done.returncode:
        problem = done.stderr.strip().partition("\n")[0]
        raise HostError(f"{name}: {problem}", "correct ~/.ssh/config", host=name)
    options = defaultdict(list)
    for line in done.stdout.splitlines():
        option, _, value = line.partition(" ")
        options[option].append(value.replace(f"{_account_home()}/.ssh/known_", "~/.ssh/known_"))
    return dict(options)


def _read_config(name: str) -> dict[str, list[str]]:
    import paramiko

    path, hint = _path("~/.ssh/config"), "install OpenSSH's client, which dlctl then asks"
    try:
        text = path.read_text("utf-8", "surrogateescape") if path.is_file() else ""
        # paramiko would pass over the one, and misjudge the other.
        if word := re.search(r"(?im)^\s*(include|match)\b", text):
            raise paramiko.SSHException(f"{word[1]} needs ssh")
        found = paramiko.SSHConfig.from_text(re.sub(r"\s#.*", "", text)).lookup(name)
    except (paramiko.SSHException, OSError) as error:
        raise HostError(f"{name}: cannot read {path}: {error}", hint, host=name) from None
    return {k: v if isinstance(v, list) else [v] for k, v in found.items() if v is not None}


def _account_home() -> Path:
    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:  # a container's user may have no account
        return Path.home()


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))
