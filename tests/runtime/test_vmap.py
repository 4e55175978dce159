import jax
import jax.numpy as jnp
import numpy as np
import pytest

import newtonjax as nj
from tests.support import assert_solved, fit_logistic_irls, make_logistic_data


def fit_ridge(X, y, weights=None, l2=1.0):
    return nj.newton_solve(nj.Logistic(l2), np.zeros(X.shape[1]), args=(X, y, weights))


@pytest.mark.parametrize(
    ("batch_size", "rows", "columns"), [(40, 100, 3), (1237, 67, 7), (90, 150, 21)]
)
def test_vmap_equals_single_solves(batch_size, rows, columns, rng, dtype):
    Xs, ys = make_logistic_data(rng, rows, columns, (batch_size,))
    result = jax.vmap(fit_ridge)(Xs, ys)
    assert_solved(
        result, np.array([fit_logistic_irls(X, y, 1.0) for X, y in zip(Xs, ys, strict=True)])
    )
    for index in 0, batch_size // 2, batch_size - 1:
        assert_solved(fit_ridge(Xs[index], ys[index]), result.w[index])


@pytest.mark.both_backends
def test_vmap_with_shared_design_matches_irls(rng, dtype):
    X, y = make_logistic_data(rng, 120, 6)
    counts, l2 = rng.poisson(1, (300, 120)), np.geomspace(0.1, 100, 300)
    result = jax.vmap(fit_ridge, (None, None, 0, 0))(X, y, counts, l2)
    assert_solved(
        result, np.array([fit_logistic_irls(X, y, *x) for x in zip(l2, counts, strict=True)])
    )


def test_nested_vmap_matches_irls(rng):
    Xs, ys = make_logistic_data(rng, 50, 3, (4,))
    l2s = np.array([0.5, 2.0, 8.0])
    result = jax.vmap(lambda l2: jax.vmap(lambda X, y: fit_ridge(X, y, l2=l2))(Xs, ys))(l2s)
    expected = [[fit_logistic_irls(X, y, l2) for X, y in zip(Xs, ys, strict=True)] for l2 in l2s]
    assert_solved(result, np.array(expected))


def test_nan_element_takes_no_steps(dtype):
    solve_batch = jax.vmap(lambda a: nj.newton_solve(lambda w: jnp.exp(w) - a * w, 0.0))
    result = solve_batch(jnp.array([2, jnp.nan, 5]))
    assert list(result.status) == [0, nj.Status.NON_FINITE, 0]
    assert result.steps[1] == 0
    np.testing.assert_allclose(result.w[::2], np.log([2, 5]), rtol=1e-6)


def test_failing_elements_leave_other_results_bitwise_equal(rng, dtype):
    Xs, ys = make_logistic_data(rng, 60, 4, (3000,))
    solve_batch = jax.jit(jax.vmap(lambda X, y: fit_ridge(X, y, l2=0.0)))
    clean = solve_batch(Xs, ys)
    kind = rng.choice(4, 3000, p=[0.94, 0.02, 0.02, 0.02])
    Xs[kind == 1, 7, 2] = np.nan
    ys[kind == 2] = Xs[kind == 2, :, 1] > 0
    Xs[kind == 3, :, 3] = Xs[kind == 3, :, 2]
    mixed = solve_batch(Xs, ys)
    statuses = np.array([0, nj.Status.NON_FINITE, nj.Status.SEPARATED, nj.Status.COLLINEAR])
    np.testing.assert_array_equal(mixed.status, statuses[kind])
    np.testing.assert_array_equal(mixed.w[kind == 0], clean.w[kind == 0])


@pytest.mark.both_backends
def test_vmap_accepts_empty_batch():
    assert jax.vmap(fit_ridge)(np.zeros((0, 5, 2)), np.zeros((0, 5))).w.shape == (0, 2)


def test_vmap_accepts_batched_prng_keys():
    def solve_random_problem(key):
        return nj.newton_solve(lambda w, key: (w - jax.random.normal(key)) ** 2, 0.0, (key,))

    keys = jax.random.split(jax.random.key(0), 5)
    assert_solved(jax.vmap(solve_random_problem)(keys), jax.vmap(jax.random.normal)(keys))


@pytest.mark.both_backends
def test_requeued_elements_keep_their_step_counts(rng):
    """Check step counts across sub-batches that exit early and requeue their elements."""
    solve_batch = jax.vmap(lambda x0, c: nj.newton_solve(nj.Root(lambda x: jnp.arctan(x) - c), x0))
    starts, c = rng.standard_cauchy(100_003) ** 3, rng.uniform(-1.5, 1.5, 100_003)
    actual, expected = jax.jit(solve_batch)(starts, c), solve_batch(starts, c)
    assert_solved(actual, np.tan(c))
    assert np.mean(actual.steps != expected.steps) < 1e-3 and np.ptp(actual.steps) > 20
