"""Walks over batches and outputs: pytree's, extended to dataclasses and other objects."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree  # private to torch, so no other module imports it

SequenceKey, register_pytree_node = _pytree.SequenceKey, _pytree.register_pytree_node
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only
TreePath = tuple[Any, ...]
"""The keys, indices and attribute names that lead to a leaf."""


def leaves(value: Any, around: frozenset[int] = frozenset()) -> dict[TreePath, Any]:
    """Every leaf of `value` by its path. An object that holds no tensor is one leaf.

    `around` has the ids of the objects being walked, which may refer to each other.
    """
    found: dict[TreePath, Any] = {}
    for keys, leaf in _pytree.tree_flatten_with_path(value, _has_no_keys)[0]:
        path = tuple(members(key).popitem()[1] for key in keys)
        held = {} if id(leaf) in around else members(leaf)
        inner = leaves(held, around | {id(leaf)}) if held else {}
        if any(isinstance(each, Tensor) for each in inner.values()):
            found |= {(*path, *rest): each for rest, each in inner.items()}
        else:
            found[path] = leaf
    return found


def tensors(value: Any) -> dict[TreePath, Tensor]:
    return {path: leaf for path, leaf in leaves(value).items() if isinstance(leaf, Tensor)}


def floating_tensors(value: Any) -> dict[TreePath, Tensor]:
    """The floating tensors of any output, by path. A key and an attribute give the same path.

    >>> import torch
    >>> list(floating_tensors({"maps": [torch.ones(1), torch.ones(1)], "ids": torch.arange(1)}))
    [('maps', 0), ('maps', 1)]
    """
    return {path: leaf for path, leaf in tensors(value).items() if leaf.is_floating_point()}


def map_tensors(
    function: Callable[[Tensor], Any], value: Any, around: frozenset[int] = frozenset()
) -> Any:
    """A copy of `value`, of the same types, with `function` applied to each tensor."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        if id(leaf) in around or not members(leaf) or not tensors(leaf):
            return leaf
        return with_members(leaf, map_tensors(function, members(leaf), around | {id(leaf)}))

    return tree_map(visit, value)


def members(value: Any) -> dict[Any, Any]:
    """The items of a mapping or a sequence, or the attributes of an object, by key."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Tensor | nn.Module | ModuleType | Enum) or callable(value):
        return {}
    declared = [field.name for field in fields(value)] if is_dataclass(value) else []
    slots = [name for name in getattr(value, "__slots__", ()) if not name.startswith("__")]
    names = [*declared, *slots, *getattr(value, "__dict__", ())]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def with_members(value: Any, new: dict[Any, Any]) -> Any:
    """A copy of `value` that has `new` for its `members`."""
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(new.values())
    if isinstance(value, Mapping) and not hasattr(value, "__setitem__"):
        return new
    twin: Any = copy.copy(value)
    for key, item in new.items():
        if isinstance(value, Mapping):
            twin[key] = item
        else:
            object.__setattr__(twin, key, item)  # a dataclass may be frozen
    return twin


def _has_no_keys(value: Any) -> bool:
    """A library may register its class with pytree without names for its items."""
    node = _pytree.SUPPORTED_NODES.get(type(value))
    return node is not None and node.flatten_with_keys_fn is None
