"""This module merges a run's settings, its cluster spec and the command line's overrides."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from dlctl.errors import DlctlError, SettingError, SpecError, combine_errors
from dlctl.spec.base import VARIABLE_NAME
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.cluster.host_ranges import split_hosts
from dlctl.spec.cluster.readers import read_cluster, to_native_format
from dlctl.spec.limits import MAX_RUN_TASKS
from dlctl.spec.load.overrides import Override, apply_overrides, parse_overrides
from dlctl.spec.parse.document import Document
from dlctl.spec.parse.validation import MAX_ERRORS, check_keys, validate
from dlctl.spec.run.common import Config, LaunchConfig
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.environment import RequirementsFile
from dlctl.spec.run.script import AnyConfig

PathLike = str | os.PathLike[str]
Kind = TypeVar("Kind", bound=LaunchConfig, covariant=True)


@dataclass(frozen=True)
class CliOverrides:
    """These are the command-line flags that change a run's settings."""

    cluster: PathLike | ClusterConfig | None = None
    hosts: str | Sequence[str] | None = None
    overrides: Iterable[str] | Mapping[str, Any] = ()
    env: Iterable[str] = ()
    flags: Sequence[Override] = ()
    """These come from dedicated flags such as --max-restarts, rather than from --set."""
    slurm: bool = False
    varied: Sequence[Override] = ()
    """These are the values of one variant of a sweep."""


@dataclass(frozen=True)
class SpecFile(Generic[Kind]):
    """This is a run's validated settings, with their source text for locating errors."""

    config: Kind
    document: Document
    cluster_document: Document
    project: Path
    """This is the folder that is shipped to hosts."""

    def locate(self, error: DlctlError) -> DlctlError:
        """Add the file and line to an error about a setting. Return other errors unchanged."""
        if not isinstance(error, SettingError):
            return error
        if error.key[:1] == ("cluster",):
            located = self.cluster_document.error(error.key[1:], f": {error.problem}", *error.hints)
        else:
            located = self.document.locate(error)
        located.task, located.host = error.task, error.host
        return located

    @contextlib.contextmanager
    def locating_errors(self) -> Iterator[None]:
        try:
            yield
        except SettingError as error:
            raise self.locate(error) from None

    def variables(self) -> dict[str, str]:
        """Return the environment variables that tasks get, including forwarded ones."""
        self.check_forwarded_variables()
        return self.config.environment.resolve_variables()

    def check_forwarded_variables(self) -> None:
        for name in self.config.environment.forward:
            if name not in os.environ:
                where = self.document.flags.get(("environment", "forward", name))
                where = where or self.document.where(("environment", "forward"))
                raise SpecError(
                    f"{where}: {name} is to be forwarded, but is not set here",
                    f"export {name} first, or give it a value with --env {name}=VALUE",
                )


AnyFile = SpecFile[AnyConfig]


def build_spec_file(
    kind: type[Config],
    document: Document,
    folder: Path,
    project: Path,
    changes: CliOverrides,
    check: Callable[[Config, Path], Iterable[SettingError]] | None,
) -> SpecFile[Config]:
    """Apply the overrides to a document, validate it, and report all its errors together.

    A cluster spec's path is relative to `folder`. `check` checks the files of the project.
    """
    overrides = [*parse_overrides(changes.overrides), *changes.flags, *changes.varied]
    apply_overrides(document, (change for change in overrides if not _is_in_cluster(change)))
    cluster, cluster_folder = _choose_cluster(document, folder, changes.cluster, changes.hosts)
    if changes.slurm and isinstance(cluster.data, dict):
        if cluster.data == {"jobs": {"worker": [LOCALHOST]}}:  # the default, or a starter's
            cluster.data = {}
        cluster.data["slurm"] = cluster.data.get("slurm") or {}
    of_cluster = filter(_is_in_cluster, overrides)
    apply_overrides(cluster, (Override(c.key[1:], c.value, c.flag) for c in of_cluster))

    errors: list[DlctlError] = []
    document.data.pop("cluster", None)
    try:
        document.data["cluster"] = _cluster_of_a_run(cluster, cluster_folder)
    except SpecError as error:
        errors.append(error)
    if document.data.get("name") is None:
        document.data["name"] = as_run_name(folder.resolve().name)
    try:
        config = _with_env_flags(validate(kind, document), changes.env, document)
        if check:
            errors += map(document.locate, itertools.islice(check(config, project), MAX_ERRORS))
            RequirementsFile(config.environment, project)
    except SpecError as error:
        errors.append(document.locate(error) if isinstance(error, SettingError) else error)
    if errors:
        raise combine_errors(errors)
    return SpecFile(config, document, cluster, project)


