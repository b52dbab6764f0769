"""Turns rows of text into token ids, with the labels that say which tokens are trained."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
from jinja2 import TemplateError

from dlctl.errors import SettingError
from dlctl.hf.chat_template import Span, render_chat
from dlctl.hf.columns import Chat, ColumnReader, Completion, LabelledText
from dlctl.hf.labels import LabelIndex
from dlctl.hf.rows import Row, RowError
from dlctl.spec.run.config import RunConfig

IGNORE_INDEX = -100
"""The label of a token that is not trained."""


class TokenizedRow(TypedDict):
    """One example, as it is stored in the cache."""

    input_ids: Sequence[int]
    labels: Sequence[int]
    """One label for each token or, for a classifier, only the index of the text's label."""
    length: int
    full_length: int
    """The number of tokens before the example was cut at `data.max_length`."""
    trained: int
    first_trained: int
    """The position of the first token that is trained."""


class _Text(NamedTuple):
    where: str
    text: str
    trained: list[Span]
    is_chat: bool


class RowTokenizer:
    """Tokenizes a run's rows. The run's `data.max_length` and `model.labels` must be known."""

    def __init__(self, config: RunConfig, tokenizer: Any) -> None:
        assert config.pretrained and config.data.max_length
        self._model, self._tokenizer = config.pretrained, tokenizer
        self._max_length = config.data.max_length
        self._columns = ColumnReader(config.data.columns, self._model.is_classifier)
        self._labels = LabelIndex(self._model.labels or [])
        probe = tokenizer("a", return_special_tokens_mask=True)
        self._start_tokens = probe["input_ids"][: probe["special_tokens_mask"].index(0)]
        """The tokens that the tokenizer puts before any text, such as its BOS token."""

    def tokenize(self, rows: Sequence[Row]) -> list[TokenizedRow]:
        """Tokenize many rows at once, which the tokenizer spreads over all cores."""
        examples = [(row.where, self._columns.read(row)) for row in rows]
        if labelled := [(w, each) for w, each in examples if isinstance(each, LabelledText)]:
            return self._for_classifier(labelled)
        texts = [
            self._as_text(w, each) for w, each in examples if isinstance(each, Chat | Completion)
        ]
        encoded = self._tokenizer(
            [each.text for each in texts],
            add_special_tokens=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        if "offset_mapping" not in encoded:
            problem = f"the tokenizer of {self._model.pretrained} cannot locate tokens in a text"
            hint = "tokenize the data yourself, and name a function that returns it"
            raise SettingError(("data", "train"), problem, hint)
        return list(map(self._label, texts, encoded["input_ids"], encoded["offset_mapping"]))

    def _for_classifier(self, examples: list[tuple[str, LabelledText]]) -> list[TokenizedRow]:
        texts, rows = [each.text for _, each in examples], []
        for (where, example), ids in zip(
            examples, self._tokenizer(texts, verbose=False)["input_ids"], strict=True
        ):
            if not (full_length := len(ids)):
                raise RowError(where, "its text has no tokens", "remove the row")
            if full_length > self._max_length:  # The tokenizer keeps its closing special token.
                cut = self._tokenizer(example.text, truncation=True, max_length=self._max_length)
                ids = cut["input_ids"]
            label = self._labels.find(where, example.label)
            lengths = {"length": len(ids), "full_length": full_length}
            rows.append(
                {"input_ids": ids, "labels": [label], "trained": 1, "first_trained": 0} | lengths
            )
        return rows  # type: ignore[return-value]

    def _as_text(self, where: str, example: Chat | Completion) -> _Text:
        if isinstance(example, Completion):
            text = example.prompt + example.completion
            return _Text(where, text, [(len(example.prompt), len(text))], is_chat=False)
        if not self._tokenizer.chat_template:
            raise SettingError(
                ("model", "pretrained"),
                f"{self._model.pretrained} has no chat template, and {where} is a chat",
                "use the model's instruct or chat version, or name a file in model.chat_template",
                "or give the data as prompt and completion",
            )
        try:
            return _Text(where, *render_chat(self._tokenizer, example), is_chat=True)
        except (TemplateError, TypeError, ValueError) as error:
            hint = "change the chat to suit it, or name another template in model.chat_template"
            raise RowError(where, f"the chat template refuses this chat: {error}", hint) from None

    def _label(self, text: _Text, ids: list[int], offsets: list[Span]) -> TokenizedRow:
        starts, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
        is_trained = np.zeros(len(ids), dtype=bool)
        for start, end in text.trained:  # A token that the prompt only begins is trained.
            is_trained |= ((ends > start) | (starts >= start)) & (ends <= end)
        marks = is_trained.tolist()
        if not text.is_chat:  # A chat template writes its own special tokens.
            if ids[: len(self._start_tokens)] != self._start_tokens:
                ids, marks = self._start_tokens + ids, [False] * len(self._start_tokens) + marks
            if (end_token := self._tokenizer.eos_token_id) not in (None, *ids[-1:]):
                ids, marks = [*ids, end_token], [*marks, True]
        marks[:1] = [False]  # No token comes before the first to predict it.
        if True not in marks:
            raise RowError(text.where, "has no token to learn", "remove the row")
        if (first := marks.index(True)) >= self._max_length:
            raise RowError(
                text.where,
                f"has no token to learn: its answer starts at token {first + 1:,}, "
                f"and data.max_length is {self._max_length:,}",
                f"set data.max_length to {len(ids)}, or shorten or remove the row",
            )
        kept = ids[: self._max_length]
        return {
            "input_ids": kept,
            "labels": [
                token if mark else IGNORE_INDEX for token, mark in zip(kept, marks, strict=False)
            ],
            "length": len(kept),
            "full_length": len(ids),
            "trained": sum(marks[: len(kept)]),
            "first_trained": first,
        }
