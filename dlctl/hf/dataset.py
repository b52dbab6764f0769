"""Makes a data set of a run's text files. The datasets library caches its tokens on disk."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import transformers
from torch import Tensor

from dlctl.errors import DlctlError, SettingError
from dlctl.hf.hub import model_folder
from dlctl.hf.loading import load_tokenizer
from dlctl.hf.packing import pack_lengths
from dlctl.hf.rows import Row, read_rows
from dlctl.hf.tokenization import RowTokenizer, TokenizedRow
from dlctl.protocol.files import digest_of
from dlctl.protocol.paths import data_folder
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.data import TextFiles, matching_files

_ROWS_AT_ONCE = 512


class TextDataset:
    """The tokenized examples of `data.train` or `data.eval`. With `data.pack`, an item is several.

    The run's `data.max_length` and `model.labels` must be known.
    """

    def __init__(self, config: RunConfig, split: str) -> None:
        assert config.pretrained and config.data.max_length
        self._is_classifier = config.pretrained.is_classifier
        self.table = _tokenized_table(config, split)
        self._tokens = self.table.with_format("numpy", columns=["input_ids", "labels"])
        lengths, first_trained = self.column("length"), self.column("first_trained")
        self._packs = None
        sizes, starts, counts = lengths, first_trained, np.ones(len(lengths))
        if config.data.pack:
            self._packs = pack_lengths(lengths.tolist(), config.data.max_length)
            sizes = np.array([lengths[pack].sum() for pack in self._packs])
            starts = first_trained[[pack[0] for pack in self._packs]]
            counts = np.array([len(pack) for pack in self._packs])
        # A batch is as wide as its longest item, and has logits from its earliest answer on. A
        # short item adds padding, and a pack of several examples needs an attention mask.
        extremes = [sizes.argmax(), starts.argmin(), sizes.argmin(), counts.argmax()]
        if self._is_classifier:
            del extremes[1]
        if config.training.batch_size == 1:
            extremes = [sizes.argmax(), (sizes - starts).argmax()]
        self.extreme_indices = list(map(int, extremes))
        """The items that together make the batch that needs most memory, with the longest first."""

    def column(self, name: str) -> np.ndarray:
        return self.table.data.column(name).to_numpy()

    def __len__(self) -> int:
        return len(self._packs or self.table)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        rows = [self._tokens[each] for each in (self._packs[index] if self._packs else [index])]
        item = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
        if self._packs:  # transformers keeps examples apart by where their positions restart.
            item["position_ids"] = np.concatenate([np.arange(len(r["input_ids"])) for r in rows])
        tensors = {name: torch.from_numpy(values).long() for name, values in item.items()}
        return tensors | {"labels": tensors["labels"][0]} if self._is_classifier else tensors


def text_files(config: RunConfig, split: str) -> list[str]:
    """Return the files that a split names. The working directory must be the project."""
    source, names = getattr(config.data, split), []
    assert isinstance(source, TextFiles)
    for pattern in source.paths:
        if not (found := matching_files(pattern, Path.cwd())):
            hint = "a path from / must exist on the launcher and on every host"
            remedy = "put the files in the project, or set data.delivery: export"
            raise SettingError(("data", split), f"no file matches {pattern}", hint, remedy)
        names += found
    return list(dict.fromkeys(names))


def rows_of(config: RunConfig, split: str) -> Iterator[Row]:
    names = text_files(config, split)
    rows = itertools.chain.from_iterable(map(read_rows, names))
    if (first := next(rows, None)) is None:
        raise SettingError(("data", split), f"{names[0]} has no examples", "add some to it")
    return itertools.chain([first], rows)


def _tokenized_table(config: RunConfig, split: str) -> Any:
    def generate() -> Iterator[TokenizedRow]:
        assert config.pretrained
        tokenizer = RowTokenizer(config, load_tokenizer(config.pretrained))
        rows = rows_of(config, split)
        while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            yield from tokenizer.tokenize(some)

    number = datasets.Value("int32")
    features = dict.fromkeys(TokenizedRow.__annotations__, number)
    features |= {name: datasets.List(number) for name in ("input_ids", "labels")}
    datasets.disable_progress_bars()
    try:
        return datasets.Dataset.from_generator(
            generate,
            datasets.Features(features),
            cache_dir=str(data_folder() / "tokenized"),
            fingerprint=_fingerprint(config, split),
        )
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ if isinstance(error.__cause__, DlctlError) else error from None


def _fingerprint(config: RunConfig, split: str) -> str:
    """Return a digest of all that the tokens depend on, including the code that makes them."""
    model = config.pretrained
    assert model
    folder = model_folder(model)
    small = sorted(p for p in folder.iterdir() if p.suffix in (".json", ".txt", ".jinja", ".model"))
    files = [
        *map(Path, text_files(config, split)),
        *small,
        *sorted(Path(__file__).parent.glob("*.py")),
    ]
    files += [Path(model.chat_template)] if model.chat_template else []
    settings = [model.task, model.labels, config.data.columns, config.data.max_length]
    parts = [*settings, transformers.__version__, [(p.suffix, digest_of(p)) for p in files]]
    return hashlib.sha256(os.fsencode(repr(parts))).hexdigest()[:32]
