"""Puts weights into a model, or says why they are unfit."""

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

_MOST_NAMED = 8


def load_weights(model: nn.Module, files: Mapping[str, str], origin: str) -> None:
    """`files` are the paths of one file of weights, or of a checkpoint's shards, by name."""
    paths = {name: path for name, path in files.items() if name.endswith(".safetensors")}
    try:
        if shards := [read_part(Path(paths[name])) for name in paths if name.startswith("shard-")]:
            restore_model(model, shards, origin.removeprefix("checkpoint "))
        else:
            _load_whole(model, next(iter(paths.values())), origin)
    except SafetensorError as error:
        raise SpecError(f"{origin} is damaged: {error}", "restore it from a copy") from None
    parameters = dict(model.named_parameters())
    for name, tensor in model_weights(model).items():
        # A buffer may be a mask of infinities.
        if tensor.isnan().any() or (name in parameters and tensor.isinf().any()):
            raise SpecError(
                f"in {origin}, {name} is not finite", "take weights from an earlier step"
            )


def _load_whole(model: nn.Module, path: str, origin: str) -> None:
    # torch.compile's wrapper puts this into the names, and either side may have one.
    names = {name.replace("_orig_mod.", ""): name for name in model.state_dict()}
    given = {names.get(k.replace("_orig_mod.", ""), k): each for k, each in load_file(path).items()}
    try:
        missing, unexpected = model.load_state_dict(given, strict=False)
        fits = not unexpected and set(missing) <= set(unsavable_keys(model))
    except RuntimeError:
        fits = False
    if not fits:
        own = model.state_dict(keep_vars=True)
        wrong = state_mismatches(
            {k: own[k] for k in own.keys() - set(unsavable_keys(model))}, given
        )
        problem = f"{origin} does not fit the model"
        raise SpecError(problem, *sorted(wrong)[:_MOST_NAMED], "take weights of this very model")
