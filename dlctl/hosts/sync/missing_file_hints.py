"""Explains a task's missing file or module, if the cause is that it was not shipped."""

from __future__ import annotations

import os
import re

from dlctl.hosts.sync.file_selection import FileSelection


def missing_file_hints(message: str, selection: FileSelection) -> list[str]:
    """Return the hints for a task's error message: why the file was left out, and the remedy."""
    for path in _paths_in(message):
        parts = path.split("/")
        for name in ("/".join(parts[: end + 1]) for end in range(len(parts))):
            if name in selection.excluded:
                return [
                    f"{name} was not shipped: {selection.excluded[name]}",
                    _remedy(name, selection),
                ]
    if "No module named" in message:
        return ["to have it installed on the hosts, add its package to environment.requirements"]
    return []


def _remedy(name: str, selection: FileSelection) -> str:
    if name in selection.ignored:
        return f"to ship it, add the line !/{name} to .dlctlignore, or name it in a factory's args"
    return "put it on the hosts yourself, or pass a secret with --env NAME"


def _paths_in(message: str) -> list[str]:
    """Return everything in an error message that may be the path of a project file."""
    if module := re.search(r"No module named '(.+)'", message):
        stem = module[1].replace(".", "/")
        return [f"{stem}.py", stem]
    paths = re.findall(r"""['"](.+?)['"]""", message)
    if imported := re.search(r"cannot import name '(.+?)' from '(.+?)'", message):
        paths.append(f"{imported[2].replace('.', '/')}/{imported[1]}.py")
    words = [word.strip(".,:;()'\"") for word in message.split()]
    return [os.path.normpath(path) for path in paths + [w for w in words if "/" in w or "." in w]]
