"""Linear models with sparse design matrices."""

import jax
import numpy as np
import pytest
from jax.experimental.sparse import BCOO, BCSR
from scipy import sparse

import newtonjax as nj
from tests.support import (
    assert_solved,
    fit_liblinear_lasso,
    fit_logistic_irls,
    solve_expecting_failure,
)

# The design matrix has more than `_MAX_SMALL_ELEMENTS` entries, so it is not converted to dense.
ROWS, COLUMNS = 2000, 140


@pytest.fixture
def data(rng):
    """Return data with an intercept, a zero row, a zero column and uneven column densities."""
    X = rng.normal(size=(ROWS, COLUMNS)) * (
        rng.random((ROWS, COLUMNS)) < 0.01 + 0.5 / np.arange(1, 141)
    )
    X[:, 0], X[5], X[:, 9] = 1, 0, 0
    return X, 1.0 * (X @ rng.normal(0, 0.3, COLUMNS) + rng.logistic(size=ROWS) > 0)


def make_padded_bcoo(X):
    """Return `X` as a BCOO matrix with 7 padding entries, which have out-of-bounds indices."""
    indices = np.vstack([np.argwhere(X), [X.shape] * 7]).astype(np.int32)
    return BCOO((np.append(X[X != 0], np.zeros(7)), indices), shape=X.shape)


def test_logistic_accepts_each_sparse_format(data, dtype):
    (X, y), start = data, np.zeros(COLUMNS, dtype)
    expected, padded = fit_logistic_irls(X, y, 1.0), make_padded_bcoo(X)
    csr = sparse.csr_array(X)
    for matrix in csr, sparse.coo_matrix(X), padded, BCSR.from_scipy_sparse(csr):
        assert_solved(nj.newton_solve(nj.Logistic(1.0), start, (matrix, y)), expected)


def test_solution_is_differentiable_in_traced_sparse_matrix(data):
    X, y = data
    matrix = make_padded_bcoo(X)

    def solve_scaled_problem(scale):
        scaled = BCOO((matrix.data * scale, matrix.indices), shape=X.shape)
        return nj.newton_solve(nj.Logistic(1.0), np.zeros(COLUMNS), (scaled, y)).w

    difference = (
        fit_logistic_irls(X * (1 + 1e-6), y, 1.0) - fit_logistic_irls(X * (1 - 1e-6), y, 1.0)
    ) / 2e-6
    np.testing.assert_allclose(
        jax.jvp(solve_scaled_problem, (1.0,), (1.0,)),
        [fit_logistic_irls(X, y, 1.0), difference],
        atol=1e-7,
    )


def test_sparse_lasso_path_ignores_zero_weight_row(data):
    (X, y), penalties = data, np.array([1.0, 8.0])
    expected = [fit_liblinear_lasso(X[1:], y[1:], l1) for l1 in penalties]
    X[0, 3] = np.nan
    args = sparse.csr_array(X), y, np.arange(ROWS) > 0
    solve_batch = jax.vmap(lambda l1: nj.newton_solve(nj.Logistic(l1=l1), np.zeros(COLUMNS), args))
    assert_solved(result := solve_batch(penalties), expected, atol=1e-7)
    assert np.array_equal(result.w == 0, np.equal(expected, 0))


def test_sparse_solve_fails_on_collinearity_and_separation(data):
    X, y = data
    X[:, 9] = X[:, 1] + X[:, 2]
    result = solve_expecting_failure("logistic", np.zeros(COLUMNS), (sparse.csr_array(X), y))
    assert result.status == nj.Status.COLLINEAR
    X[:, 9] += y * (np.arange(ROWS) < 20)
    result = solve_expecting_failure("logistic", np.zeros(COLUMNS), (sparse.csr_array(X), y))
    assert result.status != nj.Status.CONVERGED


def test_sparse_memory_is_proportional_to_nonzeros():
    """A dense copy of the 100,000 x 100,000 design matrix `X` would take 80 GB."""
    size = 100_000
    y, X = np.linspace(-1, 1, size), sparse.eye_array(size)
    assert_solved(nj.newton_solve(nj.Gaussian(1.0), np.zeros(size), (X, y)), y / 2)
