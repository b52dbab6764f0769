"""Fashion-MNIST (Han Xiao, Kashif Rasul and Roland Vollgraf, Zalando Research; MIT licence)."""

import gzip
import os
import urllib.request
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

INSTALLED = Path("/usr/share/datasets/fashion-mnist")
SOURCE = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
MEAN, DEVIATION = 72.9, 90.0


def train_set() -> TensorDataset:
    return _load("train")


def test_set() -> TensorDataset:
    return _load("t10k")


def _load(part: str) -> TensorDataset:
    pixels = _read(f"{part}-images-idx3-ubyte.gz", header=16).view(-1, 1, 28, 28)
    labels = _read(f"{part}-labels-idx1-ubyte.gz", header=8)
    return TensorDataset(pixels.float().sub_(MEAN).div_(DEVIATION), labels.long())


def _read(name: str, header: int) -> torch.Tensor:
    path = INSTALLED / name if (INSTALLED / name).exists() else _download(name)
    return torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8)[
        header:
    ]


def _download(name: str) -> Path:
    path = Path(os.environ.get("DLCTL_DATA_DIR", "."), "fashion-mnist", name)
    if not path.exists():
        try:
            with urllib.request.urlopen(f"{SOURCE}/{name}", timeout=60) as response:
                packed = response.read()
        except OSError as error:
            remedy = (
                "on Debian or Ubuntu, `apt install dataset-fashion-mnist` provides the same files"
            )
            raise OSError(f"cannot download {SOURCE}/{name} ({error}); {remedy}") from None
        gzip.decompress(packed)  # verifies the checksum, so that a broken download is not kept
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(packed)
        partial.replace(path)
    return path
