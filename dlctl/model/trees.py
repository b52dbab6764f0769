"""This module walks nested containers, such as batches and model outputs, with torch's pytree.

A container is any mapping, list, tuple or deque. pytree itself goes by exact type: it would not
look inside a BatchEncoding, would look inside any class that a library registered, and would drop
an OrderedDict's attributes. So pytree gets only the built-in types, and subclasses are converted.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any

from dlctl.torch_compat import tree_iter, tree_map

IsLeaf = Callable[[Any], bool] | None
"""A test that picks out containers to treat as leaves."""

_BUILT_IN = (dict, list, tuple, deque)
_CONTAINERS = (*_BUILT_IN, Mapping)


def iter_leaves(value: Any, is_leaf: IsLeaf = None) -> Iterator[Any]:
    """Yield everything in `value` that is not a container, depth first."""
    for node in tree_iter(value, is_leaf=partial(_is_opaque_to_pytree, is_leaf)):
        if _is_container(node, is_leaf):
            yield from iter_leaves(_to_built_in(node), is_leaf)
        else:
            yield node


def map_leaves(
    value: Any, change: Callable[[Any], Any], is_leaf: IsLeaf = None, *, plain_dicts: bool = False
) -> Any:
    """Return a copy of `value` with `change` applied to each leaf, in the order of `iter_leaves`.

    Containers keep their types. A read-only mapping becomes a dict, and with `plain_dicts` every
    mapping does.
    """

    def visit(node: Any) -> Any:
        if not _is_container(node, is_leaf):
            return change(node)
        items = map_leaves(_to_built_in(node), change, is_leaf, plain_dicts=plain_dicts)
        return items if plain_dicts and isinstance(node, Mapping) else _from_built_in(items, node)

    return tree_map(visit, value, is_leaf=partial(_is_opaque_to_pytree, is_leaf))


def _is_opaque_to_pytree(is_leaf: IsLeaf, node: Any) -> bool:
    return type(node) not in _BUILT_IN or bool(is_leaf and is_leaf(node))


def _is_container(node: Any, is_leaf: IsLeaf) -> bool:
    return isinstance(node, _CONTAINERS) and not (is_leaf and is_leaf(node))


def _to_built_in(container: Any) -> dict[Any, Any] | list[Any]:
    return dict(container.items()) if isinstance(container, Mapping) else list(container)


def _from_built_in(items: Any, original: Any) -> Any:
    if isinstance(original, MutableMapping):
        same_type = copy.copy(original)
        for key, item in items.items():  # A ModelOutput refuses `update`.
            same_type[key] = item
        return same_type
    if isinstance(original, Mapping):
        return items
    if isinstance(original, deque):
        return deque(items, original.maxlen)
    return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)
