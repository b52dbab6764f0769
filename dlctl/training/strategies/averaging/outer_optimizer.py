"""The weights that all workers share between rounds, and the outer step that updates them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from dlctl.distributed.collectives import all_gather_json, broadcast_tensors
from dlctl.errors import TrainingError
from dlctl.model.rows import SavedRows, copy_saved, local_part
from dlctl.model.step_stats import NOT_FINITE_HINT
from dlctl.model.tensors import ModelTensors
from dlctl.spec.run.strategy import StrategySettings
from dlctl.training.strategies.averaging.reduce import HierarchicalReducer, can_be_averaged


class GlobalParams:
    """A copy of the model's trainable parameters and buffers from the start of the round.

    Workers average their deltas from this copy (DiLoCo's pseudo-gradients, negated) and not their
    weights, so bf16 compression rounds only small numbers. Frozen parameters are not copied, and
    tensors that no worker changed are not sent. Under sharding, each worker averages its own rows.
    """

    def __init__(
        self, tensors: ModelTensors, settings: StrategySettings, reducer: HierarchicalReducer
    ) -> None:
        self.values = tensors.buffer_copies()
        self.momentum: dict[str, Tensor] = {}
        """The outer optimizer's velocity for each parameter."""
        self._tensors, self._settings, self._reducer = tensors, settings, reducer

    def track_trainable(self, also: Collection[str] = ()) -> None:
        """Copy each trainable parameter that has no copy. A hook may unfreeze one at any step.

        `also` names those that are trainable on other workers, or were so earlier.
        """
        for name, parameter in self._tensors.parameters.items():
            if (parameter.requires_grad or name in also) and name not in self.values:
                self.values[name] = parameter.detach().clone()

    def changed(self) -> list[bool]:
        """Return, for each of the model's tensors, whether this worker may have changed it."""
        changed_buffers = self._tensors.changed_buffers(self.values).keys()
        parameters = [name in self.values for name in self._tensors.parameters]
        return parameters + [name in changed_buffers for name in self._tensors.buffers()]

    def reshaped(self) -> list[bool]:
        """Return, for each of the model's buffers, whether this worker has changed its shape."""
        buffers = self._tensors.buffers().items()
        return [buffer.shape != self.values[name].shape for name, buffer in buffers]

    def check_model_is_finite(self, names: Collection[str] | None = None) -> None:
        """Fail if this round has put a NaN or an infinity into the model, before it spreads."""
        local = self._local_tensors()
        for name in self.values if names is None else names:
            before = local_part(self.values[name])
            # A sum is the quickest check. But a mask may have held infinities from the start.
            is_suspect = can_be_averaged(before) and not local[name].sum().isfinite()
            if (
                is_suspect
                and before.shape == local[name].shape
                and (before.isfinite() & ~local[name].isfinite()).any()
            ):
                raise TrainingError(f"its steps left {name} not finite", NOT_FINITE_HINT)

    @torch.no_grad()
    def average_deltas(
        self, changed: Sequence[bool], reshaped: Sequence[bool], shares: Sequence[float], rank: int
    ) -> dict[str, Tensor]:
        """Return the weighted mean of the workers' deltas. This is a collective.

        `changed` and `reshaped` mark what any worker changed, and `shares` has each rank's weight
        in the mean. Integer tensors, such as counters, are taken from the worker that trained most.
        """
        busiest = shares.index(max(shares))
        buffer_shares = self._match_shapes(reshaped, busiest, shares, rank)
        local = {
            name: tensor
            for (name, tensor), flag in zip(self._local_tensors().items(), changed, strict=True)
            if flag
        }

        def write_local_term(name: str, term: Tensor) -> None:
            share = buffer_shares.get(name, shares[rank])
            if name in self.values and share:
                baseline = self._baseline(name, local[name]).to(term.device)
                term.copy_(local[name]).sub_(baseline).mul_(share)
            else:
                term.zero_()

        floats = {name: tensor for name, tensor in local.items() if can_be_averaged(tensor)}
        compressed = self._settings.compression == "bf16" and len(self._reducer.ranks) > 1
        deltas = dict(self._reducer.sum_many(floats, write_local_term, compressed))
        counters = {name: tensor for name, tensor in local.items() if name not in floats}
        broadcast_tensors(busiest, counters.values())
        return deltas

    @torch.no_grad()
    def outer_step(self, deltas: dict[str, Tensor]) -> None:
        """Set the model to the shared weights plus the deltas, with any Nesterov momentum."""
        tensors = self._tensors.all()
        for name, delta in deltas.items():
            local = local_part(tensors[name])
            delta = delta.to(local.device)  # Offloaded weights are in RAM.
            if name not in self.values:  # The parameter is trainable on other workers only.
                self.values[name] = tensors[name].detach().clone()
            local.copy_(self._with_momentum(name, delta).add_(self._baseline(name, local)))

    @torch.no_grad()
    def delta(self, name: str, tensor: Tensor) -> Tensor:
        """Return how far one of the model's tensors is from its shared value, in fp32 or wider."""
        local, shared = local_part(tensor), local_part(self.values[name])
        dtype = torch.promote_types(shared.dtype, torch.float32)
        if local.shape != shared.shape:  # Such a buffer waits for the next merge.
            return torch.zeros_like(shared, dtype=dtype)
        return local.to(dtype) - self._baseline(name, local)

    @torch.no_grad()
    def streaming_outer_step(self, name: str, tensor: Tensor, mean: Tensor, sent: Tensor) -> None:
        """Step a shared value by the mean delta. In the model, that step replaces what was `sent`.

        The model thus keeps the steps that it has taken since, and also whatever compression
        rounded away. Both go out with its next delta, which makes this error feedback.
        """
        local, shared = local_part(tensor), local_part(self.values[name])
        update = self._with_momentum(name, mean)
        shared.copy_(update + self._baseline(name, shared))
        if local.shape == shared.shape:
            local.add_(update.sub_(sent))

    @torch.no_grad()
    def copy_to_model(self) -> None:
        """Give the model's parameters their shared values."""
        for name in self.values.keys() & self._tensors.parameters.keys():
            local_part(self._tensors.parameters[name]).copy_(local_part(self.values[name]))

    @torch.no_grad()
    def copy_from_model(self) -> None:
        """Make the model's present values the start of the next round."""
        local = self._tensors.all()
        for name, value in self.values.items():
            if value.shape == local[name].shape:
                value.copy_(local[name])
            else:
                self.values[name] = local[name].detach().clone()

    def load_momentum(self, saved: Mapping[str, Tensor | SavedRows]) -> None:
        for name, velocity in saved.items():
            empty = torch.empty_like(self._tensors.parameters[name], dtype=velocity.dtype)
            self.momentum[name] = copy_saved(empty, velocity)

    def _match_shapes(
        self, reshaped: Sequence[bool], source: int, shares: Sequence[float], rank: int
    ) -> dict[str, float]:
        """Give the `reshaped` buffers the shapes that they have on `source`. This is a collective.

        Return this worker's share of each one's mean, which is over the workers that had its shape.
        """
        buffers = dict(itertools.compress(self._tensors.buffers().items(), reshaped))
        if not buffers:
            return {}
        shapes = all_gather_json({name: buffer.shape for name, buffer in buffers.items()})
        own_shares: dict[str, float] = {}
        for name, shape in shapes[source].items():
            alike = [each for each in self._reducer.ranks if shapes[each][name] == shape]
            if rank in alike:
                own_shares[name] = shares[rank] / (sum(shares[each] for each in alike) or 1)
            else:
                own_shares[name] = 0
                self._tensors.load({name: buffers[name].new_zeros(shape)})
        return own_shares

    def _with_momentum(self, name: str, delta: Tensor) -> Tensor:
        """Turn a mean delta into the outer optimizer's update, in place."""
        outer, parameters = self._settings.outer, self._tensors.parameters
        if not outer or name not in parameters:
            return delta
        if name not in self.momentum:
            self.momentum[name] = torch.zeros_like(parameters[name], dtype=delta.dtype)
        velocity = local_part(self.momentum[name]).mul_(outer.momentum).add_(delta)
        return delta.add_(velocity, alpha=outer.momentum).mul_(outer.lr)

    def _local_tensors(self) -> dict[str, Tensor]:
        return {name: local_part(each) for name, each in self._tensors.all().items()}

    def _baseline(self, name: str, current: Tensor) -> Tensor:
        """Return the value that a tensor's delta is measured from.

        The buffers of a quantization observer start out empty or infinite. Those count as zero.
        """
        before = local_part(self.values[name])
        if name in self._tensors.parameters:
            return before
        if before.shape != current.shape:
            return torch.zeros_like(current)
        return before.nan_to_num(0, 0, 0)
