"""Minimization of a quadratic model plus an L1 penalty within bounds (Moré and Toraldo, 1991).

The zeros of the penalty and the bounds divide the space into faces, on which the model is a
quadratic. Newton's step on a face is projected onto the face, which fixes coordinates at its
boundary. At the minimum of a face, fixed coordinates with a nonzero subgradient are released.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from newtonjax.solver import linalg
from newtonjax.solver.problem import LinearMap, PenalizedProblem
from newtonjax.solver.state import Bounds, SolverInput, State
from newtonjax.solver.subproblems import cg
from newtonjax.solver.subproblems.interface import get_min_forcing

_MAX_FACES = 60  # Active sets tried per `minimize_l1_model` call. The next call resumes the search.
# An iteration frees at most max(_MIN_RELEASE_COUNT, free count) coordinates. Freeing all at
# once could make the Hessian of the free ones singular.
_MIN_RELEASE_COUNT = 32
_ARMIJO_FRACTION = 0.1  # The required fraction of the reduction that the slope predicts.
# The line search's step multiplier and trial limit. The last step, 4**-30, is below float64's eps.
_BACKTRACK_FACTOR, _MAX_TRIALS = 1 / 4, 30


class DenseHessian(NamedTuple):
    matrix: Array
    get_factor: Callable[[], Array | None] = lambda: None  # Returns R with R.T @ R = matrix.

    @property
    def diagonal(self) -> Array:
        return linalg.get_diagonal(self.matrix)

    def matvec(self, vector: Array) -> Array:
        return self.matrix @ vector

    def add_diagonal(self, diagonal: Array) -> DenseHessian:
        return DenseHessian(linalg.add_diagonal(self.matrix, diagonal))

    def solve_on_face(self, free: Array, rhs: Array, forcing: Array | float) -> Array:
        """Solve in the `free` coordinates. Return NaN if their Hessian is not positive definite."""
        matrix = linalg.restrict_matrix(self.matrix, free)
        lower = lax.linalg.cholesky(matrix.T, symmetrize_input=False)  # LAPACK is column-major.
        return cho_solve((lower, True), jnp.where(free, rhs, 0))

    def solve_with_rank_check(self, free: Array, rhs: Array) -> Array:
        """Solve like `solve_on_face`, but also return NaN if the Hessian is nearly singular."""
        matrix, rhs = linalg.restrict_matrix(self.matrix, free), jnp.where(free, rhs, 0)
        inverse, is_definite = linalg.factorize_with_rank_check(matrix, self.get_factor, free)
        return jnp.where(is_definite, linalg.apply_inverse(inverse, rhs), np.nan)


class HessianOperator(NamedTuple):
    """The matrix-free counterpart of `DenseHessian`."""

    matvec: LinearMap
    diagonal: Array
    max_iterations: int | None  # The CG iteration limit. A solve that exceeds it returns NaN.

    @property
    def preconditioner(self) -> cg.Preconditioner:
        return cg.Preconditioner(abs(self.diagonal))

    def add_diagonal(self, diagonal: Array) -> HessianOperator:
        total = self.diagonal + diagonal
        return HessianOperator(lambda v: self.matvec(v) + diagonal * v, total, self.max_iterations)

    def solve_on_face(self, free: Array, rhs: Array, forcing: Array | float) -> Array:
        matvec, rhs = cg.restrict_operator(self.matvec, free), jnp.where(free, rhs, 0)
        limit = self.max_iterations or cg.MAX_ITERATIONS
        result = cg.run_cg(matvec, rhs, self.preconditioner, forcing, max_iterations=limit)
        has_failed = ~result.is_solved if self.max_iterations else result.is_truncated
        return jnp.where(has_failed, np.nan, result.x)

    def solve_with_rank_check(self, free: Array, rhs: Array) -> Array:
        matvec = cg.restrict_operator(self.matvec, free)
        is_definite = cg.find_nonpositive_curvature(matvec, self.preconditioner, free).is_solved
        return jnp.where(is_definite, self.solve_on_face(free, rhs, get_min_forcing(rhs)), np.nan)


Hessian = DenseHessian | HessianOperator


def compute_min_norm_subgradient(bounds: Bounds, l1: Array | None, w: Array, grad: Array) -> Array:
    """Return the subgradient of least norm, which is zero where the KKT conditions hold."""
    right = left = grad  # The one-sided derivatives.
    if l1 is not None:
        right, left = grad + jnp.where(w < 0, -l1, l1), grad + jnp.where(w > 0, l1, -l1)
    if bounds.lo is not None:
        right, left = jnp.where(w < bounds.hi, right, 0), jnp.where(w > bounds.lo, left, 0)
    return jnp.minimum(right, 0) + jnp.maximum(left, 0)


def is_fixed_entry(bounds: Bounds, l1: Array | None, w: Array) -> Array:
    return jnp.asarray(bounds.is_on_bound(w) | (False if l1 is None else (w == 0) & (l1 > 0)))


class _SearchState(NamedTuple):
    w: Array
    grad: Array  # The gradient of the quadratic model at `w`.
    reduction: Array  # The cumulative decrease of the quadratic model.
    is_face_minimum: Array
    is_solved: Array
    face_count: Any


def minimize_l1_model(
    inputs: SolverInput, state: State, hessian: Hessian, grad: Array, forcing: Array
) -> tuple[Array, Array]:
    """Return the model's minimizer (NaN if nonconvex), and whether the face search finished."""
    bounds, l1 = inputs.bounds, cast(PenalizedProblem, inputs.problem).l1
    w, is_running = state.point.w, state.is_running(inputs)
    grad = jnp.where(is_running, grad, 0)
    if l1 is None and bounds.lo is None:
        return w + hessian.solve_on_face(jnp.ones(w.shape, bool), -grad, forcing), jnp.array(True)

    def search_face(old: _SearchState) -> _SearchState:
        slope = compute_min_norm_subgradient(bounds, l1, old.w, old.grad)
        fixed = is_fixed_entry(bounds, l1, old.w)
        scores = jnp.where(fixed & old.is_face_minimum, slope**2 / abs(hessian.diagonal), 0)
        free = ~fixed | _select_top_k(scores, jnp.maximum(jnp.sum(~fixed), _MIN_RELEASE_COUNT))
        newton = hessian.solve_on_face(free, jnp.where(old.is_solved, 0, -slope), forcing)
        new = _backtrack_step(hessian, _get_face(bounds, l1, old.w, slope), old.w, slope, newton)

        grad, reduction = old.grad + new.grad_change, old.reduction + new.reduction
        violates_kkt = compute_min_norm_subgradient(bounds, l1, new.w, grad) != 0
        is_optimal = new.is_full_step & ~jnp.any(is_fixed_entry(bounds, l1, new.w) & violates_kkt)
        is_negligible = old.is_face_minimum & (-slope @ newton <= forcing**2 * reduction)
        is_solved = is_optimal | is_negligible | jnp.isnan(reduction)
        return _SearchState(new.w, grad, reduction, new.is_full_step, is_solved, old.face_count + 1)

    start = _SearchState(w, grad, jnp.zeros_like(w[0]), jnp.array(True), ~is_running, np.int32(0))
    end = lax.while_loop(lambda x: ~x.is_solved & (x.face_count < _MAX_FACES), search_face, start)
    return jnp.where(jnp.isnan(end.reduction), np.nan, end.w), end.is_solved


