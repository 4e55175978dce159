"""The input types that `curve_fit` accepts or rejects, against SciPy and exact solutions."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import newtonjax as nj

pytestmark = pytest.mark.usefixtures("x64_off")
U, V, NOISE = np.random.default_rng(1).uniform(0.5, 2, (3, 12))
Y = 2 + 3 * U + 0.1 * NOISE
PLANES = np.array([[1.0, 4.0], [-2.0, 3.0]])


def compute_line(t, offset, slope):
    return offset + slope * t


def compute_centered_line(t, offset, slope):
    return offset + slope * (t - t.mean())


def compute_plane(x, a, b):
    return a * x[0] + b * x[1]


def compute_unpacked_plane(x, a, b):
    u, v = x
    return a * u + b * v


def replace_entry_with_nan(values, index):
    return np.where(np.arange(len(values)) == index, np.nan, values)


def assert_matches_scipy(*args, **options):
    for actual, expected in zip(
        nj.curve_fit(*args, **options), optimize.curve_fit(*args, **options), strict=True
    ):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-10)


@pytest.mark.parametrize(
    "options",
    [
        {"maxfev": 0, "epsfcn": 1e-12, "factor": 10, "diag": [1, 2], "full_output": False},
        {"method": "dogbox", "max_nfev": 1e3, "x_scale": "jac", "jac": "3-point", "verbose": 0},
        {"method": "trf", "ftol": 1e-15, "xtol": 1e-15, "gtol": None, "tr_solver": "exact"},
        {"jac": lambda t, *_: np.column_stack([t**0, t]), "nan_policy": "raise", "ftol": 1e-3},
    ],
)
def test_curve_fit_accepts_scipy_options(options):
    assert_matches_scipy(f=compute_line, xdata=U, ydata=Y, **options)


def test_curve_fit_has_scipy_positional_order():
    assert_matches_scipy(compute_line, U, Y, [1, 1], V, True, True, (0, [9, 2.5]), "trf", "cs")


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (lambda x, a, b: x.T @ np.eye(2)[0] * a + b * x[1, :], (U, V)),
        (lambda x, a, b: a * x["u"] ** x["power"] + b, {"u": U, "power": 2.0}),
        (lambda x, a, b: a * x.u + b, pd.DataFrame({"u": U, "id": "a", "unused": np.nan})),
        (lambda x, a, b: a * x[0] + b * x[1], pd.DataFrame({0: U, 1: V})),
        (lambda x, a, b: a * U + b, None),
    ],
)
def test_curve_fit_accepts_same_x_types_as_scipy(model, x):
    assert_matches_scipy(model, x, Y)
    fit = nj.curve_fit(model, x, Y)
    assert_allclose(fit.predict(x), model(np.array(x) if isinstance(x, tuple) else x, *fit.params))


def test_curve_fit_passes_frame_as_columns_or_matrix():
    y = 4 * U - V
    fit = nj.curve_fit(lambda x, a, b: a * x["u"] + b * x["v"], pl.DataFrame({"v": V, "u": U}), y)
    assert_allclose(fit.params, [4, -1])
    fit = nj.curve_fit(lambda x, a, b: a * x[:, 0] + b * x[:, 1], pd.DataFrame({"u": U, "v": V}), y)
    assert_allclose(fit.params, [4, -1])


@pytest.mark.parametrize("sigma", [V, np.diag(V) + 0.1])
def test_nan_policy_omit_removes_points_before_model_evaluation(sigma):
    x, y = replace_entry_with_nan(U, 2), replace_entry_with_nan(Y, 7)
    assert_matches_scipy(compute_centered_line, x, y, sigma=sigma, nan_policy="omit")


def test_nan_policy_omit_matches_scipy_in_batch():
    x, ys = replace_entry_with_nan(U, 2), [replace_entry_with_nan(Y, index) for index in (5, 7)]
    for model, points in (
        (compute_line, x),
        (compute_line, np.stack([x, x])),
        (compute_centered_line, [x, x]),
    ):
        expected = [optimize.curve_fit(model, x, y, nan_policy="omit")[0] for y in ys]
        assert_allclose(nj.curve_fit(model, points, ys, nan_policy="omit").params, expected, 1e-6)
    with pytest.raises(ValueError, match="not supported for an array of curves"):
        nj.curve_fit(compute_centered_line, U, ys, nan_policy="omit")


def test_curve_fit_accepts_nan_in_x_only_at_missing_points():
    u, y = replace_entry_with_nan(U, 0), replace_entry_with_nan(U + 4 * V, 0)
    for x in (u, V), np.array([[u, V], [U, V]]), [(u, V), (U, V)]:
        assert_allclose(nj.curve_fit(compute_plane, x, [y, y]).params, [[1, 4]] * 2)
    with pytest.warns(nj.ConvergenceWarning, match="x or sigma is NaN where y is not"):
        fit = nj.curve_fit(compute_line, np.stack([u, u]), [u, U])
    assert_array_equal(fit.converged, [True, False])
    with pytest.raises(ValueError, match="x contains NaN, and the model is not pointwise"):
        nj.curve_fit(compute_centered_line, u, y)


@pytest.mark.parametrize(
    ("options", "error", "pattern"),
    [
        ({"full_output": True}, ValueError, "full_output=True is not supported"),
        ({"callback": print}, ValueError, "callback=.* is not supported"),
        ({"loss": np.log1p}, ValueError, "callable loss is not supported"),
        ({"method": "newton"}, ValueError, "method='newton'"),
        ({"nan_policy": "propagate"}, ValueError, "nan_policy='propagate'"),
        ({"maxfev": -1}, ValueError, "maxfev must be"),
        ({"max_fev": 9}, TypeError, "unexpected keyword argument 'max_fev'"),
        ({"xdata": U}, TypeError, "both x and xdata"),
        (
            {"y": replace_entry_with_nan(Y, 1), "check_finite": True},
            ValueError,
            "y contains NaN or inf",
        ),
        ({"y": replace_entry_with_nan(Y, 1), "nan_policy": "raise"}, ValueError, "y contains NaN"),
        ({"y": np.append(Y[1:], -np.inf)}, ValueError, r"y\[11\] is infinite"),
        ({"sigma": 1e-20 * np.tril(1 + np.eye(12))}, ValueError, "symmetric"),
        ({"p0": {"offset": 1, "rate": 1}}, ValueError, "p0 has the labels"),
        ({"p0": pd.Series([1, 2], [1, 0])}, ValueError, "p0 has the labels"),
        ({"bounds": ({"rate": 0}, 9)}, ValueError, "bounds has the labels"),
        ({"bounds": {"offset": (0, 1), "slope": (2, 3)}}, ValueError, "bounds must be a pair"),
    ],
)
def test_curve_fit_error_names_invalid_argument(options, error, pattern):
    with pytest.raises(error, match=pattern):
        nj.curve_fit(**{"model": compute_line, "x": U, "y": Y} | options)


@pytest.mark.parametrize(
    "mask",
    [
        np.ma.array([True, True], mask=[False, True]),
        pd.array([True, None], "boolean"),
        [None, True],
        [0.5, 1],
        ["no", "yes"],
    ],
)
def test_curve_fit_rejects_non_boolean_mask(mask):
    with pytest.raises((TypeError, ValueError), match=r"mask must (hold|contain)"):
        nj.curve_fit(compute_line, U, [Y, Y], mask=mask)


def test_curve_fit_accepts_mask_of_zeros_and_ones():
    assert_array_equal(nj.curve_fit(compute_line, U, [Y, Y], mask=[0.0, 1.0]).converged, [0, 1])


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (compute_plane, [U, V]),
        (lambda x, a, b: a * jnp.atleast_2d(x).sum(0) + b, np.stack([U, V])),
    ],
)
def test_curve_fit_and_predict_reject_ambiguous_x(model, x):
    with pytest.raises(ValueError, match=r"x of shape \(2, 12\) is ambiguous.*tuple\(x\)"):
        nj.curve_fit(model, x, [Y, Y])
    fit = nj.curve_fit(model, tuple(x), [Y, Y])
    with pytest.raises(ValueError, match="ambiguous"):
        fit.predict(x)


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (compute_plane, (U, V)),
        (compute_plane, np.stack([U, V])),
        (compute_unpacked_plane, [U, V]),
        (compute_plane, [(U, V), (U, V)]),
        (compute_plane, (np.stack([U, U]), np.stack([V, V]))),
        (compute_plane, [{0: U, 1: V}] * 2),
    ],
)
def test_curve_fit_distinguishes_two_coordinates_from_two_curves(model, x):
    y = list(PLANES @ [U, V])
    fit = nj.curve_fit(model, x, y)
    assert_allclose(fit.params, PLANES)
    assert_allclose(fit.predict(x), y)


def test_curve_fit_accepts_constant_model_with_lists():
    assert_allclose(nj.curve_fit(lambda _, c: c, [U, V], [U, V]).params.T, [[U.mean(), V.mean()]])


SERIES, REVERSED = pd.Series(Y), pd.Series(U)[::-1]
FRAME = pd.DataFrame([Y, 2 * Y], ["a", "b"])


@pytest.mark.parametrize(
    "inputs",
    [
        {"x": REVERSED, "y": SERIES},
        {"y": SERIES, "sigma": REVERSED},
        {"y": SERIES, "sigma": pd.DataFrame(np.eye(12)).iloc[:, ::-1]},
        {"x": REVERSED, "y": FRAME},
        {"x": REVERSED, "y": [SERIES, SERIES]},
        {"x": [REVERSED, U[:5]], "y": [SERIES, Y[:5]]},
        {"y": FRAME, "sigma": FRAME[::-1]},
        {"y": FRAME, "sigma": FRAME.iloc[:, ::-1]},
        {"y": FRAME, "mask": pd.Series([True, False], ["b", "a"])},
        {"y": FRAME, "p0": pd.DataFrame({"offset": 1, "slope": 1}, ["b", "a"])},
        {"x": pd.Series({"b": U, "a": V}), "y": pd.Series({"a": Y, "b": Y})},
        {"model": compute_plane, "x": (SERIES, REVERSED)},
        {"model": lambda x, a: a * x["u"], "x": REVERSED.to_frame("u"), "y": SERIES},
    ],
)
def test_curve_fit_rejects_misaligned_indexes(inputs):
    with pytest.raises(ValueError, match="different indexes"):
        nj.curve_fit(**{"model": compute_line, "x": U, "y": Y} | inputs)


def test_curve_fit_accepts_aligned_frame_and_named_parameters():
    x = pd.Series([1.0, 2.0, 4.0], list("pqr"))
    y = pd.DataFrame([1 + slope * x for slope in (1, 2, 3)], list("abc"))
    fit = nj.curve_fit(
        compute_line,
        x,
        y,
        pd.Series({"slope": 2.0, "offset": 0.5}),
        sigma=x**0,
        bounds=(pd.Series({"slope": -9, "offset": 1}), {"offset": 1}),
        mask=pd.Series([True, False, True], y.index),
    )
    assert_allclose(fit.params, [[1, 1], [np.nan, np.nan], [1, 3]])


def test_curve_fit_matches_p0_by_name():
    p0 = {"negative": -1.0, "positive": 1.0}
    fit = nj.curve_fit(
        lambda t, positive, negative: positive**2 + negative**2 * t, U, 4 + 9 * U, p0
    )
    assert_allclose(fit.params, [2, -3])
