"""Residuals, robust standard errors, likelihood ratio tests and profile likelihood intervals.

The expected values come from `r/expected.R`.
"""

import pickle
from functools import cache

import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import newtonjax as nj
from tests.support import (
    CLINICS,
    REFERENCE,
    TABLE_X,
    TABLE_Y,
    assert_matches_r,
    make_two_group_data,
    needs_reference,
)

pytestmark = pytest.mark.usefixtures("x64_off")
assert_close = np.testing.assert_allclose
x = TABLE_X[:, 1]
EXPOSURE = {"offset": np.log(CLINICS.years)}
CASES = {
    "logistic": ("cured ~ arm + age", "binomial", {}),
    "probit": ("cured ~ arm + age", "probit", {"weights": "w"}),
    "gamma": ("cost ~ arm + age", "gamma", {"weights": "w"}),
    "quasipoisson": ("visits ~ arm + age", "quasipoisson", EXPOSURE),
    "negative_binomial": ("visits ~ arm + age", "negative_binomial", EXPOSURE | {"weights": "w"}),
    "mroz": ("lfp ~ wc + k5 + inc", "logistic", {}),
    "ships": ("incidents ~ type + year", "poisson", {"offset": "log_service"}),
}
# Maps a case to its reference data file and cluster column.
REFERENCE_CASES = {"mroz": ("mroz", "age"), "ships": ("ships_poisson", "year")}


def build_pytest_params(*names):
    return [
        pytest.param(x, marks=[needs_reference] * (x in REFERENCE_CASES)) for x in names or CASES
    ]


@cache
def fit_reference_model(case, is_reduced=False, is_clustered=False, **options):
    formula, family, case_options = CASES[case]
    data, cluster = CLINICS, "clinic"
    if case in REFERENCE_CASES:
        data, cluster = (
            pd.read_csv(REFERENCE / f"glm/{REFERENCE_CASES[case][0]}.csv"),
            REFERENCE_CASES[case][1],
        )
    if is_reduced:
        formula += f" - {formula.split()[2]}"
    return nj.glm.fit_formula(
        formula, data, family, cluster=cluster if is_clustered else None, **case_options, **options
    )


@pytest.mark.parametrize("case", build_pytest_params())
def test_estimates_residuals_and_lr_test_match_r(case):
    fit = fit_reference_model(case)
    assert_matches_r(case, coef=fit.coef, model=fit.std_errors)
    assert_matches_r(case, deviances=[fit.deviance, fit.null_deviance, fit.df_residual])
    assert_matches_r(
        case, **{kind: fit.residuals(kind)[:6] for kind in ("response", "pearson", "deviance")}
    )
    assert_matches_r(case, lr=nj.glm.lr_test(fit_reference_model(case, is_reduced=True), fit))
    assert_close(np.sum(fit.residuals() ** 2), fit.deviance)


@pytest.mark.parametrize(
    ("case", "error_type"),
    [
        *(("logistic", error_type) for error_type in ("hc1", "hc3", "cluster", "cluster_hc1")),
        ("gamma", "hc3"),
        ("negative_binomial", "cluster_hc1"),
        pytest.param("mroz", "cluster", marks=needs_reference),
    ],
)
def test_robust_errors_match_r(case, error_type):
    covariance = "model" if error_type == "cluster" else error_type[-3:]
    fit = fit_reference_model(case, is_clustered="cluster" in error_type, covariance=covariance)
    assert_matches_r(case, **{error_type: fit.std_errors})
    assert ("clustered HC" if "cluster" in error_type else error_type.upper()) in fit.summary()


@pytest.mark.parametrize("case", build_pytest_params("logistic", "gamma", "negative_binomial"))
def test_profile_intervals_match_r(case):
    assert_matches_r(case, profile=fit_reference_model(case).conf_int(method="profile"))


@needs_reference
def test_firth_profile_intervals_match_r():
    data = pd.read_csv(REFERENCE / "glm/endometrial.csv")
    fit = nj.glm.fit_formula("HG ~ NV + PI + EH", data, firth=True)
    assert_matches_r("endometrial", profile=fit.conf_int(method="profile"))


def test_firth_profile_interval_uses_lowest_local_minimum(rng):
    X = rng.normal(size=(40, 3))
    y = X[:, 0] + 0.2 * rng.normal(size=40) > 0
    fit, X = nj.glm.fit(X, y, firth=True), np.insert(X, 0, 1, axis=1)

    def compute_deviance(w):
        z = X @ w
        information = X.T / (2 + 2 * np.cosh(z)) @ X
        return 2 * np.sum(np.logaddexp(0, z) - y * z) - np.linalg.slogdet(information)[1]

    lower_limit = fit.conf_int(method="profile")[0, 0]
    starts = (factor * fit.coef[1:] for factor in (1, 2, 3, 4))
    min_deviance = min(
        optimize.minimize(lambda w: compute_deviance([lower_limit, *w]), w0).fun for w0 in starts
    )
    assert_close(min_deviance - compute_deviance(fit.coef), stats.chi2.ppf(0.95, 1), rtol=1e-6)


