"""A local minimum of a quadratic program, by the method of multipliers (Hermans et al., 2022).

Each subproblem minimizes the augmented Lagrangian, a piecewise quadratic, by semismooth Newton
steps with an exact line search. That needs only a Cholesky factorization of one row per parameter,
and tolerates dependent constraints and an indefinite Hessian.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from newtonjax.solver import linalg
from newtonjax.solver.batch_ops import select_tree
from newtonjax.solver.scales import get_rounding_tolerance

# The first penalty exceeds the Hessian's entries, so that the box bounds the Lagrangian from below.
_INITIAL_PENALTY = 100
# Each subproblem multiplies the penalty by eps**(-1/8), up to eps**(-2/3), where the Cholesky
# factorization keeps a third of its digits.
_PENALTY_GROWTH_EXPONENT, _MAX_PENALTY_EXPONENT = -1 / 8, -2 / 3
_MAX_SUBPROBLEM_COUNT = 14  # Constraints that are violated after this many are inconsistent.
_MIN_ITERATIONS, _ITERATIONS_PER_ROW = 60, 4  # Activating one row may take two iterations.
# The Newton matrix is regularized by eps**(3/4), and by 4 epsilons of its diagonal.
REGULARIZATION_EXPONENT, _REGULARIZATION_EPSILONS = 3 / 4, 4
# A failed factorization is repeated with a shift of half of the Hessian's largest entry. The shift
# then changes by factors of 8, and is negligible below eps**(3/8).
_INITIAL_SHIFT, _SHIFT_GROWTH, _MIN_SHIFT_EXPONENT = 1 / 2, 8, 3 / 8
_FULL_STEP_TOLERANCE = 0.01  # A line search that ends this close to 1 confirms the Newton step.


class QuadraticProgram(NamedTuple):
    """Minimize `grad @ u + u @ hessian @ u / 2` subject to `lo <= [rows @ u, u] <= hi`.

    The objective's entries and the norms of `rows` must be at most about 1.
    """

    grad: Array
    hessian: Array
    rows: Array
    lo: Array
    hi: Array
    # If `is_elastic`, each of `rows` may be violated, at a cost of `weight * violation**2 / 2`.
    is_elastic: Array
    weights: Array
    tolerance: Any = 0.0  # The violation of a row that is acceptable in the solution.

    def apply_rows(self, u: Array) -> Array:
        return jnp.concatenate([self.rows @ u, u])


class _Piece(NamedTuple):
    """An interval of step lengths on which the slope along a line is linear."""

    start: Array
    start_slope: Array
    end: Array
    end_slope: Array


class _Subproblem(NamedTuple):
    """The augmented Lagrangian for fixed multiplier `estimates`."""

    program: QuadraticProgram
    estimates: Array
    penalties: Array

    def compute_multipliers(self, values: Array) -> Array:
        """Return the slope of each row's penalty term at `values`."""
        above = self.estimates + self.penalties * (values - self.program.hi)
        below = self.estimates + self.penalties * (values - self.program.lo)
        return jnp.maximum(above, 0) + jnp.minimum(below, 0)

    def find_active_rows(self, multipliers: Array) -> Array:
        return (multipliers != 0) | (self.program.lo == self.program.hi)

    def compute_newton_step(
        self, u: Array, multipliers: Array, shift: Array
    ) -> tuple[Array, Array]:
        """Return the step, which is NaN if the shifted Hessian is indefinite, and its slope."""
        program, count, eps = self.program, len(self.program.rows), linalg.get_epsilon(u)
        grad = program.grad + program.hessian @ u + multipliers[:count] @ program.rows
        grad += multipliers[count:]
        curvatures = jnp.where(self.find_active_rows(multipliers), self.penalties, 0)
        matrix = program.hessian + program.rows.T * curvatures[None, :count] @ program.rows
        diagonal = _REGULARIZATION_EPSILONS * eps * abs(linalg.get_diagonal(matrix))
        diagonal += curvatures[count:] + shift + eps**REGULARIZATION_EXPONENT
        inverse = linalg.compute_inverse_factor(linalg.add_diagonal(matrix, diagonal))
        step = -linalg.apply_inverse(inverse, grad)
        return step, grad @ step

    def search_line(self, u: Array, step: Array, initial_slope: Array) -> Array:
        """Return the length of `step` at the first local minimum, visiting each piece in turn."""
        program, values, rates = self.program, *map(self.program.apply_rows, (u, step))
        offsets = values + self.estimates / self.penalties
        knots = jnp.concatenate([(limit - offsets) / rates for limit in (program.lo, program.hi)])
        product = program.hessian @ step
        slope, curvature = program.grad @ step + u @ product, step @ product

        def move_to_next_piece(old: _Piece) -> _Piece:
            end = jnp.min(jnp.where(knots > old.end, knots, np.inf))
            end = jnp.where(end < np.inf, end, 2 * old.end + 1)  # The last piece is unbounded.
            penalty_slope = self.compute_multipliers(values + end * rates) @ rates
            return _Piece(old.end, old.end_slope, end, slope + end * curvature + penalty_slope)

        zero = jnp.zeros_like(slope)
        first = _Piece(zero, initial_slope, zero, initial_slope)
        piece = lax.while_loop(
            lambda x: (x.end_slope < 0) & (x.end < np.inf), move_to_next_piece, first
        )
        fraction = piece.start_slope / (piece.start_slope - piece.end_slope)
        length = piece.start + (piece.end - piece.start) * fraction
        return jnp.where(jnp.isfinite(length), length, 1)


