"""Which files of a project are shipped."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from dlctl.errors import SpecError
from dlctl.records.folder import is_run_folder
from dlctl.spec.units import format_size

IGNORE_FILES = (".gitignore", ".dlctlignore")
MAX_FILES = 100_000
_IGNORE_HINT = "list what the hosts do not need in .dlctlignore"

_PRIVATE_KEY = re.compile(
    rb"-----BEGIN (?:[A-Z0-9]+ )*PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+[A-Za-z0-9+/]{4}"
    rb"|\APuTTY-User-Key-File-"
)
_KEY_SEARCH_BYTES = 1 << 15


@dataclass
class FileSelection:
    files: list[str] = field(default_factory=list)
    excluded: dict[str, str] = field(default_factory=dict)
    """Files and folders that stay behind, each with the reason."""
    ignored: set[str] = field(default_factory=set)
    """Those of them that only an ignore rule holds back."""


@dataclass(frozen=True)
class _Rules:
    folder: Path
    name: str
    patterns: GitIgnoreSpec


def select_files(
    project: Path, named: Collection[str] = (), most_bytes: float = math.inf
) -> FileSelection:
    """`named` paths go whatever the ignore files say, but not if they are never shipped."""
    project = project.resolve()
    selection = FileSelection()
    leads_to_named = {parent.as_posix() for name in named for parent in Path(name).parents}

    def walk(folder: Path, rules: list[_Rules], ignored_by: str | None, forced: bool) -> None:
        rules = [*rules, *_rules_in(folder)]
        for path in _entries(folder):
            name = path.relative_to(project).as_posix()
            rule = ignored_by or _ignoring_rule(path, rules)
            goes = forced or name in named
            if rule and not goes and name not in leads_to_named:
                selection.excluded[name] = f"{rule} ignores it"
                selection.ignored.add(name)
            elif reason := _never_shipped(path, project):
                selection.excluded[name] = reason
            elif path.is_dir():
                walk(path, rules, rule, goes)
            else:
                selection.files.append(name)
                sizes[name] = path.stat().st_size
                if len(sizes) > MAX_FILES:
                    raise _too_many_files(project, sizes)

    sizes: dict[str, int] = {}
    walk(project, _rules_above(project), None, False)
    if sum(sizes.values()) > most_bytes:
        raise _too_large(project, sizes, most_bytes)
    return selection


def _too_many_files(project: Path, names: Iterable[str]) -> SpecError:
    fullest = Counter(name.partition("/")[0] for name in names if "/" in name).most_common(3)
    return SpecError(
        f"{project} has more than {MAX_FILES:,} files to ship",
        *(f"{count:>10,} in {name}/" for name, count in fullest),
        _IGNORE_HINT,
    )


def _too_large(project: Path, sizes: dict[str, int], most_bytes: float) -> SpecError:
    total, most = format_size(sum(sizes.values())), format_size(most_bytes)
    return SpecError(
        f"{project} has {total} to ship, and a project may have {most}; its largest files:",
        *(f"{format_size(size):>10}  {name}" for name, size in Counter(sizes).most_common(5)),
        f"{_IGNORE_HINT}, or raise environment.max_project_size",
    )


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.name != "__pycache__")
    except OSError as error:
        raise unreadable(folder, error) from None


def unreadable(path: Path, error: OSError) -> SpecError:
    hint = "make it readable, or list it in .dlctlignore"
    return SpecError(f"cannot ship {path}: {error.strerror}", hint)


def _never_shipped(path: Path, project: Path) -> str | None:
    if path.is_symlink():
        target = Path(os.path.realpath(path))
        if not target.is_relative_to(project):
            return "it is a link that leaves the project"
        holders = (Path(os.path.realpath(parent)) for parent in path.parents)
        if not os.path.exists(target) or target in holders:
            return "it is a link that leads nowhere, or back to its own folder"
        on_the_way = [target, *target.parents][: len(target.relative_to(project).parts)]
        if reason := next(filter(None, map(_kept_here, on_the_way)), None):
            return reason
    return _kept_here(path)


def _kept_here(path: Path) -> str | None:
    name = path.name.lower()
    if name in (".git", ".ssh"):
        return f"{name} is never shipped"
    if path.is_dir():
        if any(os.path.exists(path / sign) for sign in ("pyvenv.cfg", "conda-meta")):
            return "virtual environments are never shipped"
        return "run folders are never shipped" if is_run_folder(path) else None
    if name == ".envrc" or name.endswith(".env") or name.startswith(".env."):
        return ".env files are never shipped"
    if not path.is_file():
        return "it is not a regular file"
    try:
        with path.open("rb") as file:
            start = file.read(_KEY_SEARCH_BYTES)
    except OSError as error:
        raise unreadable(path, error) from None
    return "it holds a private key" if _PRIVATE_KEY.search(start) else None


def _ignoring_rule(path: Path, rules: list[_Rules]) -> str | None:
    """The file whose rule ignores the path. Later files overrule earlier ones."""
    suffix = "/" if path.is_dir() else ""
    for each in reversed(rules):
        verdict = each.patterns.check_file(path.relative_to(each.folder).as_posix() + suffix)
        if verdict.include is not None:
            return each.name if verdict.include else None
    return None


def _rules_in(folder: Path, names: Collection[str] = IGNORE_FILES) -> Iterator[_Rules]:
    for name in names:
        if os.path.isfile(folder / name):
            text = (folder / name).read_text(encoding="utf-8-sig", errors="replace")
            yield _Rules(
                folder, name, GitIgnoreSpec.from_lines(filter(_is_valid, text.splitlines()))
            )


def _is_valid(line: str) -> bool:
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False  # git passes over such a line too
    return True


def _rules_above(project: Path) -> list[_Rules]:
    """The rules of the repository that holds the project, unless they ignore all of it."""
    folders = [project, *project.parents]
    top = next((n for n, folder in enumerate(folders) if os.path.exists(folder / ".git")), None)
    if top is None:
        return []
    rules = list(_rules_in(folders[top], [".git/info/exclude"]))
    for depth in range(top, 0, -1):
        rules += _rules_in(folders[depth])
        if _ignoring_rule(folders[depth - 1], rules):
            return []
    return rules
