"""Restarts from perturbed points, which decide what second derivatives cannot.

A point that fails the test for a strict minimum may be a singular minimum, a saddle, an inflection,
or a stationary point of the violation. The solve restarts near it. A better result replaces it, and
its status stands once several restarts have found none.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.result import Status
from newtonjax.solver.batch_ops import select_tree
from newtonjax.solver.constrained.model import get_initial_floor
from newtonjax.solver.linalg import generate_pseudorandom_vector
from newtonjax.solver.state import Iterate, SolverInput
from newtonjax.solver.status import select_status

# A feasible point is perturbed by 1% in opposite directions, since an inflection descends in one.
_FEASIBLE_DISTANCE, _FEASIBLE_RESTART_COUNT = 0.01, 2
# After an infeasible point, three restarts begin 25% from that point or from `w0`.
_INFEASIBLE_DISTANCE, _INFEASIBLE_RESTART_COUNT = 0.25, 3
_MAX_RESTART_COUNT = 12  # More restarts indicate noise or a nondifferentiable point.
_MIN_MERIT_DECREASE = 1e-3  # An infeasible point is better if its violation is lower by 0.1%.


class Candidate(NamedTuple):
    """The result of one run of the iteration."""

    point: Iterate
    multipliers: Array
    violations: Array
    violation_scales: Array
    value_error: Array
    is_feasible: Any
    status: Any


class RestartState(NamedTuple):
    best: Candidate
    failure_count: Any  # The number of restarts since `best` was found.
    restart_count: Any

    def record_candidate(self, new: Candidate) -> tuple[RestartState, Array]:
        """Return the state after a run that ended at `new`, and whether `new` is the best point."""
        best, converged = self.best, Status.CONVERGED.value
        decrease, error = best.point.value - new.point.value, best.value_error + new.value_error
        is_confirmed = (decrease >= -error) & (new.status == converged) & (best.status != converged)
        is_lower = ~best.is_feasible | (decrease > error) | is_confirmed
        ratio = jnp.linalg.norm(new.violations / best.violation_scales)
        ratio /= jnp.linalg.norm(best.violations / best.violation_scales)
        # An unfinished search for a feasible point is no evidence that there is none.
        is_finished, was_finished = (x.status != Status.STALLED.value for x in (new, best))
        margin = jnp.where(is_finished & ~was_finished, _MIN_MERIT_DECREASE, -_MIN_MERIT_DECREASE)
        is_closer = ~best.is_feasible & (ratio < 1 + margin)
        is_better = jnp.where(new.is_feasible, is_lower, is_closer) | (self.restart_count == 0)
        is_evidence = best.is_feasible | (is_finished & was_finished)
        failure_count = jnp.where(is_better, 0, self.failure_count + is_evidence.astype(np.int32))
        best = select_tree(is_better, new, best)
        return RestartState(best, failure_count, self.restart_count + 1), is_better

    def get_status(self, is_conclusive: Array) -> Array:
        """Return the status of `best` if it needs no further restart, and otherwise RUNNING."""
        best, is_exhausted = self.best, self.restart_count > _MAX_RESTART_COUNT
        limit = jnp.where(best.is_feasible, _FEASIBLE_RESTART_COUNT, _INFEASIBLE_RESTART_COUNT)
        return select_status(
            (is_conclusive | (self.failure_count >= limit), best.status),
            (is_exhausted & best.is_feasible, Status.STALLED),
            (is_exhausted, best.status),
        )

    def create_restart_point(self, inputs: SolverInput) -> Array:
        is_feasible, bounds = self.best.is_feasible, inputs.bounds
        is_local = is_feasible | (self.restart_count % _INFEASIBLE_RESTART_COUNT == 0)
        w = jnp.where(is_local, self.best.point.w, bounds.clip(inputs.w0))
        seed = self.restart_count - jnp.where(is_feasible, self.failure_count, 0)
        z = generate_pseudorandom_vector(w, seed)
        distance = jnp.where(is_feasible, _FEASIBLE_DISTANCE, _INFEASIBLE_DISTANCE).astype(w.dtype)
        distance *= jnp.where(self.failure_count % 2 == 0, 1, -1)
        move = distance * (z + jnp.sign(z)) / 2 * jnp.maximum(abs(w), get_initial_floor(inputs))
        # Reflect the move at a bound, so that every parameter is perturbed.
        return bounds.clip(w + jnp.where(bounds.is_on_bound(w + move), -move, move))
