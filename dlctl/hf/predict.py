"""The functions with which a pretrained run's model is served, and its serving memory traced."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from dlctl.hf.loading import DEFAULT_MAX_LENGTH, load_config, load_tokenizer, longest_input
from dlctl.spec.run.config import RunConfig


class TextClassifier:
    """Classifies raw texts. It is a served classifier's `predict`, unless the run names its own."""

    def __init__(self, config: RunConfig, device: torch.device) -> None:
        assert config.pretrained
        self._tokenizer, self._device = load_tokenizer(config.pretrained), device
        longest = longest_input(load_config(config.pretrained), self._tokenizer)
        usual_length = min(longest or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)
        self._max_length = config.data.max_length or usual_length

    def __call__(self, model: Any, texts: list[str]) -> dict[str, Any]:
        """Return each text's label, and its probability of each label, in `model.labels` order."""
        inputs = self._tokenizer(
            # A text needs at least one token, and some tokenizers add none of their own.
            [text.replace("\r\n", "\n").strip() or " " for text in texts],
            padding=True,
            padding_side="right",
            truncation=True,
            max_length=self._max_length,
            return_token_type_ids=False,
            return_tensors="pt",
        )
        scores = model(**inputs.to(self._device)).logits.float().softmax(-1)
        labels = [model.config.id2label[index] for index in scores.argmax(-1).tolist()]
        return {"label": labels, "scores": scores}


def prefill(model: nn.Module, input_ids: Tensor) -> Any:
    """Read a batch of prompts into the KV cache, which is the most memory that generation takes."""
    takes_count = "logits_to_keep" in inspect.signature(model.forward).parameters
    return model(
        input_ids=input_ids, use_cache=True, **{"logits_to_keep": 1} if takes_count else {}
    )
