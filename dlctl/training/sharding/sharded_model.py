"""Applies torch's FSDP2 to the user's model."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dlctl import torch_compat
from dlctl.errors import SettingError
from dlctl.model.batches import map_tensors, tensors_in
from dlctl.model.rows import is_sharded, shard_rows
from dlctl.model.step_function import AUTOCAST_DTYPES
from dlctl.spec.run.config import RunConfig
from dlctl.training.sharding.dtensor_guards import before_gathering, guard_dtensors
from dlctl.training.sharding.groups import ShardGroups
from dlctl.training.sharding.layers import (
    LAYERS_KEY,
    check_can_be_sharded,
    check_one_dtype,
    layers_to_shard,
    whole_parameters,
)

_DTYPE_MISMATCH = re.compile("same dtype|should be the same|expected scalar type")
_RUNS_MODEL, _GATHERS = "the sharded model", "full_tensor()"


def weight_used_outside_error() -> SettingError:
    return SettingError(
        LAYERS_KEY,
        "the step uses a layer's weight while that layer is not running",
        "name only layers whose weights are used by calling them, like the blocks",
        "for a penalty on all weights, use the optimizer's weight_decay",
    )


class ShardedModel:
    """The user's model after FSDP2 has sharded it in place. Creating one is not a collective.

    The model arrives whole in RAM, and goes to the device one layer at a time. It keeps its class
    and the names of its weights, which become DTensors.
    """

    def __init__(
        self, model: nn.Module, config: RunConfig, groups: ShardGroups, device: torch.device
    ) -> None:
        check_can_be_sharded(model)
        guard_dtensors()
        self.model, self.groups, self.device = model, groups, device
        self.layers = layers_to_shard(model, config)
        self.whole = whole_parameters(model, config)
        self.layers_run: list[str] = []
        """The names of the layers that the last `run` called, in order."""
        self.largest_layer_bytes = 0
        """The size of this worker's shard of the weights that are gathered at once, at most."""
        self._offloads = config.sharding.offload
        # Autocast alone would keep a half-precision copy of every weight until the backward pass.
        self._gathered_dtype = AUTOCAST_DTYPES.get(config.training.precision)
        self._direct_call = contextlib.ExitStack()
        self._root: Any = _Root(model)
        self._is_running = False
        self._hook_point: str | None = None

        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()  # FSDP2 takes no other layout.
        for layer in model.modules():
            if isinstance(layer, nn.RNNBase):
                # On a GPU this would move the gathered weights where no all-gather reaches them.
                vars(layer)["flatten_parameters"] = lambda: None
        for parameter in self.whole:
            parameter.data = parameter.data.to(device)
        with _without_parameters(model, set(self.whole)):
            for layer, name in self.layers.items():
                layer.register_forward_hook(self._after_layer)
                self._shard(layer, name, config, reshard_after_forward=True)
            # The backward pass needs the outermost weights first, so they stay gathered.
            self._shard(self._root, "the model", config, reshard_after_forward=False)
        model.register_forward_pre_hook(self._before_direct_call, prepend=True)
        model.register_forward_hook(self._after_direct_call, always_call=True)
        self.parameters = dict(model.named_parameters())
        """The sharded parameters. While a layer runs, the model holds gathered ones in their place.
        """

    @property
    def fsdp_modules(self) -> list[Any]:
        return [*self.layers, self._root]

    def run(self, function: Callable[[], Tensor | None]) -> None:
        """Call a function that uses the model and returns any loss. This is a collective."""
        self._is_running, self.layers_run = True, []
        try:
            with self.explaining_errors():
                self._root(function)
        finally:
            self._is_running = False
        if not torch.is_grad_enabled():
            self._root.reshard()

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Hold this around a pass. It gives a remedy for the errors that only sharding causes."""
        try:
            yield
        except BaseException as error:
            for module in self.fsdp_modules:  # The memory trace goes on to try other batches.
                module.reshard()
            text = str(error) if isinstance(error, RuntimeError) else ""
            if "and DTensor" in text:
                raise weight_used_outside_error() from error
            if self._gathered_dtype and _DTYPE_MISMATCH.search(text):
                raise SettingError(
                    ("training", "precision"),
                    f"sharded weights are gathered in half precision, and the step fails: {text}",
                    "where the model turns autocast off, use weight.float(); or train in fp32",
                ) from error
            raise

    def set_replicas_sync(self, syncs: bool) -> None:
        """Say whether the next backward pass all-reduces between replicas, or only accumulates."""
        self._root.set_requires_all_reduce(syncs)

    def empty_shard(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Return an unfilled DTensor that is laid out as a weight of this shape would be."""
        like: Any = next(filter(is_sharded, self.parameters.values()))
        rows = shard_rows(shape[0], self.groups.shard, len(self.groups.ranks))
        local = torch.empty(len(rows), *shape[1:], dtype=dtype, device=like.device)
        return torch_compat.dtensor_like(like, local, shape)

    def _shard(self, module: nn.Module, name: str, config: RunConfig, **options: Any) -> None:
        from torch.distributed import fsdp  # Runs without sharding need not wait for this import.

        own = module.model if isinstance(module, _Root) else module
        parameters = {key: each for key, each in own.named_parameters() if not is_sharded(each)}
        check_one_dtype(name, parameters)
        size = sum(each.nbytes for each in parameters.values()) // len(self.groups.ranks)
        self.largest_layer_bytes = max(self.largest_layer_bytes, size)
        del parameters  # Each whole weight is freed as soon as it has been sharded.
        gathered_dtype = self._gathered_dtype
        reduce_dtype = torch.float32 if gathered_dtype else None
        if config.strategy.compression == "bf16" and not config.strategy.traits.syncs_in_rounds:
            reduce_dtype = torch.bfloat16
        if self._offloads:
            options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=self.device.type == "cuda")
        precision = fsdp.MixedPrecisionPolicy(
            gathered_dtype, reduce_dtype, cast_forward_inputs=False
        )
        sharded: Any = fsdp.fully_shard(
            module, mesh=self.groups.mesh, mp_policy=precision, **options
        )
        # In some releases gloo, when asked for a mean, returns the sum and raises no error.
        sharded.set_force_sum_reduction_for_comms(self.device.type == "cpu")

    @torch.compiler.disable
    def _after_layer(self, layer: nn.Module, args: Any, outputs: Any) -> Any:
        if self._is_running:
            self.layers_run.append(self.layers[layer])
        # Changing a view in place would drop the hook that gathers the layer for the backward pass.
        if not any(map(_is_differentiable_view, tensors_in(outputs))):
            return None
        return map_tensors(outputs, lambda t: t.clone() if _is_differentiable_view(t) else t)

    # The rest lets a hook call the model itself, outside a step.

    @contextlib.contextmanager
    def running_hooks(self, point: str) -> Iterator[None]:
        """Hold this around the hooks. It raises if only some workers use whole weights there."""
        self._hook_point = point
        try:
            with before_gathering(self.groups.mesh, lambda: self._check_workers_agree(_GATHERS)):
                yield
            self._check_workers_agree(None)
        finally:
            self._hook_point = None

    def _check_workers_agree(self, call: str | None) -> None:
        """Without this check, a worker that starts a collective alone would wait for ever."""
        calls, workers = (_RUNS_MODEL, _GATHERS), len(self.groups.ranks)
        counts = torch.tensor([int(call == each) for each in calls])
        dist.all_reduce(counts, group=self.groups.within_replica)
        for called, count in zip(calls, counts.tolist(), strict=True):
            if 0 < count < workers:
                raise SettingError(
                    ("hooks",),
                    f"{self._hook_point} calls {called} on {count} of {workers} workers",
                    "each worker holds a part of the weights, so call it equally often on all",
                    "check `context.rank` afterwards, only to print or write",
                )

    @torch.compiler.disable
    def _before_direct_call(self, model: nn.Module, args: Any) -> None:
        if not self._is_running:
            if self._hook_point:
                self._check_workers_agree(_RUNS_MODEL)
            self._root.unshard()
            self._direct_call.callback(self._root.reshard)
            if dtype := self._gathered_dtype:
                self._direct_call.enter_context(torch.autocast(self.device.type, dtype))

    @torch.compiler.disable
    def _after_direct_call(self, model: nn.Module, args: Any, outputs: Any) -> None:
        self._direct_call.close()


class _Root(nn.Module):
    """The outermost FSDP2 module, whose forward pass is the whole step function.

    A custom step may call any method of the model, or use its outermost weights directly.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Tensor | None]) -> Tensor | None:
        return function()


@contextlib.contextmanager
def _without_parameters(model: nn.Module, hidden: Collection[nn.Parameter]) -> Iterator[None]:
    """Hide parameters from FSDP2. Its own `ignored_params` is missing from older releases."""
    places = [
        (layer, name, parameter)
        for layer in model.modules()
        for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False)
        if parameter in hidden
    ]
    for layer, name, _ in places:
        layer.register_parameter(name, None)
    yield
    for layer, name, parameter in places:
        layer.register_parameter(name, parameter)


def _is_differentiable_view(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch_compat.view_base(tensor) is not tensor
