"""Finds the layers that FSDP2 gathers one at a time, and refuses a model that it cannot shard."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

from dlctl import torch_compat
from dlctl.errors import SettingError
from dlctl.model.activations.layer_selection import default_units, is_container, matching_units
from dlctl.spec.run.config import RunConfig

LAYERS_KEY = ("sharding", "layers")


def weight_changed_error(what: str) -> SettingError:
    problem = f"the forward pass changes {what}, and a shard would lose that change"
    hint = "compute a changed copy and use that, or change the weight in place in a hook"
    return SettingError(("sharding", "over"), problem, hint)


def layers_to_shard(model: nn.Module, config: RunConfig) -> dict[nn.Module, str]:
    """Return the layers with their names, each before any layer that contains it.

    The weights outside them are sharded too, but are gathered for the whole of each pass.
    """
    patterns, names = config.sharding.layers, {layer: n for n, layer in model.named_modules()}
    if patterns == "auto":
        units = default_units(model)
    else:
        units = [u for each in patterns for u in matching_units(model, each, LAYERS_KEY)]
    uses = _count_uses(model)
    repeats = Counter(layer for _, layer in model.named_modules(remove_duplicate=False))
    chosen = set()
    for name, layer in (each for unit in units for each in unit.layers()):
        local_uses = _count_uses(layer)
        tied = (k for k, p in layer.named_parameters() if uses[p] > local_uses[p] * repeats[layer])
        if (key := next(tied, None)) and patterns != "auto":
            problem = f"{name} cannot be sharded alone, as its {key} is tied to another layer's"
            raise SettingError(LAYERS_KEY, problem, "leave it out, or name a layer that holds both")
        if local_uses and not key and layer is not model and not is_container(layer):
            chosen.add(layer)
    if not chosen and patterns != "auto":
        raise SettingError(
            LAYERS_KEY, "matches no layer that has weights", "name the model's blocks"
        )
    return {layer: names[layer] for layer in reversed(names) if layer in chosen}


def whole_parameters(model: nn.Module, config: RunConfig) -> list[nn.Parameter]:
    """Return the few small parameters that every worker holds whole.

    A scalar has no rows to split. Under mixed precision, layers are gathered in half precision,
    which the kernels of torch's normalization layers refuse beside float32 inputs or statistics.
    """
    keeps_norms = config.training.precision != "fp32"
    whole = {
        parameter: None
        for layer in model.modules()
        for parameter in layer.parameters(recurse=False)
        if not parameter.ndim or (keeps_norms and isinstance(layer, torch_compat.NORM_LAYERS))
    }
    return list(whole)


def check_can_be_sharded(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        for problem, hint in _obstacles(layer):
            raise SettingError(("sharding", "over"), f"{name or 'the model'} {problem}", hint)


def check_one_dtype(name: str, parameters: dict[str, nn.Parameter]) -> None:
    """Refuse trainable weights of several dtypes in one layer, as FSDP2 reduces them together."""
    examples = {each.dtype: key for key, each in parameters.items() if each.requires_grad}
    if len(examples) > 1:
        found = " and ".join(f"{key} is {dtype}" for dtype, key in examples.items())
        raise SettingError(
            LAYERS_KEY,
            f"{name} trains weights of several dtypes: {found.replace('torch.', '')}",
            "build it in one dtype and set training.precision, or name those layers separately",
        )


def _obstacles(layer: nn.Module) -> Iterator[tuple[str, str]]:
    """Yield each reason why a layer cannot be sharded, with its remedy."""
    own = list(layer.parameters(recurse=False))
    if any(map(nn.parameter.is_lazy, [*own, *layer.buffers(recurse=False)])):
        yield "is lazy, so it has no weights to shard yet", "give it its input size"
    if own and isinstance(layer, torch.jit.ScriptModule):
        yield "is TorchScript, which cannot be sharded", "do not script it"
    if any(each.layout != torch.strided for each in own):
        yield "has sparse weights, which cannot be sharded", "make them dense"
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        if layer.sparse and layer.weight.requires_grad:
            yield "has sparse gradients, which cannot be sharded", "build it with sparse=False"
        if layer.max_norm is not None:
            yield "changes its weight as it runs, which a shard would lose", "remove its max_norm"


def _count_uses(module: nn.Module) -> Counter[nn.Parameter]:
    """Count the names that each parameter has within a module."""
    return Counter(each for _, each in module.named_parameters(remove_duplicate=False))
