"""GLM estimates and inference, tested against closed-form solutions, statsmodels and R."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special

import newtonjax as nj
from newtonjax.glm.data.model_data import get_padded_shape
from tests.support import (
    REFERENCE,
    TABLE_ERRORS,
    TABLE_W,
    TABLE_X,
    TABLE_Y,
    fit_logistic_irls,
    make_logistic_data,
    make_two_group_data,
    needs_reference,
)

pytestmark = pytest.mark.usefixtures("x64_off")
links, x = sm.families.links, TABLE_X[:, 1]
FAMILIES = {
    "logistic": sm.families.Binomial(),
    "probit": sm.families.Binomial(links.Probit()),
    "cloglog": sm.families.Binomial(links.CLogLog()),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(links.Log()),
    "gaussian": sm.families.Gaussian(),
}


def fit_model_expecting_warning(fit, *args, **options):
    with pytest.warns(nj.ConvergenceWarning):
        return fit(*args, **options)


def test_fit_uses_float64_with_x64_off():
    fit = nj.glm.fit(x, TABLE_Y)
    assert fit.converged and fit.terms == ["Intercept", "x0"] and fit.n_used == 40
    assert_allclose([fit.coef, fit.std_errors], [TABLE_W, TABLE_ERRORS], rtol=1e-13)
    assert_allclose(fit.predict([0, 1]), [0.3, 0.75], rtol=1e-13)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("family", FAMILIES)
def test_fit_matches_statsmodels(family, rng):
    X, y = make_logistic_data(rng, 150, 4)
    y = {"poisson": rng.poisson(3 + y), "gamma": rng.gamma(3, 1 + y)}.get(family, y)
    weights, offset = rng.integers(1, 4, 150), rng.standard_normal(150) / 3
    model = sm.GLM(y, X, FAMILIES[family], var_weights=weights, offset=offset)
    expected = model.fit(tol=1e-15, tol_criterion="params", use_t=family in ("gamma", "gaussian"))
    fit = nj.glm.fit(X[:, 1:], y, family, weights=weights, offset=offset)
    assert_allclose(fit.coef, expected.params, rtol=1e-7)
    assert_allclose(fit.std_errors, expected.bse, rtol=1e-7)
    assert_allclose(fit.p_values, expected.pvalues, rtol=1e-5)
    assert_allclose(fit.conf_int(0.9), expected.conf_int(0.1), rtol=1e-6)
    assert_allclose(
        [fit.deviance, fit.null_deviance], [expected.deviance, expected.null_deviance], rtol=1e-7
    )
    frame = expected.get_prediction(X[:5], offset=offset[:5]).summary_frame()
    predicted = fit.predict(X[:5, 1:], offset=offset[:5], interval=0.95)
    assert_allclose(predicted.mean, frame["mean"], rtol=1e-6)
    if not expected.use_t:
        assert_allclose(predicted[1:], [frame["mean_ci_lower"], frame["mean_ci_upper"]], rtol=1e-6)
        assert_allclose(fit.aic, expected.aic, rtol=1e-10)


def test_fit_reuses_programs_for_similar_shapes(rng, compilations):
    for rows, columns in (700, 3), (650, 9), (1000, 2), (513, 16):
        X, y = make_logistic_data(rng, rows, columns)
        fit = nj.glm.fit(X[:, 1:], y)
        assert_allclose(fit.coef, fit_logistic_irls(X, y), rtol=1e-10)
        assert_allclose(fit.predict(), special.expit(X @ fit.coef))
        assert f"{rows} rows used" in fit.summary()
        assert rows == 700 or not compilations
        compilations.clear()


def test_fit_options_share_one_solver_program(rng, compilations):
    X, y = rng.standard_normal((60, 3)), rng.standard_normal(60)
    nj.glm.fit(X, y, "gaussian", covariance="hc0")
    compilations.clear()
    nj.glm.fit(X, y, "gaussian", intercept=False, covariance="hc1")
    nj.glm.fit(X, y, "gaussian", offset=X[:, 0] ** 2, weights=abs(y))
    assert nj.glm.fit(np.column_stack([X, X[:, 0]]), y, "gaussian").aliased == ["x3"]
    assert not compilations


@pytest.mark.parametrize(("rows", "columns"), [(10**6 + 1, 3), (200_001, 21), (5000, 1001)])
def test_get_padded_shape_limits_padding_of_a_large_design(rows, columns):
    assert rows * columns <= np.prod(get_padded_shape(rows, columns)) < 1.07 * rows * columns


def test_hc0_covariance_matches_statsmodels(rng):
    X, y = make_logistic_data(rng, 100, 3)
    expected = sm.Logit(y, X).fit(disp=False, cov_type="HC0", tol=1e-14).cov_params()
    assert_allclose(
        nj.glm.fit(X, y, intercept=False, covariance="hc0").covariance, expected, rtol=1e-9
    )


def test_multinomial_fit_matches_statsmodels(rng):
    X, y = make_logistic_data(rng, 200, 3)
    y = y + rng.integers(0, 3, 200)
    expected = sm.MNLogit(y, X).fit(disp=False, tol=1e-14)
    fit = nj.glm.fit(X[:, 1:], y, "multinomial")
    assert_allclose([fit.coef, fit.std_errors], [expected.params.T, expected.bse.T], rtol=1e-8)
    assert_allclose([fit.aic, fit.null_deviance], [expected.aic, -2 * expected.llnull], rtol=1e-7)
    assert_allclose(fit.predict(), expected.predict(), rtol=1e-8)


def test_two_class_multinomial_matches_logistic_intervals():
    binary, general = (nj.glm.fit(x, TABLE_Y, family) for family in ("logistic", "multinomial"))
    intervals = np.array(general.predict([0, 1], interval=0.9))[..., 1]
    assert_allclose(intervals, binary.predict([0, 1], interval=0.9), rtol=1e-10)


def test_l2_does_not_penalize_the_intercept(rng):
    X, y = make_logistic_data(rng, 50, 3)
    assert_allclose(
        nj.glm.fit(X[:, 1:], y, l2=5).coef, fit_logistic_irls(X, y, np.array([0, 5, 5])), rtol=1e-10
    )


@pytest.mark.parametrize(("origin", "unit"), [(0, 1e-9), (2020, 1), (1.7e9, 1), (0, 1e60)])
def test_fit_is_accurate_for_any_origin_and_scale(origin, unit):
    fit = nj.glm.fit(origin + unit * x, TABLE_Y)
    assert_allclose(
        [fit.coef[1] * unit, fit.std_errors[1] * unit], [TABLE_W[1], TABLE_ERRORS[1]], rtol=1e-12
    )
    assert_allclose(fit.predict([origin, origin + unit]), [0.3, 0.75], rtol=1e-12)


def test_fit_is_accurate_for_an_ill_conditioned_polynomial(rng):
    year = np.arange(1990.0, 2030)
    y = rng.standard_normal(40)
    raw, centered = (
        nj.glm.fit(np.column_stack([t, t**2, t**3]), y, "gaussian") for t in (year, year - 2010)
    )
    assert_allclose(
        [raw.coef[3], raw.std_errors[3]], [centered.coef[3], centered.std_errors[3]], rtol=1e-7
    )


def test_fit_reports_aliased_terms_and_estimates_the_others():
    fit = nj.glm.fit(np.column_stack([x, 1 - x, np.full(40, 0.1)]), TABLE_Y)
    assert fit.converged and fit.aliased == ["x1", "x2"]
    assert_allclose(fit.coef, [*TABLE_W, np.nan, np.nan], rtol=1e-12)
    assert_allclose(fit.std_errors, [*TABLE_ERRORS, np.nan, np.nan], rtol=1e-12)
    assert_allclose(fit.aic, nj.glm.fit(x, TABLE_Y).aic)
    assert "Aliased with earlier terms, and left out: x1, x2" in fit.summary()


def test_fit_detects_aliasing_despite_rounding_in_large_columns(rng):
    start, length = 1.7e9 + rng.random(40), rng.random(40)
    fit = nj.glm.fit(np.column_stack([start, start + length, length]), TABLE_Y)
    assert fit.converged and fit.aliased == ["x2"]


def test_complete_separation_reports_only_the_separating_term(rng):
    X = np.column_stack([rng.standard_normal(60), np.arange(60), rng.standard_normal(60)])
    fit = fit_model_expecting_warning(nj.glm.fit, X, X[:, 1] > 25)
    assert (fit.status, fit.separated) == (nj.Status.SEPARATED, ["x1"])
    assert "Complete separation by x1" in fit.message and np.isnan(fit.coef).all()
    assert nj.glm.fit(X, X[:, 1] > 25, l2=1).converged


@pytest.mark.parametrize("family", ["logistic", "probit", "cloglog"])
def test_quasi_separation_gives_the_limits_of_finite_coefficients(family):
    fit = fit_model_expecting_warning(nj.glm.fit, x, make_two_group_data(6, 20)[1], family)
    assert not fit.converged and fit.separated == ["x0"]
    assert "Quasi-complete" in fit.message and "firth=True" in fit.summary()
    assert_allclose(fit.coef, [FAMILIES[family].link(0.3), np.nan], rtol=1e-9)
    assert_allclose(fit.predict([0, 1]), [0.3, 1], rtol=1e-9)


def test_fit_detects_poisson_and_multinomial_separation():
    counts = fit_model_expecting_warning(nj.glm.fit, x, (1 - x) * np.arange(40), "poisson")
    assert counts.separated == ["x0"]
    assert_allclose(counts.coef, [np.log(9.5), np.nan])
    for absent in range(3):
        y = np.where(x == 1, (absent + 1 + np.arange(40) % 2) % 3, np.arange(40) % 3)
        assert fit_model_expecting_warning(nj.glm.fit, x, y, "multinomial").separated == ["x0"]


def test_firth_adds_half_to_each_cell():
    fit = nj.glm.fit(x, make_two_group_data(6, 20)[1], firth=True)
    low, high = special.logit([6.5 / 21, 20.5 / 21])
    assert fit.converged
    assert_allclose(fit.coef, [low, high - low], rtol=1e-10)


def test_fit_many_diagnoses_each_fit_separately(rng):
    X, y = make_logistic_data(rng, 60, 4, (9,))
    X, weights = X[..., 1:], np.ones((9, 60))
    X[1, 3, 0], y[2, 0], weights[3, 0], weights[4] = np.nan, 7, -1, 0
    y[5], X[6, :, 2] = X[5, :, 1] > 0, 2 * X[6, :, 0]
    X[7, 50:], weights[7, 50:] = np.nan, 0
    fits = fit_model_expecting_warning(nj.glm.fit_many, X, y, weights=weights)
    names = [nj.Status(status).name for status in fits.status[1:6]]
    assert names == ["NON_FINITE", *["INVALID_DATA"] * 3, "SEPARATED"]
    assert (fits.separated[5], fits.aliased[6], fits.aliased[0]) == (["x1"], ["x2"], [])
    assert np.isnan(fits.coef[1:6]).all() and "4 of 9" in fits.summary()
    for index in 0, 6, 7, 8:
        single = nj.glm.fit(X[index], y[index], weights=weights[index])
        assert_allclose(
            [fits.coef[index], fits.std_errors[index]], [single.coef, single.std_errors], rtol=1e-10
        )
        assert_allclose(
            fits.predict(X[6], interval=0.9).upper[index], single.predict(X[6], interval=0.9).upper
        )
        assert fits[index].summary() == single.summary()


def test_fit_many_accepts_a_shared_design(rng):
    X, y = rng.standard_normal((80, 2)), rng.choice(["a", "b", "c"], (5, 80))
    y[4, 0] = "?"
    fits = fit_model_expecting_warning(nj.glm.fit_many, X, y, "multinomial")
    assert list(fits.converged) == [True] * 4 + [False]
    assert_allclose(fits.p_values[3], nj.glm.fit(X, y[3], "multinomial").p_values, rtol=1e-9)


@needs_reference
@pytest.mark.filterwarnings("ignore::newtonjax.ConvergenceWarning")
@pytest.mark.parametrize("path", sorted(REFERENCE.glob("glm/*.json")), ids=lambda path: path.stem)
def test_fit_formula_matches_r(path):
    r = json.loads(path.read_text())
    terms = [f"C({name})" if name in r["categorical"] else name for name in r["predictors"]]
    outcome = f"I({r['response']} / {r['trials']})" if r["trials"] else r["response"]
    family = {"logit": "logistic"}.get(r["link"], r["link"])
    family = family if r["family"] == "binomial" else r["family"]

    data = pd.read_csv(path.with_suffix(".csv"))

    def fit_reference_formula(**options):
        options |= {"weights": r["trials"] or r["weights"], "offset": r["offset"]}
        return nj.glm.fit_formula(f"{outcome} ~ {' + '.join(terms)}", data, family, **options)

    actual = fit_reference_formula()
    statistics = {"coef": actual.coef, "se": actual.std_errors, "loglik": actual.log_likelihood}
    statistics |= {
        name: getattr(actual, name) for name in ("deviance", "null_deviance", "aic", "n_used")
    }
    statistics |= {
        "se_hc0": fit_reference_formula(covariance="hc0").std_errors,
        "dispersion": actual.dispersion,
    }
    for name, value in statistics.items():
        assert_allclose(value, np.array(r[name], float), rtol=1e-8, err_msg=name)
    assert actual.aliased == r["aliased"]
    assert actual.separated == (r["separation"] or {"terms": []})["terms"]
    assert actual.converged == (not r["separation"])
    if r["firth"]:
        corrected = fit_reference_formula(firth=True)
        expected = np.array([r["firth"]["coef"], r["firth"]["se"]], float)
        assert_allclose([corrected.coef, corrected.std_errors], expected, rtol=1e-7)


def test_fit_many_detects_separation_without_the_fallback_stage(rng, compilations):
    X = rng.standard_normal((200, 60, 4))
    y = np.where(np.arange(200)[:, None] % 2, X[..., 2] > 0.1, rng.random((200, 60)) < 0.5)
    X[1::4, :, 3], y[1::4] = np.arange(60) < 5, y[::4] | (np.arange(60) < 5)
    fits = fit_model_expecting_warning(nj.glm.fit_many, X, y)
    assert fits.separated == [[], ["x3"], [], ["x2"]] * 50
    rest = nj.glm.fit(X[1, 5:, :3], y[1, 5:])
    assert_allclose(
        [fits.coef[1, :4], fits.std_errors[1, :4]], [rest.coef, rest.std_errors], rtol=1e-9
    )
    assert len(compilations) <= 8


@pytest.mark.parametrize("columns", [5, 40])
def test_fit_finds_two_jointly_separating_terms_among_noise(columns, rng):
    X = rng.standard_normal((400, columns))
    assert fit_model_expecting_warning(nj.glm.fit, X, X[:, 1] + X[:, 3] > 0).separated == [
        "x1",
        "x3",
    ]


def test_fit_converges_to_a_finite_estimate_near_separation():
    gap = 1e-9  # The |x| of the only two rows that prevent complete separation.
    fit = nj.glm.fit([-1, -gap, gap, 1], [0, 1, 0, 1], intercept=False)
    assert fit.converged
    assert_allclose(special.expit(-fit.coef), gap * special.expit(gap * fit.coef), rtol=1e-6)


def test_gaussian_fit_is_accurate_for_a_mean_outcome_near_zero(rng):
    X, y = rng.standard_normal((2, 200, 40))
    y += 10 ** rng.uniform(-18, -2, (200, 1)) - y.mean(axis=1, keepdims=True)
    fits = nj.glm.fit_many(X[..., None], y, "gaussian")
    assert_allclose(
        fits.coef, [np.polyfit(*pair, 1)[::-1] for pair in zip(X, y, strict=True)], atol=1e-13
    )
