"""Data that float32 cannot represent, and input types that JAX does not support."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO

import newtonjax as nj
from tests.support import TABLE_X, TABLE_Y, assert_solved

pytestmark = pytest.mark.usefixtures("x64_off")
U = np.linspace(0, 4, 40)
TIMESTAMPS, Y = 1.7e9 + 60 * U, 3 * np.exp(-U / 2)
DECAY = nj.LeastSquares(lambda p, t, y: p[0] * jnp.exp(-p[1] * (t - t[0]) / 60) - y)


def test_solve_preserves_timestamp_precision():
    for result in (
        nj.newton_solve(DECAY, [1.0, 1.0], (TIMESTAMPS, Y)),
        nj.newton_solve(DECAY, jnp.ones(2), (pd.Series(TIMESTAMPS), Y)),
        nj.batch_solve(
            DECAY, [1.0, 1.0], (TIMESTAMPS, [Y.tolist()] * 3), in_axes=(None, (None, 0))
        ),
        nj.batch_solve(DECAY, [1.0, 1.0], (np.stack([60 * U, TIMESTAMPS]), np.stack([Y, Y]))),
    ):
        assert result.w.dtype == np.float32
        assert_solved(result, [3, 0.5])


def test_solve_preserves_short_intervals_between_distant_timestamps(rng):
    starts = 1.7e9 + rng.uniform(0, 3e7, 50)
    intervals = nj.LeastSquares(lambda w, times: times[:, 1] - times[:, 0] - w)
    assert_solved(nj.newton_solve(intervals, 1.0, (np.column_stack([starts, starts + 20]),)), 20)


def test_solve_preserves_timestamp_precision_under_transformations():
    def fit_height(scale):
        return nj.newton_solve(DECAY, [1.0, 1.0], (TIMESTAMPS, scale * Y)).w[0]

    assert jax.jit(jax.vmap(fit_height))(np.array([1.0, 2.0])) == pytest.approx([3, 6], rel=1e-5)
    assert jax.grad(jax.jit(fit_height))(2.0) == pytest.approx(3, rel=1e-5)
    batch = jax.vmap(lambda t: nj.newton_solve(DECAY, [1.0, 1.0], (t, Y)))
    assert_solved(batch(np.stack([TIMESTAMPS, TIMESTAMPS + 7])), [3, 0.5])


MILLISECONDS = 1_700_000_000_000 + np.arange(0, 50, 10)
SECONDS = (MILLISECONDS - 1_698_300_000_000).astype(np.uint32)


@pytest.mark.parametrize(
    ("residual", "args"),
    [
        (lambda w, t: w - (t - 1.7e9), (SECONDS,)),
        (lambda w, t: w - (t[1] - t[0]), (np.array([1.7e9, 1.7e9 + 20]),)),
        (lambda w, a, b: w - 200 * (a - b), (np.array(2459000.6), np.array(2459000.5))),
        (lambda w: w - jnp.subtract(MILLISECONDS, 1.7e12), ()),
        (lambda w: w - (jnp.asarray(TIMESTAMPS) - 1.7e9) / 6, ()),
        (lambda w: (w + 1.7e9) - (1.7e9 + 20), ()),
        (lambda w: w * 1e-60 * 1e30 * 1e30 - 20, ()),
    ],
    ids=["uint32", "pair", "scalars", "closed int64", "closed float64", "offset", "factor"],
)
def test_lossy_data_is_solved_in_float64(residual, args):
    for _ in range(2):  # The first call must leave no float64 copy in JAX's caches.
        assert_solved(nj.newton_solve(nj.LeastSquares(residual), 1.0, args), 20)


def test_linear_model_preserves_timestamp_precision():
    X = np.column_stack([np.ones(40), TIMESTAMPS])
    assert_solved(nj.newton_solve("gaussian", [0, 0], (X, 2 + U)), [2 - 1.7e9 / 60, 1 / 60])


def test_jitted_function_that_closes_over_timestamps_raises():
    times = TIMESTAMPS.copy()
    with pytest.raises(ValueError, match=r"closes over an array of shape \(40,\).*float32"):
        nj.newton_solve(nj.LeastSquares(jax.jit(lambda w: w - jnp.subtract(times, 1.7e9))), 1.0)


@pytest.mark.parametrize("unit", [1e-30, 1e-18, 1e22])
def test_solve_and_laplace_are_invariant_to_extreme_scale(unit):
    y, mean = np.float32(unit * Y), nj.LeastSquares(lambda w, y: w - y)
    result = nj.newton_solve(mean, np.float32(unit), (y,))
    assert_solved(result, unit * Y.mean())
    error = nj.laplace(mean, result, (y,)).std_errors
    np.testing.assert_allclose(error, unit * Y.std(ddof=1) / 40**0.5, rtol=1e-5)


def test_representable_data_is_solved_in_float32(rng):
    data = U, 2000 + 5 * U, np.full(9, 0.1), rng.lognormal(20, 2, (500, 2)), np.arange(10**5)
    data += rng.random((5000, 2)), np.asarray(jax.random.PRNGKey(1) + 2**30), np.array(1e-20)
    traced = jax.make_jaxpr(lambda w: nj.newton_solve(lambda w, *data: 1e30 * w**2, w, data))
    assert "f64" not in str(traced(1.0))


def test_solve_reports_solution_beyond_float32_range():
    def solve_overflowing_problem(w0):
        return nj.newton_solve(nj.LeastSquares(lambda w, y: w - y), w0, (1e50 * Y,))

    with pytest.raises(ValueError, match="solution is beyond the range of float32"):
        solve_overflowing_problem(1.0)
    assert jax.jit(solve_overflowing_problem)(1.0).status == nj.Status.NON_FINITE


def test_series_with_different_indexes_raise():
    args = pd.Series(U), pd.Series(Y)[::-1]
    for solve in nj.newton_solve, nj.batch_solve:
        with pytest.raises(ValueError, match=r"args\[0\] and args\[1\] have different indexes"):
            solve(DECAY, [1.0, 1.0], args)


def test_batch_solve_does_not_overflow_unbatched_integers():
    root = nj.Root(lambda x, c, shared: x * x - c * shared[0])
    args = np.array([1.0, 4]), np.array([10**10])
    assert_solved(nj.batch_solve(root, 1.0, args, in_axes=(None, (0, None))), [1e5, 2e5])


def test_least_squares_rejects_outer_broadcast_but_accepts_image():
    with pytest.raises(ValueError, match=r"shape \(40, 40\), since a column of shape \(40, 1\)"):
        nj.newton_solve(DECAY, [1.0, 1.0], (60 * U, Y[:, None]))
    plane = nj.LeastSquares(lambda p, u, image: p[0] * u + p[1] * u.T - image)
    assert_solved(nj.newton_solve(plane, [1.0, 1.0], (U[:, None], 2 * U[:, None] + 3 * U)), [2, 3])


def sum_squares(w, X):
    return jnp.sum((X @ w) ** 2)


@pytest.mark.parametrize(
    ("f", "w0", "args", "pattern"),
    [
        (
            "logistic",
            [0, 0],
            lambda: (TABLE_X, BCOO((TABLE_Y, np.arange(40)[:, None]), shape=(40,))),
            "y is sparse",
        ),
        (sum_squares, [0, 0], lambda: (scipy.sparse.csr_array(TABLE_X),), r"args\[0\] is a SciPy"),
        (sum_squares, [0, 0], lambda: (pd.DataFrame(TABLE_X),), r"args\[0\] is a data frame"),
    ],
)
def test_solve_names_unsupported_input_type(f, w0, args, pattern):
    with pytest.raises(TypeError, match=pattern):
        nj.newton_solve(f, w0, args())


def test_w0_with_only_static_leaves_is_rejected():
    with pytest.raises(ValueError, match="w0 must contain at least one parameter"):
        nj.newton_solve(sum_squares, {"activation": jax.nn.relu})
