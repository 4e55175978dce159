"""The leaves of a model that are not parameters, such as its activation functions."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from newtonjax.util.arrays import is_sparse


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _StaticLeaf:
    """A pytree node without leaves. It compares by identity, since `value` may be unhashable."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StaticLeaf) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _is_static(leaf: Any) -> bool:
    is_numeric = isinstance(leaf, (jax.Array, numbers.Number, range)) or hasattr(leaf, "__array__")
    return isinstance(leaf, bool) or not (is_numeric or is_sparse(leaf))


def hide_static_leaves(tree: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Move the leaves that are neither numbers nor arrays into the structure of `tree`.

    Return the new tree, and a function that restores those leaves in any tree that contains it.
    """
    leaves = jax.tree.leaves(tree)
    if not any(map(_is_static, leaves)) or leaves[0] is tree:
        return tree, lambda output: output
    return jax.tree.map(
        lambda x: _StaticLeaf(x) if _is_static(x) else x, tree
    ), restore_static_leaves


def restore_static_leaves(tree: Any) -> Any:
    def is_hidden(node: Any) -> bool:
        return isinstance(node, _StaticLeaf)

    return jax.tree.map(lambda x: x.value if is_hidden(x) else x, tree, is_leaf=is_hidden)
