"""Derivatives of a constrained solution, from the KKT system of its active constraints."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from newtonjax.solver import linalg
from newtonjax.solver.constrained.model import (
    Constraints,
    compute_row_norms,
    get_box,
    get_initial_floor,
)
from newtonjax.solver.differentiation import Differentiator
from newtonjax.solver.problem import Problem
from newtonjax.solver.scales import get_typical_magnitude
from newtonjax.solver.state import Bounds, SolverInput

# The multipliers' block is regularized by 16 epsilons, so that redundant rows are not singular.
_REGULARIZATION_EPSILONS = 16


@dataclass(frozen=True)
class _Lagrangian(Problem):
    """The Lagrangian of `[w, multipliers]`, whose gradient is 0 at a solution."""

    objective: Problem
    constraints: Constraints
    targets: Array  # The limit at which each constraint is active.

    @property
    def differentiator(self) -> Differentiator:
        return self.objective.differentiator.combine_modes(self.constraints.differentiator)

    def compute_gradient(self, z: Array) -> Array:
        w, multipliers = jnp.split(z, [len(z) - len(self.targets)])
        grad = self.objective.compute_gradient(w)
        grad += self.constraints.compute_weighted_gradient(multipliers, w)
        return jnp.concatenate([grad, self.constraints.fn(w) - self.targets])


def build_kkt_input(inputs: SolverInput, multipliers: Array) -> SolverInput:
    """Return the problem in `[w, multipliers]`, with each inactive multiplier fixed at 0."""
    (lo, hi), box = inputs.constraints.limits, get_box(inputs)
    is_active = (multipliers != 0) | (lo == hi)
    targets = jnp.where(is_active, jnp.where(multipliers > 0, hi, lo), 0)
    widths = jnp.where(is_active, np.inf, jnp.zeros_like(targets))
    bounds = Bounds(jnp.concatenate([box.lo, -widths]), jnp.concatenate([box.hi, widths]))
    return SolverInput(
        _Lagrangian(inputs.problem, inputs.constraints, targets), inputs.w0, bounds, None, 0
    )


def solve_kkt_system(inputs: SolverInput, z: Array, free: Array, rhs: Array) -> Array:
    """Solve with the Hessian of the Lagrangian of `build_kkt_input`, on the `free` coordinates."""
    problem, size = inputs.problem, len(inputs.w0)
    matrix = problem.compute_value_and_jacobian(problem.compute_gradient, z)[1]
    matrix = jnp.where(free[None] & free[:, None], matrix, 0)
    # Scale both blocks to entries of at most 1, so that the regularization has no unit.
    floor = get_initial_floor(inputs._replace(bounds=Bounds()))
    scale = lax.stop_gradient(jnp.maximum(abs(z[:size]), floor))
    blocks = lax.stop_gradient(matrix[:, :size]) * scale[None]
    unit = jnp.sqrt(get_typical_magnitude(jnp.max(abs(blocks[:size]) * scale[:, None])))
    row_norms = get_typical_magnitude(compute_row_norms(blocks[size:]))
    scale = jnp.concatenate([scale / unit, unit / row_norms])
    shifts = -_REGULARIZATION_EPSILONS * linalg.get_epsilon(z) * (np.arange(len(z)) >= size)
    matrix = matrix * scale[None] * scale[:, None]
    matrix += jnp.diag(jnp.where(free, shifts.astype(z.dtype), 1))
    return scale * jnp.linalg.solve(matrix, scale * rhs)
