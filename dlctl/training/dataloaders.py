"""Builds a task's data sets and batch loaders, and checks that all workers have the same data."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
from collections.abc import Iterator

import torch

from dlctl.data import prefetch
from dlctl.data.datasets import DataSource, Split, build_data_source
from dlctl.data.loader import BatchLoader
from dlctl.data.sampler import BatchLayout
from dlctl.data.sources import temp_files
from dlctl.data.sources.cached import CachedDataset, CachedStream
from dlctl.data.sources.prebatched import UnbatchedDataset, UnbatchedStream, count_rows, load_item
from dlctl.distributed.collectives import all_gather_json
from dlctl.errors import TrainingError
from dlctl.model.packing import pack
from dlctl.model.seeding import derive_seed, track_rng_usage
from dlctl.model.serialization import NotSerializableError
from dlctl.protocol.paths import EXPORTED, data_folder
from dlctl.spec.run.config import RunConfig
from dlctl.training.runtime.task import TaskRuntime

_EXAMPLES_COMPARED = 2


def build_loaders(runtime: TaskRuntime, *splits: Split) -> list[BatchLoader]:
    """Return a loader for each split. This is a collective over the tasks of this role."""
    config = runtime.config
    exported = runtime.folder / EXPORTED if config.data.delivery == "export" else None
    with _one_task_first(runtime):
        built = [
            build_data_source(config, each, runtime.rank, runtime.world_size, exported)
            for each in splits
        ]
    loaders = []
    for split, source in zip(splits, built, strict=True):
        _add_cache(source, runtime, split)
        _index_prebatched_rows(source, runtime, split)
        loader = (_training_loader if split == "train" else _evaluation_loader)(source, runtime)
        _check_length(loader.length, runtime, split)
        _warn_if_data_differs(loader, runtime, split)
        loaders.append(loader)
    return loaders


def uses_step_queue(source: DataSource, config: RunConfig) -> bool:
    """Return whether each step goes to whichever worker is free, so a slow one delays no epoch."""
    any_worker_can_load = source.is_map_style and not source.is_per_rank
    has_no_fixed_shares = (
        config.data.repartition == "always" and config.data.partition == "balanced"
    )
    return config.strategy.is_async and any_worker_can_load and has_no_fixed_shares


def _training_loader(source: DataSource, runtime: TaskRuntime) -> BatchLoader:
    data, training = runtime.config.data, runtime.config.training
    weights = [peer.weight for peer in runtime.peers] if data.partition == "weighted" else None
    layout = BatchLayout(runtime.world_size, training.batch_size, training.accumulate, weights)
    rank = runtime.rank
    if uses_step_queue(source, runtime.config):
        layout, rank = BatchLayout(1, training.batch_size, training.accumulate), 0
    pad, pin = not runtime.config.strategy.is_async, runtime.device.type == "cuda"
    loader = BatchLoader(source, layout, rank, training.seed, data, pad=pad, pin=pin)
    if loader.length and not loader.end_of_epoch():
        raise TrainingError(
            f"data.drop_last leaves no examples: the {loader.length} of data.train do not fill "
            "one step",
            "lower training.batch_size, or turn data.drop_last off",
        )
    for warning in _ignored_setting_warnings(source, runtime):
        runtime.reporter.warn(warning)
    return loader


def _evaluation_loader(source: DataSource, runtime: TaskRuntime) -> BatchLoader:
    training = runtime.config.training
    in_order = runtime.config.data.model_copy(update={"shuffle": False, "drop_last": False})
    layout = BatchLayout(runtime.world_size, training.batch_size)
    seed = derive_seed(training.seed, "eval")
    return BatchLoader(
        source, layout, runtime.rank, seed, in_order, pad=True, pin=runtime.device.type == "cuda"
    )


def _ignored_setting_warnings(source: DataSource, runtime: TaskRuntime) -> Iterator[str]:
    data = runtime.config.data
    if data.shuffle and not source.is_map_style:
        yield "data.train is a stream, so it is not shuffled; set data.shuffle: false to say so"
    if data.loaders > 1 and not source.is_map_style:
        yield f"data.train is a stream, so one loader reads it and not {data.loaders}"
    if data.partition == "weighted" and source.is_per_rank:
        yield "data.partition has no effect, as the factory of data.train makes the shares itself"


def _add_cache(source: DataSource, runtime: TaskRuntime, split: Split) -> None:
    """Wrap the data set in the cache that `data.storage` asks for."""
    storage, dataset = runtime.config.data.storage, source.dataset
    if storage == "none":
        return
    if split == "train" and _changes_between_epochs(source, runtime):
        text = (
            "data.train is random or has set_epoch, and data.storage repeats its first epoch's "
            "examples in every epoch; set data.storage: none, or augment in data.collate"
        )
        runtime.reporter.warn(text)
    source.user_dataset = None
    file = temp_files.in_memory() if storage == "memory" else temp_files.on_disk()
    if isinstance(dataset, UnbatchedStream) and dataset.has_map_style_items:
        dataset.items = CachedDataset(dataset.items, file, runtime.config.training.seed)
    elif source.is_map_style:
        source.dataset = CachedDataset(dataset, file, runtime.config.training.seed)
    else:
        source.dataset = CachedStream(dataset, file)


def _changes_between_epochs(source: DataSource, runtime: TaskRuntime) -> bool:
    """Return whether the first example draws random numbers, or differs when it is loaded again."""

    def is_random(_: object = None) -> bool:
        with track_rng_usage() as rng, contextlib.suppress(NotSerializableError):
            if not torch.equal(pack(source.peek(1)), pack(source.peek(1))):
                return True
        return rng.was_used

    if hasattr(source.user_dataset, "set_epoch"):
        return True
    if runtime.rank:
        return False
    # A file that the data set opens at its first use must not be open when loaders are forked.
    if runtime.config.data.loaders and source.is_map_style:
        return all(prefetch.in_processes(iter([0]), is_random, 1, 1, pin=False))
    return is_random()


def _index_prebatched_rows(source: DataSource, runtime: TaskRuntime, split: Split) -> None:
    """Learn the size of each prebatched item. The workers share the work of reading them."""
    if not (isinstance(source.dataset, UnbatchedStream) and source.dataset.has_map_style_items):
        return
    items, seed = source.dataset.items, runtime.config.training.seed

    def sizes_of(numbers: range) -> list[int]:
        return [count_rows(load_item(items, number, seed)) for number in numbers]

    if source.is_per_rank:
        sizes = sizes_of(range(len(items)))
    else:
        _check_length(len(items), runtime, split, "items")
        found = all_gather_json(sizes_of(range(runtime.rank, len(items), runtime.world_size)))
        sizes = [
            found[number % runtime.world_size][number // runtime.world_size]
            for number in range(len(items))
        ]
    source.dataset = UnbatchedDataset(items, sizes, seed)


def _check_length(
    length: int | None, runtime: TaskRuntime, split: Split, unit: str = "examples"
) -> None:
    lengths = all_gather_json(length)
    if len(set(lengths)) > 1:
        first_peers = {each: runtime.peers[lengths.index(each)] for each in lengths}
        raise TrainingError(
            f"data.{split} differs between workers: "
            + ", ".join(f"{each} {unit} for {who}" for each, who in first_peers.items()),
            "give every host the same data, or have the factory take `rank` and return a share",
            "or ship the launcher's with data.delivery: export",
        )
    if length == 0:
        raise TrainingError(f"data.{split} has no examples", "check what it reads on the host")


def _warn_if_data_differs(loader: BatchLoader, runtime: TaskRuntime, split: Split) -> None:
    """Compare the workers' first examples. Only warn, as augmentation may make them differ."""
    source = loader.source
    # A file that the data set opens at its first use must not be open when loaders are forked.
    if (
        runtime.world_size == 1
        or source.is_per_rank
        or (runtime.config.data.loaders and source.is_map_style)
    ):
        return
    digest = None
    with contextlib.suppress(NotSerializableError):
        digest = hashlib.sha256(
            pack(loader.first_examples(_EXAMPLES_COMPARED)).numpy().data
        ).hexdigest()
    digests = all_gather_json(digest)
    if other := next((n for n, each in enumerate(digests) if each != digests[0]), None):
        who = f"{runtime.peers[0]} and {runtime.peers[other]}"
        effect = "if that is more than noise, give all hosts the same data"
        if not source.is_map_style:
            effect = (
                "each keeps only its part of the stream, so seed it, or take `rank` in its factory"
            )
        runtime.reporter.warn(f"data.{split} begins differently for {who}; {effect}")


@contextlib.contextmanager
def _one_task_first(runtime: TaskRuntime) -> Iterator[None]:
    """Let one task build the data while the others on its host wait, so downloads do not race."""
    config = runtime.config
    factories = " ".join(each.factory for key, each in config.factories() if key[0] == "data")
    name = hashlib.sha256(f"{config.name} {factories}".encode()).hexdigest()[:16]
    built = runtime.folder / f"built-{name}-{runtime.role}"
    (data_folder() / ".locks").mkdir(exist_ok=True)
    with (data_folder() / ".locks" / name).open("w") as lock:
        # Some network file systems have no locks.
        with contextlib.suppress(OSError), runtime.heartbeat.waiting():
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            try:
                yield
                built.touch()
            finally:
                # Closing the file would not unlock it while a child of the factory has it open.
                with contextlib.suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_UN)
            return
    yield
