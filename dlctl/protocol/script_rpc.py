"""The calls about a script's working directory and outputs.

rpc.py explains calls, and agent/script_handlers.py carries these out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from .file_tree import FileEntries
from .rpc import Call, PackContents


class ScriptAttempt(TypedDict):
    """Identifies one start of a script on all of its hosts."""

    generation: int
    id: str


class OpenWorkdir(Call[bool], method="open_workplace", keys={"name": "work_name"}):
    """Moves the working directory to the run's stable path, and restores what a script left there.

    Returns false if another copy of the run is using that path.
    """

    name: str
    """The last part of the stable path."""
    is_copy: bool
    """True for a copy of a run, which must share no file with the original."""


class FindMissingOutputs(Call[list[str]], method="lacking_outputs"):
    """Returns the digests of the files that must be sent before `ReplaceOutputs`."""

    wanted: FileEntries
    removed: list[str]


class ReceiveOutputs(Call[None], method="receive_outputs"):
    """Unpacks an uploaded pack of files for `ReplaceOutputs` to use."""

    pack: str
    contents: PackContents


class ReplaceOutputs(Call[None], method="replace_outputs", keys={"keep_local": "keep_own"}):
    """Makes the script's outputs exactly `wanted`, or with `keep_local` adds only absent ones."""

    paths: list[str]
    """The paths given to `--outputs`."""
    wanted: FileEntries
    removed: list[str]
    """The shipped files that the script has deleted."""
    keep_local: bool
    attempt: ScriptAttempt | None = None
    """The start that follows. It is recorded at once, as the supervisor may be lost before it."""


class BeginAttempt(Call[None], method="begin_work"):
    """Records the state of the outputs just before the script starts."""

    paths: list[str]
    attempt: ScriptAttempt


class OutputListing(TypedDict):
    """A script's outputs on one host, and how the script changed them."""

    folder: str
    """The working directory, relative to the agent's folder."""
    attempt: str | None
    """The ID of the attempt that wrote the outputs, or None if they are not listed."""
    entries: Mapping[str, Sequence[Any]]
    """The fields of a `FileEntry` for each output. Read them with `file_tree.parse`."""
    changed: list[str]
    removed: list[str]
    too_large: bool
    others: list[str]
    """Up to 100 new files that are not among the listed outputs."""


class ListOutputs(Call[OutputListing | None], method="list_written"):
    """Lists a script's outputs, or returns None if no script has run on the host.

    Outputs that were being replaced, or that are older than `generation`, are not listed.
    """

    paths: list[str]
    """The paths given to `--outputs`. With none, the outputs are all new files."""
    most_bytes: int
    """The limit on the total size of those new files."""
    generation: int


class ListEventFiles(Call[dict[str, int]], method="list_event_files"):
    """Returns the size of each TensorBoard file among a running script's outputs."""

    paths: list[str]


class ReceiveCopies(Call[int], method="receive_copies", keys={"token": "key"}):
    """Listens for copies of the host `source`'s outputs, and returns the port.

    The listener's key is made from the run's and `token`. The next `OpenWorkdir` closes it.
    """

    source: str
    address: str
    token: str


class SendCopies(Call[None], method="send_copies", keys={"token": "key"}):
    """Copies the outputs to `peer` whenever they have settled, until the next `OpenWorkdir`."""

    paths: list[str]
    peer: tuple[str, int]
    token: str


class CopyTimes(TypedDict):
    """When a copy's files were written, and until when they are known to have been the latest."""

    saved_at: float
    current_at: float


class OutputCopy(TypedDict):
    """What a script had changed among its outputs on one host, when they were last copied."""

    attempt: ScriptAttempt
    entries: Mapping[str, Sequence[Any]]
    """The fields of a `FileEntry` for each changed output. Each file is stored by its digest."""
    removed: list[str]
    times: CopyTimes


class ListSnapshot(Call[tuple[OutputListing, str] | None], method="list_snapshot"):
    """Lists an earlier state of an unfinished script's outputs, and says why, if that is needed.

    It is if the script left a checkpoint half written, or if it saved together with a lost host.
    """

    paths: list[str]
    generation: int
    lost: CopyTimes | None
    """The times of the lost host's copy."""


class FindCopy(Call[tuple[str, OutputCopy] | None], method="find_copy"):
    """Returns the folder and the listing of the copy of `source`'s outputs, if the host has one.

    The host then takes no more copies, so that this one stays as it is.
    """

    source: str
