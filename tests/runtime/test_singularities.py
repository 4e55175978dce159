"""Models at a zero dose or time, where plain autodiff computes 0 * inf = NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import newtonjax as nj
from tests.support import assert_solved

TIMES = np.array([0.0, 1, 2, 4])
with np.errstate(divide="ignore"):
    LOG_TIMES = np.log(TIMES)

# Each model is 0 at t = 0 for all parameter values.
MODELS = {
    "power": lambda a, n, t: (t / a) ** n,
    "jitted": jax.jit(lambda a, n, t: jnp.sqrt(t / a) ** n),
    "inverse Hill": lambda a, n, t: 1 / (1 + (a / t) ** n),
    "log dose": lambda a, n, t: 1 / (1 + jnp.exp(n * (jnp.log(a) - jnp.log(t)))),
    "logs as data": lambda a, n, t: jax.nn.sigmoid(n * (LOG_TIMES - jnp.log(a))),
    "lag": lambda a, n, t: jnp.maximum(t - a / 6, 0) ** n,
    "where": lambda a, n, t: jnp.where(t > 0, jnp.exp(n * jnp.log(t / a)), 0),
}


@pytest.mark.parametrize("name", MODELS)
def test_least_squares_converges_with_a_zero_dose(name):
    model = MODELS[name]
    y = model(3.0, 0.5, jnp.array(TIMES))
    fit = nj.LeastSquares(lambda p, t: model(*p, t) - y)
    assert_solved(nj.newton_solve(fit, [2.0, 0.6], (TIMES,)), [3, 0.5])


def test_zero_dose_supports_vmap_jacobian_and_laplace(dtype):
    fit = nj.LeastSquares(lambda p, t, unit: (t / p[0]) ** p[1] - jnp.sqrt(t) / unit**0.5)

    def fit_dose_response(start, unit=3.0):
        return nj.newton_solve(fit, start, (TIMES, unit))

    assert_solved(jax.vmap(fit_dose_response)(np.array([[1, 0.5], [1, 2]])), [3, 0.5])
    best = np.array([3, 0.5])
    np.testing.assert_allclose(
        jax.jacrev(lambda u: fit_dose_response(best, u).w)(3.0), [1, 0], atol=1e-4
    )
    assert nj.laplace(fit, best, (TIMES, 3.0), dispersion=1.0).valid


def test_derivative_with_respect_to_zero_data_is_not_masked():
    def solve_with_slope(slope):
        return nj.newton_solve(lambda w: jnp.sqrt(1 + (w - 2) ** 2) + slope * w, 0.0).w

    assert jax.grad(solve_with_slope)(0.0) == pytest.approx(-1)


@pytest.mark.both_backends
def test_infinite_data_is_guarded_when_it_is_traced():
    sigmoid = nj.LeastSquares(lambda p, u, y: 1 / (1 + jnp.exp(p[1] * (p[0] - u))) - y)
    y = TIMES**2 / (TIMES**2 + 1.5**2)

    def fit_sigmoid(u):
        return nj.newton_solve(sigmoid, [0.1, 1.0], (u, y))

    assert_solved(jax.jit(fit_sigmoid)(LOG_TIMES), [np.log(1.5), 2])
    assert jax.grad(lambda shift: fit_sigmoid(LOG_TIMES + shift).w[0])(0.0) == pytest.approx(1)
