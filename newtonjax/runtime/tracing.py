"""A user's function as a pytree: a hashable program, with its data as leaves.

JAX caches compiled code by function identity, so it recompiles each new lambda, and returns a
stale result for a function that reads a rebound global. Tracing on every call and caching by the
structure of the jaxpr avoids both faults, and keeps the data out of the cache. `call_with_jit` is
that cache: it is bounded, and keyed by the structure and shapes of the arguments.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from newtonjax.runtime import sharding
from newtonjax.runtime.fingerprint import compute_fingerprint
from newtonjax.runtime.host import align_host_array
from newtonjax.runtime.interpreter import (
    JaxprBody,
    evaluate_with_guards,
    is_hoisted,
    simplify_jaxpr,
)
from newtonjax.runtime.sharding import NO_AXES, Axes, cast_axes, get_mesh, get_varying_axes
from newtonjax.util.arrays import is_concrete, validate_static_shapes
from newtonjax.util.environment import is_cpu_target_known, set_target_platform

MAX_CACHED_PROGRAMS = 64  # Each compiled program uses memory mappings, which the OS limits.
_MAX_INFINITY_CHECK_SIZE = 1 << 10  # Larger arrays are not scanned for inf, to keep calls fast.
_assume_infinite_data = ContextVar("assume_infinite_data", default=True)


@dataclass(frozen=True)
class Program:
    """A jaxpr without its data. Equal programs have equal values and derivatives."""

    key: Hashable = field(repr=False)  # The first five fields are the `Fingerprint`.
    covers_all_rules: bool = field(compare=False)
    primitives: frozenset[str] = field(compare=False)
    flop_count: int = field(compare=False)
    max_array_size: int = field(compare=False)
    outputs: Any
    has_infinite_data: bool | None  # Whether `data` contains inf, or None if traced or too large.
    varying_axes: Axes  # The mesh axes along which the inputs vary, inside `shard_map`.
    body: JaxprBody = field(compare=False, repr=False)
    constant_count: int = field(compare=False)  # The number of closed-over arrays, first in `data`.
    effects: frozenset[Any] = field(compare=False)
    has_sharded_constants: bool = field(compare=False)
    evaluators: dict[Any, Any] = field(compare=False, repr=False, default_factory=dict)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedFunction:
    """A traced function, whose closed-over arrays and array arguments are pytree leaves."""

    program: Program = field(metadata={"static": True})
    data: list[Any]
    scalars: Any

    def __call__(self, *inputs: Any) -> Any:
        if not self.program.varying_axes or get_varying_axes(*inputs):
            return self._evaluate_program([*self.data, *inputs])

        # With `jax.checkpoint`, linearization saves no intermediates that vary across devices.
        @partial(jax.checkpoint, prevent_cse=False)
        def evaluate_with_casts(*operands: Any) -> Any:
            axes = (get_varying_axes(var.aval) for var in self.program.body.inputs)
            outputs = self._evaluate_program(list(map(cast_axes, operands, axes, strict=True)))
            return cast_axes(outputs, NO_AXES)

        return evaluate_with_casts(*self.data, *inputs)

    def _evaluate_program(self, operands: list[Any]) -> Any:
        program, data_count = self.program, len(self.data)
        is_infinite = program.has_infinite_data
        is_infinite = _assume_infinite_data.get() if is_infinite is None else is_infinite
        if (key := (is_infinite, is_cpu_target_known())) not in program.evaluators:
            # With `jit`, the body is traced and differentiated once for all of its call sites.
            program.evaluators[key] = jax.jit(
                partial(evaluate_with_guards, program.body, is_infinite)
            )
        values = program.evaluators[key](operands[:data_count], operands[data_count:], self.scalars)
        return jax.tree.unflatten(program.outputs, values)


def assume_finite_data(is_assumed: bool) -> AbstractContextManager[Any]:
    """If `is_assumed`, omit the 0 * inf derivative guards for data not known to contain inf."""
    return _assume_infinite_data.set(not is_assumed)


def trace_function(
    fn: Callable[..., Any], inputs: Sequence[Any], args: Any = (), varying_axes: Axes = NO_AXES
) -> tuple[TracedFunction, Any]:
    """Trace `fn(*inputs, *args)` as a function of `inputs`, and return its output types too."""
    leaves, structure = jax.tree.flatten(args)
    arrays = {i: x for i, x in enumerate(leaves) if is_numeric_array(x)}
    if varying_axes:
        inputs = [sharding.set_varying_axes(x, varying_axes) for x in inputs]
        arrays = {i: sharding.add_varying_axes(x, varying_axes) for i, x in arrays.items()}

    def call_with_args(tracers: dict[int, Any], *inputs: Any) -> Any:
        merged = [tracers.get(i, leaf) for i, leaf in enumerate(leaves)]
        return fn(*inputs, *jax.tree.unflatten(structure, merged))

    abstract = {i: sharding.remove_mesh(x) for i, x in arrays.items()}
    with sharding.suspend_mesh():
        closed, shapes = jax.make_jaxpr(call_with_args, return_shape=True)(abstract, *inputs)
        closed = simplify_jaxpr(closed, [*abstract.values(), *inputs])
        body = JaxprBody.from_jaxpr(closed)
        _validate_jaxpr_body(body, closed.effects)
        fingerprint = compute_fingerprint(body)
    effects, is_sharded = frozenset(closed.effects), bool(get_mesh(closed.consts))
    data = [*closed.consts, *arrays.values()]
    outputs, is_infinite = jax.tree.structure(shapes), _has_infinity(data)
    constant_count = len(closed.consts)
    program = Program(
        *fingerprint, outputs, is_infinite, varying_axes, body, constant_count, effects, is_sharded
    )
    hoisted: list[Any] = [x for eqn in body.eqns for x in eqn.invars if is_hoisted(x, eqn)]
    scalars = [atom.val for atom in hoisted]
    # An empty constant crashes the GPU compiler of jax 0.11 when it is replicated on a mesh.
    return TracedFunction(program, data, np.array(scalars, float) if scalars else ()), shapes


def _validate_jaxpr_body(body: JaxprBody, effects: Any) -> None:
    types = [var.aval for var in (*body.inputs, *(v for eqn in body.eqns for v in eqn.outvars))]
    if any(isinstance(x, jax.ref.AbstractRef) for x in types):
        raise TypeError(
            "f uses a jax.Ref, but must be a pure function, since it is evaluated at trial points. "
            "Read the reference with ref[...] before the call, and pass that array."
        )
    # A collective would deadlock or mix data when two problems take different numbers of steps.
    if names := [effect.name for effect in effects if type(effect).__name__ == "NamedAxisEffect"]:
        raise ValueError(
            f"f uses the axis name {names[0]!r} of an enclosing vmap or shard_map, but problems "
            "are solved independently. Call the collective before the solve, and pass its result."
        )
    validate_static_shapes(types)


def _has_infinity(data: Sequence[Any]) -> bool | None:
    """Return whether `data` contains inf, or None if unknown (see _MAX_INFINITY_CHECK_SIZE)."""
    floats = [x for x in data if jnp.issubdtype(x.dtype, jnp.floating)]
    concrete = [x for x in floats if is_concrete(x) and x.size <= _MAX_INFINITY_CHECK_SIZE]
    if any(np.isinf(np.asarray(x)).any() for x in concrete):
        return True
    return False if len(concrete) == len(floats) else None


def is_numeric_array(value: Any) -> bool:
    is_numeric_numpy = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    return is_numeric_numpy or isinstance(value, jax.Array)


def find_traced_functions(tree: Any) -> list[TracedFunction]:
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, TracedFunction))
    return [node for node in nodes if isinstance(node, TracedFunction)]


def find_programs(tree: Any) -> list[Program]:
    return [traced.program for traced in find_traced_functions(tree)]


def has_sharded_constants(tree: Any) -> bool:
    return any(program.has_sharded_constants for program in find_programs(tree))


def call_with_jit[T](fn: Callable[..., T], *args: Any) -> T:
    """Return `jax.jit(fn)(*args)` at full matmul precision, differentiable to any order."""
    leaves, structure = jax.tree.flatten(args)
    is_cacheable = all(program.covers_all_rules for program in find_programs(args))
    get_jitted = _get_jitted_fn if is_cacheable else _get_jitted_fn.__wrapped__
    return get_jitted(fn, structure, tuple(map(np.shape, leaves)))(*map(align_host_array, leaves))


@lru_cache(maxsize=MAX_CACHED_PROGRAMS)
def _get_jitted_fn(fn: Callable[..., Any], structure: Any, shapes: Hashable) -> Callable[..., Any]:
    """Return a separate `jit` of `fn` per cache entry, so that eviction frees its machine code."""

    @set_target_platform()
    def call_with_leaves(*leaves: Any) -> Any:
        args = structure.unflatten(leaves)
        return fn(*args) if has_sharded_constants(args) else sharding.call_replicated(fn, *args)

    return jax.jit(call_with_leaves)
