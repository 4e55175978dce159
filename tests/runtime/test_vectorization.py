"""Tests that a Python loop in f is vectorized, and keeps its values and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import newtonjax as nj
from newtonjax.runtime.tracing import trace_function

ROW_COUNT = 70
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((ROW_COUNT, 20)), RNG.standard_normal(ROW_COUNT)


def sum_over_numpy_rows(w):
    total = 0.0
    for x, y in zip(X, Y, strict=True):
        total += (jnp.dot(x, w) - y) ** 2 / 2
    return total


def sum_over_jax_entries(w):
    total = w[0]
    for i, y in enumerate(jnp.asarray(Y)):
        total -= jnp.where(y > 0, jax.nn.softplus(w[i % 20] * y), jnp.sin(w[3]))
        total += w[-1] ** 2
    return total


def sum_in_nested_loops(w):
    scores = [sum(x * w[j] for j, x in enumerate(row)) for row in X[:12]]
    return jnp.array([jnp.tanh(score) for score in scores])


def accumulate_with_reuse(w):
    """Return partial sums too, so that the chain of additions cannot be merged."""
    total, partial_sums = 0.0, []
    for y in Y:
        total = total + jnp.exp(w[0] * y) * jnp.cos(w[1] + y) / (1 + (w[2] * y) ** 2)
        partial_sums.append(total)
    return jnp.stack(partial_sums[::9])


def sum_with_branches(w):
    def compute_term(y):
        return jax.lax.cond(y > 0, lambda: jnp.sqrt(y * jnp.exp(w[0])), lambda: w[1] ** 2)

    compute_term = jax.jit(compute_term)
    return sum(compute_term(y) + jnp.exp(jnp.sin(w[2] * y) * w[3]) ** 2 for y in Y)


def count_equations(eqns):
    nested = (count_equations(x.params["jaxpr"].eqns) for x in eqns if x.primitive.name == "jit")
    return len(eqns) + sum(nested)


@pytest.mark.parametrize(
    "f",
    [
        sum_over_numpy_rows,
        jax.jit(sum_over_numpy_rows),
        sum_over_jax_entries,
        sum_in_nested_loops,
        accumulate_with_reuse,
        sum_with_branches,
    ],
)
def test_vectorized_function_has_the_same_value_and_gradient(f):
    w = np.linspace(-0.5, 0.7, 20)
    traced, _ = trace_function(f, [jax.typeof(w)])
    assert (
        count_equations(traced.program.body.eqns) < count_equations(jax.make_jaxpr(f)(w).eqns) / 2
    )
    expected, compute_expected_gradient = jax.vjp(f, w)
    value, compute_gradient = jax.vjp(traced, w)
    np.testing.assert_allclose(value, expected, 1e-13)
    np.testing.assert_allclose(compute_gradient(value), compute_expected_gradient(value), 1e-11)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_loop_over_observations_gives_the_least_squares_solution(dtype):
    def fit_line(y):
        def compute_loss(w):
            return sum((w[0] + w[1] * x[0] - y[i]) ** 2 for i, x in enumerate(X.astype(dtype)))

        return nj.newton_solve(compute_loss, np.zeros(2, dtype)).w

    pseudoinverse = np.linalg.pinv(np.column_stack([np.ones(ROW_COUNT), X[:, 0]]))
    w, tangent = jax.jvp(fit_line, (Y.astype(dtype),), (X[:, 1].astype(dtype),))
    tolerance = 100 * np.finfo(dtype).eps
    np.testing.assert_allclose(w, pseudoinverse @ Y, atol=tolerance)
    np.testing.assert_allclose(tangent, pseudoinverse @ X[:, 1], atol=tolerance)
