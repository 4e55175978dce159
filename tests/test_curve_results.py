"""Standard errors and diagnostics of `curve_fit`, against simulation and exact solutions."""

import pickle
import pickletools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import OptimizeWarning

import newtonjax as nj
from tests.support import REFERENCE, needs_reference

pytestmark = pytest.mark.usefixtures("x64_off")
T = np.linspace(1, 3, 20)


def evaluate_line(t, offset, slope):
    return offset + slope * t


def fit_line_exactly(t, y):
    """Return the least-squares parameters and their standard errors, in float64."""
    params, covariance = np.polyfit(t, np.float64(y), 1, cov=True)
    return params[::-1], np.sqrt(np.diag(covariance))[::-1]


@pytest.mark.parametrize("point_count", [12, 150])
@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy", "arctan"])
def test_robust_intervals_have_nominal_coverage_or_are_nan(loss, point_count, rng):
    t, noise_ratios = np.linspace(-1, 1, point_count), np.array([0.01, 0.5, 2, 1000])
    sigma = rng.uniform(0.5, 2, point_count)
    noise = rng.normal(size=(4, 500, point_count))
    noise[:, ::2] *= np.where(rng.random((4, 250, point_count)) < 0.1, 10, 1)
    y = 5 * t + noise_ratios[:, None, None] * sigma * noise
    with warnings.catch_warnings(record=True, action="always") as records:
        fit = nj.curve_fit(evaluate_line, t, y, [0, 4], sigma, loss=loss, backend="native")
    lower, upper = np.moveaxis(fit.conf_int()[..., 1, :], -1, 0)
    finite_counts, miss_counts = np.isfinite(lower).sum(1), ((lower > 5) | (upper < 5)).sum(1)
    assert np.all(miss_counts <= 0.09 * finite_counts) and np.all(miss_counts[:2] >= 8)
    has_warning = any("Raise f_scale" in str(record.message) for record in records)
    if loss in ("huber", "soft_l1"):
        assert finite_counts.min() >= 495 and miss_counts.min() >= 5 and not has_warning
    else:
        assert finite_counts[-1] == 0 and has_warning and "nan" not in fit.summary()


def test_huber_standard_error_tends_to_that_of_median(rng):
    fit = nj.curve_fit(lambda _, c: c, np.zeros(2000), rng.normal(0, 500, (20, 2000)), loss="huber")
    assert fit.std_errors.mean() == pytest.approx(500 * np.sqrt(np.pi / 2 / 2000), rel=0.05)


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 1e-30), (1, 1e20), (1e-25, 1), (1e22, 1e-3)])
def test_curve_fit_handles_extreme_units_in_float32(x_unit, y_unit, rng):
    y = np.float32(y_unit * (2 + 3 * T + rng.normal(0, 0.1, 20)))
    units = np.array([y_unit, y_unit / x_unit])
    fit = nj.curve_fit(evaluate_line, T * x_unit, y, units)
    assert_allclose(
        [fit.params, fit.std_errors] / units, fit_line_exactly(T, y / y_unit), rtol=1e-5
    )


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_curve_fit_handles_extreme_sigma_and_constant_in_float32(unit, rng):
    y = np.float32(2 + 3 * T + rng.normal(0, 0.1, 20))
    fit = nj.curve_fit(evaluate_line, T, y, sigma=unit, absolute_sigma=True)
    covariance = np.polyfit(T, y, 1, cov="unscaled")[1][::-1, ::-1]
    assert_allclose(fit.covariance, unit**2 * covariance, rtol=1e-6)
    factor = unit**0.64
    fit = nj.curve_fit(lambda t, a, b: a + b * factor * t, T, y, [1, 0])
    assert_allclose(fit.std_errors * [1, factor], fit_line_exactly(T, y)[1], rtol=1e-4)


def test_curve_fit_refits_extreme_curves_of_float32_batch(rng):
    units = np.ones((200, 1))
    units[[7, 101, 199], 0] = 1e-24, 1e24, 1e-41
    y = np.float32(units * (2 + 3 * T + rng.normal(0, 0.1, (200, 20))))
    upper = np.full((200, 2), np.inf)
    upper[0, 1] = 2.1
    fit = nj.curve_fit(evaluate_line, T, y, [0, 0], bounds=(-np.inf, upper))
    for index in 1, 7, 101, 199:
        actual = np.array([fit.params[index], fit.std_errors[index]]) / units[index]
        assert_allclose(actual, fit_line_exactly(T, y[index] / units[index]), rtol=1e-3)
    assert_array_equal(np.argwhere(fit.on_bound), [[0, 1]])


