"""Matrix-free steps by conjugate gradients, truncated at the trust region (Steihaug, 1983)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from newtonjax.solver.batch_ops import select_tree
from newtonjax.solver.linalg import SINGULARITY_EPSILONS, generate_pseudorandom_vector, get_epsilon
from newtonjax.solver.problem import LeastSquaresProblem, LinearMap, Problem, RootFindingProblem
from newtonjax.solver.scales import get_cbrt_epsilon, get_rounding_tolerance
from newtonjax.solver.state import Iterate, SolverInput
from newtonjax.solver.subproblems import interface
from newtonjax.solver.subproblems.bicgstab import run_bicgstab
from newtonjax.solver.subproblems.interface import (
    Spectrum,
    Subproblem,
    SubproblemSolution,
    SubproblemSolver,
)
from newtonjax.solver.termination import get_relative_tolerance

MAX_ITERATIONS = 10_000
_ITERATIONS_PER_UNKNOWN = 10  # CG's iteration limit per unknown. Exact arithmetic would need 1.
_SEARCH_ITERATIONS = 300  # The iteration limit of `find_nonpositive_curvature`.
# `find_nonpositive_curvature` uses the tolerance sqrt(eps) / 64, to detect small eigencomponents.
_SEARCH_MARGIN = 64
_MIN_CURVATURE_EPSILONS = 4  # CG treats a scaled curvature below 4 machine epsilons as zero.
_FLAT_STEP_RADII = 100  # The step at zero curvature, in multiples of the trust-region radius.
_PROBE_COUNT, _PASS_COUNT = 4, 4  # `_estimate_diagonal` makes 4 passes of 4 random products.
_LOG_DIAGONAL_ERROR = 1.5  # The assumed sampling error in the logarithm of `_estimate_diagonal`.


class Preconditioner(NamedTuple):
    diagonal: Array  # The magnitude of the matrix's diagonal, or an estimate of it.
    solve: Callable[..., Array] | None = None  # Applies a factorization. None uses `diagonal`.
    factor: Any = None  # The `SparseFactor` that `solve` applies.

    def apply_inverse(self, vector: Array, transpose: bool = False) -> Array:
        if self.solve is None:
            return vector / _replace_nonpositive(self.diagonal)
        return self.solve(vector, transpose)

    def record_iterations(self, count: Array) -> Any:
        """Return the solver's state after a solve of `count` iterations."""
        return self.factor and self.factor._replace(iteration_count=count)


