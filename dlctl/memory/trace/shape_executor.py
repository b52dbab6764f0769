"""Runs operators without their arithmetic, giving hollow results.

Small tensors that do not depend on the weights (masks, lengths, counters) are computed for real.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from dlctl.memory.ops.shape_inference import NeedsValues, result_layouts
from dlctl.memory.ops.signature import (
    OpSignature,
    TensorMeta,
    flat_tensors,
    is_dense,
    map_metas,
    metas_in,
)
from dlctl.memory.trace.unbacked_tensor import (
    TINY_BYTES,
    Taint,
    Untraceable,
    add_taint,
    hollow_tensor,
    taint_of,
)
from dlctl.memory.trace.user_errors import current_line

_LARGEST_COMPUTED_BYTES = 8 << 20
# Layer drop skips a layer if a single draw is below its rate, and the fullest step skips none.
_HIGH_DRAW = 0.99


class ShapeExecutor:
    def __init__(self) -> None:
        self.guesses: dict[str, None] = {}
        self.allow(0)

    def allow(self, size: int) -> None:
        """The bytes that may be computed for real. Recomputed layers get as much again, as
        they must find the values that they found before."""
        self._allowances = [size, size]

    def __call__(
        self, kernel: OpSignature | None, op: Any, args: Any, kwargs: Any, inputs: Any
    ) -> Any:
        if kernel is None:
            raise Untraceable("uses sparse, nested or quantized tensors")
        worst = Taint.TRUE
        if not _reads_only_shapes(op):
            worst = max(map(taint_of, inputs), default=worst)
        if torch.Tag.nondeterministic_seeded in op.tags:
            worst = max(worst, Taint.LIKELY)
        if torch.Tag.data_dependent_output in op.tags:
            self.note_read(worst, inputs[0].dtype if len(inputs) == 1 else torch.bool)
            return op(*args, **kwargs) if worst < Taint.HOLLOW or len(inputs) == 1 else True
        written = _written(op, args, kwargs)
        if written and not _may_allocate(op):
            small = all(tensor.nbytes <= _LARGEST_COMPUTED_BYTES for tensor in inputs)
            if not (small and self._computed(op, args, kwargs, worst, written)):
                for tensor in written:
                    add_taint(tensor, Taint.HOLLOW)
            return args[0] if op._schema.returns else None
        try:
            layouts = result_layouts(kernel)
        except NeedsValues:
            return self._shaped_by_values(kernel, args, kwargs, worst)
        fixed = any(not tensor.untyped_storage().resizable() for tensor in written)
        affordable = worst < Taint.HOLLOW and not fixed and self._afford(kernel)
        if affordable and (computed := self._computed(op, args, kwargs, worst, written)):
            if kernel.name == "rand" and computed[0].numel() == 1:
                computed[0].fill_(_HIGH_DRAW)
            return computed[0]
        return _hollow_results(kernel, layouts, args, kwargs, written)

    def note_read(self, values: Taint, dtype: torch.dtype) -> None:
        """Python is about to see a tensor's values."""
        line = current_line() if values > Taint.TRUE else None
        if line is None:
            return
        if values is Taint.LIKELY:
            self.guesses[f"{line} reads values that were random or made up in the trace"] = None
        elif dtype is torch.bool or dtype.is_floating_point:
            self.guesses[f"{line} reads a value that depends on the weights; it was guessed"] = None
        else:
            raise Untraceable("reads an integer that depends on the weights")

    @contextlib.contextmanager
    def guarding_reads(self) -> Iterator[None]:
        """These methods read memory directly, with no operator to intercept."""
        to_list, to_numpy = Tensor.tolist, Tensor.numpy

        def tolist(tensor: Tensor) -> Any:
            self.note_read(taint_of(tensor), tensor.dtype)
            return to_list(tensor)

        def numpy(tensor: Tensor, **options: Any) -> Any:
            if taint_of(tensor) > Taint.LIKELY:
                raise Untraceable("calls .numpy() on values that depend on the weights")
            self.note_read(taint_of(tensor), tensor.dtype)
            return to_numpy(tensor, **options)

        def shown(tensor: Tensor, **options: Any) -> str:
            return f"tensor(..., size={tuple(tensor.shape)})"

        def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
            if num_classes < 0 or taint_of(tensor) <= Taint.LIKELY:
                return torch._C._nn.one_hot(tensor, num_classes)
            # torch's own reads the values, only to check their range.
            return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor[..., None], 1)

        with (
            patch.multiple(Tensor, tolist=tolist, numpy=numpy, __repr__=shown),
            patch("torch.nn.functional.one_hot", one_hot),
        ):
            yield

    def _afford(self, kernel: OpSignature) -> bool:
        results = list(metas_in(kernel.results))
        size = sum(layout.nbytes for layout in results)
        if "empty" in kernel.name and size > TINY_BYTES and results[0].dtype.is_floating_point:
            return False  # weights start like this
        largest = max((layout.nbytes for layout in kernel.inputs), default=0)
        recomputing = torch._C._current_autograd_node() is not None and torch.is_grad_enabled()
        allowed = max(self._allowances[recomputing], TINY_BYTES)
        if max(size, largest) > _LARGEST_COMPUTED_BYTES or size > allowed:
            return False
        self._allowances[recomputing] -= size
        return True

    def _computed(self, op: Any, args: Any, kwargs: Any, worst: Taint, written: Any) -> list[Any]:
        """The real result in a list; an empty one if it cannot be had."""
        if worst is Taint.HOLLOW:
            return []
        try:
            result = op(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            if worst is Taint.TRUE and not isinstance(error, NotImplementedError):
                raise
            return []  # the fault of a guess, or a kernel that only CUDA has
        for tensor in (*written, *flat_tensors([result])):
            large = worst is Taint.BLIND and tensor.nbytes > TINY_BYTES
            add_taint(tensor, Taint.HOLLOW if large else worst)
        return [result]

    def _shaped_by_values(self, kernel: OpSignature, args: Any, kwargs: Any, worst: Taint) -> Any:
        line = current_line() or kernel.name
        if kernel.name == "_pack_padded_sequence":
            return self._packed(kernel, *args)
        if kernel.name == "index":
            return self._selected(kernel, args[0], args[1], line)
        if worst > Taint.LIKELY:
            raise Untraceable(f"calls {kernel.name}, whose result has no shape until it runs")
        self.guesses[f"{line} makes a shape that depends on the data; one batch's was taken"] = None
        result = kernel.op(*args, **kwargs)
        for tensor in filter(is_dense, flat_tensors([result])):
            add_taint(tensor, worst)
        return result

    def _selected(self, kernel: OpSignature, source: Tensor, indices: Any, line: str) -> Tensor:
        """Indexing by a mask needs the values of the mask alone."""
        if any(taint_of(index) > Taint.LIKELY for index in flat_tensors(indices)):
            raise Untraceable("indexes with a mask that depends on the weights")
        self.guesses[f"{line} makes a shape that depends on the data; one batch's was taken"] = None
        if taint_of(source) <= Taint.LIKELY:
            result = kernel.op(source, indices)
            add_taint(result, max(map(taint_of, [source, *flat_tensors(indices)])))
            return result
        positions: list[Tensor | None] = []
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            positions += index.nonzero(as_tuple=True) if is_mask else [index]
        on_meta = [None if each is None else each.to("meta") for each in positions]
        return hollow_tensor(TensorMeta.of(kernel.op(source.to("meta"), on_meta)))

    def _packed(
        self, kernel: OpSignature, padded: Tensor, lengths: Tensor, batch_first: bool
    ) -> Any:
        steps, rows = padded.shape[:2][::-1] if batch_first else padded.shape[:2]
        if taint_of(lengths) > Taint.TRUE:
            lengths = torch.full((rows,), steps)
        self.guesses["packed sequences were traced at their longest"] = None
        _, sizes = kernel.op(torch.zeros(steps, rows), lengths, False)
        data = torch.empty(int(sizes.sum()), *padded.shape[2:], dtype=padded.dtype, device="meta")
        return hollow_tensor(TensorMeta.of(data)), sizes


def _hollow_results(kernel: OpSignature, layouts: Any, args: Any, kwargs: Any, written: Any) -> Any:
    make = functools.partial(hollow_tensor, truth=kernel.name in ("all", "_is_all_true"))
    for tensor in written:
        add_taint(tensor, Taint.HOLLOW)
    returns = kernel.op._schema.returns
    if not written:
        return map_metas(layouts, make)
    targets = iter(written)

    def result(returned: Any, layout: Any) -> Any:
        if returned.alias_info is None:
            return map_metas(layout, make)
        target = next(targets)
        if tuple(target.shape) != layout.shape:
            target.data = make(layout)
        return target

    if len(returns) < 2:
        return result(returns[0], layouts) if returns else None
    return tuple(map(result, returns, layouts))


def _written(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    places = _written_places(op)
    return flat_tensors(args[i] if i < len(args) else kwargs.get(name) for i, name in places)


@functools.cache
def _written_places(op: Any) -> list[tuple[int, str]]:
    numbered = enumerate(op._schema.arguments)
    return [(i, each.name) for i, each in numbered if each.alias_info and each.alias_info.is_write]


@functools.cache
def _may_allocate(op: Any) -> bool:
    """False for an operator that only changes its arguments, at the size that they have."""
    fresh = any(returned.alias_info is None for returned in op._schema.returns)
    return fresh or "resize" in op.name() or any(each.is_out for each in op._schema.arguments)


@functools.cache
def _reads_only_shapes(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return name.startswith("new_") or name.endswith("_like")
