"""This module makes batches of any size to trace with, from `example` or from the data set."""

from __future__ import annotations

import functools
import itertools
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dlctl.data.datasets import DataSource, Split, build_data_source
from dlctl.errors import SettingError, TrainingError
from dlctl.memory.trace.process_baseline import ProcessBaseline, ProcessGrowth
from dlctl.memory.trace.unbacked_tensor import Taint, add_taint
from dlctl.model.batches import example_spec_of, map_tensors, tensors_in
from dlctl.model.inference import is_mask
from dlctl.model.trees import iter_leaves
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.example import TEXT, Example, TensorSpec, VaryingAxis, sample_text

_QUICK_SCAN, _QUICK_SCAN_SECONDS = 256, 0.3
_SCAN_SECONDS = 5.0
_KEPT_BYTES = 4 << 20
_MOST_COLLATED = 1 << 14
_MOST_SKIPPED_BATCHES = 32


class SkippedBatchError(TrainingError):
    """The collate function or the step returned None, so this batch cannot be traced."""


class SyntheticBatches:
    """Batches with the shapes that the `example` setting gives.

    Floats are random, masks are ones, and other integers are zeros, which every embedding accepts.
    """

    largest_batch = count = None
    mean_fill = 1.0

    def __init__(self, example: Example) -> None:
        self.example: Example | None = example
        self.assumptions = ["the batch has the shapes that `example` gives, with made-up values"]

    def batch(self, size: int) -> Any:
        if isinstance(self.example, dict):
            return {name: _synthetic(spec, size, name) for name, spec in self.example.items()}
        return [_synthetic(spec, size, "") for spec in self.example or []]

    def try_other_examples(self) -> bool:
        return False


class DatasetBatches:
    """Batches from a data set. If lengths vary, a batch is made of the longest examples."""

    def __init__(self, config: RunConfig, split: Split = "train") -> None:
        if getattr(config.data, split) is None:
            raise SettingError(
                ("data", split),
                "is not set, and neither is example",
                "set one of them, so that the shape of a batch is known",
            )
        self._source = build_data_source(config, split)
        self._split, training = split, config.training
        self._batch_size = training.batch_size
        self.count = self._source.declared_length
        # Evaluation goes in order, so it never reaches the examples beyond its last step.
        limited = split == "eval" and training.eval_steps
        self._limit = limited * training.batch_size if limited else None
        self.assumptions: list[str] = []
        self.mean_fill = 1.0
        """The mean length of an example, as a share of the longest."""
        self._shortest: list[Any] = []
        self._others: Iterator[Any] | None = None
        if not self._use_examples(self._choose_examples()) and not self.try_other_examples():
            raise SkippedBatchError("data.collate returned None for every batch that was tried")

    def try_other_examples(self) -> bool:
        """Switch to other examples after a skipped batch. Return False if none are left to try."""
        if self._others is None:
            readable = itertools.islice(self._readable(), _MOST_SKIPPED_BATCHES)
            self._others, self._shortest = readable, []
            self.assumptions.append("the first batch was skipped, so another stands for them all")
        # Each try repeats one example, because any one of several could cause the skip.
        return any(self._use_examples([item]) for item in self._others)

    def _use_examples(self, items: list[Any]) -> bool:
        """Make batches of these examples from now on, unless the collate function skips them."""
        self._items, rows = items, max(len(items), 2)
        self._template = self._collated(rows)
        if self._template is None:
            return False
        self._repeatable = _grows_by_rows(self._template, self._collated(rows + 1), rows)
        self.largest_batch = None if self._repeatable else _MOST_COLLATED
        self.example = self._describe() if self._repeatable else None
        return True

    def _readable(self) -> Iterator[Any]:
        """Yield the examples, except for each None that a data set gives for a damaged one."""
        scattered = _in_scattered_order(self._source, self._limit)
        return (item for item in scattered if item is not None)

    def batch(self, size: int) -> Any:
        if not self._repeatable:
            return self._collated(size)
        return map_tensors(self._template, lambda tensor: _repeated(tensor, size))

    def _collated(self, size: int) -> Any:
        items = list(itertools.islice(itertools.cycle(self._items), size))
        if size > 1 and self._shortest and isinstance(items[0], Mapping):
            items[1] = self._shortest[0]  # transformers drops a mask with no padding
        return self._source.collate(items)

    def _choose_examples(self) -> list[Any]:
        dataset = self._source.dataset
        if extremes := getattr(dataset, "extreme_indices", None):  # It has measured them all.
            self.assumptions.append("the batch is the longest that the data can give")
            return [dataset[index] for index in extremes]
        scan = _LengthScan(self._batch_size)
        read_all = all(map(scan.add, self._readable()))
        if not scan.first:
            raise TrainingError(f"data.{self._split} has no examples")
        if not scan.varies:
            if not read_all:
                self.assumptions.append(f"no example is larger than the {scan.seen} that were read")
            return scan.first
        self._shortest = [scan.shortest[1]]
        self.mean_fill = scan.total_length / scan.seen / max(scan.most_length, 1)
        among = (
            f"all {scan.seen:,}" if read_all else f"{scan.seen:,} examples; `example` can set more"
        )
        self.assumptions.append(f"lengths vary, and were traced at the longest of {among}")
        items = list({id(item): item for _, item in scan.longest.values()}.values())
        return [items[0], *items] if isinstance(items[0], Mapping) else items

    def _describe(self) -> Example | None:
        largest = example_spec_of(self._template)
        if largest is None or not self._shortest:
            return largest
        smallest: Any = example_spec_of(self._source.collate(self._shortest * 2))
        if smallest is None:  # the collate function skips the shortest example
            return largest
        if isinstance(largest, dict):
            return {name: _with_varying(spec, smallest[name]) for name, spec in largest.items()}
        return list(map(_with_varying, largest, smallest))