class _SearchState(NamedTuple):
    u: Array
    estimates: Array  # The multiplier estimates that define the current subproblem.
    penalty: Array
    subproblem_count: Any
    shift: Array  # The multiple of the identity that is added to the next Hessian.
    retry_shift: Array  # The least shift to try after a failed factorization.
    iteration_count: Any
    is_solved: Array


def solve_quadratic_program(
    program: QuadraticProgram, estimates: Array, is_needed: Array
) -> tuple[Array, Array]:
    """Return `u` and the multipliers, which are positive at upper limits, from `estimates`."""
    (row_count, size), eps = program.rows.shape, linalg.get_epsilon(program.grad)
    is_soft = program.is_elastic & (np.arange(row_count + size) < row_count)
    weights, min_shift = jnp.pad(program.weights, (0, size)), eps**_MIN_SHIFT_EXPONENT

    def run_iteration(old: _SearchState) -> _SearchState:
        subproblem = _Subproblem(program, old.estimates, jnp.where(is_soft, weights, old.penalty))
        before = subproblem.compute_multipliers(program.apply_rows(old.u))
        step, slope = subproblem.compute_newton_step(old.u, before, old.shift)
        is_definite, length = jnp.isfinite(slope), subproblem.search_line(old.u, step, slope)
        u = jnp.where(is_definite, old.u + length * step, old.u)

        after = subproblem.compute_multipliers(program.apply_rows(u))
        is_same_set = jnp.all(
            subproblem.find_active_rows(after) == subproblem.find_active_rows(before)
        )
        is_newton = (abs(length - 1) < _FULL_STEP_TOLERANCE) & (old.shift <= min_shift)
        tolerance = eps**0.5 * jnp.max(abs(u)) + get_rounding_tolerance(u)
        is_negligible = jnp.max(abs(step)) * jnp.maximum(length, 1) <= tolerance
        is_minimum = is_definite & ((is_same_set & is_newton) | is_negligible)
        estimates, count = jnp.where(is_soft, 0, after), old.subproblem_count + 1
        changes = abs(estimates - old.estimates) / old.penalty
        is_feasible = jnp.max(changes) <= tolerance + program.tolerance
        is_solved = is_minimum & (is_feasible | (count >= _MAX_SUBPROBLEM_COUNT))
        penalty = jnp.minimum(
            old.penalty * eps**_PENALTY_GROWTH_EXPONENT, eps**_MAX_PENALTY_EXPONENT
        )
        next_subproblem = select_tree(is_minimum, (estimates, penalty, count), old[1:4])

        # A new active row may make the Hessian definite, so try no shift first.
        relaxed = jnp.where(is_same_set & (old.shift > min_shift), old.shift / _SHIFT_GROWTH, 0)
        increased = jnp.maximum(_SHIFT_GROWTH * old.shift, old.retry_shift)
        shift = jnp.where(is_definite, relaxed, increased)
        retry_shift = jnp.where(is_definite & (old.shift > 0), old.shift, old.retry_shift)
        return _SearchState(
            u, *next_subproblem, shift, retry_shift, old.iteration_count + 1, is_solved
        )

    limit = _MIN_ITERATIONS + _ITERATIONS_PER_ROW * len(estimates)
    u, zero, count = jnp.zeros_like(program.grad), jnp.zeros_like(estimates[0]), np.int32(0)
    start = _SearchState(
        u, estimates, zero + _INITIAL_PENALTY, count, zero, zero + _INITIAL_SHIFT, count, ~is_needed
    )
    end = lax.while_loop(lambda x: ~x.is_solved & (x.iteration_count < limit), run_iteration, start)
    return end.u, end.estimates