def _cluster_of_a_run(document: Document, folder: Path) -> ClusterConfig:
    cluster = ClusterConfig.from_document(document, folder)
    if (count := sum(map(len, cluster.jobs.values()))) > MAX_RUN_TASKS:
        problem = f": a run may have {MAX_RUN_TASKS:,} tasks at most, not {count:,}"
        raise document.error(("jobs",), problem, "check the counts after *")
    return cluster


def _is_in_cluster(change: Override) -> bool:
    return change.key[0] == "cluster" and len(change.key) > 1


def load_cluster(path: Path | None, hosts: str | None) -> tuple[ClusterConfig, list[str]]:
    """Load a cluster from a cluster spec, a run file or --hosts. Return it with its warnings."""
    if (path is None) == (hosts is None):
        problem = "give a SPEC or --hosts" + (", and not both" if path else "")
        raise SpecError(problem, "like cluster.yaml, --hosts a,b or --hosts localhost")
    document, folder = _choose_cluster(Document("", {}), Path(), path, hosts)
    if _is_run(document):
        run = document
        document, folder = _choose_cluster(run, folder, None, None)
        # Otherwise a misspelt `cluster` would be shown as localhost.
        check_keys(RunConfig, run)
    return ClusterConfig.from_document(document, folder), document.warnings


def is_run_file(path: Path) -> bool:
    """Return whether a file that `load_cluster` accepts is a run file, and not a cluster spec."""
    return path.is_file() and _is_run(read_cluster(path))  # a pipe can be read only once


def _is_run(document: Document) -> bool:
    return isinstance(document.data, dict) and "model" in document.data


def _choose_cluster(
    run: Document,
    folder: Path,
    cluster: PathLike | ClusterConfig | None,
    hosts: str | Sequence[str] | None,
) -> tuple[Document, Path]:
    """Return the cluster's document, and the folder that its paths are relative to."""
    if cluster is not None and hosts is not None:
        raise SpecError("--cluster and --hosts both give the cluster", "keep one of them")
    if hosts is not None:
        names = split_hosts(hosts) if isinstance(hosts, str) else list(hosts)
        return Document("--hosts", {"jobs": {"worker": names}}), Path()
    if isinstance(cluster, ClusterConfig):
        return Document("cluster", cluster.to_data()), Path()
    if cluster is not None:
        return read_cluster(Path(cluster)), Path(cluster).parent
    named = run.data.get("cluster")
    if named is None:
        return Document(run.name, {"jobs": {"worker": [LOCALHOST]}}, prefix=("cluster",)), folder
    if not isinstance(named, str):
        return to_native_format(run.section("cluster")), folder
    if "\0" in named:
        raise run.error(("cluster",), f": {named!r} is not a file's name", "name a cluster spec")
    path = folder / os.path.expanduser(named)
    try:
        return read_cluster(path), path.parent
    except SpecError as error:
        if os.path.exists(path):
            raise
        raise run.error(("cluster",), f": {error.message}", *error.hints) from None


def _with_env_flags(config: Config, flags: Iterable[str], document: Document) -> Config:
    variables = dict(config.environment.variables)
    forward = dict.fromkeys(config.environment.forward)
    for flag in flags:
        name, equals, value = flag.partition("=")
        if not VARIABLE_NAME.fullmatch(name):
            raise SpecError(f"--env {name}: not a variable's name", "use letters, digits and _")
        forward.pop(name, None)
        variables.pop(name, None)
        if equals:
            variables[name] = value
        else:
            forward[name] = None
            document.flags["environment", "forward", name] = f"--env {name}"
    changed = {"variables": variables, "forward": list(forward)}
    environment = config.environment.model_copy(update=changed)
    return config.model_copy(update={"environment": environment})


def as_run_name(text: str) -> str:
    name = unicodedata.normalize("NFC", text)
    return re.sub(r"[^\w.+-]+", "-", name).strip("-.+")[:100] or "run"