SampleBatches = SyntheticBatches | DatasetBatches


class DatasetCache:
    """This class keeps the data sets that have been built, so that each factory runs only once."""

    def __init__(self) -> None:
        self._samples: dict[str, DatasetBatches] = {}
        self.growth = ProcessGrowth()
        """What building the data sets added to this process."""

    @functools.cached_property
    def baseline(self) -> ProcessBaseline:
        """The process's size, measured once, as each trace leaves freed memory in the heap."""
        return ProcessBaseline(without=self.growth)

    def samples(self, config: RunConfig, split: Split) -> DatasetBatches:
        key = f"{split} {config.data!r}"
        if key not in self._samples:
            before = ProcessGrowth.so_far()
            try:
                self._samples[key] = DatasetBatches(config, split)
            finally:
                self.growth = self.growth.plus(before, ProcessGrowth.so_far())
        return self._samples[key]


class _LengthScan:
    """This class reads a few examples, and many more if their lengths turn out to vary."""

    def __init__(self, batch_size: int) -> None:
        self.seen = self.total_length = self.most_length = 0
        self.varies = False
        self.first: list[Any] = []
        self.longest: dict[int, tuple[int, Any]] = {}
        """For each axis of each field, the greatest length and the example that has it."""
        self.shortest: tuple[list[int], Any] = ([], None)
        self._batch_size = batch_size
        self._started = time.monotonic()

    def add(self, item: Any) -> bool:
        """Record an example, and return whether to read more."""
        lengths = list(_lengths(item))
        kept_bytes = self.seen * sum(tensor.nbytes for tensor in tensors_in(item))
        if self.seen < min(self._batch_size, _QUICK_SCAN) and kept_bytes < _KEPT_BYTES:
            self.first.append(item)
        self.varies |= self.seen > 0 and lengths != self.shortest[0]
        if not self.seen or sum(lengths) < sum(self.shortest[0]):
            self.shortest = lengths, item
        for axis, length in enumerate(lengths):
            if axis not in self.longest or length > self.longest[axis][0]:
                self.longest[axis] = length, item
        self.seen += 1
        self.total_length += sum(lengths)
        self.most_length = max(self.most_length, sum(lengths))
        spent = time.monotonic() - self._started
        if self.varies:
            return spent < _SCAN_SECONDS
        return self.seen < 2 or (self.seen < _QUICK_SCAN and spent < _QUICK_SCAN_SECONDS)


def _synthetic(spec: TensorSpec, size: int, name: str) -> Tensor | list[Any]:
    if spec.dtype == TEXT:
        return sample_text([size, *spec.largest_shape])
    shape, dtype = (size, *spec.largest_shape), getattr(torch, spec.dtype)
    make: Callable[..., Tensor] = torch.rand if dtype.is_floating_point else torch.zeros
    tensor = (torch.ones if is_mask(name) else make)(shape, dtype=dtype)
    if is_mask(name) and size > 1 and spec.shape and isinstance(spec.shape[-1], VaryingAxis):
        tensor[-1, ..., -1] = 0  # transformers drops a mask with no padding
    add_taint(tensor, Taint.SYNTHETIC)
    return tensor


def _repeated(tensor: Tensor, size: int) -> Tensor:
    return tensor[torch.arange(size) % len(tensor)]


def _grows_by_rows(batch: Any, next_larger: Any, rows: int) -> bool:
    """Return whether the batch holds only tensors, each with one row for each example."""
    pairs = list(zip(tensors_in(batch), tensors_in(next_larger), strict=False))
    return example_spec_of(batch) is not None and all(
        (len(a), len(b)) == (rows, rows + 1) and a.shape[1:] == b.shape[1:] for a, b in pairs
    )


def _with_varying(largest: TensorSpec, smallest: TensorSpec) -> TensorSpec:
    pairs = zip(largest.largest_shape, smallest.largest_shape, strict=False)
    shape = [long if long == short else VaryingAxis(max=long) for long, short in pairs]
    return TensorSpec(shape=shape, dtype=largest.dtype)


def _in_scattered_order(source: DataSource, most: int | None) -> Iterator[Any]:
    """Yield the two ends first and then a random sample, as data is often sorted by length."""
    if not source.is_map_style:
        yield from itertools.islice(source.dataset, most)
        return
    count = min(len(source.dataset), most or sys.maxsize)
    spread = random.Random(0).sample(range(count), min(count, _QUICK_SCAN))
    early = dict.fromkeys([0, count - 1, *spread] if count else [])
    for index in itertools.chain(early, (each for each in range(count) if each not in early)):
        yield source.dataset[index]


def _lengths(example: Any) -> Iterator[int]:
    """Yield the length of each axis of each field of an example."""
    for field in iter_leaves(example, is_leaf=_is_list_of_scalars):
        if isinstance(field, Tensor | np.ndarray):
            yield from field.shape
        elif isinstance(field, str | bytes | list):
            yield len(field)
        elif isinstance(getattr(field, "size", None), tuple):  # a PIL image
            yield from field.size


def _is_list_of_scalars(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float | str)
