"""This module runs operators for the shapes of their results, without doing their arithmetic."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from dlctl.memory.ops.shape_inference import NeedsValuesError, result_metas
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
    UntraceableError,
    add_taint,
    taint_of,
    unbacked_tensor,
)
from dlctl.memory.trace.user_errors import current_line

_LARGEST_COMPUTED_BYTES, _LARGEST_INDEX_BYTES = 8 << 20, 256 << 20
# Layer drop skips a layer if one random number is below its rate. The largest step skips none.
_HIGH_DRAW = 0.99


class ShapeExecutor:
    """This class runs each operator of a trace, and returns unbacked tensors as its results.

    Small tensors that do not depend on the weights (masks, lengths, counters) are really computed,
    so that the model's control flow still works. `guesses` describes each value that had to be
    guessed.
    """

    def __init__(self) -> None:
        self.guesses: dict[str, None] = {}
        self.may_guess = False
        """Set while code runs that only logs or loads data, as a script's does outside its model.

        Any value may then be read, and integers are computed whatever the budget.
        """
        self.set_compute_budget(0)

    def set_compute_budget(self, size: int) -> None:
        """Set how many bytes of results may really be computed from now on.

        Recomputed layers get a second, equal budget, as they must reproduce their values.
        """
        self._budgets = [size, size]

    def __call__(
        self, signature: OpSignature | None, op: Any, args: Any, kwargs: Any, inputs: Any
    ) -> Any:
        if signature is None:
            raise UntraceableError("uses sparse, nested or quantized tensors")
        taint = Taint.EXACT
        if not _reads_only_shapes(op):
            taint = max(map(taint_of, inputs), default=taint)
        if torch.Tag.nondeterministic_seeded in op.tags:
            taint = max(taint, Taint.SYNTHETIC)
        if torch.Tag.data_dependent_output in op.tags:
            self.note_read(taint, inputs[0].dtype if len(inputs) == 1 else torch.bool)
            return op(*args, **kwargs) if taint < Taint.UNBACKED or len(inputs) == 1 else True
        written = written_tensors(op, args, kwargs)
        if written and not _may_allocate(op):
            small = all(tensor.nbytes <= _LARGEST_COMPUTED_BYTES for tensor in inputs)
            if not (small and self._try_computing(op, args, kwargs, taint, written)):
                for tensor in written:
                    add_taint(tensor, Taint.UNBACKED)
            return args[0] if op._schema.returns else None
        try:
            metas = result_metas(signature)
        except NeedsValuesError:
            return self._run_data_dependent(signature, args, kwargs, taint)
        fixed = any(not tensor.untyped_storage().resizable() for tensor in written)
        affordable = taint < Taint.UNBACKED and not fixed and self._spend_budget(signature)
        if affordable and (computed := self._try_computing(op, args, kwargs, taint, written)):
            if signature.name == "rand" and computed[0].numel() == 1:
                computed[0].fill_(_HIGH_DRAW)
            return computed[0]
        return _unbacked_results(signature, metas, args, kwargs, written)

    def note_read(self, taint: Taint, dtype: torch.dtype) -> None:
        """Record that Python reads a tensor's values, or raise if they cannot be guessed."""
        line = current_line() if taint > Taint.EXACT else None
        if line is None:
            return
        if taint is Taint.SYNTHETIC:
            self.guesses[f"{line} reads values that were random or made up in the trace"] = None
        elif dtype is torch.bool or dtype.is_floating_point or self.may_guess:
            self.guesses[f"{line} reads a value that depends on the weights; it was guessed"] = None
        else:
            raise UntraceableError("reads an integer that depends on the weights")

    @contextlib.contextmanager
    def guarding_reads(self) -> Iterator[None]:
        """Patch the functions that read a tensor's memory without an operator to intercept."""
        to_list, to_numpy = Tensor.tolist, Tensor.numpy

        def tolist(tensor: Tensor) -> Any:
            self.note_read(taint_of(tensor), tensor.dtype)
            return to_list(tensor)

        def numpy(tensor: Tensor, **options: Any) -> Any:
            if taint_of(tensor) > Taint.SYNTHETIC and not self.may_guess:
                raise UntraceableError("calls .numpy() on values that depend on the weights")
            self.note_read(taint_of(tensor), tensor.dtype)
            return to_numpy(tensor, **options)

        def tensor_repr(tensor: Tensor, **options: Any) -> str:
            return f"tensor(..., size={tuple(tensor.shape)})"

        def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
            if num_classes < 0 or taint_of(tensor) <= Taint.SYNTHETIC:
                return torch._C._nn.one_hot(tensor, num_classes)
            # torch's one_hot reads the values, but only to check their range.
            return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor[..., None], 1)

        with (
            patch.multiple(Tensor, tolist=tolist, numpy=numpy, __repr__=tensor_repr),
            patch("torch.nn.functional.one_hot", one_hot),
        ):
            yield

    def _spend_budget(self, signature: OpSignature) -> bool:
        results = list(metas_in(signature.results))
        size = sum(meta.nbytes for meta in results)
        if "empty" in signature.name and size > TINY_BYTES and results[0].dtype.is_floating_point:
            return False  # this is how a weight is allocated
        if self.may_guess and not any(meta.dtype.is_floating_point for meta in results):
            return size <= _LARGEST_INDEX_BYTES
        largest = max((meta.nbytes for meta in signature.inputs), default=0)
        recomputing = torch._C._current_autograd_node() is not None and torch.is_grad_enabled()
        allowed = max(self._budgets[recomputing], TINY_BYTES)
        if max(size, largest) > _LARGEST_COMPUTED_BYTES or size > allowed:
            return False
        self._budgets[recomputing] -= size
        return True

    def _try_computing(
        self, op: Any, args: Any, kwargs: Any, taint: Taint, written: Any
    ) -> list[Any]:
        """Return a list that holds the real result, or an empty list if it cannot be computed."""
        if taint is Taint.UNBACKED:
            return []
        try:
            result = op(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            if taint is Taint.EXACT and not isinstance(error, NotImplementedError):
                raise
            return []  # a guessed value caused the error, or only CUDA has this kernel
        for tensor in (*written, *flat_tensors([result])):
            large = taint is Taint.GUESSED and tensor.nbytes > TINY_BYTES
            add_taint(tensor, Taint.UNBACKED if large else taint)
        return [result]

    def _run_data_dependent(
        self, signature: OpSignature, args: Any, kwargs: Any, taint: Taint
    ) -> Any:
        line = current_line() or signature.name
        if signature.name == "_pack_padded_sequence":
            return self._pack_sequence(signature, *args)
        if signature.name == "index":
            return self._index(signature, args[0], args[1], line)
        if taint > Taint.SYNTHETIC:
            raise UntraceableError(
                f"calls {signature.name}, whose result has no shape until it runs"
            )
        self.guesses[f"{line} makes a shape that depends on the data; one batch's was taken"] = None
        result = signature.op(*args, **kwargs)
        for tensor in filter(is_dense, flat_tensors([result])):
            add_taint(tensor, taint)
        return result

    def _index(self, signature: OpSignature, source: Tensor, indices: Any, line: str) -> Tensor:
        """Index a tensor. Indexing by a mask needs only the values of the mask."""
        if any(taint_of(index) > Taint.SYNTHETIC for index in flat_tensors(indices)):
            raise UntraceableError("indexes with a mask that depends on the weights")
        self.guesses[f"{line} makes a shape that depends on the data; one batch's was taken"] = None
        if taint_of(source) <= Taint.SYNTHETIC:
            result = signature.op(source, indices)
            add_taint(result, max(map(taint_of, [source, *flat_tensors(indices)])))
            return result
        positions: list[Tensor | None] = []
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            positions += index.nonzero(as_tuple=True) if is_mask else [index]
        on_meta = [None if each is None else each.to("meta") for each in positions]
        return unbacked_tensor(TensorMeta.of(signature.op(source.to("meta"), on_meta)))

    def _pack_sequence(
        self, signature: OpSignature, padded: Tensor, lengths: Tensor, batch_first: bool
    ) -> Any:
        steps, rows = padded.shape[:2][::-1] if batch_first else padded.shape[:2]
        if taint_of(lengths) > Taint.EXACT:
            lengths = torch.full((rows,), steps)
        self.guesses["packed sequences were traced at their longest"] = None
        _, sizes = signature.op(torch.zeros(steps, rows), lengths, False)
        data = torch.empty(int(sizes.sum()), *padded.shape[2:], dtype=padded.dtype, device="meta")
        return unbacked_tensor(TensorMeta.of(data)), sizes


def _unbacked_results(
    signature: OpSignature, metas: Any, args: Any, kwargs: Any, written: Any
) -> Any:
    make = functools.partial(unbacked_tensor, bool_value=signature.name in ("all", "_is_all_true"))
    for tensor in written:
        add_taint(tensor, Taint.UNBACKED)
    returns = signature.op._schema.returns
    if not written:
        return map_metas(metas, make)
    targets = iter(written)

    def result(returned: Any, meta: Any) -> Any:
        if returned.alias_info is None:
            return map_metas(meta, make)
        target = next(targets)
        if tuple(target.shape) != meta.shape:
            target.data = make(meta)
        return target

    if len(returns) < 2:
        return result(returns[0], metas) if returns else None
    return tuple(map(result, returns, metas))


def written_tensors(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    places = _written_arguments(op)
    return flat_tensors(args[i] if i < len(args) else kwargs.get(name) for i, name in places)


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    numbered = enumerate(op._schema.arguments)
    return [(i, each.name) for i, each in numbered if each.alias_info and each.alias_info.is_write]


@functools.cache
def _may_allocate(op: Any) -> bool:
    """Return False for an operator that only changes its arguments in place, without resizing."""
    fresh = any(returned.alias_info is None for returned in op._schema.returns)
    return fresh or "resize" in op.name() or any(each.is_out for each in op._schema.arguments)


@functools.cache
def _reads_only_shapes(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return name.startswith("new_") or name.endswith("_like")
