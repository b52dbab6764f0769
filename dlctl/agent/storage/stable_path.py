"""Gives a script's working directory the same real path in every attempt of its run.

An agent's folder is named after one launch, and a link would not do, as `os.getcwd` sees through
it. So the agent moves its code folder to work/NAME while it lives, and leaves a link behind.
work/NAME.owner is a link that names that agent, and making it claims the path.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ...protocol.paths import CODE, agents_folder, work_folder

_OWNER = ".owner"


def move_in(agent: Path, name: str) -> bool:
    """Returns false, and leaves the code folder where it is, if another agent has the path."""
    place = work_folder() / name
    work_folder().mkdir(mode=0o700, exist_ok=True)
    try:
        os.symlink(agent.name, f"{place}{_OWNER}")
        (agent / CODE).rename(place)
        (agent / CODE).symlink_to(place)
    except OSError:
        move_back(agent)
        return False
    return True


def move_back(agent: Path) -> None:
    """Undoes `move_in`, also one that was cut short."""
    for name in (name for name, owner in owners().items() if owner.name == agent.name):
        place = work_folder() / name
        if place.exists():
            agent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if (agent / CODE).is_symlink():
                (agent / CODE).unlink()
            if not (agent / CODE).exists():
                place.rename(agent / CODE)
        Path(f"{place}{_OWNER}").unlink(missing_ok=True)


def owners() -> dict[str, Path]:
    """The folder of the agent that has claimed each name."""
    found = {}
    for link in work_folder().glob(f"*{_OWNER}"):
        with contextlib.suppress(OSError):
            found[link.name.removesuffix(_OWNER)] = agents_folder() / os.readlink(link)
    return found
