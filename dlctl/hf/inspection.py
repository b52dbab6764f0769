"""Checks a pretrained run's model and data before it starts, and fills in what they decide."""

from __future__ import annotations

import itertools
from typing import Any

from dlctl.errors import SettingError
from dlctl.hf.columns import ColumnReader, LabelledText
from dlctl.hf.labels import find_labels
from dlctl.hf.loading import DEFAULT_MAX_LENGTH, load_config, load_tokenizer, longest_input
from dlctl.hf.tokenization import IGNORE_INDEX
from dlctl.protocol.events import DataPreview, SplitSummary
from dlctl.protocol.task_specs import InspectionRequest, InspectionResult
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.data import TextFiles

_MOST_PIECES, _MOST_CHARACTERS = 12, 400


def inspect_run(request: InspectionRequest) -> InspectionResult:
    """Read and tokenize all the data, or raise its first fault. This is a remote call."""
    config = with_data_settings(RunConfig.from_yaml(request["config"]))
    assert config.pretrained
    return {
        "labels": config.pretrained.labels,
        "max_length": config.data.max_length,
        "preview": _preview(config) if config.data.has_text else None,
    }


def with_data_settings(config: RunConfig) -> RunConfig:
    """Fill in `data.max_length` and `model.labels`. Any other kind of run is returned as it is."""
    model, data = config.pretrained, config.data
    if not model:
        return config
    model_config = load_config(model)
    if not data.has_text:
        return config
    longest = longest_input(model_config, load_tokenizer(model))
    if longest and data.max_length and data.max_length > longest:
        problem = f"is {data.max_length:,}, and {model.pretrained} takes {longest:,} tokens at most"
        raise SettingError(("data", "max_length"), problem, f"set it to {longest} or less")
    max_length = data.max_length or min(longest or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)
    labels = model.labels
    if model.is_classifier and not labels:
        labels = _labels_in_data(config, list(model_config.id2label.values()))
    return config.with_pretrained(labels=labels, max_length=max_length)


def _labels_in_data(config: RunConfig, model_labels: list[str]) -> list[str]:
    from dlctl.hf.dataset import rows_of

    if not isinstance(config.data.train, TextFiles):
        hint = "list them in the order of their indexes, like [negative, positive]"
        raise SettingError(("model", "labels"), "is needed to read data.eval's labels", hint)
    reader = ColumnReader(config.data.columns, is_classifier=True)
    examples = map(reader.read, rows_of(config, "train"))
    return find_labels((e.label for e in examples if isinstance(e, LabelledText)), model_labels)


def _preview(config: RunConfig) -> DataPreview:
    from dlctl.hf.dataset import TextDataset, rows_of

    assert config.pretrained and config.data.max_length
    sources = config.data.sources()
    splits = {n: TextDataset(config, n) for n in sources if isinstance(sources[n], TextFiles)}
    summaries = {
        name: SplitSummary(
            examples=len(dataset.table),
            packs=len(dataset) if config.data.pack else None,
            cut=int((dataset.column("full_length") > dataset.column("length")).sum()),
            longest=int(dataset.column("full_length").max()),
            tokens=int(dataset.column("length").sum(dtype="int64")),
            trained_tokens=int(dataset.column("trained").sum(dtype="int64")),
        )
        for name, dataset in splits.items()
    }
    name, dataset = next(iter(splits.items()))
    row, labels = dataset.table[0], config.pretrained.labels
    marks = [not labels and label != IGNORE_INDEX for label in row["labels"]]
    tokens = list(itertools.zip_longest(row["input_ids"], marks, fillvalue=False))
    return {
        "where": next(rows_of(config, name)).where,
        "pieces": _pieces(load_tokenizer(config.pretrained), tokens),
        "label": labels[row["labels"][0]] if labels else None,
        "labels": labels,
        "lora_rank": config.lora.rank if config.lora else None,
        "max_length": config.data.max_length,
        "splits": summaries,
    }


def _pieces(tokenizer: Any, tokens: list[tuple[int, bool]]) -> list[tuple[str, bool]]:
    """Decode an example as runs of trained and untrained tokens, each short enough to show."""
    pieces, seen, before = [], [], ""
    for is_trained, run in itertools.groupby(tokens, key=lambda token: token[1]):
        seen += [token for token, _ in run]
        text = tokenizer.decode(seen)  # A run that is decoded alone may lose its leading space.
        piece, before, half = text[len(before) :], text, _MOST_CHARACTERS // 2
        if len(piece) > _MOST_CHARACTERS:
            piece = f"{piece[:half]} ... {piece[-half:]}"
        pieces.append((piece, is_trained))
        if len(pieces) == _MOST_PIECES:
            return pieces + [(" ...", False)] * (len(seen) < len(tokens))
    return pieces
