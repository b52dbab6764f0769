"""This module writes the launcher's data sets as shards, for hosts that cannot build them."""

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
from dlctl.protocol.task_specs import ExportRequest
from dlctl.spec.run.config import RunConfig


def export(request: ExportRequest) -> dict[str, int]:
    """Write the shards and return the number of examples in each split. This is a remote call."""
    config = RunConfig.from_yaml(request["config"])
    if config.pretrained:
        from dlctl.hf.inspection import with_data_settings

        config = with_data_settings(config)
    counts: dict[str, int] = {}
    split: Split
    for split in ("train", "eval") if config.data.eval else ("train",):
        source = build_data_source(config, split)
        limit = _max_examples(config, split, request["workers"]) if _is_stream(source) else None
        items = itertools.islice(_iterate(source, config.training.seed), limit)
        try:
            counts[split] = write_shards(items, Path(request["folder"], split))
        except NotSerializableError as error:
            raise SettingError(
                ("data", split),
                f"an example holds a value of type {error}, which cannot be exported",
                f"return {SERIALIZABLE_TYPES}",
            ) from None
        if not counts[split]:
            raise TrainingError(f"data.{split} has no examples", "check what it reads here")
    return counts


def _is_stream(source: DataSource) -> bool:
    dataset = source.dataset
    return not (
        dataset.has_map_style_items if isinstance(dataset, UnbatchedStream) else source.is_map_style
    )


def _max_examples(config: RunConfig, split: Split, workers: int) -> int | None:
    """Return how many examples of a stream the run can use, since a stream may have no end."""
    training = config.training
    if split == "eval":
        return training.eval_steps and training.eval_steps * training.batch_size
    return training.steps and training.steps * workers * training.batch_size * training.accumulate


def _iterate(source: DataSource, seed: int) -> Iterator[Any]:
    seed_everything(derive_seed(seed, "export"))  # Equal shards need not be shipped again.
    if source.is_map_style:
        return map(source.dataset.__getitem__, range(len(source.dataset)))
    return iter(source.dataset)
