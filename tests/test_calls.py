"""The arguments and the result of `newton_solve`, and its errors for invalid arguments."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import newtonjax as nj
from tests.support import TABLE_X, TABLE_Y, assert_solved

TABLE = (TABLE_X, TABLE_Y)


def sum_squares(w, center=1.0):
    return jnp.sum((w - center) ** 2)


def test_solve_supports_pytrees_aux_and_history(dtype):
    def compute_loss(p, mode, center):
        assert mode == "text is allowed"
        return sum_squares(p["a"], center) + jnp.cosh(p["b"][0] - 3), {"twice": 2 * p["a"]}

    w0 = {"a": np.zeros((2, 3)), "b": (0,)}
    args = ("text is allowed", 2)
    result = nj.newton_solve(compute_loss, w0, args, has_aux=True, history=True, max_steps=40)
    assert result.w["a"].dtype == dtype
    np.testing.assert_allclose(result.aux["twice"], np.full((2, 3), 4), rtol=1e-5)
    path, steps = jax.device_get(result.history), int(result.steps)
    assert path.w["a"].shape == (41, 2, 3)
    assert path.value[0] == pytest.approx(24 + np.cosh(3))
    assert path.w["b"][0][steps] == result.w["b"][0] == pytest.approx(3)
    assert path.grad_norm[steps] < 1e-3 < path.grad_norm[0]
    assert np.isnan(path.value[steps + 1 :]).all()


def test_w0_dtype_sets_working_precision():
    result = nj.newton_solve(sum_squares, np.zeros(2, np.float32), args=(np.array([1.0, 2.0]),))
    assert result.w.dtype == np.float32
    assert_solved(result, [1, 2])


def test_result_repr_is_short():
    single = nj.newton_solve(sum_squares, np.zeros(500))
    batch = jax.vmap(lambda c: nj.newton_solve(sum_squares, 0.0, (c,)))(np.array([1, np.nan, 2]))
    assert repr(single).startswith("Result(CONVERGED") and len(repr(single)) < 100
    assert "2 of 3 converged" in repr(batch)
    assert "1 NON_FINITE" in batch.message


@pytest.mark.parametrize(
    ("f", "w0", "options", "pattern"),
    [
        (lambda w: w**2, np.ones(3), {}, "must return a scalar"),
        (lambda w: (w, w), 1.0, {}, "has_aux"),
        (sum_squares, 1.0, {"has_aux": True}, "must return a pair"),
        (sum_squares, 1j, {}, "w0 is complex"),
        (sum_squares, 1.0, {"args": np.ones(2)}, "args must be a tuple"),
        (sum_squares, 1.0, {"method": "bfgs"}, "method must be"),
        (sum_squares, 1.0, {"tol": -1}, "tol must be"),
        (sum_squares, 1.0, {"max_steps": 1e3}, "max_steps must be"),
        (sum_squares, np.ones(100_000), {"method": "dense"}, '"cg"'),
        (sum_squares, np.ones(2), {"bounds": [(0, 1), (0, 1)]}, "SciPy"),
        (sum_squares, np.ones(2), {"bounds": (np.zeros(3), 1)}, "bounds of shape"),
        (sum_squares, 1.0, {"bounds": (1, 0)}, "lo <= hi"),
        (nj.Root(jnp.sum), np.ones(2), {}, "one equation for each unknown"),
        (nj.Root(jnp.sin), 1.0, {"maximize": True}, "maximize"),
        ("logit", 1.0, {}, "Known names: .*logistic"),
        ("logistic", np.ones(3), {"args": TABLE}, "w0 must be"),
        ("logistic", np.ones(2), {"args": (TABLE_X, TABLE_Y[1:])}, "X has 40 rows, but y"),
        ("logistic", np.ones(2), {"args": (TABLE_X, 2 * TABLE_Y - 1)}, "y must hold 0 or 1"),
        ("logistic", np.ones(2), {"args": (TABLE_X, TABLE_Y + 1)}, "y must hold 0 or 1"),
        ("logistic", np.ones(2), {"args": (*TABLE, -TABLE_Y)}, "weights must not be negative"),
        ("logistic", np.ones(2), {"args": TABLE, "maximize": True}, "maximize"),
    ],
)
def test_solve_rejects_invalid_arguments(f, w0, options, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        nj.newton_solve(f, w0, **options)


def test_register_adds_objective_and_rejects_duplicate_name():
    nj.register("squared_distance", lambda center=1.0: lambda w: sum_squares(w, center))
    assert {"squared_distance", "logistic", "root", "loss"} <= set(nj.registered())
    assert_solved(nj.newton_solve("squared_distance", 0.0), 1)
    assert_solved(nj.newton_solve(nj.objective("squared_distance", center=4.0), 0.0), 4)
    with pytest.raises(ValueError, match="registered already"):
        nj.register("logistic", sum_squares)


def test_import_changes_no_jax_config_and_loads_no_optional_package():
    code = (
        "import sys, jax; before = dict(jax.config.values); import newtonjax\n"
        "assert all(jax.config.values[key] == value for key, value in before.items())\n"
        "assert not {'pandas', 'formulaic', 'sklearn', 'matplotlib'} & set(sys.modules)\n"
        "assert not {'optax', 'scipy.optimize', 'scipy.linalg', 'tqdm'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_solve_accepts_large_integers_and_series_in_args(x64_off):
    counts, square_root = np.array([4, 10**10]), nj.Root(lambda x, c: x * x - c)
    assert_solved(nj.batch_solve(square_root, 1.0, (counts,)), [2, 1e5])
    assert_solved(nj.newton_solve("poisson", [20.0], (np.ones((2, 1)), counts)), np.log(5e9))
    for data in counts, pd.Series(counts):
        assert_solved(nj.newton_solve(nj.LeastSquares(lambda w, y: w - y), 1e9, (data,)), 5e9)
