"""Reads the ssh_config options of one host: from `ssh -G`, or from the file if there is no ssh."""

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
"""The values of each keyword, which is in lower case."""

SYSTEM_CONFIG = Path("/etc/ssh/ssh_config")
_RESOLVE_SECONDS = 5


def has_openssh() -> bool:
    return shutil.which("ssh") is not None


def home_is_moved() -> bool:
    """Whether $HOME differs from the account's home. ssh ignores $HOME, and dlctl follows it."""
    return Path.home() != _account_home()


def ssh_arguments(name: str, settings: HostSettings) -> list[str]:
    """The arguments that make ssh see the same config, user and port as dlctl."""
    arguments = ["-l", settings.user] if settings.user else []
    arguments += ["-p", str(settings.ssh_port)] if settings.ssh_port else []
    if not (home_is_moved() and has_openssh()):
        return arguments
    config = Path.home() / ".ssh/config"
    moved = ["-F", str(config) if config.is_file() else os.devnull, *arguments]
    # -F turns the system's config off, and the keys that it revokes must stay revoked.
    if os.access(SYSTEM_CONFIG, os.R_OK):
        system = ask_openssh(name, ["-F", str(SYSTEM_CONFIG), *arguments])
        if "revokedhostkeys" in system and "revokedhostkeys" not in ask_openssh(name, moved):
            moved.append(f'-oRevokedHostKeys="{system["revokedhostkeys"][0]}"')
    return moved


def read_options(name: str, arguments: Sequence[str]) -> Options:
    return ask_openssh(name, arguments) if has_openssh() else _read_config(name)


def ask_openssh(name: str, arguments: Sequence[str]) -> Options:
    """The options that ssh would use, with Include and Match resolved."""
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


def _read_config(name: str) -> Options:
    import paramiko

    class Config(paramiko.SSHConfig):
        # paramiko would expand %C, %p and %r without the spec's user and port.
        TOKENS_BY_CONFIG_KEY = {"hostname": ["%h"]}

    path, hint = Path.home() / ".ssh/config", "install OpenSSH's client, which dlctl then asks"
    try:
        text = path.read_text("utf-8", "surrogateescape") if path.is_file() else ""
        # paramiko skips Include, and evaluates Match wrongly.
        if word := re.search(r"(?im)^\s*(include|match)\b", text):
            raise paramiko.SSHException(f"{word[1]} needs ssh")
        found = Config.from_text(re.sub(r"\s#.*", "", text)).lookup(name)
    except (paramiko.SSHException, OSError) as error:
        raise HostError(f"{name}: cannot read {path}: {error}", hint, host=name) from None
    return {k: v if isinstance(v, list) else [v] for k, v in found.items() if v is not None}


def _account_home() -> Path:
    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:  # a container's user may have no account
        return Path.home()
