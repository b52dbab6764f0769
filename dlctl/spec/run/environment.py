"""The `environment` settings give a run's tasks their variables and packages."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, PlainValidator

from dlctl.errors import SettingError, SpecError
from dlctl.spec.base import InvalidValue, Settings, VariableName, Variables
from dlctl.spec.limits import MAX_BYTES
from dlctl.spec.parse.document import read_text
from dlctl.spec.run.recovery import Seconds
from dlctl.spec.units import Size

if TYPE_CHECKING:
    from packaging.requirements import Requirement

_KEY = ("environment", "requirements")
_FILE_OPTION = re.compile(r"(-r|--requirement|-c|--constraint)[ =]?\s*(\S.*)")
_LOCAL = re.compile(r"(?:(?:-e|--editable|-f|--find-links|-c)[ =]?\s*)?([^-\s][^\[;:]*)(\[.*\])?")
_MAX_INCLUDE_DEPTH = 10
# A file counts against these limits each time that it is included.
_LIMITS = {"files": 1000, "lines": 100_000, "characters": MAX_BYTES, "requirements": 5000}


def _file_or_list(value: Any) -> str | list[str]:
    if isinstance(value, str) or (
        isinstance(value, list) and all(isinstance(each, str) for each in value)
    ):
        return value
    raise InvalidValue(
        "expected a file, or a list", "like requirements.txt, or [timm, scipy>=1.11]"
    )


def _at_most_a_week(seconds: float) -> float:
    if seconds > 7 * 86400:
        raise InvalidValue("is more than a week", "write a duration like 30m")
    return seconds


class EnvironmentSettings(Settings):
    """This is the `environment` section: requirements, variables and the project's size limit."""

    requirements: (
        Annotated[str | list[str], PlainValidator(_file_or_list, str | list[str])] | None
    ) = None
    install: bool = True
    variables: Variables = {}
    forward: list[VariableName] = []
    max_project_size: Size = 4 << 30
    keep_warm: Annotated[Seconds, AfterValidator(_at_most_a_week)] | None = None

    def resolve_variables(self) -> dict[str, str]:
        """Return `variables` plus the forwarded ones. Forwarded values must never be stored."""
        return self.variables | {
            name: os.environ[name] for name in self.forward if name in os.environ
        }


class RequirementsFile:
    """This flattens `environment.requirements` into the lines of one pip requirements file.

    Paths in the lines are relative to the project's folder.
    """

    def __init__(self, settings: EnvironmentSettings, project: Path) -> None:
        self._project = project
        self.files: set[str] = set()
        """These are the requirements and constraints files that were read."""
        self.local: set[str] = set()
        """These are the project's wheels and package folders that the installer will read."""
        self._constraints: list[str] = []
        self._counts: Counter[str] = Counter()
        given = settings.requirements or []
        first = [f"-r {given}"] if isinstance(given, str) else given
        self.lines = [line for each in first for line in self._flattened(each, Path(), "", 0)]
        # Constraints become requirements, so that installed versions are checked against them too.
        if self._constraints:
            wanted = set(map(_name_in, self.lines)) - {None}
            bare = (line.partition(" #")[0] for line in self._constraints)
            self.lines += [line for line in bare if _name_in(line) in wanted]

    def _flattened(self, line: str, folder: Path, where: str, depth: int) -> Iterator[str]:
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        named = _FILE_OPTION.fullmatch(line)
        if named and "://" not in named[2]:
            name = os.path.normpath(folder / named[2])
            if named[1] in ("-r", "--requirement"):
                yield from self._lines_of(name, depth)
                return
            line = f"-c {name}"
            for each in map(str.strip, self._text_of(name).splitlines()):
                if each and not each.startswith("#"):
                    self._count_requirement(each)
                    self._constraints.append(each)
        if not line:
            return
        self._count_requirement(line)
        line = re.sub(r"^(-e\s*|--editable[ =]\s*)?file:(?!/)", r"\1./", line)
        bare = line.partition(";")[0].strip()
        local = _LOCAL.fullmatch(bare)
        is_path = local and (bare[0] in "-." or "/" in bare or bare.endswith((".whl", ".tar.gz")))
        if local and is_path and not os.path.isabs(local[1]):
            self.local.add(self._require_in_project(os.path.normpath(local[1].strip())))
            # An editable install would point into the shipped project, which is deleted later.
            line = re.sub(r"^(-e|--editable)[ =]?\s*", "./", line)
        elif not is_path and line[0] != "-" and "://" not in line and not parse_requirement(line):
            hint = "write it like scipy or scipy>=1.11"
            raise SettingError(_KEY, f"{where}{line!r} is not a requirement", hint)
        yield line

    def _lines_of(self, name: str, depth: int) -> Iterator[str]:
        if depth == _MAX_INCLUDE_DEPTH:
            raise SettingError(_KEY, f"{name} includes itself", "remove that -r line")
        for line in self._text_of(name).splitlines():
            yield from self._flattened(line, Path(name).parent, f"in {name}, ", depth + 1)

    def _text_of(self, name: str) -> str:
        self.files.add(self._require_in_project(name))
        try:
            text = read_text(self._project / name).replace("\\\n", " ")
        except SpecError as error:
            raise SettingError(_KEY, error.message, *error.hints) from None
        self._count(files=1, characters=len(text))
        self._count(lines=len(text.splitlines()))
        return text

    def _count_requirement(self, line: str) -> None:
        # A long requirement takes as long to parse as several. Its hashes are not parsed.
        self._count(requirements=1 + len(line.partition(" --hash")[0]) // 100)

    def _count(self, **amounts: int) -> None:
        for what, amount in amounts.items():
            self._counts[what] += amount
            if self._counts[what] > _LIMITS[what]:
                problem = f"they come to more than {_LIMITS[what]:,} {what}"
                raise SettingError(_KEY, problem, "include each file once, and list fewer packages")

    def _require_in_project(self, name: str) -> str:
        if os.path.isabs(name) or name.split(os.sep)[0] == "..":
            problem = f"{name} is not inside the project, so hosts would not get it"
            raise SettingError(_KEY, problem, "copy it there, and name it relative to there")
        if not os.path.exists(self._project / name):
            hint = f"to name a package, write a list: [{name}]" if "/" not in name else ""
            raise SettingError(_KEY, f"the project has no file {name}", hint)
        return name


def parse_requirement(line: str) -> Requirement | None:
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        return Requirement(line.partition(" --")[0])
    except (InvalidRequirement, RecursionError):
        return None


def _name_in(line: str) -> str | None:
    from packaging.utils import canonicalize_name

    named = parse_requirement(line)
    return canonicalize_name(named.name) if named else None
