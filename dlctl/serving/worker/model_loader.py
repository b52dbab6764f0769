"""Loads weights into a model, or explains why they do not fit."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from dlctl.errors import SpecError
from dlctl.model.tensors import state_mismatches
from dlctl.training.checkpoints.state_dict import restore_model
from dlctl.training.checkpoints.storage import read_part
from dlctl.training.checkpoints.weights import model_weights, unsavable_keys

_MAX_LISTED_MISMATCHES = 8


def load_weights(model: nn.Module, files: Mapping[str, str], source: str) -> None:
    """Load a model file or a checkpoint's shards, and check that the weights are finite.

    `files` maps each file's name to its path. `source` names the weights in messages.
    """
    paths = {name: path for name, path in files.items() if name.endswith(".safetensors")}
    try:
        if shards := [read_part(Path(paths[name])) for name in paths if name.startswith("shard-")]:
            restore_model(model, shards, source.removeprefix("checkpoint "))
        else:
            _load_model_file(model, next(iter(paths.values())), source)
    except SafetensorError as error:
        raise SpecError(f"{source} is damaged: {error}", "restore it from a copy") from None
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
