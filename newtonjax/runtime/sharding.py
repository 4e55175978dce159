"""Meshes and shardings, and the types of `shard_map`, which record an array's varying axes.

The solver is traced without varying axes, since its work is local to one device. The user's
function is traced with varying axes, and `cast_axes` converts between the two kinds of types.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, ManualAxisType, NamedSharding, PartitionSpec


def get_mesh(tree: Any) -> AbstractMesh | None:
    """Return the mesh of the arrays in `tree`, or None on one device or inside `shard_map`."""
    types = (x if isinstance(x, ShapedArray) else jax.typeof(x) for x in jax.tree.leaves(tree))
    meshes = (x.sharding.mesh for x in types)
    return next(filter(_has_several_devices, meshes), None)


def _has_several_devices(mesh: AbstractMesh) -> bool:
    return mesh.size > 1 and not mesh.manual_axes


def remove_mesh(array: Any) -> Any:
    """Replace a sharded `array` by its shape and dtype, so that its jaxpr can run on any mesh."""
    is_sharded = isinstance(array, jax.Array) and get_mesh(array)
    return jax.ShapeDtypeStruct(array.shape, array.dtype) if is_sharded else array


def suspend_mesh() -> AbstractContextManager[Any]:
    """Suspend `jax.set_mesh`, so that the types in a trace name no mesh."""
    is_sharded = _has_several_devices(jax.sharding.get_abstract_mesh())
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ())) if is_sharded else nullcontext()


def get_committed_sharding(leaves: Sequence[Any], is_batched: Sequence[bool]) -> Any:
    """Return the sharding that `jit` would give the outputs, or None if no input is committed."""
    pairs = zip(leaves, is_batched, strict=True)
    if not (committed := [pair for pair in pairs if getattr(pair[0], "committed", False)]):
        return None
    array, has_batch_axis = max(committed, key=lambda pair: pair[1])
    if not isinstance(sharding := array.sharding, NamedSharding):
        return sharding
    return NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[:has_batch_axis]))


def shard_batch(fn: Callable[..., Any], mesh: AbstractMesh, is_batched: Sequence[bool]) -> Any:
    """Map `fn(leaves, *batched_trees)` so that each device solves its own batch elements."""

    def call_on_shards(leaves: list[Any], *rest: Any) -> Any:
        batch_spec = PartitionSpec(mesh.axis_names)
        leaf_specs = [batch_spec if flag else PartitionSpec() for flag in is_batched]
        specs = leaf_specs, *[batch_spec] * len(rest)
        mapped = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=batch_spec, check_vma=False)
        return mapped(leaves, *rest)

    return call_on_shards


def call_replicated[T](fn: Callable[..., T], *args: Any) -> T:
    """Return `fn(*args)`. If `args` are sharded, XLA partitions `fn` and replicates its output."""
    for sharding in (jax.typeof(leaf).sharding for leaf in jax.tree.leaves(args)):
        if any(sharding.spec):
            replicated = NamedSharding(sharding.mesh, PartitionSpec())
            return jax.sharding.auto_axes(fn, out_sharding=replicated)(*args)
    return fn(*args)


def reduce_sharded_factor(factor: Array) -> Array:
    """Return `R` with `R.T @ R = factor.T @ factor`, by a QR of each device's rows of `factor`."""
    mesh = get_mesh(factor)
    if mesh is None:
        return factor
    blocks = factor.reshape(math.gcd(mesh.size, len(factor)), -1, factor.shape[1])
    return jnp.linalg.qr(blocks, mode="r").reshape(-1, factor.shape[1])


type Axes = frozenset[Any]
NO_AXES: Axes = frozenset()


def get_varying_axes(*values: Any) -> Axes:
    """Return the mesh axes along which any of `values`, arrays or their types, varies."""
    types = (x.aval if isinstance(x, jax.core.Tracer) else x for x in values)
    return NO_AXES.union(*(x.manual_axis_type.varying for x in types if type(x) is ShapedArray))


def set_varying_axes(like: Any, axes: Axes) -> ShapedArray:
    aval = like if isinstance(like, ShapedArray) else jax.typeof(like)
    if axes and aval.sharding.mesh.empty:
        aval = aval.update(sharding=aval.sharding.update(mesh=jax.sharding.get_abstract_mesh()))
    return aval.update(manual_axis_type=ManualAxisType(varying=axes))


def add_varying_axes(value: Any, axes: Axes) -> Any:
    """Mark a traced `value` as varying along `axes`, so its cotangent is summed over `axes`."""
    missing = isinstance(value, jax.core.Tracer) and axes - get_varying_axes(value)
    return lax.pcast(value, tuple(missing), to="varying") if missing else value


def cast_axes[T](tree: T, axes: Axes) -> T:
    """Set the varying axes of each leaf's type. Unlike `pcast`, the transpose has no collective."""

    def cast_leaf_axes(leaf: Any) -> Any:
        is_unchanged = get_varying_axes(leaf) == axes or leaf.dtype == jax.dtypes.float0
        return leaf if is_unchanged else _cast_p.bind(leaf, axes=axes)

    return jax.tree.map(cast_leaf_axes, tree)


_cast_p = Primitive("cast_axes")
_cast_p.def_impl(lambda value, axes: value)
_cast_p.def_abstract_eval(set_varying_axes)
mlir.register_lowering(_cast_p, lambda context, value, axes: [value])
batching.defvectorized(_cast_p)
ad.deflinear2(
    _cast_p, lambda cotangent, value, axes: [cast_axes(cotangent, get_varying_axes(value.aval))]
)