def test_curve_fit_keeps_float32_despite_failed_and_zero_curves(rng):
    y = np.float32(2 + 3 * T + rng.normal(0, 0.1, (4, 20)))
    y[1], y[2, 1:] = 0, np.nan
    with pytest.warns(nj.ConvergenceWarning):
        assert nj.curve_fit(evaluate_line, T, y, bounds=(-1e300, 1e300)).params.dtype == np.float32


def scale_with_length_dependent_derivative(t, a):
    function = jax.custom_jvp(lambda a, t: a * t)
    function.defjvps(lambda da, _, a, t: da * t * (1 + t - t.mean()), None)
    return function(a, t)


LENGTH_DEPENDENT_MODELS = {
    "nested_constant": lambda t, a: a * jax.jit(lambda t: t * np.full(1, len(t)))(t),
    "integer_power": lambda t, a: a * t ** (len(t) // 3),
    "table_index": lambda t, a: a * t * jnp.arange(2000.0)[len(t)],
    "branch": lambda t, a: a * (t if len(t) != 9 else 2 * t),
    "operand_order": lambda t, a: jnp.subtract(*(a * t, t)[:: 1 if len(t) > 9 else -1]),
    "loop_body": lambda t, a: t * jax.lax.fori_loop(0, 2, lambda _, c: c * len(t), a),
    "clamped_index": lambda t, a: a * jax.lax.dynamic_update_slice(t, jnp.ones(1), (99,)),
}


@pytest.mark.parametrize("name", LENGTH_DEPENDENT_MODELS)
def test_length_dependent_model_is_not_padded(name):
    model, ts = LENGTH_DEPENDENT_MODELS[name], [T[:9], T[:12]]
    with jax.enable_x64():
        ys = [np.asarray(model(t, 1.5)) for t in ts]
    assert_allclose(nj.curve_fit(model, ts, ys).params, 1.5, rtol=1e-7)


def test_derivative_rule_that_mixes_points_is_not_padded():
    ts = [T[:9], T[:12]]
    fit = nj.curve_fit(
        scale_with_length_dependent_derivative, ts, [2 * t for t in ts], [2], absolute_sigma=True
    )
    expected = [1 / np.linalg.norm(t * (1 + t - t.mean())) for t in ts]
    assert_allclose(fit.std_errors[:, 0], expected)


def test_jitted_pointwise_model_compiles_once(compilations):
    model = jax.jit(lambda x, a, b: a * jax.nn.softplus(x[0]) + b * jnp.sinc(x[1]))
    xs = [(T[:length], T[:length] / 4) for length in (2, 3, 11, 13)]
    ys = [2 * np.logaddexp(0, u) + 3 * np.sinc(v) for u, v in xs]
    assert_allclose(nj.curve_fit(model, xs, ys, absolute_sigma=True).params, [[2, 3]] * 4, 1e-6)
    assert len(compilations) == 1


def test_last_params_contains_last_iterate_of_failed_curve():
    def compute_decay(t, height, rate):
        return height * jnp.exp(-rate * t)

    y = 50 * np.exp(-2 * T)
    with pytest.warns(nj.ConvergenceWarning, match="Raise maxfev"):
        fit = nj.curve_fit(compute_decay, T, [y, y], [[30, 1], [50, 2]], maxfev=2)
    assert np.isnan(fit.params[0]).all() and fit.status[0] == nj.Status.MAX_STEPS
    height, rate = fit.at(0).last_params
    assert np.linalg.norm(height * np.exp(-rate * T) - y) < np.linalg.norm(30 * np.exp(-T) - y)
    assert_allclose(fit.last_params[1], [50, 2])


@pytest.mark.parametrize("data_type", [np.float32, np.float64])
def test_parameter_on_a_bound_is_flagged(data_type):
    y = np.array([1 + 3 * T, 1 + T], data_type)
    fit = nj.curve_fit(evaluate_line, T, y, bounds=(-9, [9, 2.1]))
    assert_array_equal(pickle.loads(pickle.dumps(fit)).on_bound, [[False, True], [False, False]])
    assert "slope is on a bound in 1 of 2 curves." in fit.summary()
    assert "slope is on a bound." in fit.at(0).summary() and "bound" not in fit.at(1).summary()


@pytest.mark.parametrize("loss", ["linear", "arctan"])
def test_curve_fit_warns_of_infinite_covariance_and_infinite_y(loss):
    y = np.tile(0.1 + 0.2 * T, (3, 1))
    y[1, 2:], y[2, 5] = np.nan, np.inf
    with (
        pytest.warns(OptimizeWarning, match="could not be estimated in 1 of 3 curves"),
        pytest.warns(nj.ConvergenceWarning, match="y contains an infinite value"),
    ):
        fit = nj.curve_fit(evaluate_line, T, y, [0, 0], loss=loss)
    assert_allclose(fit.last_params, [[0.1, 0.2], [0.1, 0.2], [np.nan, np.nan]], rtol=1e-6)
    assert np.isinf(fit.covariance[1]).all()


def test_to_frame_renames_colliding_columns():
    def compute_cubic(t, a_error, status, a, status_):
        return a_error + status * t + a * t**2 + status_ * t**3

    fit = nj.curve_fit(compute_cubic, T, compute_cubic(T, 1, 2, 3, 4))
    row = fit.to_frame().iloc[0]
    assert len(row) == 11 and row["status"] == "CONVERGED" and row["a_error"] == fit.std_errors[2]
    assert_allclose(row[["a_error_", "status__", "a", "status_"]].astype(float), [1, 2, 3, 4])


@needs_reference
def test_unversioned_pickle_gets_default_attributes():
    fit = pickle.loads((REFERENCE.parent / "stored/92a3bf5/curve_fit.pkl").read_bytes())
    assert_array_equal(fit.at().last_params, fit.params)
    assert_array_equal(fit.on_bound, np.zeros(fit.params.shape, bool))
    assert fit.names[0] in fit.summary()


@pytest.fixture
def line_fit():
    """Return a batched fit in which the second curve is masked."""
    y = [1 + T + np.sin(9 * T)] * 2
    return nj.curve_fit(evaluate_line, T, y, bounds=(-9, [9, 2.1]), mask=[True, False])


@pytest.mark.parametrize("index", [(), (0,)])
def test_pickle_round_trip_preserves_results(index, line_fit):
    fit = line_fit.at(*index)
    loaded = pickle.loads(pickle.dumps(fit))
    np.testing.assert_equal(vars(loaded), vars(fit))
    assert loaded.summary() == fit.summary() and repr(loaded) == repr(fit)


def test_pickle_names_only_public_classes_and_stable_keys(line_fit):
    strings = {x for _, x, _ in pickletools.genops(pickle.dumps(line_fit)) if isinstance(x, str)}
    assert {x for x in strings if "newtonjax" in x} == {"newtonjax.curves.results"}
    assert strings & set(dir(nj.curves.results)) == {"CurveFit"}
    state = line_fit.__getstate__()
    assert state.pop("format_version") == 1 and state.pop("model") is evaluate_line
    assert state.pop("names") == ["offset", "slope"]
    assert {type(value) for value in state.values()} == {np.ndarray}
    assert " ".join(state) == (
        "params covariance chi_square n_used degrees_of_freedom status mask last_params on_bound"
    )


def test_pickle_with_newer_format_version_is_rejected():
    with pytest.raises(ValueError, match=r"format_version=2.*Upgrade newtonjax"):
        object.__new__(nj.CurveFit).__setstate__({"format_version": 2})


@pytest.mark.parametrize("index", [(), (0,)])
def test_predict_reuses_compiled_program(index, line_fit, compilations):
    fit = line_fit.at(*index)
    fit.predict(T, interval=0.9)
    compilations.clear()
    offset, slope = fit.params.T[..., None]
    assert_allclose(fit.predict(2 * T, interval=0.8).mean, offset + slope * 2 * T)
    assert not compilations
