"""Gives a script's working directory the same real path in every launch of its run.

Scripts save absolute paths in their checkpoints, but an agent's folder is named after one launch.
A symbolic link would not help, because `os.getcwd` resolves it. So the agent moves its code folder
to work/NAME while it runs, and leaves a link in its own folder. It claims that path by creating
work/NAME.owner, a link whose target is the agent's name.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ...protocol.paths import CODE, agents_folder, work_folder

_OWNER_SUFFIX = ".owner"


def claim(agent: Path, name: str) -> bool:
    """Move the agent's code folder to work/NAME. Returns false if another agent has that path."""
    path = work_folder() / name
    work_folder().mkdir(mode=0o700, exist_ok=True)
    try:
        os.symlink(agent.name, f"{path}{_OWNER_SUFFIX}")
        (agent / CODE).rename(path)
        (agent / CODE).symlink_to(path)
    except OSError:
        release(agent)
        return False
    return True


def release(agent: Path) -> None:
    """Undo `claim`, even one that was interrupted."""
    for name in (name for name, owner in owners().items() if owner.name == agent.name):
        path = work_folder() / name
        if path.exists():
            agent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if (agent / CODE).is_symlink():
                (agent / CODE).unlink()
            if not (agent / CODE).exists():
                path.rename(agent / CODE)
        Path(f"{path}{_OWNER_SUFFIX}").unlink(missing_ok=True)


def owners() -> dict[str, Path]:
    """Return, for each claimed name, the folder of the agent that has claimed it."""
    found = {}
    for link in work_folder().glob(f"*{_OWNER_SUFFIX}"):
        with contextlib.suppress(OSError):
            found[link.name.removesuffix(_OWNER_SUFFIX)] = agents_folder() / os.readlink(link)
    return found
