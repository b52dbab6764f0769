"""This module loads batches before they are needed, in a thread or in DataLoader processes."""

from __future__ import annotations

import os
import queue
import signal
import threading
import warnings
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import DataLoader, Dataset, IterableDataset

from dlctl.errors import error_from_record
from dlctl.model.seeding import never_seed_in_this_thread
from dlctl.model.tracebacks import to_dlctl_error
from dlctl.protocol.task_events import ErrorRecord

Request = TypeVar("Request")
Item = TypeVar("Item")

_END: Any = object()
# Only one data set is read at a time, as the training and evaluation sets may share an open file.
_read_lock = threading.Lock()


def load_next(items: Iterator[Item]) -> Item | None:
    """Load the next item in the calling thread. Return None when there are no more."""
    with _read_lock:
        return next(items, None)


def in_thread(items: Iterator[Item], ahead: int) -> Generator[Item, None, None]:
    """Load up to `ahead` items in a thread. Loading must not use the global random generators."""
    ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
    slots, closed = threading.Semaphore(ahead), threading.Event()

    def produce() -> None:
        never_seed_in_this_thread()
        try:
            while (
                slots.acquire() and not closed.is_set() and (item := load_next(items)) is not None
            ):
                ready.put(item)
            ready.put(_END)
        except BaseException as error:
            ready.put(error)

    def consume() -> Generator[Any, None, None]:
        try:
            yield
            while (item := ready.get()) is not _END:
                if isinstance(item, BaseException):
                    raise item
                slots.release()
                yield item
        finally:
            closed.set()
            slots.release()

    threading.Thread(target=produce, daemon=True).start()
    consumer = consume()
    next(consumer)  # Enter the try block, so that closing the generator always ends the thread.
    return consumer


def in_processes(
    requests: Iterator[Request],
    load: Callable[[Request], Item],
    processes: int,
    ahead: int,
    pin: bool,
) -> Iterator[Item]:
    """Hand the requests to loader processes in turn. Each process holds `ahead` at a time."""
    return _run_data_loader(
        _RequestDataset(load), pin, sampler=requests, num_workers=processes, prefetch_factor=ahead
    )


def in_one_process(items: Iterator[Item], ahead: int, pin: bool) -> Iterator[Item]:
    """Load a stream, which cannot be divided between processes, in one loader process."""
    return _run_data_loader(_StreamDataset(items), pin, num_workers=1, prefetch_factor=ahead)


class _LoadFailure(NamedTuple):
    """This carries an error out of a loader process.

    DataLoader's own report of an error would bury the cause in its last line.
    """

    record: ErrorRecord

    @classmethod
    def from_exception(cls, error: Exception) -> _LoadFailure:
        return cls(to_dlctl_error(error, Path.cwd()).to_record())


class _RequestDataset(Dataset[Any]):
    """This presents a load function to DataLoader, with requests in the place of indices."""

    def __init__(self, load: Callable[[Any], Any]) -> None:
        self._load = load

    def __getitem__(self, request: Any) -> Any:
        try:
            return self._load(request)
        except Exception as error:
            return _LoadFailure.from_exception(error)


class _StreamDataset(IterableDataset[Any]):
    """This presents an iterator to DataLoader."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._items
        except Exception as error:
            yield _LoadFailure.from_exception(error)


@dataclass
class _Pinnable:
    """This makes DataLoader call the item's `pin_memory`. Its default turns tuples into lists."""

    item: Any

    def pin_memory(self) -> _Pinnable:
        return self if isinstance(self.item, _LoadFailure) else _Pinnable(self.item.pin_memory())


def _ignore_slurms_sigterm(loader: int) -> None:
    """Keep a loader alive for the last save, as Slurm signals every process of a job that ends."""
    if "SLURM_STEP_ID" in os.environ:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _run_data_loader(dataset: Dataset[Any], pin: bool, **options: Any) -> Iterator[Any]:
    with warnings.catch_warnings(), _read_lock:
        # More loaders than cores is reasonable when they wait for a disk or a network.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        results = iter(
            DataLoader(
                dataset,
                batch_size=None,
                collate_fn=_Pinnable,
                pin_memory=pin,
                multiprocessing_context="fork",
                worker_init_fn=_ignore_slurms_sigterm,
                **options,
            )
        )
    for item in (result.item for result in results):
        if isinstance(item, _LoadFailure):
            raise error_from_record(item.record)
        yield item
