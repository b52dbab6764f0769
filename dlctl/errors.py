"""This module defines the errors that users see. Each has an exit code."""

from __future__ import annotations

import difflib
import signal
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from dlctl.protocol.task_events import ErrorRecord

KeyPath = tuple[str | int, ...]


class DlctlError(Exception):
    """This is the base class of dlctl's errors. Each has a cause (`message`) and `hints`."""

    exit_code = 1

    def __init__(
        self,
        message: str,
        *hints: str,
        task: str | None = None,
        host: str | None = None,
        traceback: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.hints = [hint for hint in hints if hint]
        self.task = task
        self.host = host
        self.traceback = traceback
        self.others: list[DlctlError] = []
        self.result: Any = None  # the RunResult, if the run had started

    def __str__(self) -> str:
        text = "\n  ".join([self.message, *self.hints])
        return "\n".join([text, *map(str, self.others)])

    def to_record(self) -> ErrorRecord:
        """Return the error as JSON values, for another process or for events.jsonl."""
        return {
            "kind": next(k.__name__ for k in type(self).__mro__ if k.__module__ == __name__),
            "exit_code": self.exit_code,
            "message": self.message,
            "hints": self.hints,
            "task": self.task,
            "host": self.host,
            "traceback": self.traceback,
            "others": [other.to_record() for other in self.others],
        }


Error = TypeVar("Error", bound=DlctlError)


class TrainingError(DlctlError):
    """Training started and did not finish."""


class LostPeerError(TrainingError):
    """This task cannot continue because another task failed."""


class InferenceError(DlctlError):
    """The model could not answer this request."""


class UnavailableError(DlctlError):
    """The server cannot take a valid request at the moment."""


class QueueFullError(UnavailableError):
    """The request queue is full."""


class SpecError(DlctlError):
    """The command line, a spec or an input file is wrong."""

    exit_code = 2

    def __init__(self, message: str, *hints: str, **details: Any) -> None:
        # These messages quote the input, which may be megabytes long.
        super().__init__(_truncate(message), *map(_truncate, hints), **details)


class SettingError(SpecError):
    """A setting is wrong. `SpecFile.locate` adds the file and line to this error."""

    def __init__(self, key: Sequence[str | int], problem: str, *hints: str) -> None:
        super().__init__(f"{format_key(key)}: {problem}" if key else problem, *hints)
        self.key: KeyPath = tuple(key)
        self.problem = problem

    def to_record(self) -> ErrorRecord:
        return {**super().to_record(), "key": list(self.key), "problem": self.problem}


class DoesNotFitError(DlctlError):
    """The run needs more memory than it may have."""

    exit_code = 3


class HostError(DlctlError):
    """A host is unreachable, untrusted, busy or unfit."""

    exit_code = 4


class RequirementError(DlctlError):
    """Training finished, but a metric missed its `--require`."""

    exit_code = 5


class StoppedError(DlctlError):
    """A signal stopped the command. The exit code is 128 plus the signal's number."""

    exit_code = 130
    signal_number: int | None = None

    @classmethod
    def from_signal(cls, number: int) -> StoppedError:
        error = cls(f"stopped by {signal.Signals(number).name}")
        error.exit_code, error.signal_number = 128 + number, number
        return error


_KINDS = {
    kind.__name__: kind
    for kind in (
        TrainingError,
        LostPeerError,
        InferenceError,
        UnavailableError,
        QueueFullError,
        SpecError,
        DoesNotFitError,
        HostError,
        RequirementError,
        StoppedError,
    )
}


def error_from_record(record: ErrorRecord) -> DlctlError:
    error: DlctlError
    if "key" in record:
        error = SettingError(record["key"], record["problem"], *record["hints"])
    else:
        error = _KINDS.get(record["kind"], DlctlError)(record["message"], *record["hints"])
    error.task, error.host, error.traceback = record["task"], record["host"], record["traceback"]
    error.exit_code = record["exit_code"]
    error.others = [error_from_record(other) for other in record["others"]]
    return error


def combine_errors(errors: Sequence[Error]) -> Error:
    """Attach the other errors to the first and return it, so that the user sees all at once."""
    first, *rest = errors
    for other in rest:
        first.others += [other, *other.others]
        other.others = []
    return first


def _truncate(text: str) -> str:
    return f"{text[:1000]} ... {text[-1000:]}" if text and len(text) > 4000 else text


def format_key(key: Sequence[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """Return a hint that names the closest known word, or an empty string."""
    if len(str(word)) > 500:  # difflib's work grows with the square of the length
        return ""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    return f"did you mean {by_lower_case[close[0]]}?" if close else ""
