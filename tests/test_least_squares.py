"""Nonlinear least squares."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import newtonjax as nj
from benchmarks import nist
from tests.support import REFERENCE, assert_solved, needs_reference


def test_least_squares_matches_minpack(rng, dtype):
    t = np.linspace(0, 4, 50)
    y = 3 * np.exp(-1.3 * t) + 0.5 + 0.05 * rng.standard_normal(50)

    def compute_residuals(p, exp=jnp.exp):
        return p[0] * exp(-p[1] * t) + p[2] - y

    expected = optimize.leastsq(compute_residuals, np.ones(3), (np.exp,), ftol=1e-15, xtol=1e-15)[0]
    result = nj.newton_solve(nj.LeastSquares(compute_residuals), [20.0, 9.0, -3.0])
    assert_solved(result, expected, atol=1e-7)
    value = np.sum(compute_residuals(expected, np.exp) ** 2) / 2
    assert result.value == pytest.approx(value, rel=1e-4)


def test_fit_converges_where_the_normal_equations_are_singular():
    A = np.vander(np.linspace(0, 1, 60), 13)
    assert np.linalg.cond(A) > 1e8
    result = nj.newton_solve(nj.LeastSquares(lambda w: A @ w - A.sum(1)), np.zeros(13))
    assert_solved(result, np.ones(13), atol=1e-6)


def test_start_at_a_maximum_converges_to_a_minimum():
    result = nj.newton_solve(nj.LeastSquares(lambda x: jnp.array([x**2 - 4, x / 10])), 0.0)
    assert_solved(result, (np.sign(result.w) or 1) * np.sqrt(4 - 0.005))


@needs_reference
@pytest.mark.parametrize("path", sorted(REFERENCE.glob("nist/*.dat")), ids=lambda path: path.stem)
def test_least_squares_matches_nist_certified_values(path):
    case = nist.load_nist_case(path)
    for start in case.starts:
        result = nj.newton_solve(nj.LeastSquares(case.residual), start)
        assert result.converged
        np.testing.assert_allclose(result.w, case.certified, rtol=1e-6)
