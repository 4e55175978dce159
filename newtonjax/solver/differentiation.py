"""Derivatives of a function that may support only some modes of autodiff."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal
from jax.flatten_util import ravel_pytree

from newtonjax.solver.batch_ops import select_tree
from newtonjax.solver.linalg import create_identity, get_epsilon

type Function = Callable[[Any], Any]

# A difference quotient is accepted if it changes by less than eps**(1/5) when its step is doubled.
# The error after extrapolation is the square of that change.
_MAX_NONLINEARITY_EXPONENT = 1 / 5
# If a smaller step does not improve a nonlinearity below this limit, noise dominates the quotient.
_MAX_USABLE_NONLINEARITY = 0.1
# After a rejected difference quotient, the step is multiplied by _STEP_FACTOR. The sign changes
# so that the next step stays inside the function's domain. 12 trials span 14 decimal orders.
_STEP_FACTOR, _MAX_DIFFERENCE_TRIALS = -1 / 16, 12
_MIN_STEP_EPSILONS = 256  # The step must survive one more reduction without rounding to 0.
# With more inputs, `linearize_for_transpose` forms no Jacobian, which takes one pass per input.
_MAX_TRANSPOSED_SIZE = 2000


class Differentiator(NamedTuple):
    """The modes in which a problem's gradient, and the Jacobian of any function, are computed."""

    gradient_mode: Literal["reverse", "forward"] = "reverse"
    jacobian_mode: Literal["forward", "reverse", "differences"] = "forward"
    is_transposable: bool = True  # Whether reverse mode can transpose the map from `linearize`.

    def combine_modes(self, other: Differentiator) -> Differentiator:
        """Return modes that can linearize the gradients of both functions."""
        modes = {self.jacobian_mode, other.jacobian_mode}
        is_transposable = self.is_transposable and other.is_transposable
        if len(modes) == 1:
            return self._replace(is_transposable=is_transposable)
        return self._replace(
            jacobian_mode="reverse" if is_transposable else "differences",
            is_transposable=is_transposable,
        )

    def compute_value_and_grad(self, fn: Function, w: Array) -> tuple[Array, Array]:
        if self.gradient_mode == "reverse":
            return jax.value_and_grad(fn)(w)
        identity = create_identity(len(w), w.dtype)
        values, grad = self.map_tangents(lambda v: jax.jvp(fn, (w,), (v,)), identity)
        return values[0], grad

    def compute_jacobian(self, fn: Function, w: Array) -> tuple[Array, Any]:
        """Given `fn(w) = (vector, aux)`, return the Jacobian of `vector` and the value of `aux`."""
        if self.jacobian_mode == "reverse":
            return jax.jacrev(fn, has_aux=True)(w)
        identity = create_identity(len(w), w.dtype)
        if self.jacobian_mode == "forward":
            jvp = partial(jax.jvp, fn, (w,), has_aux=True)
            return jax.vmap(lambda v: jvp((v,))[1:], out_axes=(1, None))(identity)
        vector, aux = fn(w)
        return lax.map(partial(_compute_difference, lambda w: fn(w)[0], w, vector), identity).T, aux

    def linearize(self, fn: Function, x: Any) -> tuple[Any, Function]:
        """Return `fn(x)`, and the map from a tangent of the pytree `x` to a tangent of `fn(x)`."""
        if self.jacobian_mode == "forward":
            return jax.linearize(fn, x)
        if self.jacobian_mode == "reverse":
            y, vjp = jax.vjp(fn, x)
            return y, lambda tangent: jax.vjp(vjp, y)[1]((tangent,))[0]
        return _linearize_flattened(fn, x, lambda *args: partial(_compute_difference, *args))

    def can_transpose(self, x: Any) -> bool:
        """Return whether reverse mode can transpose the map from `linearize_for_transpose`."""
        return self.is_transposable or sum(map(np.size, jax.tree.leaves(x))) <= _MAX_TRANSPOSED_SIZE

    def linearize_for_transpose(self, fn: Function, x: Any) -> tuple[Any, Function]:
        """Like `linearize`, but form the Jacobian if reverse mode cannot transpose the map."""
        if self.is_transposable or not self.can_transpose(x):
            return self.linearize(fn, x)

        def create_product(flat_fn: Function, flat: Array, _: Array) -> Function:
            return partial(jnp.matmul, self.compute_jacobian(lambda x: (flat_fn(x), ()), flat)[0])

        return _linearize_flattened(fn, x, create_product)

    def create_vjp(self, fn: Function, w: Array) -> Function:
        """Return the map from a vector `u` to the gradient of `u @ fn(w)`."""
        if self.gradient_mode == "reverse":
            vjp = jax.vjp(fn, w)[1]
            return lambda u: vjp(u)[0]
        return partial(jnp.matmul, self.compute_jacobian(lambda w: (fn(w), ()), w)[0].T)

    def map_tangents(self, fn: Function, tangents: Array) -> Any:
        """Map `fn` over `tangents`, in a loop if it may call a callback that has no `vmap` rule."""
        is_sequential = self.jacobian_mode == "differences"
        return lax.map(fn, tangents) if is_sequential else jax.vmap(fn)(tangents)


