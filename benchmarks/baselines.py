"""Baseline solvers for one problem.

Each solver takes an objective, the initial point `w0`, the objective's `args` and the tolerance
`tol`, and returns the solution and the step count.
"""

import jax
import jax.numpy as jnp
import lineax
import optax
import optimistix
from jax import lax


def run_undamped_newton(loss, w0, args, tol):
    """Minimize `loss` with an undamped Newton loop."""

    def take_step(state):
        w, _, steps = state
        newton_step = jnp.linalg.solve(jax.hessian(loss)(w, *args), jax.grad(loss)(w, *args))
        return w - newton_step, jnp.max(abs(newton_step)), steps + 1

    w, _, steps = lax.while_loop(lambda s: (s[1] > tol) & (s[2] < 50), take_step, (w0, jnp.inf, 0))
    return w, steps


def solve_optimistix_newton(loss, w0, args, tol):
    solver = optimistix.Newton(tol, tol, linear_solver=lineax.Cholesky())
    tags = frozenset({lineax.positive_semidefinite_tag})
    return _unpack_solution(
        optimistix.root_find(
            lambda w, args: jax.grad(loss)(w, *args), solver, w0, args, tags=tags, throw=False
        )
    )


def solve_optimistix_root(f, x0, args, tol):
    solver = optimistix.Newton(tol, tol)
    return _unpack_solution(
        optimistix.root_find(lambda x, a: f(x, *a), solver, x0, args, throw=False)
    )


def solve_optimistix_levenberg_marquardt(residual, w0, args, tol):
    solver = optimistix.LevenbergMarquardt(tol, tol, linear_solver=lineax.Normal(lineax.Cholesky()))
    return _unpack_solution(
        optimistix.least_squares(lambda w, a: residual(w, *a), solver, w0, args, throw=False)
    )


def _unpack_solution(solution):
    return solution.value, solution.stats["num_steps"]


def solve_optax_lbfgs(loss, w0, args, tol):
    def compute_loss(w):
        return loss(w, *args)

    optimizer, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(compute_loss)

    def compute_parameter_updates(w, state):
        value, grad = value_and_grad(w, state=state)
        return optimizer.update(grad, state, w, value=value, grad=grad, value_fn=compute_loss)

    return _run_optimizer(optimizer, compute_parameter_updates, w0, tol, 100)


def solve_optax_gradient_ascent(loss, w0, args, tol):
    """Run gradient ascent on `-loss` with the learning rate `1.3 / max_eigenvalue`.

    `max_eigenvalue` is the largest Hessian eigenvalue at `w0`. The curvature of a logistic loss is
    largest at `w0 == 0`, so that learning rate is stable at every iterate.
    """
    hessian_matvec = jax.linearize(lambda w: jax.grad(loss)(w, *args), w0)[1]
    dominant_vector = lax.fori_loop(
        0, 5, lambda _, v: hessian_matvec(v / jnp.linalg.norm(v)), jnp.ones_like(w0)
    )
    optimizer = optax.sgd(1.3 / jnp.linalg.norm(dominant_vector))
    return _run_optimizer(
        optimizer, lambda w, state: optimizer.update(jax.grad(loss)(w, *args), state), w0, tol, 2000
    )


def _run_optimizer(optimizer, compute_parameter_updates, w0, tol, max_steps):
    def take_step(carry):
        w, state, _, steps = carry
        updates, state = compute_parameter_updates(w, state)
        return w + updates, state, jnp.max(abs(updates)), steps + 1

    start = (w0, optimizer.init(w0), jnp.inf, 0)
    w, _, _, steps = lax.while_loop(lambda c: (c[2] > tol) & (c[3] < max_steps), take_step, start)
    return w, steps
