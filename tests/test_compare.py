"""Tests of `compare` and its `Comparison` result."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import newtonjax as nj
from tests.support import TABLE_W, TABLE_X, TABLE_Y


def test_compare_runs_every_method_to_target_accuracy(dtype):
    comparison = nj.compare("logistic", np.zeros(2), (TABLE_X, TABLE_Y), method="pure")
    assert list(comparison) == ["Newton", "Newton (pure)", "Gradient ascent", "Adam", "L-BFGS"]
    for name, run in comparison.items():
        assert run.reached and name in str(comparison)
        assert run.path.shape == (run.steps + 1, 2) and not run.path[0].any()
        np.testing.assert_allclose(run.path[-1], TABLE_W, atol=1e-2)
    # At its optimal learning rate, gradient ascent needs about `cond * log(1e8) / 4` steps, where
    # `cond` is the condition number of the Hessian.
    assert comparison["Newton"].steps < 6 < comparison["Gradient ascent"].steps < 50


def test_compare_maximizes_pytree_within_bounds_with_custom_optimizers():
    def compute_concave_quadratic(p):
        return -((p["a"] - 3) ** 2) - jnp.sum((p["b"] - 1) ** 2)

    optimizers = {"slow": optax.sgd(0.25), "diverges": optax.sgd(1.5)}
    options = {"maximize": True, "bounds": (-1e3, 2), "optimizer_steps": 100}
    comparison = nj.compare(
        compute_concave_quadratic, {"a": 0, "b": [0, 0]}, optimizers=optimizers, **options
    )
    np.testing.assert_allclose(comparison["slow"].path["a"][:3], [0, 1.5, 2])
    np.testing.assert_allclose(comparison["slow"].path["b"][:3, 0], [0, 0.5, 0.75])
    assert comparison["slow"].reached
    assert (comparison["diverges"].reached, comparison["diverges"].steps) == (False, 100)


def test_compare_supports_backtracking_line_search():
    def compute_loss(w):
        return (w[0] - 1) ** 2 + 5 * (w[1] - 2) ** 2

    search = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(15))
    assert nj.compare(compute_loss, [0.0, 0], optimizers={"search": search})["search"].reached
    assert list(nj.compare(compute_loss, [0.0, 0]))[1] == "Gradient descent"


def test_compare_reaches_no_target_without_optimum():
    with pytest.warns(nj.ConvergenceWarning):
        comparison = nj.compare(lambda x: jnp.exp(-x), 0.0, optimizer_steps=20)
    assert not any(run.reached for run in comparison.values())
