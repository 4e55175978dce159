"""The interface between the trust-region algorithm and its linear algebra."""

from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax.numpy as jnp
from jax import Array

from newtonjax.solver.scales import compute_curvature_scale, get_sqrt_epsilon
from newtonjax.solver.state import Iterate, SolverInput

MAX_FORCING = 0.1  # The largest relative residual at which an iterative linear solve may stop.
_MAX_EXACT_FORCING = 1e-5  # Caps `get_min_forcing`, since sqrt(eps) is too large in float32.


class Subproblem(NamedTuple):
    point: Iterate
    is_free: Array  # The mask of the coordinates without an active bound.
    radius: Array  # The trust-region radius, which limits `compute_rms_norm(step, scaling)`.
    forcing: Array  # The relative residual that an iterative solver should reach.
    use_exact_hessian: Array  # Whether least squares uses the exact Hessian, not Gauss-Newton's.
    is_running: Array  # If False, inner loops should not iterate for this batch element.


class SubproblemSolution(NamedTuple):
    step: Array
    newton_step: Array  # The undamped Newton step, or `step` for an iterative solver.
    damping_reduction: Array  # The predicted objective decrease in excess of `-grad @ step / 2`.
    diagonal: Array  # The magnitude of the Hessian's diagonal.
    pivots: Array  # Any vector whose relative change measures the change in the Hessian.
    scaling: Array  # The scale of each coordinate, from `compute_step_scaling`.
    is_damped: Array
    is_definite: Array  # Whether the Hessian is numerically positive definite.
    solver_state: Any = None  # The argument of `SubproblemSolver.bind_state` for the next step.


class Spectrum(NamedTuple):
    """The sign of the exact Hessian's smallest eigenvalue, and its lowest-curvature directions."""

    directions: Array  # One per row. Row 0 combines all directions of negligible curvature.
    is_singular: Array  # Whether the minimum eigenvalue is at most its rounding error.
    is_indefinite: Array  # Whether the minimum eigenvalue is below minus its rounding error.
    min_curvature_direction: Array  # The lowest eigenvector, scaled to unit curvature, or zeros.


class SubproblemSolver(Protocol):
    """A hashable linear solver for `TrustRegion` and for implicit differentiation."""

    is_direct: ClassVar[bool]  # Whether the solver forms and factorizes the Hessian.

    def create_state(self, inputs: SolverInput) -> Any:
        """Return the pytree that the solver carries from one step to the next."""
        return None

    def bind_state(self, state: Any) -> Self:
        return self

    def solve_subproblem(self, inputs: SolverInput, subproblem: Subproblem) -> SubproblemSolution:
        """Approximately minimize the quadratic model within the trust region."""

    def estimate_spectrum(
        self, inputs: SolverInput, point: Iterate, size: Array, noise: Array, is_needed: Array
    ) -> Spectrum:
        """Return the `Spectrum`. `size` scales parameters whose curvature is below `noise`."""

    def solve_linear_system(self, inputs: SolverInput, w: Array, free: Array, rhs: Array) -> Array:
        """Solve for `rhs` differentiably, with the Jacobian of the optimality residual."""


def compute_step_scaling(point: Iterate, diagonal: Array) -> Array:
    """Return each coordinate's trust-region scale: |w|, with a floor so that w can change sign."""
    floor = jnp.minimum(compute_curvature_scale(point.value, diagonal), 1)
    scaling = jnp.maximum(abs(point.w), floor)
    return jnp.where(scaling > 0, scaling, 1)


def compute_rms_norm(step: Array, scaling: Array) -> Array:
    return jnp.sqrt(jnp.mean((step / scaling) ** 2))


def get_min_forcing(like: Array) -> float:
    """Return the relative residual at which an iterative solve is as good as a direct one."""
    return min(get_sqrt_epsilon(like), _MAX_EXACT_FORCING)