@dataclass(frozen=True)
class ConjugateGradientSolver(SubproblemSolver):
    is_direct: ClassVar[bool] = False

    def create_model_operator(self, inputs: SolverInput, subproblem: Subproblem) -> LinearMap:
        problem, w = inputs.problem, subproblem.point.w
        if not isinstance(problem, LeastSquaresProblem):
            return create_hessian_operator(problem, w)
        jvp = problem.differentiator.linearize(problem.compute_residuals, w)[1]
        vjp = problem.differentiator.create_vjp(problem.compute_residuals, w)
        return lambda v: vjp(jvp(v))

    def create_preconditioner(
        self,
        inputs: SolverInput,
        w: Array,
        free: Array,
        matvec: LinearMap,
        is_symmetric: bool = True,
    ) -> Preconditioner:
        """Precondition `matvec`, a Hessian if `is_symmetric` and otherwise a system's Jacobian."""
        return Preconditioner(lax.stop_gradient(_estimate_diagonal(matvec, w)))

    def solve_subproblem(self, inputs: SolverInput, subproblem: Subproblem) -> SubproblemSolution:
        point, is_free, radius, forcing, _, is_running = subproblem
        matvec = restrict_operator(self.create_model_operator(inputs, subproblem), is_free)
        preconditioner = self.create_preconditioner(inputs, point.w, is_free, matvec)
        scaling = interface.compute_step_scaling(point, diagonal := preconditioner.diagonal)
        grad, radii = jnp.where(is_free & is_running, point.grad, 0), scaling * radius
        weights = diagonal + abs(grad) / (_FLAT_STEP_RADII * radii)

        cg = run_cg(matvec, -grad, preconditioner._replace(diagonal=weights), forcing, radii)
        length = _compute_boundary_step(cg.x, cg.direction, radii)
        step = jnp.where(cg.is_truncated, cg.x + length * cg.direction, cg.x)
        model_grad = length * cg.product - cg.residual  # Equals `grad + matvec(step)`.
        reduction = jnp.where(cg.is_truncated, -step @ model_grad / 2, 0)
        # Report `is_definite` only for an accurate solve, as an inexact one can miss low curvature.
        limit = jnp.maximum(interface.get_min_forcing(step), get_relative_tolerance(inputs))
        flags = cg.is_truncated, cg.is_solved & (forcing <= limit)
        state = preconditioner.record_iterations(cg.iteration_count)
        return SubproblemSolution(step, step, reduction, diagonal, diagonal, scaling, *flags, state)

    def estimate_spectrum(
        self, inputs: SolverInput, point: Iterate, size: Array, noise: Array, is_needed: Array
    ) -> Spectrum:
        free = inputs.bounds.is_free(point.w, point.grad)
        matvec = restrict_operator(create_hessian_operator(inputs.problem, point.w), free)
        preconditioner = self.create_preconditioner(inputs, point.w, jnp.asarray(free), matvec)
        cg = find_nonpositive_curvature(matvec, preconditioner, free & is_needed)
        directions = jnp.stack([cg.direction, cg.x])
        return Spectrum(directions, ~cg.is_solved, jnp.array(False), jnp.zeros_like(point.w))

    def solve_linear_system(self, inputs: SolverInput, w: Array, free: Array, rhs: Array) -> Array:
        problem, is_symmetric = inputs.problem, not isinstance(inputs.problem, RootFindingProblem)
        modes = problem.differentiator
        linearize = modes.linearize if is_symmetric else modes.linearize_for_transpose
        matvec = restrict_operator(linearize(problem.evaluate_optimality_residual, w)[1], free)
        preconditioner = self.create_preconditioner(inputs, w, free, matvec, is_symmetric)
        if is_symmetric:
            solve = partial(_solve_symmetric, preconditioner)
            return lax.custom_linear_solve(matvec, rhs, solve, symmetric=True)
        solve, solve_transposed = (
            partial(_solve_nonsymmetric, preconditioner, x) for x in (False, True)
        )
        return lax.custom_linear_solve(
            matvec, rhs, solve, solve_transposed if modes.can_transpose(w) else None
        )


def _solve_symmetric(preconditioner: Preconditioner, matvec: LinearMap, rhs: Array) -> Array:
    """Return the solution to working precision, or NaN if CG does not converge."""
    cg = run_cg(matvec, rhs, preconditioner, _MIN_CURVATURE_EPSILONS * get_epsilon(rhs))
    return jnp.where(cg.squared_norm <= get_epsilon(rhs) * rhs.size, cg.x, jnp.nan)


def _solve_nonsymmetric(
    preconditioner: Preconditioner, transpose: bool, matvec: LinearMap, rhs: Array
) -> Array:
    """Return the solution to working precision, or NaN if BiCGSTAB does not converge."""
    apply, weights = partial(preconditioner.apply_inverse, transpose=transpose), jnp.ones_like(rhs)
    x = run_bicgstab(matvec, rhs, apply, weights, get_rounding_tolerance(rhs)).x
    # BiCGSTAB updates its residual by a recurrence, which can drift from the true residual.
    is_solved = jnp.max(abs(matvec(x) - rhs)) <= get_cbrt_epsilon(rhs) * jnp.max(abs(rhs))
    return jnp.where(is_solved, x, jnp.nan)


def create_hessian_operator(problem: Problem, w: Array) -> LinearMap:
    return problem.differentiator.linearize(problem.compute_gradient, w)[1]


def restrict_operator(matvec: LinearMap, free: Array) -> LinearMap:
    return lambda v: jnp.where(free, matvec(jnp.where(free, v, 0)), v)


def _replace_nonpositive(values: Array) -> Array:
    return jnp.where(values > 0, values, 1)


def _estimate_diagonal(matvec: LinearMap, like: Array) -> Array:
    """Estimate the diagonal of `matvec` by rescaling until every row has about unit norm."""

    def update_row_scale(pass_index: Array, scale: Array) -> Array:
        def add_probe_norm(probe_index: Array, total: Array) -> Array:
            z = generate_pseudorandom_vector(like, pass_index * _PROBE_COUNT + probe_index)
            z = z / 2 + jnp.sign(z) * 3 / 4  # About ±1, with distinct entries that cannot cancel.
            return total + abs(scale * matvec(scale * z))

        norms = lax.fori_loop(0, _PROBE_COUNT, add_probe_norm, jnp.zeros_like(like)) / _PROBE_COUNT
        return scale / jnp.sqrt(_replace_nonpositive(jnp.where(jnp.isfinite(norms), norms, 0)))

    scale = lax.fori_loop(0, _PASS_COUNT, update_row_scale, jnp.ones_like(like))
    # Shrink the logarithms toward their mean, so that sampling error does not distort the scaling.
    logs = -2 * jnp.log(scale)
    logs = logs - jnp.clip(logs - jnp.mean(logs), -_LOG_DIAGONAL_ERROR, _LOG_DIAGONAL_ERROR)
    return jnp.where(scale == 1, 0, jnp.exp(logs))


