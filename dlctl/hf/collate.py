"""Pads tokenized examples to the longest of their batch."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dlctl.errors import SettingError, TrainingError
from dlctl.hf.loading import load_config, load_tokenizer, model_class
from dlctl.hf.tokenization import IGNORE_INDEX
from dlctl.spec.run.config import RunConfig


class PaddingCollator:
    """The collate function of a pretrained model's run, unless it sets `data.collate`.

    A language model's batch leaves out what its loss does not need. Padding is on the right, where
    causal attention never looks, so there is no attention mask, and torch can use its fastest
    kernels. No logits are computed for the start of the prompts. A custom `step`, metrics and
    hooks may expect a plain batch, and get one.
    """

    def __init__(self, config: RunConfig) -> None:
        settings = config.pretrained
        assert settings
        self._is_classifier = settings.is_classifier
        self._padding = load_tokenizer(settings).pad_token_id or 0
        model_config = load_config(settings)
        self._classes = len(settings.labels or model_config.id2label)
        known_class = model_class(settings, model_config)
        is_plain = config.step or config.metrics or config.hooks or self._is_classifier
        # A mixture of experts needs the mask to leave padding out of its balancing loss.
        is_plain = is_plain or getattr(model_config, "output_router_logits", False)
        self._has_mask = bool(is_plain or not known_class)
        self._trims_logits = not self._has_mask and (
            "logits_to_keep" in inspect.signature(known_class.forward).parameters
        )

    def __call__(self, examples: Sequence[Any]) -> dict[str, Any]:
        if not (isinstance(examples[0], Mapping) and "input_ids" in examples[0]):
            raise TrainingError(
                "an example has no input_ids, which a pretrained model needs",
                "return tokenized examples, or set data.collate",
                "or save the rows, as dataset.to_json does, and name that file in data.train",
            )

        def padded(name: str, value: int) -> Tensor:
            rows = [torch.as_tensor(each[name]).long() for each in examples]
            return pad_sequence(rows, batch_first=True, padding_value=value)

        names = examples[0].keys()
        batch: dict[str, Any] = {"input_ids": padded("input_ids", self._padding)}
        lengths = torch.tensor([len(each["input_ids"]) for each in examples])
        positions = torch.arange(batch["input_ids"].shape[1])
        is_token = positions < lengths[:, None]
        if "position_ids" in names:  # A mask would join the examples of a pack again.
            as_last_example = positions - lengths[:, None]
            batch["position_ids"] = padded("position_ids", 0).where(is_token, as_last_example)
        elif "attention_mask" in names:
            batch["attention_mask"] = padded("attention_mask", 0)
        elif self._has_mask:
            batch["attention_mask"] = is_token.long()
        if "token_type_ids" in names:
            batch["token_type_ids"] = padded("token_type_ids", 0)

        if self._is_classifier:
            key = "label" if "label" in names else "labels"
            return batch | {"labels": self._class_indices([each.get(key) for each in examples])}
        labels = padded("labels" if "labels" in names else "input_ids", IGNORE_INDEX)
        if "labels" not in names and "attention_mask" in batch:
            labels = labels.masked_fill(batch["attention_mask"] == 0, IGNORE_INDEX)
        if self._trims_logits:
            first_trained = int((labels != IGNORE_INDEX).any(0).int().argmax())
            labels = labels[:, max(first_trained - 1, 0) :].contiguous()
            batch["logits_to_keep"] = labels.shape[1]
        return batch | {"labels": labels}

    def _class_indices(self, labels: list[Any]) -> Tensor:
        for label in labels:
            if label is None or isinstance(label, str) or not 0 <= label < self._classes:
                raise SettingError(
                    ("model", "labels"),
                    f"the model has {self._classes} labels, and an example's label is {label}",
                    "list all names in the order of their indexes, and give each example an index",
                )
        return torch.tensor(list(map(int, labels)))