def _linearize_flattened(
    fn: Function, x: Any, create_jvp: Callable[[Function, Array, Array], Function]
) -> tuple[Any, Function]:
    """Linearize `fn` on pytrees with `create_jvp(fn, x, fn(x))`, which takes flat vectors."""

    def select_floats(tree: Any) -> dict[int, Array]:
        leaves = enumerate(jax.tree.leaves(tree))
        return {i: leaf for i, leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)}

    y, (flat_x, unravel_x) = fn(x), ravel_pytree(x)
    flat_y, unravel_y = ravel_pytree(select_floats(y))
    jvp = create_jvp(lambda x: ravel_pytree(select_floats(fn(unravel_x(x))))[0], flat_x, flat_y)

    def apply_jvp(tangent: Any) -> Any:
        floats = unravel_y(jvp(ravel_pytree(tangent)[0]).astype(flat_y.dtype))
        leaves = (floats.get(i, zero_from_primal(x)) for i, x in enumerate(jax.tree.leaves(y)))
        return jax.tree.unflatten(jax.tree.structure(y), leaves)

    return y, apply_jvp


class _Difference(NamedTuple):
    step: Array  # The step of the next trial.
    derivative: Array  # The estimate with the lowest `nonlinearity` so far.
    nonlinearity: Any  # The relative change in the difference quotient when the step is doubled.
    is_done: Array
    trial_count: Any


def _compute_difference(fn: Function, x: Array, y: Array, direction: Array) -> Array:
    """Return the derivative of `fn` at `x` along `direction`, by differences from `y = fn(x)`.

    The scale of an entry of `x` is unknown, but lies between |x| and 1. The step starts at
    cbrt(eps) times the larger scale, and shrinks while `fn` is nonlinear or not finite.
    """
    eps, magnitude = get_epsilon(x), abs(direction)
    max_step = eps ** (1 / 3) / jnp.max(magnitude / jnp.maximum(abs(x), 1))
    smallest = jnp.maximum(
        eps ** (1 / 3) * jnp.minimum(abs(x), 1), _MIN_STEP_EPSILONS * eps * abs(x)
    )
    min_step = 1 / jnp.max(jnp.where(direction == 0, 0, magnitude / smallest))
    offset = jnp.max(abs(x) * magnitude) / jnp.max(magnitude) ** 2

    def compute_quotient(step: Array) -> Array:
        step = (offset + step) - offset  # Along an axis, this makes `x + step` exact.
        return (fn(x + step * direction) - y) / step.astype(y.dtype)

    def try_step(old: _Difference) -> _Difference:
        near, far = lax.map(compute_quotient, old.step * np.array([1, 2], x.dtype))
        nonlinearity = jnp.max(abs(far - near)) / jnp.max(abs(near))
        is_better = (nonlinearity < old.nonlinearity) | ~jnp.isfinite(old.derivative).all()
        estimate = 2 * near - far, nonlinearity  # Richardson extrapolation to a step of 0.
        derivative, nonlinearity = select_tree(is_better, estimate, old[1:3])
        is_done = ~(nonlinearity > eps**_MAX_NONLINEARITY_EXPONENT) | (abs(old.step) <= min_step)
        is_done |= ~is_better & (nonlinearity < _MAX_USABLE_NONLINEARITY)
        is_done &= jnp.isfinite(derivative).all()
        step, count = _STEP_FACTOR * old.step, old.trial_count + 1
        return _Difference(step, derivative, nonlinearity, is_done, count)

    def should_try_step(difference: _Difference) -> Array:
        return ~difference.is_done & (difference.trial_count < _MAX_DIFFERENCE_TRIALS)

    is_zero = jnp.all(direction == 0)
    derivative, nonlinearity = jnp.where(is_zero, jnp.zeros_like(y), np.nan), np.array(0, y.dtype)
    start = _Difference(max_step, derivative, nonlinearity, is_zero, np.int32(0))
    return lax.while_loop(should_try_step, try_step, start).derivative