class CGState(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    product: Array  # `matvec(direction)`.
    rho: Array  # The previous residual times its preconditioned form.
    squared_norm: Array  # The squared norm of `residual`, weighted by the inverse diagonal.
    iteration_count: Array
    is_solved: Array
    is_truncated: Array  # Whether CG stopped at the trust-region boundary or nonpositive curvature.


def run_cg(
    matvec: LinearMap,
    rhs: Array,
    preconditioner: Preconditioner,
    forcing: Array | float,
    radii: Array | float = jnp.inf,
    max_iterations: int = MAX_ITERATIONS,
    flat_epsilons: float = _MIN_CURVATURE_EPSILONS,  # In machine epsilons, the zero threshold.
) -> CGState:
    """Solve `matvec(x) = rhs` to the relative residual `forcing`, or until `x` exceeds `radii`."""
    diagonal = _replace_nonpositive(preconditioner.diagonal)
    min_curvature = flat_epsilons * get_epsilon(rhs)
    scale = _replace_nonpositive(jnp.max(abs(rhs) / jnp.sqrt(diagonal)))  # Prevents overflow.
    rhs, radii = rhs / scale, jnp.asarray(radii, rhs.dtype) / scale
    initial = rhs @ (rhs / diagonal)

    def run_iteration(cg: CGState) -> CGState:
        z = preconditioner.apply_inverse(cg.residual)
        rho = cg.residual @ z if preconditioner.solve else cg.squared_norm
        p = z + rho / cg.rho * cg.direction
        curvature = p @ (product := matvec(p))
        x, residual = cg.x + rho / curvature * p, cg.residual - rho / curvature * product
        squared_norm = residual @ (residual / diagonal)
        is_positive = curvature > min_curvature * (p @ (diagonal * p))
        is_truncated = ~(is_positive & (interface.compute_rms_norm(x, radii) <= 1))
        count, is_solved = cg.iteration_count + 1, squared_norm <= forcing**2 * initial
        new = CGState(x, residual, p, product, rho, squared_norm, count, is_solved, is_truncated)
        return select_tree(
            is_truncated, cg._replace(direction=p, product=product, is_truncated=is_truncated), new
        )

    limit = min(max_iterations, _ITERATIONS_PER_UNKNOWN * (rhs.size + 2))
    flags = initial == 0, jnp.bool(False)
    cg = lax.while_loop(
        lambda cg: ~cg.is_solved & ~cg.is_truncated & (cg.iteration_count < limit),
        run_iteration,
        CGState(0 * rhs, rhs, 0 * rhs, 0 * rhs, initial, initial, jnp.int32(0), *flags),
    )
    return cg._replace(x=cg.x * scale, residual=cg.residual * scale)


def find_nonpositive_curvature(
    matvec: LinearMap, preconditioner: Preconditioner, free: Array
) -> CGState:
    """Search for a direction of nonpositive curvature, by CG on a pseudorandom right-hand side."""
    diagonal = _replace_nonpositive(preconditioner.diagonal)
    rhs = jnp.where(free, generate_pseudorandom_vector(diagonal) * jnp.sqrt(diagonal), 0)
    forcing = get_epsilon(rhs) ** 0.5 / _SEARCH_MARGIN
    limits = (_SEARCH_ITERATIONS, SINGULARITY_EPSILONS)
    return run_cg(matvec, rhs, preconditioner, forcing, jnp.inf, *limits)


def _compute_boundary_step(x: Array, direction: Array, radii: Array) -> Array:
    """Return the positive `t` at which `x + t * direction` leaves the trust region."""
    scale = jnp.max(abs(direction / radii))
    x, direction = x / radii, direction / radii / scale
    a, b, c = jnp.mean(direction**2), jnp.mean(x * direction), jnp.mean(x**2) - 1
    return (jnp.sqrt(jnp.maximum(b**2 - a * c, 0)) - b) / a / scale
