"""Writes a trained model as a folder that transformers or peft loads with `from_pretrained`."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path
from typing import Any

from torch import nn

from dlctl.hf.hub import model_folder
from dlctl.hf.loading import load_config, load_tokenizer, quietly
from dlctl.spec.run.pretrained import PretrainedModel

_SHARD_SIZE = "5GB"  # One shard at a time is copied in RAM.


def has_adapter(model: Any) -> bool:
    return hasattr(model, "peft_config") and hasattr(model, "merge_and_unload")


def save_fine_tuned(model: Any, settings: PretrainedModel, folder: Path, *, merge: bool) -> None:
    """Save the model of a pretrained run with its tokenizer. This changes `model`."""
    published = load_config(settings).get_text_config()
    if hasattr(published, "use_cache"):
        model.config.get_text_config().use_cache = published.use_cache
    if has_adapter(model) and not merge:
        is_folder = (settings.revision or "").startswith("local-")
        for adapter in model.peft_config.values():
            adapter.base_model_name_or_path = settings.pretrained
            adapter.revision = None if is_folder else settings.revision
    with quietly():
        _save(model, folder, merge)
        load_tokenizer(settings).save_pretrained(folder)
    if (generation := model_folder(settings) / "generation_config.json").exists():
        shutil.copyfile(generation, folder / generation.name)


def save_factory_model(model: Any, folder: Path, *, merge: bool) -> bool:
    """Save a model that the user's own code built. Returns whether its tokenizer was found too."""
    from transformers import AutoTokenizer

    source = getattr(model, "name_or_path", "")
    with quietly():
        _save(model, folder, merge)
        with contextlib.suppress(OSError, ValueError):
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
                tokenizer.save_pretrained(folder)
                return True
    return False


def _save(model: Any, folder: Path, merge: bool) -> None:
    if has_adapter(model) and not merge:
        # By default peft asks the Hub whether the embeddings have been resized.
        trains_embeddings = any(
            each.requires_grad
            for name, each in model.named_parameters()
            if "embed" in name and "lora_" not in name and "modules_to_save" not in name
        )
        model.save_pretrained(folder, save_embedding_layers=trains_embeddings)
        (folder / "README.md").unlink(missing_ok=True)  # This model card is an empty form.
        return
    if has_adapter(model):
        _untie_adapted_embeddings(model)
        model = model.merge_and_unload()
    model.save_pretrained(folder, max_shard_size=_SHARD_SIZE)


def _untie_adapted_embeddings(model: Any) -> None:
    """Give a tied output layer its own weight, as merging an adapter would change both layers."""
    if not hasattr(model, "get_output_embeddings") or not model.get_output_embeddings():
        return
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    embeddings, output = (getattr(each, "base_layer", each) for each in layers)
    if output.weight is embeddings.weight and any(hasattr(each, "base_layer") for each in layers):
        output.weight = nn.Parameter(output.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = False
