"""Newton's method without safeguards: each step is `-solve(jacobian, residuals)`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.result import Status
from newtonjax.solver import termination
from newtonjax.solver.algorithms.system_root import Linearization, classify_root
from newtonjax.solver.batch_ops import select_tree
from newtonjax.solver.degeneracy import TrajectorySummary, run_degeneracy_test
from newtonjax.solver.linalg import get_diagonal, get_epsilon
from newtonjax.solver.loop import Algorithm
from newtonjax.solver.problem import RootFindingProblem
from newtonjax.solver.scales import ErrorScales
from newtonjax.solver.state import Iterate, SolverInput, State
from newtonjax.solver.status import PENDING_TERMINATION_TEST, select_status
from newtonjax.solver.subproblems.dense import DenseSolver

_TERMINATION = termination.TerminationOptions(
    is_quadratic=True,
    max_stall_count=3,  # The limit on stalled trials is low, since the steps do not adapt.
    max_step_count=None,  # Only `max_steps` limits the steps, since no other stage follows.
    limit_status=PENDING_TERMINATION_TEST,
)


class _PureNewtonState(NamedTuple):
    w: Array  # The previous iterate.
    jacobian: Array  # The Jacobian at the previous iterate.
    trajectory: TrajectorySummary
    stall_count: Any


@dataclass(frozen=True)
class PureNewton(Algorithm):
    zeroes_start = True

    def initialize_state(self, inputs: SolverInput, start: Array) -> tuple[Iterate, Any, Array]:
        point = Iterate.from_parameters(inputs, start)
        jacobian = jnp.full((start.size, start.size), np.nan, start.dtype)
        carry = _PureNewtonState(start, jacobian, TrajectorySummary.from_start(start), np.int32(0))
        return point, carry, point.get_initial_status()

    def take_step(self, inputs: SolverInput, state: State) -> State:
        old, carry, eps = state.point, state.algorithm_state, get_epsilon(inputs.w0)
        linear = Linearization.from_parameters(inputs, old.w)
        is_zero = jnp.all(linear.residuals == 0)
        new = Iterate.from_parameters(inputs, old.w + jnp.where(is_zero, 0, linear.step))
        is_finite = new.is_finite() & jnp.all(jnp.isfinite(new.w))
        point = select_tree(is_finite, new, old)

        metrics = linear.compute_convergence_metrics(inputs, carry.w, carry.jacobian)
        diagonal = abs(get_diagonal(linear.jacobian))
        noise = ErrorScales.from_point(inputs, old, diagonal).rounding_error
        is_significant = abs(new.value - old.value) > noise
        is_stagnant = metrics.contraction_ratio >= termination.STAGNATION_RATIO
        stalls = jnp.where(is_significant, 0, carry.stall_count + is_stagnant.astype(np.int32))
        iteration = termination.IterationMetrics(metrics, stalls, state.steps)
        iteration = iteration._replace(is_step_exhausted=is_zero | (metrics.step_norm <= eps))
        status, converged = termination.check_termination(iteration, _TERMINATION)
        status = select_status((is_finite, status), default=Status.NON_FINITE)
        trajectory = carry.trajectory.record_step(point.w, new.w - old.w, metrics, is_significant)
        trajectory = trajectory._replace(diagonal=diagonal, has_converged=converged)
        carry = _PureNewtonState(old.w, linear.jacobian, trajectory, stalls)
        return state.record_step(point, carry, status)

    def finalize_state(self, inputs: SolverInput, state: State) -> State:
        """Classify the final point. The status is SADDLE if a nearby point has a lower value."""
        trajectory = state.algorithm_state.trajectory
        if isinstance(inputs.problem, RootFindingProblem):
            status = classify_root(inputs, state.point.w, trajectory.has_converged, state.status)
        else:
            status, w, _ = run_degeneracy_test(inputs, DenseSolver(), state, trajectory)
            status = select_status((jnp.isnan(w[0]), status), default=Status.SADDLE)
        return state._replace(status=jnp.where(state.is_pending(), status, state.status))
