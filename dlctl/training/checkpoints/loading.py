"""Loads a run's weights into a new model, or explains why they do not fit."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from dlctl.errors import SpecError
from dlctl.model.engine import build_model
from dlctl.model.frozen_weights import check_rebuilt
from dlctl.model.rows import SavedRows
from dlctl.model.tensors import ModelTensors, state_mismatches
from dlctl.spec.run.config import RunConfig
from dlctl.training.checkpoints.parts import ModelShard
from dlctl.training.checkpoints.state_dict import merge_shards, restore_model
from dlctl.training.checkpoints.storage import read_part
from dlctl.training.checkpoints.weights import model_weights, unsavable_keys
from dlctl.training.model_building import build_as_saved

_MAX_LISTED_MISMATCHES = 8


def load_trained(config: RunConfig, files: Mapping[str, str], source: str) -> nn.Module:
    """Build a run's model with a model file or a checkpoint's shards, whose weights must be finite.

    `files` maps each file's name to its path. `source` names the weights in messages.
    """
    if config.pretrained:
        model = load_fine_tuned(config, files, source)
    else:
        with _explaining_damage(source):
            shard = _read_checkpoint(files)
        if shard is None:
            load_weights(model := build_model(config), files, source)
            return model
        name, rebuilt = source.removeprefix("checkpoint "), shard.get("rebuilt", {})
        model, built = build_as_saved(config, rebuilt)
        check_rebuilt(built, rebuilt, name)
        restore_model(model, [shard], name)
    _check_finite(model, source)
    return model


def load_weights(model: nn.Module, files: Mapping[str, str], source: str) -> None:
    """Load a model file into a model, and check that its weights are finite."""
    with _explaining_damage(source):
        _load_model_file(model, _model_file(files), source)
    _check_finite(model, source)


def load_fine_tuned(config: RunConfig, files: Mapping[str, str], source: str) -> nn.Module:
    """Build a pretrained run's model. Its weights are mapped from files, and take no RAM."""
    from transformers.initialization import no_init_weights

    from dlctl.hf.model import build_from_config, build_unfilled, load_saved

    assert config.pretrained
    if "config.json" in files:
        with tempfile.TemporaryDirectory() as folder:  # The files may be anywhere.
            for name, path in files.items():
                Path(folder, name).symlink_to(path)
            return load_saved(config.pretrained, Path(folder))
    base: dict[str, Tensor] = {}
    if config.lora:
        model, base = build_unfilled(config)
    else:
        with no_init_weights():
            model = build_from_config(config)
        cast(Any, model).tie_weights()
    with _explaining_damage(source):
        shard = _read_checkpoint(files)
        trained = dict(shard["model"]) if shard else load_file(_model_file(files))
    tensors = ModelTensors(model)
    trained = {name: each for name, each in trained.items() if name in tensors.all()}
    required = {
        n: t for n, t in tensors.all().items() if n in trained or not base or t.requires_grad
    }
    if mismatches := state_mismatches(required, trained):
        hint = "take weights that were trained with this model"
        raise SpecError(f"{source} does not fit the model: {mismatches[0]}", hint)
    for name, parameter in tensors.parameters.items():
        if isinstance(trained.get(name), Tensor):
            parameter.data = trained.pop(name).to(parameter.dtype)
        elif name in base:
            parameter.data = base[name].to(parameter.dtype)
    for rows in (each for name, each in trained.items() if isinstance(each, SavedRows)):
        rows.may_lack_rows = bool(base)
    tensors.load(trained)
    return model


def _model_file(files: Mapping[str, str]) -> str:
    return next(path for name, path in files.items() if name.endswith(".safetensors"))


def _read_checkpoint(files: Mapping[str, str]) -> ModelShard | None:
    shards = [read_part(Path(path)) for name, path in files.items() if name.startswith("shard-")]
    return merge_shards(shards) if shards else None


@contextlib.contextmanager
def _explaining_damage(source: str) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise SpecError(f"{source} is damaged: {error}", "restore it from a copy") from None


def _check_finite(model: nn.Module, source: str) -> None:
    parameters = dict(model.named_parameters())
    for name, tensor in model_weights(model).items():
        # Infinity is allowed in a buffer, which may be an attention mask.
        if tensor.isnan().any() or (name in parameters and tensor.isinf().any()):
            raise SpecError(
                f"in {source}, {name} is not finite", "take weights from an earlier step"
            )


def _load_model_file(model: nn.Module, path: str, source: str) -> None:
    # torch.compile adds `_orig_mod.` to the names, and either the model or the file may have it.
    names = {name.replace("_orig_mod.", ""): name for name in model.state_dict()}
    loaded = {
        names.get(k.replace("_orig_mod.", ""), k): each for k, each in load_file(path).items()
    }
    try:
        missing, unexpected = model.load_state_dict(loaded, strict=False)
        fits = not unexpected and set(missing) <= set(unsavable_keys(model))
    except RuntimeError:
        fits = False
    if not fits:
        expected = model.state_dict(keep_vars=True)
        mismatches = state_mismatches(
            {k: expected[k] for k in expected.keys() - set(unsavable_keys(model))}, loaded
        )
        problem = f"{source} does not fit the model"
        raise SpecError(
            problem,
            *sorted(mismatches)[:_MAX_LISTED_MISMATCHES],
            "take weights that were trained with this model",
        )
