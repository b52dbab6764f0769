"""Builds a task's data sets and their feeds, and checks that all workers agree on them."""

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
from dlctl.training.runtime.task import TaskRuntime

_COMPARED = 2


def open_feeds(post: TaskRuntime, *wanted: Split) -> list[BatchLoader]:
    """A collective over the tasks of this one's role."""
    config = post.config
    exported = post.folder / EXPORTED if config.data.delivery == "export" else None
    with _first_task_alone(post):
        built = [build_data_source(config, each, post.rank, post.size, exported) for each in wanted]
    feeds = []
    for which, examples in zip(wanted, built, strict=True):
        _add_storage(examples, post, which)
        _count_rows(examples, post, which)
        feeds.append((_training_feed if which == "train" else _evaluation_feed)(examples, post))
        _check_length(feeds[-1].length, post, which)
        _check_alike(feeds[-1], post, which)
    return feeds


def takes_from_a_queue(examples: DataSource, post: TaskRuntime) -> bool:
    """Whether each step goes to whichever worker is free, so that a slow one holds up no epoch."""
    data = post.config.data
    anyones = examples.is_map_style and not examples.is_per_rank
    undealt = data.repartition == "always" and data.partition == "balanced"
    return post.config.strategy.is_async and anyones and undealt


def _training_feed(examples: DataSource, post: TaskRuntime) -> BatchLoader:
    data, training = post.config.data, post.config.training
    weights = post.weights if data.partition == "weighted" else None
    layout, rank = (
        BatchLayout(post.size, training.batch_size, training.accumulate, weights),
        post.rank,
    )
    if takes_from_a_queue(examples, post):
        layout, rank = BatchLayout(1, training.batch_size, training.accumulate), 0
    pad, pin = not post.config.strategy.is_async, post.device.type == "cuda"
    feed = BatchLoader(examples, layout, rank, training.seed, data, pad=pad, pin=pin)
    if feed.length and not feed.end_of_epoch():
        raise TrainingError(
            f"data.drop_last leaves no examples: the {feed.length} of data.train do not fill "
            "one step",
            "lower training.batch_size, or turn data.drop_last off",
        )
    for warning in _without_effect(examples, post):
        post.reporter.once("warning", text=warning)
    return feed


def _evaluation_feed(examples: DataSource, post: TaskRuntime) -> BatchLoader:
    training = post.config.training
    in_order = post.config.data.model_copy(update={"shuffle": False, "drop_last": False})
    layout, seed = BatchLayout(post.size, training.batch_size), derive_seed(training.seed, "eval")
    return BatchLoader(
        examples, layout, post.rank, seed, in_order, pad=True, pin=post.device.type == "cuda"
    )


def _without_effect(examples: DataSource, post: TaskRuntime) -> Iterator[str]:
    data = post.config.data
    if data.shuffle and not examples.is_map_style:
        yield "data.train is a stream, so it is not shuffled; set data.shuffle: false to say so"
    if data.loaders > 1 and not examples.is_map_style:
        yield f"data.train is a stream, so one loader reads it and not {data.loaders}"
    if data.partition == "weighted" and examples.is_per_rank:
        yield "data.partition has no effect, as the factory of data.train makes the shares itself"


def _add_storage(examples: DataSource, post: TaskRuntime, which: Split) -> None:
    storage, dataset = post.config.data.storage, examples.dataset
    if storage == "none":
        return
    if which == "train" and _changes_between_epochs(examples, post):
        text = (
            "data.train is random or has set_epoch, and data.storage repeats its first epoch's "
            "examples in every epoch; set data.storage: none, or augment in data.collate"
        )
        post.reporter.once("warning", text=text)
    examples.user_dataset = None
    file = temp_files.in_memory() if storage == "memory" else temp_files.on_disk()
    if isinstance(dataset, UnbatchedStream) and dataset.has_map_style_items:
        dataset.items = CachedDataset(dataset.items, file, post.config.training.seed)
    elif examples.is_map_style:
        examples.dataset = CachedDataset(dataset, file, post.config.training.seed)
    else:
        examples.dataset = CachedStream(dataset, file)


