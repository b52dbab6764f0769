"""Reads the rows of text data files, and keeps the file and line of each for error messages.

The datasets library can read these formats too, but does not say which line is broken.
"""

from __future__ import annotations

import codecs
import csv
import itertools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dlctl.errors import SpecError
from dlctl.spec.run.data import TEXT_SUFFIXES

_NOT_UTF8 = re.compile("[\udc80-\udcff\0]")
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_JSON_HINT = 'write one JSON object on each line, like {"text": "..."}'


class Row(NamedTuple):
    """One record of a data file."""

    where: str
    """The file and the line, like chats.jsonl:7."""
    values: dict[str, Any]


class RowError(SpecError):
    """A row of a data file cannot be used."""

    def __init__(self, where: str, problem: str, *hints: str) -> None:
        super().__init__(f"{where}: {problem}", *hints)


def read_rows(name: str) -> Iterator[Row]:
    """Yield a file's rows. Its suffix gives its format."""
    suffix = Path(name).suffix.lower()
    if suffix not in TEXT_SUFFIXES:
        hint = f"name only files that end in {', '.join(TEXT_SUFFIXES)}"
        raise SpecError(f"{name} is not a kind of file that dlctl reads", hint)
    readers = {".csv": _table, ".tsv": _table, ".json": _json, ".parquet": _parquet, ".txt": _text}
    try:
        yield from readers.get(suffix, _json_lines)(name)
    except OSError as error:
        raise SpecError(f"cannot read {name}: {error.strerror}", "check the file") from None
    except UnicodeError:
        raise SpecError(f"{name} is not UTF-8 text", "save the file as UTF-8") from None


def _lines(name: str) -> Iterator[str]:
    with open(name, "rb") as raw:
        is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding = "utf-16" if is_utf16 else "utf-8-sig"
    with open(name, encoding=encoding, errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if _NOT_UTF8.search(line):
                raise RowError(f"{name}:{number}", "not UTF-8 text", "save the file as UTF-8")
            yield line.removeprefix("\ufeff")  # Joined files have one mark each.


def _text(name: str) -> Iterator[Row]:
    for number, line in enumerate(_lines(name), 1):
        if line.strip():
            yield Row(f"{name}:{number}", {"text": line.strip()})


def _json_lines(name: str) -> Iterator[Row]:
    for number, line in enumerate(_lines(name), 1):
        if line.strip():
            where = f"{name}:{number}"
            try:
                yield _json_row(where, json.loads(line.strip()))
            except (ValueError, RecursionError) as error:
                raise _json_error(where, error) from None


def _json(name: str) -> Iterator[Row]:
    """Read a list of objects, or objects one after another, however they are laid out."""
    text, decoder = "".join(_lines(name)).rstrip(), json.JSONDecoder()
    position, end = len(text) - len(text.lstrip()), len(text)
    if text[position : position + 1] == "[":
        if not text.endswith("]"):
            where = f"{name}:{len(text.splitlines())}"
            raise RowError(where, "the list does not end with ]", "check that the file is whole")
        position, end = position + 1, end - 1
    line, counted = 1, 0
    while (gap := _BETWEEN_VALUES.match(text, position)) and gap.end() < end:
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, position = decoder.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            raise _json_error(f"{name}:{getattr(error, 'lineno', line)}", error) from None
        yield _json_row(f"{name}:{line}", value)


def _json_row(where: str, value: Any) -> Row:
    if isinstance(value, list):  # A chat may be saved as just its turns.
        value = {"messages": value}
    if not isinstance(value, dict):
        raise RowError(where, "expected a JSON object", _JSON_HINT)
    return Row(where, value)


def _json_error(where: str, error: Exception) -> RowError:
    if not isinstance(error, json.JSONDecodeError):
        return RowError(where, "too deep or too large to read as JSON", _JSON_HINT)
    reason = f"{error.msg[0].lower()}{error.msg[1:].removesuffix(' at')}"
    hint = "if the file is one JSON list, or an object takes several lines, name it .json"
    return RowError(where, f"not JSON: {reason} at column {error.colno}", _JSON_HINT, hint)


def _table(name: str) -> Iterator[Row]:
    lines, skipped, header = _lines(name), 0, ""
    for header in lines:
        if header.strip() and not header.lower().startswith("sep="):  # Excel may write that.
            break
        skipped += 1
    delimiter = max("\t,;|" if name.lower().endswith(".tsv") else ",;\t|", key=header.count)
    csv.field_size_limit(sys.maxsize)
    lines = itertools.chain([header], lines)
    tabs = header.count("\t")
    if delimiter == "\t" and all(each.count("\t") == tabs for each in _lines(name) if each.strip()):
        lines = map(_quoted_if_needed, lines)
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    columns: list[str] = []
    hint = f'put quotes around a value that has {delimiter!r} or a quote, and write " in it as ""'
    while True:
        where = f"{name}:{skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error:
            raise RowError(where, "a quote is not closed where its value ends", hint) from None
        if cells is None:
            return
        if not columns:
            columns = [cell.strip() for cell in cells]
            if twice := [c for c in columns if c and columns.count(c) > 1]:
                raise RowError(where, f"two columns are named {twice[0]}", "rename one of them")
        elif any(cell.strip() for cell in cells[len(columns) :]):
            raise RowError(where, f"has {len(cells)} values, and {len(columns)} columns", hint)
        elif any(cell.strip() for cell in cells):
            yield Row(where, dict(itertools.zip_longest(columns, cells[: len(columns)])))


def _quoted_if_needed(line: str) -> str:
    """Quote each value of a TSV line. Many files quote nothing, so a leading quote may be text."""
    cells = (
        cell if _QUOTED.fullmatch(cell) else '"{}"'.format(cell.replace('"', '""'))
        for cell in line.removesuffix("\n").split("\t")
    )
    return "\t".join(cells) + "\n"


def _parquet(name: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(name).iter_batches(batch_size=1024)
        for number, values in enumerate((row for each in batches for row in each.to_pylist()), 1):
            yield Row(f"{name}, row {number}", values)
    except pyarrow.ArrowException as error:
        hint = "check that the file is whole"
        raise SpecError(f"{name} cannot be read as Parquet: {error}", hint) from None
