"""Data sets for tests."""

import functools
import os
import random
import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, IterableDataset, TensorDataset


def points(count=37, seed=1):
    inputs = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def pairs():
    return [(point, point.flip(0), label) for point, label in points()]


def sentences(count=23, filler=-100):
    """Token rows whose targets are padded from a random place on."""
    generator = torch.Generator().manual_seed(2)
    tokens = torch.randint(1, 7, (count, 9), generator=generator)
    lengths = torch.randint(2, 10, (count, 1), generator=generator)
    return TensorDataset(tokens, tokens.masked_fill(torch.arange(9) >= lengths, filler))


def with_blank_rows():
    tokens, tags = sentences().tensors
    tags[4:8] = -100
    return TensorDataset(tokens, tags)


def mappings():
    return [{"input_ids": tokens, "labels": tags} for tokens, tags in sentences()]


def ragged():
    return [tags[tags != -100] for _, tags in sentences()]


def pad(rows):
    return pad_sequence(rows, True), pad_sequence(rows, True, -100)


def numbered(count=37):
    """The first input of each example is its index."""
    inputs, labels = points(count).tensors
    inputs[:, 0] = torch.arange(count)
    return TensorDataset(inputs / 64, labels)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(points())


def generated():
    return iter(Stream())


@functools.cache
def one_shot():
    return generated()


def sharded_by_itself():
    return iter(list(points())[int(os.environ["RANK"]) :: 2])


def own_share(rank):
    """Rank 0 has 3 examples and rank 1 has 14."""
    return list(numbered())[:3] if rank == 0 else list(numbered())[3:17]


class StreamOfLength(IterableDataset):
    """Each rank has its own points, and as many of them as `counts` says."""

    def __init__(self, rank, counts):
        self.examples = points(counts[rank], seed=rank)

    def __iter__(self):
        return iter(self.examples)


def differing():
    return points(37 + int(os.environ["RANK"]))


def poisoned(index=13):
    inputs, labels = points().tensors
    inputs[index] = float("nan")
    return TensorDataset(inputs, labels)


def downloaded():
    """Fails if two tasks fetch at once."""
    done = Path(os.environ["DLCTL_DATA_DIR"], "download")
    if not done.exists():
        done.with_suffix(".part").touch(exist_ok=False)
        time.sleep(0.3)
        done.touch()
    return points()


def from_file():
    return points(int(Path("private/count.txt").read_text()))


class Loaded(Dataset):
    """A data set that logs each load to a file, which also works from a loader process."""

    def __init__(self, log=None, noise=0.0, broken=None, count=37):
        self.examples, self.log, self.noise, self.broken = numbered(count), log, noise, broken

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        if index == self.broken:
            raise KeyError("a torn page")
        if self.log:
            with open(self.log, "a") as log:
                in_main = threading.current_thread() is threading.main_thread()
                log.write(f"{index} {os.getpid()} {in_main}\n")
        point, label = self.examples[index]
        if self.noise:
            point = point + self.noise * (torch.rand(5) + random.random() + np.random.rand())
        return point, label


def in_items(sizes=(5, 0, 11, 1, 20), stream=False):
    items = list(zip(*(part.split(list(sizes)) for part in numbered().tensors), strict=True))
    return (item for item in items) if stream else items


class OwnStream(IterableDataset):
    """Rank 0 has 3 examples, rank 1 has 14 and rank 2 none."""

    def __init__(self, rank):
        self.examples = own_share(rank) if rank < 2 else []

    def __iter__(self):
        return iter(self.examples)


def on_the_launcher(path):
    return numbered(int(Path(os.environ["ONLY_HERE"], path).read_text()))


def objects():
    return [(object(), 0)]
