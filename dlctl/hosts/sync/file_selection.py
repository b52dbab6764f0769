"""Chooses which files of a project are shipped to the hosts."""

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
    """The files to ship and those to leave out, by their paths in the project."""

    files: list[str] = field(default_factory=list)
    excluded: dict[str, str] = field(default_factory=dict)
    """The files and folders that are not shipped, each with the reason."""
    ignored: set[str] = field(default_factory=set)
    """The excluded paths that an ignore rule excludes, and that the user can therefore include."""


@dataclass(frozen=True)
class _IgnoreFile:
    """The patterns of one ignore file, which apply below `folder`."""

    folder: Path
    name: str
    patterns: GitIgnoreSpec


def select_files(
    project: Path,
    named: Collection[str] = (),
    max_bytes: float = math.inf,
    model: Path | None = None,
) -> FileSelection:
    """Apply .gitignore and .dlctlignore to a project, and leave out what is never shipped.

    `named` holds the paths that the run's settings name. The ignore files do not apply to them.
    `model` is the folder of a pretrained model, which is shipped by itself.
    """
    project = project.resolve()
    selection = FileSelection()
    parents_of_named = {parent.as_posix() for name in named for parent in Path(name).parents}

    def walk(
        folder: Path, rules: list[_IgnoreFile], ignored_by: str | None, is_folder_named: bool
    ) -> None:
        rules = [*rules, *_rules_in(folder)]
        for path in _entries(folder):
            name = path.relative_to(project).as_posix()
            rule = ignored_by or _ignoring_rule(path, rules)
            is_named = is_folder_named or name in named
            if rule and not is_named and name not in parents_of_named:
                selection.excluded[name] = f"{rule} ignores it"
                selection.ignored.add(name)
            elif model and path.resolve() == model.resolve():
                selection.excluded[name] = "it is the pretrained model, which is shipped by itself"
            elif reason := _never_shipped(path, project):
                selection.excluded[name] = reason
            elif path.is_dir():
                walk(path, rules, rule, is_named)
            else:
                selection.files.append(name)
                sizes[name] = path.stat().st_size
                if len(sizes) > MAX_FILES:
                    raise _too_many_files(project, sizes)

    sizes: dict[str, int] = {}
    walk(project, _rules_above(project), None, False)
    if sum(sizes.values()) > max_bytes:
        raise _too_large(project, sizes, max_bytes)
    return selection


def _too_many_files(project: Path, names: Iterable[str]) -> SpecError:
    files_by_folder = Counter(name.partition("/")[0] for name in names if "/" in name)
    return SpecError(
        f"{project} has more than {MAX_FILES:,} files to ship",
        *(f"{count:>10,} in {name}/" for name, count in files_by_folder.most_common(3)),
        _IGNORE_HINT,
    )


def _too_large(project: Path, sizes: dict[str, int], max_bytes: float) -> SpecError:
    total, limit = format_size(sum(sizes.values())), format_size(max_bytes)
    return SpecError(
        f"{project} has {total} to ship, and a project may have {limit}; its largest files:",
        *(f"{format_size(size):>10}  {name}" for name, size in Counter(sizes).most_common(5)),
        f"{_IGNORE_HINT}, or raise environment.max_project_size",
    )


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.name != "__pycache__")
    except OSError as error:
        raise _unreadable_error(folder, error) from None


def _unreadable_error(path: Path, error: OSError) -> SpecError:
    hint = "make it readable, or list it in .dlctlignore"
    return SpecError(f"cannot ship {path}: {error.strerror}", hint)


def _never_shipped(path: Path, project: Path) -> str | None:
    """Return why this path, or what it links to, is never shipped, or None if it may be."""
    if path.is_symlink():
        target = Path(os.path.realpath(path))
        if not target.is_relative_to(project):
            return "it is a link that leaves the project"
        parents = (Path(os.path.realpath(parent)) for parent in path.parents)
        if not os.path.exists(target) or target in parents:
            return "it is a link that leads nowhere, or back to its own folder"
        target_and_parents = [target, *target.parents][: len(target.relative_to(project).parts)]
        if reason := next(filter(None, map(_forbidden_kind, target_and_parents)), None):
            return reason
    return _forbidden_kind(path)


def _forbidden_kind(path: Path) -> str | None:
    """Return why a file or folder of this kind is never shipped, or None if it may be."""
    name = path.name.lower()
    if name in (".git", ".ssh"):
        return f"{name} is never shipped"
    if path.is_dir():
        if any(os.path.exists(path / marker) for marker in ("pyvenv.cfg", "conda-meta")):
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
        raise _unreadable_error(path, error) from None
    return "it holds a private key" if _PRIVATE_KEY.search(start) else None


def _ignoring_rule(path: Path, rules: list[_IgnoreFile]) -> str | None:
    """Return the name of the ignore file that excludes the path. Later files take precedence."""
    suffix = "/" if path.is_dir() else ""
    for each in reversed(rules):
        match = each.patterns.check_file(path.relative_to(each.folder).as_posix() + suffix)
        if match.include is not None:
            return each.name if match.include else None
    return None


def _rules_in(folder: Path, names: Collection[str] = IGNORE_FILES) -> Iterator[_IgnoreFile]:
    for name in names:
        if os.path.isfile(folder / name):
            text = (folder / name).read_text(encoding="utf-8-sig", errors="replace")
            yield _IgnoreFile(
                folder, name, GitIgnoreSpec.from_lines(filter(_is_valid, text.splitlines()))
            )


def _is_valid(line: str) -> bool:
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False  # git skips such a line too
    return True


def _rules_above(project: Path) -> list[_IgnoreFile]:
    """Return the rules of the enclosing git repository, unless they ignore the entire project."""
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