def _changes_between_epochs(examples: DataSource, post: TaskRuntime) -> bool:
    """Say whether the first example draws random numbers, or differs when it is loaded again."""

    def is_random(_: object = None) -> bool:
        with track_rng_usage() as draws, contextlib.suppress(NotSerializableError):
            if not torch.equal(pack(examples.peek(1)), pack(examples.peek(1))):
                return True
        return draws.was_used

    if hasattr(examples.user_dataset, "set_epoch"):
        return True
    if post.rank:
        return False
    # A file that the data set opens at its first use must not be open when loaders are forked.
    if post.config.data.loaders and examples.is_map_style:
        return all(prefetch.in_processes(iter([0]), is_random, 1, 1, pin=False))
    return is_random()


def _count_rows(examples: DataSource, post: TaskRuntime, which: Split) -> None:
    """Prebatched items are each read once, by the workers between them, to learn their sizes."""
    if not (isinstance(examples.dataset, UnbatchedStream) and examples.dataset.has_map_style_items):
        return
    items, seed = examples.dataset.items, post.config.training.seed

    def sizes_of(numbers: range) -> list[int]:
        return [count_rows(load_item(items, number, seed)) for number in numbers]

    if examples.is_per_rank:
        sizes = sizes_of(range(len(items)))
    else:
        _check_length(len(items), post, which, "items")
        found = all_gather_json(sizes_of(range(post.rank, len(items), post.size)))
        sizes = [found[number % post.size][number // post.size] for number in range(len(items))]
    examples.dataset = UnbatchedDataset(items, sizes, seed)


def _check_length(
    length: int | None, post: TaskRuntime, which: Split, unit: str = "examples"
) -> None:
    lengths = all_gather_json(length)
    if len(set(lengths)) > 1:
        first_with = {each: post.colleagues[lengths.index(each)] for each in lengths}
        raise TrainingError(
            f"data.{which} differs between workers: "
            + ", ".join(f"{each} {unit} for {who}" for each, who in first_with.items()),
            "give every host the same data, or have the factory take `rank` and return a share",
            "or ship the launcher's with data.delivery: export",
        )
    if length == 0:
        raise TrainingError(f"data.{which} has no examples", "check what it reads on the host")


def _check_alike(feed: BatchLoader, post: TaskRuntime, which: Split) -> None:
    """Only a warning, as examples may be augmented by a generator of their own."""
    examples = feed.source
    # A file that the data set opens at its first use must not be open when loaders are forked.
    if (
        post.size == 1
        or examples.is_per_rank
        or (post.config.data.loaders and examples.is_map_style)
    ):
        return
    digest = None
    with contextlib.suppress(NotSerializableError):
        digest = hashlib.sha256(pack(feed.first_examples(_COMPARED)).numpy().data).hexdigest()
    digests = all_gather_json(digest)
    if odd := next((n for n, each in enumerate(digests) if each != digests[0]), None):
        who = f"{post.colleagues[0]} and {post.colleagues[odd]}"
        effect = "if that is more than noise, give all hosts the same data"
        if not examples.is_map_style:
            effect = (
                "each keeps only its deal of the stream, so seed it, or take `rank` in its factory"
            )
        post.reporter.once("warning", text=f"data.{which} begins differently for {who}; {effect}")


@contextlib.contextmanager
def _first_task_alone(post: TaskRuntime) -> Iterator[None]:
    """One task builds the data while the host's others wait, so that downloads do not race."""
    config = post.config
    factories = " ".join(each.factory for key, each in config.factories() if key[0] == "data")
    name = hashlib.sha256(f"{config.name} {factories}".encode()).hexdigest()[:16]
    built = post.folder / f"built-{name}-{post.role}"
    (data_folder() / ".locks").mkdir(exist_ok=True)
    with (data_folder() / ".locks" / name).open("w") as lock:
        with (
            contextlib.suppress(OSError),
            post.pulse.waiting(),
        ):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            try:
                yield
                built.touch()
            finally:
                # Closing is not enough if the factory forked, as its children hold the file too.
                with contextlib.suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_UN)
            return
    yield
