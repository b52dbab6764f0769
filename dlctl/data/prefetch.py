"""Loads batches ahead of their use, in a thread or in loader processes."""

from __future__ import annotations

import queue
import threading
import warnings
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import DataLoader, Dataset, IterableDataset

from dlctl.errors import error_from_record
from dlctl.model.seeding import never_seed_in_this_thread
from dlctl.training.runtime.failure import describe_failure

Job = TypeVar("Job")
Loaded = TypeVar("Loaded")

_END: Any = object()
# A training and an evaluation set may share an open file.
_one_at_a_time = threading.Lock()


def take(loaded: Iterator[Loaded]) -> Loaded | None:
    with _one_at_a_time:
        return next(loaded, None)


def in_thread(loaded: Iterator[Loaded], ahead: int) -> Generator[Loaded, None, None]:
    """Only for loading that draws nothing from the global random generators."""
    ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
    room, closed = threading.Semaphore(ahead), threading.Event()

    def load() -> None:
        never_seed_in_this_thread()
        try:
            while room.acquire() and not closed.is_set() and (item := take(loaded)) is not None:
                ready.put(item)
            ready.put(_END)
        except BaseException as error:
            ready.put(error)

    def hand_out() -> Generator[Any, None, None]:
        try:
            yield
            while (item := ready.get()) is not _END:
                if isinstance(item, BaseException):
                    raise item
                room.release()
                yield item
        finally:
            closed.set()
            room.release()

    threading.Thread(target=load, daemon=True).start()
    next(items := hand_out())  # into its try block, so that closing it ends the thread
    return items


def in_processes(
    jobs: Iterator[Job], load: Callable[[Job], Loaded], loaders: int, ahead: int, pin: bool
) -> Iterator[Loaded]:
    """Each loader takes jobs in turn, and has `ahead` of them at a time."""
    return _from_loaders(_Jobs(load), pin, sampler=jobs, num_workers=loaders, prefetch_factor=ahead)


def in_one_process(loaded: Iterator[Loaded], ahead: int, pin: bool) -> Iterator[Loaded]:
    return _from_loaders(_Stream(loaded), pin, num_workers=1, prefetch_factor=ahead)


class _Failed(NamedTuple):
    """In place of the DataLoader's own report, which buries the cause in its last line."""

    record: dict[str, Any]

    @classmethod
    def by(cls, error: Exception) -> _Failed:
        return cls(describe_failure(error, Path.cwd())["error"])


class _Jobs(Dataset[Any]):
    def __init__(self, load: Callable[[Any], Any]) -> None:
        self._load = load

    def __getitem__(self, job: Any) -> Any:
        try:
            return self._load(job)
        except Exception as error:
            return _Failed.by(error)


class _Stream(IterableDataset[Any]):
    def __init__(self, loaded: Iterator[Any]) -> None:
        self._loaded = loaded

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._loaded
        except Exception as error:
            yield _Failed.by(error)


@dataclass
class _Wrapped:
    """This makes DataLoader use the item's `pin_memory`, as its own turns tuples into lists."""

    item: Any

    def pin_memory(self) -> _Wrapped:
        return self if isinstance(self.item, _Failed) else _Wrapped(self.item.pin_memory())


def _from_loaders(dataset: Dataset[Any], pin: bool, **options: Any) -> Iterator[Any]:
    # Loaders that wait for a disk or a network may well outnumber the cores.
    with warnings.catch_warnings(), _one_at_a_time:
        warnings.filterwarnings("ignore", "This DataLoader will create")
        items = iter(
            DataLoader(
                dataset,
                batch_size=None,
                collate_fn=_Wrapped,
                pin_memory=pin,
                multiprocessing_context="fork",
                **options,
            )
        )
    for item in (wrapped.item for wrapped in items):
        if isinstance(item, _Failed):
            raise error_from_record(item.record)
        yield item
