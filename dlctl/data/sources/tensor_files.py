"""This module reads single rows of the tensors in a safetensors or npz file.

It reads rows instead of mapping the file, so that a file of any size takes no resident memory.
"""

from __future__ import annotations

import math
import os
import shutil
import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from dlctl.model.safetensors_files import DTYPES, read_header

_ZIP_HEADER = struct.Struct("<26xHH")
UNREADABLE = (
    OSError,
    ValueError,
    TypeError,
    KeyError,
    SafetensorError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class Column:
    """This locates one tensor in a file. The tensor has one row for each example."""

    file: Path | IO[bytes]
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def row(self, index: int) -> Tensor:
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        row = read_bytes(self.file, self.start + index * size, size)
        return row.view(self.dtype).view(self.shape[1:])


def read_bytes(file: Path | IO[bytes], start: int, size: int) -> Tensor:
    """Read a range of a file into a new uint8 tensor."""
    data = torch.empty(size, dtype=torch.uint8)
    # The file is opened for each read, as there may be more shards than a process may hold open.
    descriptor = os.open(file, os.O_RDONLY) if isinstance(file, Path) else os.dup(file.fileno())
    try:
        if os.preadv(descriptor, [data.numpy().data], start) != size:
            raise OSError(f"{file} has become shorter since training began")
    finally:
        os.close(descriptor)
    return data


def columns_of(path: Path, temp_file: Callable[[], IO[bytes]]) -> dict[str, Column]:
    """Locate the tensors of a file by name.

    An array that cannot be read in place, such as a compressed one, is copied to `temp_file()`.
    """
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
    return _npz_columns(path, temp_file) if is_zip else _safetensors_columns(path)


def _safetensors_columns(path: Path) -> dict[str, Column]:
    start, entries = read_header(path)
    return {
        name: Column(path, start + e["data_offsets"][0], DTYPES[e["dtype"]], tuple(e["shape"]))
        for name, e in entries.items()
    }


def _npz_columns(path: Path, temp_file: Callable[[], IO[bytes]]) -> dict[str, Column]:
    columns = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as array:
                is_version_1 = np.lib.format.read_magic(array) == (1, 0)
                read = getattr(np.lib.format, f"read_array_header_{1 if is_version_1 else 2}_0")
                shape, is_fortran_order, dtype = read(array)
                if dtype.kind not in "biufc":
                    raise ValueError(f"{name} holds {dtype.name}, not numbers")
                native = dtype.newbyteorder("=")
                file: Path | IO[bytes] = path
                if (
                    is_fortran_order
                    or dtype != native
                    or member.compress_type != zipfile.ZIP_STORED
                ):
                    file = copy = temp_file()
                    start = copy.seek(0, os.SEEK_END)
                    if is_fortran_order or dtype != native:
                        array.seek(0)
                        copy.write(np.lib.format.read_array(array).astype(native).tobytes("C"))
                    else:
                        shutil.copyfileobj(array, copy)
                    copy.flush()
                else:
                    start = _data_start(path, member) + array.tell()
            columns[name] = Column(file, start, torch.from_numpy(np.empty(0, native)).dtype, shape)
    return columns


def _data_start(path: Path, member: zipfile.ZipInfo) -> int:
    with path.open("rb") as file:
        file.seek(member.header_offset)
        name_and_extra = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
    return member.header_offset + _ZIP_HEADER.size + sum(name_and_extra)
