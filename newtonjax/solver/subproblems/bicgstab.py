"""Matrix-free solves with a nonsymmetric matrix, by BiCGSTAB (van der Vorst, 1992)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from newtonjax.solver.linalg import generate_pseudorandom_vector
from newtonjax.solver.problem import LinearMap

_MAX_ITERATIONS = 20_000  # The limit on products, which equals that of CG on the normal equations.
_ITERATIONS_PER_UNKNOWN = 20  # The limit on products per unknown. Exact arithmetic would need 2.
# The floor on the cosine in the minimal-residual step, which prevents a breakdown if the matrix is
# nearly skew-symmetric (Sleijpen and van der Vorst, 1995).
_MIN_COSINE = 0.7


class BiCGStabState(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    product: Array  # The preconditioned matrix times `direction`.
    rho: Array  # The shadow vector times the residual at the last biconjugate step.
    alpha: Array
    relative_residual: Array
    iteration_count: Any  # The number of products with the matrix.


def run_bicgstab(
    matvec: LinearMap, rhs: Array, precondition: LinearMap, weights: Array, forcing: Array | float
) -> BiCGStabState:
    """Solve `matvec(x) = rhs` until the norm of `weights * residual` has shrunk by `forcing`.

    Iterations alternate between a biconjugate step and a minimal-residual step. Each applies
    `precondition` once, so an exact preconditioner needs one iteration.
    """
    scale = jnp.max(abs(weights * rhs))  # Dividing by `scale` prevents overflow.
    rhs = rhs / jnp.where(scale == 0, 1, scale)
    shadow = weights**2 * rhs * (1 + generate_pseudorandom_vector(rhs) / 2)
    initial_norm = jnp.linalg.norm(weights * rhs)

    def take_biconjugate_step(old: BiCGStabState, product: Array) -> tuple[BiCGStabState, Array]:
        rho = shadow @ old.residual
        alpha = rho / (shadow @ product)
        return old._replace(
            residual=old.residual - alpha * product, product=product, rho=rho, alpha=alpha
        ), alpha

    def take_minimal_residual_step(
        old: BiCGStabState, product: Array
    ) -> tuple[BiCGStabState, Array]:
        s, t = weights * old.residual, weights * product
        ratio = jnp.linalg.norm(s) / jnp.linalg.norm(t)
        cosine = s @ t / (t @ t) / ratio
        omega = ratio * jnp.where(cosine < 0, -1, 1) * jnp.maximum(abs(cosine), _MIN_COSINE)
        residual = old.residual - omega * product
        beta = shadow @ residual / old.rho * old.alpha / omega
        direction = residual + beta * (old.direction - omega * old.product)
        return old._replace(residual=residual, direction=direction), omega

    def run_iteration(old: BiCGStabState) -> BiCGStabState:
        is_even = old.iteration_count % 2 == 0
        update = precondition(jnp.where(is_even, old.direction, old.residual))
        steps = take_biconjugate_step, take_minimal_residual_step
        new, length = lax.cond(is_even, *steps, old, matvec(update))
        error = jnp.linalg.norm(weights * new.residual) / initial_norm
        count = old.iteration_count + 1
        return new._replace(
            x=old.x + length * update, relative_residual=error, iteration_count=count
        )

    limit = min(_MAX_ITERATIONS, _ITERATIONS_PER_UNKNOWN * (rhs.size + 2))
    zeros, one = jnp.zeros_like(rhs), jnp.ones_like(scale)
    end = lax.while_loop(
        lambda state: (state.relative_residual > forcing) & (state.iteration_count < limit),
        run_iteration,
        BiCGStabState(zeros, rhs, rhs, zeros, one, one, jnp.sign(scale), np.int32(0)),
    )
    return end._replace(x=end.x * scale)
