"""This module makes a data set of the rows in the user's safetensors and npz files."""

from __future__ import annotations

import bisect
import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dlctl.data.sources import temp_files
from dlctl.data.sources.tensor_files import UNREADABLE, Column, columns_of
from dlctl.errors import KeyPath, SettingError, did_you_mean
from dlctl.spec.run.data import ShardFiles, matching_files

_NUMBERED = re.compile(r"(?:arr_|input_)?([0-9]+)")
_TARGETS = {"y", "target", "targets", "label", "labels"}
_MAPPING_INPUTS = {"input_ids", "inputs_embeds", "pixel_values", "input_values", "input_features"}


class ShardDataset:
    """This data set has one example for each row of the files that match `files.paths`.

    An example is a tuple if `files.keys` or the tensors' names give an order, or else a dict.
    `named` prefers a dict, for a step or collate function that looks tensors up by name.
    """

    def __init__(self, files: ShardFiles, key: KeyPath, *, named: bool) -> None:
        self._key = key
        self._temp_file = functools.cache(temp_files.on_disk)
        self._paths = [path for pattern in files.paths for path in self._matches(pattern)]
        self._shards = [self._open(path, files.keys) for path in dict.fromkeys(self._paths)]
        self._check_same_columns()
        rows = (next(iter(shard.values())).shape[0] for shard in self._shards)
        self._starts = [0, *itertools.accumulate(rows)]
        self._order = files.keys or _tuple_order(list(self._shards[0]), named)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        number = bisect.bisect_right(self._starts, index) - 1
        shard, row = self._shards[number], index - self._starts[number]
        if self._order:
            return tuple(shard[name].row(row) for name in self._order)
        return {name: column.row(row) for name, column in shard.items()}

    def _matches(self, pattern: str) -> list[str]:
        if found := matching_files(pattern, Path.cwd()):
            return found
        hint = "put the files there, or set data.delivery: export if only the launcher has them"
        raise SettingError((*self._key, "paths"), f"no file matches {pattern}", hint)

    def _open(self, path: str, wanted: Sequence[str] | None) -> dict[str, Column]:
        try:
            columns = columns_of(Path(path).absolute(), self._temp_file)
        except UNREADABLE as error:
            raise self._paths_error(
                f"{path} is not a complete safetensors or npz file: {error}",
                "write it again, or narrow the pattern",
            ) from None
        for name in wanted or ():
            if name not in columns:
                hint = did_you_mean(name, columns) or f"it has {', '.join(columns)}"
                raise SettingError((*self._key, "keys"), f"{path} has no tensor {name}", hint)
        columns = {name: columns[name] for name in wanted or columns}
        rows = {name: column.shape[:1] for name, column in columns.items()}
        if len(set(rows.values())) != 1 or () in rows.values():
            shapes = ", ".join(f"{name} {list(each.shape)}" for name, each in columns.items())
            raise self._paths_error(
                f"the tensors of {path} do not each have a row for every example: {shapes}",
                "give them the same first axis, or choose some of them with `keys`",
            )
        return columns

    def _check_same_columns(self) -> None:
        def described(shard: dict[str, Column]) -> str:
            return ", ".join(f"{name} ({shard[name].dtype})" for name in sorted(shard))

        first = described(self._shards[0])
        for path, shard in zip(dict.fromkeys(self._paths), self._shards, strict=True):
            if described(shard) != first:
                raise self._paths_error(
                    f"{path} holds {described(shard)}, and {self._paths[0]} holds {first}",
                    "write all shards alike, or narrow the pattern",
                )

    def _paths_error(self, problem: str, hint: str) -> SettingError:
        return SettingError((*self._key, "paths"), problem, hint)


def _tuple_order(names: list[str], named: bool) -> list[str] | None:
    """Return the order that the tensors' names imply, or None if an example should be a dict."""
    targets = [name for name in names if name.lower() in _TARGETS]
    inputs = [name for name in names if name not in targets]
    numbers = {name: int(found[1]) for name in inputs if (found := _NUMBERED.fullmatch(name))}
    if len(numbers) == len(inputs) and not targets:
        return sorted(inputs, key=numbers.__getitem__)
    if named or len(targets) != 1 or _MAPPING_INPUTS.intersection(inputs):
        return None
    if len(numbers) == len(inputs):
        return [*sorted(inputs, key=numbers.__getitem__), *targets]
    return [*inputs, *targets] if len(inputs) == 1 else None
