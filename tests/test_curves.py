"""`curve_fit`, against SciPy, statsmodels, NIST and simulation."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import newtonjax as nj
from benchmarks import nist
from newtonjax.curves.models import is_pointwise
from tests.support import REFERENCE, needs_reference

pytestmark = pytest.mark.usefixtures("x64_off")
T, P0 = np.linspace(0, 4, 24), [2.0, 1.0, 0.5]
TIGHT_TOLERANCES = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}


def compute_decay(t, height, rate, baseline, xp=jnp):
    return height * xp.exp(-rate * t) + baseline


def fit_with_scipy(t, y, sigma=None, p0=P0, model=compute_decay, **options):
    is_used = ~np.isnan(y)
    sigma = sigma if sigma is None or sigma.ndim == 2 else sigma[is_used]
    options |= {"method": "trf", "jac": "cs", **TIGHT_TOLERANCES}
    return optimize.curve_fit(
        lambda t, *p: model(t, *p, xp=np), t[is_used], y[is_used], p0, sigma, **options
    )


def simulate_curves(rng, batch_shape, t=T):
    true_params = P0 * rng.uniform(0.7, 1.4, (*batch_shape, 3))
    noise = rng.normal(0, 0.05, (*batch_shape, len(t)))
    return compute_decay(t, *np.moveaxis(true_params, -1, 0)[..., None], np) + noise


def test_curve_fit_matches_scipy_on_one_curve(rng):
    y = simulate_curves(rng, ())
    fit = nj.curve_fit(compute_decay, T, y, P0)
    (params, covariance), expected = fit, fit_with_scipy(T, y)
    assert_allclose(params, expected[0], rtol=1e-7)
    assert_allclose(covariance, expected[1], rtol=1e-6)
    assert fit[0] is params and fit.names == ["height", "rate", "baseline"] and fit.n_used == 24
    assert_allclose(fit.chi_square, np.sum((fit.predict(T) - y) ** 2))
    # 2.0796138 is the 97.5% quantile of Student's t with 21 degrees of freedom.
    assert_allclose(np.diff(fit.conf_int())[:, 0] / fit.std_errors, 2 * 2.0796138, rtol=1e-6)
    assert "rate" in pickle.loads(pickle.dumps(fit)).summary() and "CONVERGED" in repr(fit)
    assert not jax.config.jax_enable_x64


def test_curve_fit_accepts_covariance_matrix_as_sigma(rng):
    y, sigma = simulate_curves(rng, ()), 0.01 * 0.6 ** abs(np.subtract.outer(range(24), range(24)))
    y[5], is_used = np.nan, np.arange(24) != 5
    fit = nj.curve_fit(compute_decay, T, y, P0, sigma=sigma)
    for actual, expected in zip(fit, fit_with_scipy(T, y, sigma[is_used][:, is_used]), strict=True):
        assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("absolute_sigma", [False, True])
def test_curve_fit_matches_scipy_on_masked_memory_map_with_bounds(absolute_sigma, rng, tmp_path):
    y, mask = simulate_curves(rng, (4, 5)), rng.random((4, 5)) < 0.8
    y[rng.random(y.shape) < 0.15], y[0, 0, 2:], mask[0, :2] = np.nan, np.nan, [True, False]
    sigma, hi = rng.uniform(0.03, 0.1, y.shape), [9, 9, 0.55] * rng.uniform(0.95, 1.1, (4, 1, 3))
    np.save(tmp_path / "y.npy", np.asfortranarray(y))
    options = {"sigma": sigma, "bounds": (0, hi), "absolute_sigma": absolute_sigma, "mask": mask}
    with pytest.warns(nj.ConvergenceWarning, match="1 INVALID_DATA: Not fitted"):
        fit = nj.curve_fit(
            compute_decay, T, np.load(tmp_path / "y.npy", mmap_mode="r"), P0, **options
        )
    mask[0, 0] = False
    assert_array_equal(fit.converged, mask)
    assert np.isnan(fit.params[~mask]).all() and np.isnan(fit.std_errors[~mask]).all()
    assert np.any(fit.params[..., 2] == hi[..., 2]) and "median" in fit.summary()
    for i, j in np.argwhere(mask):
        expected = fit_with_scipy(
            T, y[i, j], sigma[i, j], bounds=(0, hi[i, 0]), absolute_sigma=absolute_sigma
        )
        assert_allclose(fit.params[i, j], expected[0], rtol=1e-6)
        assert_allclose(fit.at(i, j).covariance, expected[1], rtol=1e-5)


def test_curve_fit_keeps_float32_unless_cast_of_x_is_lossy(rng):
    y = simulate_curves(rng, (50,)).astype(np.float32)
    float64_fit, float32_fit = (
        nj.curve_fit(compute_decay, T, data, P0) for data in (y.astype(float), y)
    )
    assert float32_fit.params.dtype == np.float32
    assert_allclose(
        [float32_fit.params, float32_fit.std_errors],
        [float64_fit.params, float64_fit.std_errors],
        rtol=1e-4,
    )
    offset_fit = nj.curve_fit(lambda t, *p: compute_decay(t - 1.7e9, *p), T + 1.7e9, y, P0)
    assert_allclose(offset_fit.params, float64_fit.params, rtol=1e-5)


def compute_centered_decay(t, height, rate, baseline, xp=jnp):
    return compute_decay(t - t.mean(), height, rate, baseline, xp) + xp.cumsum(t) / len(t)


@pytest.mark.parametrize(
    ("model", "curve_count", "program_count"),
    [(compute_decay, 30, 1), (compute_centered_decay, 2, 2)],
)
def test_curve_fit_matches_scipy_on_ragged_curves(
    model, curve_count, program_count, rng, compilations
):
    ts = [np.sort(rng.uniform(0, 4, 20 + 7 * i)) for i in range(curve_count)]
    ys = [model(t, *P0, np) + rng.normal(0, 0.03, len(t)) for t in ts]
    fit = nj.curve_fit(model, ts, ys, P0)
    assert len(compilations) == program_count and list(fit.n_used) == list(map(len, ts))
    for i, (t, y) in enumerate(zip(ts, ys, strict=True)):
        for actual, expected in zip(fit.at(i), fit_with_scipy(t, y, model=model), strict=True):
            assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (lambda x, a: jnp.where(x[0] > 0, jax.nn.softplus(a * x[1]), x[0] ** a), True),
        (lambda x, a: jnp.array([a, 1]) @ x + jnp.sum(x**2, axis=0), True),
        (lambda x, a: a * (x[0] - x[0, 0]), False),
        (lambda x, a: a * x[0] / x[1].max(), False),
        (lambda x, a: a * x[0] / x.shape[1], False),
        (lambda x, a: a * x[0] + jnp.arange(x.shape[1]), False),
        (lambda x, a: a * x[0, ::-1], False),
        (lambda x, a: a * jnp.sum(x[0] - x[1, :, None], axis=0), False),
        (lambda x, a: jnp.convolve(a * x[0], jnp.ones(3), "same"), False),
    ],
)
def test_is_pointwise_detects_dependence_between_points(model, expected):
    assert is_pointwise(model, np.ones((2, 9)), 1) == expected


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_curve_fit_matches_scipy_with_robust_loss(loss, rng):
    y = simulate_curves(rng, ()) + np.isin(np.arange(24), [5, 17])
    fit = nj.curve_fit(compute_decay, T, y, P0, loss=loss, f_scale=0.1)
    assert_allclose(fit.params, fit_with_scipy(T, y, loss=loss, f_scale=0.1)[0], rtol=1e-6)
    assert np.all(fit.std_errors < nj.curve_fit(compute_decay, T, y, P0).std_errors / 2)


def test_huber_standard_errors_match_statsmodels(rng):
    y = 1 + 2 * T + rng.standard_t(2, 24)
    expected = sm.RLM(y, sm.add_constant(T)).fit(tol=1e-14, conv="coefs", maxiter=500)
    fit = nj.curve_fit(
        lambda t, a, b: a + b * t, T, y, loss="huber", f_scale=1.345 * expected.scale
    )
    assert_allclose([fit.params, fit.std_errors], [expected.params, expected.bse], rtol=1e-6)


def test_poisson_standard_errors_are_calibrated(rng):
    def compute_gaussian_spot(xy, photons, x0, y0, background, xp=jnp):
        x, y = xy
        return photons * xp.exp(-((x - x0) ** 2 + (y - y0) ** 2) / 3) / (3 * np.pi) + background

    grid, true_params = np.mgrid[:7, :7].reshape(2, -1), np.array([400, 3.2, 2.9, 3])
    counts = rng.poisson(compute_gaussian_spot(grid, *true_params, np), (3000, 49)).astype(
        np.uint16
    )
    fit = nj.curve_fit(compute_gaussian_spot, tuple(grid), counts, [300, 3, 3, 2], loss="poisson")
    scores = (fit.params - true_params) / fit.std_errors
    assert np.all(abs(scores.std(axis=0) - 1) < 0.05) and np.all(abs(scores.mean(axis=0)) < 0.12)
    assert fit.chi_square.mean() == pytest.approx(45, rel=0.03)
    _, lower, upper = fit.predict(grid[:, 24:25], interval=0.9)
    is_covered = (lower < compute_gaussian_spot(grid[:, 24], *true_params, np)) & (
        compute_gaussian_spot(grid[:, 24], *true_params, np) < upper
    )
    assert is_covered.mean() == pytest.approx(0.9, abs=0.02)


def test_curve_fit_skips_fallback_stage_for_well_conditioned_curves(rng, compilations):
    y = 100 * np.exp(-T * rng.uniform(0.6, 2, (5000, 1))) + rng.normal(0, 3, (5000, 24))
    fit = nj.curve_fit(lambda t, a, b: compute_decay(t, a, b, 0), T, y.astype(np.float32), [80, 1])
    assert fit.converged.all() and len(compilations) == 1


def test_curve_fit_accepts_masked_arrays_and_nested_columns(rng):
    y = simulate_curves(rng, ())
    masked = np.ma.masked_equal(np.where(T[3] == T, 999, y), 999)
    frame = pd.DataFrame({"t": T, "y": y})
    expected = fit_with_scipy(T, masked.filled(np.nan))[0]
    assert_allclose(
        nj.curve_fit(compute_decay, T, [masked] * 2, P0).params, [expected] * 2, rtol=1e-6
    )
    with pytest.raises(ValueError, match="sigma must be positive, but contains nan"):
        nj.curve_fit(compute_decay, T, y, P0, sigma=masked)
    curves = frame.groupby(np.arange(24) % 5 < 2).agg(list)
    fit = nj.curve_fit(compute_decay, curves.t, curves.y, P0)
    assert_allclose(
        fit.predict(curves.t)[1], compute_decay(np.array(curves.t[True]), *fit.params[1], np)
    )
    assert_allclose(
        fit.predict(np.array([[0.0], [np.inf]]))[:, 0],
        [fit.params[0] @ [1, 0, 1], fit.params[1, 2]],
    )
    assert_allclose(fit.to_frame().rate_error, fit.std_errors[:, 1])


def test_curve_fit_supports_batched_x_fixed_parameter_and_default_p0(rng):
    t = np.sort(rng.uniform(0, 4, (3, 24)))
    y = compute_decay(t, 2, 1, 0.5, np) + rng.normal(0, 0.02, t.shape)
    fit = nj.curve_fit(
        lambda t, a, b, c: compute_decay(t, a, b, c), t, y, bounds=([0, 0, 0.5], [9, np.inf, 0.5])
    )
    expected = fit_with_scipy(
        t[1], y[1], p0=[2, 1], model=lambda t, a, b, xp: compute_decay(t, a, b, 0.5, xp)
    )
    assert_allclose(fit.params[1], [*expected[0], 0.5], rtol=1e-7)
    assert_allclose(fit.std_errors[1], [*np.diag(expected[1]) ** 0.5, 0], rtol=1e-6)


@needs_reference
@pytest.mark.parametrize("name", ["Bennett5", "Hahn1", "MGH10", "Misra1a"])
def test_curve_fit_matches_nist_certified_standard_deviations(name):
    case = nist.load_nist_case(REFERENCE / "nist" / f"{name}.dat")
    with jax.enable_x64():
        zeros = np.zeros(jax.eval_shape(case.residual, case.certified).shape)
    fit = nj.curve_fit(lambda _, *b: case.residual(b), zeros, zeros, case.starts[1])
    assert_allclose([fit.params, fit.std_errors], [case.certified, case.deviations], rtol=1e-7)


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"model": lambda t, a, b, c: np.exp(-b * t)}, "written with jax.numpy"),
        ({"y": np.ones((24, 5))}, r"returns shape \(24,\).*y has shape \(24, 5\)"),
        ({"x": [T, T[1:]], "y": [T, T]}, "Curve 1 has x of shape"),
        ({"x": np.nan * T}, "x contains NaN"),
        ({"x": T[:, None], "y": T[:, None]}, "last axis of both"),
        ({"p0": [T, 1, 1]}, "p0 must be one array"),
        ({"p0": [1, 1]}, "takes the parameters"),
        ({"sigma": -T}, "sigma must be positive"),
        ({"sigma": np.ones(5)}, "sigma has shape"),
        ({"bounds": (1, 0)}, "lower bound"),
        ({"mask": [True]}, "mask must have"),
        ({"loss": "l1"}, "loss must be one of"),
        ({"loss": "poisson", "y": -T}, "needs counts"),
        ({"loss": "poisson", "sigma": 1}, "takes no sigma"),
    ],
)
def test_curve_fit_rejects_invalid_data(overrides, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        nj.curve_fit(**{"model": compute_decay, "x": T, "y": T, "p0": P0} | overrides)


def test_laplace_standard_errors_ignore_zeroed_padding(rng, x64):
    y, is_used = simulate_curves(rng, (2,)), np.arange(24) < np.array([[24], [9]])
    objective = nj.LeastSquares(
        lambda p, y, is_used: jnp.where(is_used, compute_decay(T, *p) - y, 0)
    )

    def compute_std_errors(*args):
        return nj.laplace(objective, nj.newton_solve(objective, P0, args), args).std_errors

    with jax.enable_x64():
        actual = jax.vmap(compute_std_errors)(y, is_used)
    assert_allclose(actual[1], np.diag(fit_with_scipy(T[:9], y[1, :9])[1]) ** 0.5, rtol=1e-5)
