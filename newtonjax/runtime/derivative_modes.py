"""Selection of the cheapest modes of autodiff that a user's function supports."""

from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.runtime.costs import CALLBACK_PRIMITIVES
from newtonjax.runtime.sharding import suspend_mesh
from newtonjax.runtime.tracing import MAX_CACHED_PROGRAMS, Program, TracedFunction
from newtonjax.solver.differentiation import Differentiator

# The primitives that may lack a mode or an order of differentiation. Only a function that contains
# one is tested, since each test traces a second derivative.
_RESTRICTED_PRIMITIVES = {"while", "custom_vjp_call", "remat2", "igamma", "igammac"}
_RESTRICTED_PRIMITIVES |= CALLBACK_PRIMITIVES
# Up to this parameter count, forward mode is faster than reverse mode with recomputation.
_MAX_FORWARD_SIZE = 8

_DEFAULT = Differentiator()
_FORWARD = Differentiator("forward", "forward", is_transposable=False)
_REVERSE = Differentiator("reverse", "reverse")
_FIRST_REVERSE = Differentiator("reverse", "differences", is_transposable=False)
_FIRST_FORWARD = Differentiator("forward", "differences", is_transposable=False)


def select_differentiator(fn: TracedFunction) -> Differentiator:
    """Return the modes for `fn(w)[0]`. Raise `TypeError` if `fn` has no first derivative."""
    if _RESTRICTED_PRIMITIVES.isdisjoint(fn.program.primitives):
        return _DEFAULT
    return _find_supported_modes(fn.program, len(fn.scalars))


@lru_cache(maxsize=MAX_CACHED_PROGRAMS)
def _find_supported_modes(program: Program, scalar_count: int) -> Differentiator:
    types: list[Any] = [var.aval for var in program.body.inputs]
    *data, w = types
    fn = TracedFunction(program, data, np.ones(scalar_count) if scalar_count else ())
    for differentiator in _list_candidates(program.primitives, w.size):
        try:
            with suspend_mesh():
                jax.eval_shape(partial(_trace_derivatives, differentiator), fn, w)
            return differentiator
        except Exception as error:  # A derivative rule of another library may raise any exception.
            # Storing `error` would form a cycle that keeps JAX's float32 copies of the data alive.
            message = str(error)
    raise TypeError(
        "f or a constraint has no derivative in forward or reverse mode, but Newton's method needs "
        "one. Wrap a callback in jax.custom_vjp or jax.custom_jvp, with a rule that "
        f"computes its derivative. JAX reports: {message}"
    )


def _list_candidates(primitives: frozenset[str], size: int) -> list[Differentiator]:
    """Return the modes to test for a function of `size` parameters, cheapest first."""
    if "custom_vjp_call" in primitives:  # Forward mode would fail only when it is compiled.
        return [_REVERSE, _FIRST_REVERSE, _FORWARD, _FIRST_FORWARD]
    candidates = [_DEFAULT, _FORWARD, _FIRST_REVERSE, _FIRST_FORWARD]
    if "remat2" in primitives and "while" not in primitives and size <= _MAX_FORWARD_SIZE:
        return [_FORWARD._replace(is_transposable=True), *candidates]
    return candidates


def _trace_derivatives(differentiator: Differentiator, fn: TracedFunction, w: Array) -> Any:
    def sum_squares(w: Array) -> Array:
        return jnp.sum(jnp.array([jnp.sum(leaf**2) for leaf in jax.tree.leaves(fn(w)[0])]))

    def compute_gradient(w: Array) -> Array:
        return differentiator.compute_value_and_grad(sum_squares, w)[1]

    if differentiator.jacobian_mode == "differences":
        return compute_gradient(w)
    return differentiator.compute_jacobian(lambda w: (compute_gradient(w), ()), w)