def test_grouped_inference_matches_separate_fits():
    data = CLINICS.assign(half=CLINICS.clinic > 5, twice=2 * CLINICS.age)
    reduced, full = (
        nj.glm.fit_formula(f"cured ~ {x}", data, by="half") for x in ("1", "age + twice")
    )
    tests, residuals = nj.glm.lr_test(reduced, full), full.residuals("pearson")
    profiles = full.conf_int(0.9, "profile")
    robust = nj.glm.fit_formula("cured ~ age", data, by="half", cluster="clinic").std_errors
    assert np.isnan(profiles[:, 2]).all()
    for index, (_, rows) in enumerate(data.groupby("half")):
        expected = nj.glm.fit(rows.age, rows.cured)
        assert_close(residuals[rows.index], expected.residuals("pearson"))
        assert_close(tests.statistic[index], expected.null_deviance - expected.deviance)
        assert_close(
            robust[index], nj.glm.fit(rows.age, rows.cured, cluster=rows.clinic).std_errors
        )

        def compute_excess_deviance(slope, rows=rows, expected=expected):
            constrained = nj.glm.fit(np.empty((len(rows), 0)), rows.cured, offset=slope * rows.age)
            return constrained.deviance - expected.deviance - stats.chi2.ppf(0.9, 1)

        assert_close(
            profiles[index, 1, 1],
            optimize.brentq(compute_excess_deviance, expected.coef[1], 0.3),
            rtol=1e-7,
        )


def test_without_data_removes_rows_and_keeps_predictions(rng):
    data = CLINICS.assign(secret=rng.random(len(CLINICS)))
    fit = nj.glm.fit_formula("cured ~ arm + secret", data, cluster="clinic")
    stored, row = pickle.dumps(fit.without_data()), data.secret.to_numpy()[7].tobytes()
    assert row in pickle.dumps(fit) and row not in stored
    restored = pickle.loads(stored)
    assert restored.summary() == fit.summary()
    assert_close(restored.predict(data, interval=0.9), fit.predict(interval=0.9))
    for method in restored.predict, restored.residuals, restored.margins:
        with pytest.raises(ValueError, match="without_data"):
            method()


@pytest.mark.parametrize(
    ("reduced", "full", "message"),
    [
        ("cured ~ age", "cured ~ age + incomplete", "different rows: 150 and 149"),
        ("I(1 - cured) ~ age", "cured ~ age + arm", "different rows"),
        ("cured ~ years", "cured ~ age + arm", "not nested"),
        ("cured ~ age + arm", "cured ~ age", "small one first"),
        ("cured ~ age", "cured ~ I(2 * age)", "same model"),
    ],
)
def test_lr_test_rejects_incomparable_models(reduced, full, message):
    data = CLINICS.assign(incomplete=CLINICS.years.where(CLINICS.index > 0))
    with pytest.raises(ValueError, match=message):
        nj.glm.lr_test(nj.glm.fit_formula(reduced, data), nj.glm.fit_formula(full, data))


def test_undefined_inference_reports_the_cause():
    with pytest.warns(nj.ConvergenceWarning):
        separated = nj.glm.fit(x, make_two_group_data(6, 20)[1])
    robust, ridge = nj.glm.fit(x, TABLE_Y, covariance="hc1"), nj.glm.fit(x, TABLE_Y, l2=1)
    for call, message in [
        (lambda: separated.conf_int(method="profile"), "no profile interval.*separation by x0"),
        (separated.margins, "no marginal effect"),
        (lambda: robust.conf_int(method="profile"), "ignore the robust errors"),
        (lambda: robust.conf_int(method="exact"), "method must be"),
        (lambda: robust.residuals("working"), "kind must be"),
        (lambda: nj.glm.lr_test(robust, robust), "ignore the robust errors"),
        (lambda: nj.glm.lr_test(ridge, ridge), "penalized"),
        (lambda: nj.glm.fit(x, TABLE_Y, cluster=["a"] * 40), "one cluster"),
        (lambda: nj.glm.fit(x, TABLE_Y, cluster=[None, *x[1:]]), "cluster has a missing"),
        (lambda: nj.glm.fit(x, TABLE_Y, cluster=x, covariance="hc3"), "leverage"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.warns(UserWarning, match="leverage 1"):
        fit = nj.glm.fit(np.arange(40) == 3, 1 + x, "gamma", covariance="hc3")
    assert np.isnan(fit.std_errors).all() and "leverage 1" in fit.summary()


def test_lr_test_of_poisson_against_negative_binomial_uses_boundary_mixture():
    reduced = nj.glm.fit_formula("visits ~ arm", CLINICS, "poisson")
    full = nj.glm.fit_formula("visits ~ arm + age", CLINICS, "negative_binomial")
    statistic, df, p_value = nj.glm.lr_test(reduced, full)
    assert df == 2
    assert_close(p_value, stats.chi2.sf(statistic, [1, 2]).mean())

    counts = [[2, 3, 4, 3] * 10, [0, 1, 9, 2] * 10]
    with pytest.warns(nj.ConvergenceWarning, match="not overdispersed"):
        full = nj.glm.fit_many(x, counts, "negative_binomial")
    statistic, _, p_value = nj.glm.lr_test(nj.glm.fit_many(x, counts, "poisson"), full)
    assert statistic[0] == 0
    assert_close(p_value, [1, stats.norm.sf(statistic[1] ** 0.5)])


def test_profile_intervals_are_accurate_at_extreme_total_weights():
    """The profile deviance of a ratio of two Poisson means equals the binomial deviance."""
    scales, counts = 10.0 ** np.array([-9, -4, 11, 17]), np.array([3.0, 8.0])
    fits = nj.glm.fit_many([0, 1], counts, "poisson", weights=scales[:, None] * np.ones(2))
    offsets = fits.conf_int(method="profile")[:, 1] - np.log(8 / 3)
    for scale, limit_offsets in zip(scales, offsets, strict=True):
        assert limit_offsets[0] < 0 < limit_offsets[1]
        for limit_offset in map(mpmath.mpf, limit_offsets):
            with mpmath.workdps(50):
                deviance_increase = 2 * (
                    11 * mpmath.log((3 + 8 * mpmath.exp(limit_offset)) / 11) - 8 * limit_offset
                )
            assert_close(scale * float(deviance_increase), stats.chi2.ppf(0.95, 1), rtol=1e-5)