def _select_top_k(values: Array, count: Array) -> Array:
    if len(values) <= _MIN_RELEASE_COUNT:
        return values > 0
    return (values > 0) & (values >= jnp.sort(values)[jnp.maximum(len(values) - count, 0)])


def _get_face(bounds: Bounds, l1: Array | None, w: Array, slope: Array) -> Bounds:
    """Return bounds that keep the sign of each penalized `w[i]`, or of `-slope[i]` if w[i] = 0."""
    if l1 is None:
        return bounds
    lo, hi = (-np.inf, np.inf) if bounds.lo is None else bounds
    sign = jnp.where(l1 > 0, jnp.where(w == 0, -slope, w), 0)
    lo = jnp.where(sign > 0, jnp.maximum(lo, 0 * w), lo)
    return Bounds(lo, jnp.where(sign < 0, jnp.minimum(hi, 0 * w), hi))


class _Trial(NamedTuple):
    w: Array
    grad_change: Array
    reduction: Array
    is_full_step: Array  # Whether the full Newton step was taken without reaching a bound or 0.
    is_accepted: Array
    next_fraction: Array  # The fraction of the Newton step for the next trial.
    number: Any


def _backtrack_step(hessian: Hessian, face: Bounds, w: Array, slope: Array, step: Array) -> _Trial:
    """Run a projected backtracking line search, which also tries the step to the first bound."""
    edge = jnp.where(step > 0, face.hi, face.lo)
    breakpoints = jnp.where(step == 0, np.inf, (edge - w) / step)
    first = jnp.min(jnp.where(breakpoints > 0, breakpoints, np.inf))

    def try_fraction(previous: _Trial) -> _Trial:
        fraction = previous.next_fraction
        new_w = jnp.where(fraction >= breakpoints, edge, face.clip(w + fraction * step))
        change, linear = hessian.matvec(new_w - w), slope @ (w - new_w)
        reduction = linear - (new_w - w) @ change / 2
        is_full = (fraction == 1) & jnp.all(breakpoints > 1)
        is_accepted = is_full | (reduction >= _ARMIJO_FRACTION * abs(linear)) | jnp.isnan(reduction)
        fraction = jnp.maximum(_BACKTRACK_FACTOR * fraction, jnp.where(fraction > first, first, 0))
        return _Trial(new_w, change, reduction, is_full, is_accepted, fraction, previous.number + 1)

    zero, false = jnp.zeros_like(w[0]), jnp.array(False)
    start = _Trial(w, 0 * w, zero, false, false, zero + 1, np.int32(0))
    return lax.while_loop(lambda x: ~x.is_accepted & (x.number < _MAX_TRIALS), try_fraction, start)
