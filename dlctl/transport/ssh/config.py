"""Reads one host's ssh_config options, with `ssh -G` or, if there is no ssh, from the file."""

from __future__ import annotations

import os
import pwd
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from dlctl.errors import HostError
from dlctl.spec.cluster.config import HostSettings

Options = dict[str, list[str]]
"""The values of each ssh_config keyword, by the keyword in lower case."""

SYSTEM_CONFIG = Path("/etc/ssh/ssh_config")
_RESOLVE_SECONDS = 5


def has_openssh() -> bool:
    return shutil.which("ssh") is not None


def is_home_overridden() -> bool:
    """Whether $HOME differs from the account's home. ssh ignores $HOME, and dlctl follows it."""
    return Path.home() != _account_home()


def ssh_arguments(name: str, settings: HostSettings) -> list[str]:
    """Return the arguments that make ssh see the same config, user and port as dlctl."""
    arguments = ["-l", settings.user] if settings.user else []
    arguments += ["-p", str(settings.ssh_port)] if settings.ssh_port else []
    if not (is_home_overridden() and has_openssh()):
        return arguments
    config = Path.home() / ".ssh/config"
    with_config = ["-F", str(config) if config.is_file() else os.devnull, *arguments]
    # -F turns the system's config off, but the keys that it revokes must stay revoked.
    if os.access(SYSTEM_CONFIG, os.R_OK):
        system = query_openssh(name, ["-F", str(SYSTEM_CONFIG), *arguments])
        if "revokedhostkeys" in system and "revokedhostkeys" not in query_openssh(
            name, with_config
        ):
            with_config.append(f'-oRevokedHostKeys="{system["revokedhostkeys"][0]}"')
    return with_config


def read_options(name: str, arguments: Sequence[str]) -> Options:
    return query_openssh(name, arguments) if has_openssh() else _read_config(name)


def query_openssh(name: str, arguments: Sequence[str]) -> Options:
    """Return the options that ssh would use, with Include and Match resolved."""
    try:
        result = subprocess.run(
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
    if result.returncode:
        problem = result.stderr.strip().partition("\n")[0]
        raise HostError(f"{name}: {problem}", "correct ~/.ssh/config", host=name)
    options = defaultdict(list)
    for line in result.stdout.splitlines():
        option, _, value = line.partition(" ")
        options[option].append(value.replace(f"{_account_home()}/.ssh/known_", "~/.ssh/known_"))
    return dict(options)


def _read_config(name: str) -> Options:
    """Read ~/.ssh/config with paramiko, on a machine that has no ssh."""
    import paramiko  # it is slow to import

    class Config(paramiko.SSHConfig):
        # paramiko would expand %C, %p and %r without the cluster spec's user and port.
        TOKENS_BY_CONFIG_KEY = {"hostname": ["%h"]}

    path, hint = Path.home() / ".ssh/config", "install OpenSSH's client, which can read it"
    try:
        text = path.read_text("utf-8", "surrogateescape") if path.is_file() else ""
        # paramiko skips Include, and evaluates Match wrongly.
        if keyword := re.search(r"(?im)^\s*(include|match)\b", text):
            raise paramiko.SSHException(f"{keyword[1]} needs ssh")
        found = Config.from_text(re.sub(r"\s#.*", "", text)).lookup(name)
    except (paramiko.SSHException, OSError) as error:
        raise HostError(f"{name}: cannot read {path}: {error}", hint, host=name) from None
    return {k: v if isinstance(v, list) else [v] for k, v in found.items() if v is not None}


def _account_home() -> Path:
    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:  # a container's user may have no account
        return Path.home()
