"""The inputs, bounds and iterates that the loop and its algorithms share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.result import History, Status
from newtonjax.solver import linalg
from newtonjax.solver.problem import Problem
from newtonjax.solver.status import PENDING_TERMINATION_TEST, RUNNING, encode_status, select_status

_INTERIOR_MARGIN = 0.01  # The relative distance by which `move_to_interior` moves `w` off a bound.
_PARAMETERS_PER_BREAKPOINT = 8  # One step may reach w.size / 8 bounds, as 1 per step is too slow.
_OVERSHOOT_EPSILONS = 4  # A step to a bound is longer by 4 machine epsilons, to offset rounding.


class SolverInput(NamedTuple):
    problem: Problem
    w0: Array  # The initial parameters, whose magnitudes also scale the tolerances.
    bounds: Bounds
    tol: Array | None
    max_steps: int | Array  # A Python int, or an int32 scalar that may be traced.
    sparsity: Any = None  # The `SparsityPattern` of method="sparse".
    interrupt_flags: Array | None = None  # The host makes every entry nonzero to end the loop.
    constraints: Any = None  # The `Constraints` of a constrained solve.
    report_step: Callable[..., None] | None = None  # Prints one step, with verbose=True.


class Iterate(NamedTuple):
    w: Array
    value: Any
    grad: Any

    @classmethod
    def from_parameters(cls, inputs: SolverInput, w: Array) -> Iterate:
        return cls(w, *inputs.problem.value_and_grad(w)).clip_active_gradient(inputs.bounds)

    def clip_active_gradient(self, bounds: Bounds) -> Iterate:
        """Make the gradient finite at active bounds, where it may be infinite (`sqrt` at 0)."""
        if bounds.lo is None:
            return self
        limit, is_free = float(np.finfo(self.w.dtype).max) ** 0.5, bounds.is_free(self.w, self.grad)
        return self._replace(grad=jnp.where(is_free, self.grad, jnp.clip(self.grad, -limit, limit)))

    def is_finite(self) -> Array:
        return jnp.isfinite(self.value) & jnp.all(jnp.isfinite(self.grad))

    def get_initial_status(self) -> Array:
        """Return RUNNING, or NON_FINITE with the index of a non-finite gradient entry, if known."""
        index = jnp.argmin(jnp.isfinite(self.grad)).astype(np.int32)
        index = jnp.where(jnp.isfinite(self.value), index, -1)
        return select_status((~self.is_finite(), encode_status(Status.NON_FINITE, index)))

    def apply_final_step(self, bounds: Bounds, step: Array) -> Iterate:
        """Return the iterate after `step`, with the objective value from the quadratic model."""
        value = self.value + jnp.sum(self.grad * step) / 2
        # The model must not predict a negative value for a sum of squares.
        value = jnp.where(self.value >= 0, jnp.maximum(value, 0), value)
        return Iterate(bounds.clip(self.w + step), value, self.grad)


class State(NamedTuple):
    point: Iterate
    algorithm_state: Any
    status: Array
    steps: Array
    history: History | None

    def is_running(self, inputs: SolverInput) -> Array:
        return (self.status == RUNNING) & (self.steps < inputs.max_steps)

    def is_pending(self) -> Array:
        return self.status == PENDING_TERMINATION_TEST

    def record_step(self, point: Iterate, algorithm_state: Any, status: Array) -> State:
        """Return the state after one more trial, accepted or rejected."""
        return State(point, algorithm_state, status, self.steps + 1, self.history).record_history()

    def record_history(self) -> State:
        if self.history is None:
            return self
        row = self.point.w, self.point.value, jnp.linalg.norm(self.point.grad)
        columns = (old.at[self.steps].set(new) for old, new in zip(self.history, row, strict=True))
        return self._replace(history=History(*columns))


class Bounds(NamedTuple):
    """Flat lower and upper bounds on the parameters. Both are None for an unbounded problem."""

    lo: Any = None
    hi: Any = None

    def is_valid(self) -> Array | bool:
        return self.lo is None or jnp.all(self.lo <= self.hi)

    def is_finite(self) -> Array:
        return jnp.all(jnp.isfinite(self.lo) & jnp.isfinite(self.hi))

    def clip(self, w: Array) -> Array:
        return w if self.lo is None else jnp.clip(w, self.lo, self.hi)

    def is_feasible(self, w: Array) -> Array | bool:
        return self.lo is None or jnp.all(self.clip(w) == w)

    def is_on_bound(self, w: Array) -> Any:
        return np.zeros(w.shape, bool) if self.lo is None else (w <= self.lo) | (w >= self.hi)

    def is_free(self, w: Array, grad: Array) -> Any:
        if self.lo is None:
            return np.ones(w.shape, bool)
        is_active = ((w <= self.lo) & (grad > 0)) | ((w >= self.hi) & (grad < 0))
        return ~is_active & (self.lo < self.hi)

    def is_active_set_unchanged(self, point: Iterate, step: Array, new_grad: Array) -> Array | bool:
        """Return whether `point.w + step` is feasible and has the active bounds of `point.w`."""
        if self.lo is None:
            return True
        w, is_free = point.w + step, self.is_free(point.w, point.grad)
        return self.is_feasible(w) & jnp.all(self.is_free(w, new_grad) == is_free)

    def restrict_model(self, point: Iterate, hessian: Array) -> tuple[Array, Array]:
        """Return the gradient and the Hessian of the problem in the free coordinates."""
        if self.lo is None:
            return point.grad, hessian
        is_free = self.is_free(point.w, point.grad)
        return jnp.where(is_free, point.grad, 0), linalg.restrict_matrix(hessian, is_free)

    def search_projected_path(self, point: Iterate, hessian: Array, step: Array) -> Array:
        """Shorten `step` to approximately minimize the quadratic model along its projection.

        The projection of the full step could reach a corner where the model value is higher.
        """
        if self.lo is None:
            return step
        w, _, grad = point
        breakpoints = (jnp.where(step > 0, self.hi, self.lo) - w) / step
        breakpoints = jnp.where(breakpoints > 0, breakpoints, 1)
        rank = w.size // _PARAMETERS_PER_BREAKPOINT
        shortest = jnp.sort(breakpoints)[rank] if rank else jnp.min(breakpoints)
        shortest = jnp.minimum(shortest * (1 + _OVERSHOOT_EPSILONS * linalg.get_epsilon(w)), 1)

        def evaluate_model_change(fraction: Array) -> Array:
            move = self.clip(w + fraction * step) - w
            return move @ (grad + hessian @ move / 2)

        fractions = jnp.stack([shortest, jnp.sqrt(shortest), jnp.ones_like(shortest)])
        return step * fractions[jnp.argmin(jax.vmap(evaluate_model_change)(fractions))]

    def move_to_interior(self, w: Array) -> Array:
        """Move each entry of a feasible `w` that is on a bound inward by _INTERIOR_MARGIN."""
        margin = _INTERIOR_MARGIN * jnp.minimum(jnp.where(w == 0, 1, abs(w)), self.hi - self.lo)
        return w + jnp.where(w <= self.lo, margin, 0) - jnp.where(w >= self.hi, margin, 0)
