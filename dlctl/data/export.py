"""Writes the launcher's data sets out as shards, for hosts that cannot build them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dlctl.data.datasets import DataSource, Split, build_data_source
from dlctl.data.sources.exported import write_shards
from dlctl.data.sources.prebatched import UnbatchedStream
from dlctl.errors import SettingError, TrainingError
from dlctl.model.seeding import derive_seed, seed_everything
from dlctl.model.serialization import SERIALIZABLE_TYPES, NotSerializableError
from dlctl.spec.run.config import RunConfig


def export(request: dict[str, Any]) -> dict[str, int]:
    """An errand. Returns how many examples each data set had."""
    config = RunConfig.from_yaml(request["config"])
    counts: dict[str, int] = {}
    which: Split
    for which in ("train", "eval") if config.data.eval else ("train",):
        examples = build_data_source(config, which)
        wanted = _most_wanted(config, which, request["workers"]) if _is_stream(examples) else None
        items = itertools.islice(_each(examples, config.training.seed), wanted)
        try:
            counts[which] = write_shards(items, Path(request["folder"], which))
        except NotSerializableError as error:
            raise SettingError(
                ("data", which),
                f"an example holds a value of type {error}, which cannot be exported",
                f"return {SERIALIZABLE_TYPES}",
            ) from None
        if not counts[which]:
            raise TrainingError(f"data.{which} has no examples", "check what it reads here")
    return counts


def _is_stream(examples: DataSource) -> bool:
    dataset = examples.dataset
    return not (
        dataset.has_map_style_items
        if isinstance(dataset, UnbatchedStream)
        else examples.is_map_style
    )


def _most_wanted(config: RunConfig, which: Split, workers: int) -> int | None:
    """A stream may have no end."""
    training = config.training
    if which == "eval":
        return training.eval_steps and training.eval_steps * training.batch_size
    return training.steps and training.steps * workers * training.batch_size * training.accumulate


def _each(examples: DataSource, seed: int) -> Iterator[Any]:
    seed_everything(derive_seed(seed, "export"))  # the same bytes each time, so they ship once
    if examples.is_map_style:
        return map(examples.dataset.__getitem__, range(len(examples.dataset)))
    return iter(examples.dataset)
