"""Chooses the network interface for gloo and NCCL, unless the host's own settings name one."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
from pathlib import Path

from . import network

_SYSTEM_NCCL_CONF = "/etc/nccl.conf"


def interface_defaults(address: str) -> dict[str, str]:
    """Return default variables that make gloo and NCCL use the interface of this address."""
    interface = network.interface_of(address, list(network.interfaces()))
    if not interface:
        return {}
    defaults = {"GLOO_SOCKET_IFNAME": interface}
    # NCCL lets a variable override its files, so none is set if a file names an interface.
    if not any(map(_names_interface, _nccl_conf_files())):
        defaults["NCCL_SOCKET_IFNAME"] = f"={interface}"  # `=` turns off matching by prefix
    return defaults


def _nccl_conf_files() -> list[str]:
    if conf_file := os.environ.get("NCCL_CONF_FILE"):
        return [conf_file, _SYSTEM_NCCL_CONF]
    homes = {os.path.expanduser("~")}
    with contextlib.suppress(KeyError):
        homes.add(pwd.getpwuid(os.getuid()).pw_dir)
    return [*(f"{home}/.nccl.conf" for home in homes), _SYSTEM_NCCL_CONF]


def _names_interface(path: str) -> bool:
    with contextlib.suppress(OSError):
        return bool(re.search(rb"(?m)^NCCL_SOCKET_IFNAME=", Path(path).read_bytes()))
    return False
