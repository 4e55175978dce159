"""The negative binomial and ordinal families, which have ancillary parameters."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import newtonjax as nj
from tests.support import CLINICS, assert_matches_r

assert_close = np.testing.assert_allclose
GRADES = np.array(["poor", "fair", "good", "best"])


def fit_model_expecting_failure(*args, **options):
    with pytest.warns(nj.ConvergenceWarning):
        return nj.glm.fit_formula(*args, **options)


@pytest.mark.parametrize("sigma", [0, 1e-3, 0.2, 1, 30])
def test_negative_binomial_loss_is_accurate_in_poisson_limit(sigma, dtype):
    y, z = np.array([0, 1, 7, 300], dtype), np.array([1, -3, 2, 6], dtype)
    theta, mean = 1 / max(sigma**2, 1e-30), np.exp(z.astype(float))
    log_rising_factorial = np.array([np.sum(np.log1p(np.arange(count) / theta)) for count in y])
    expected = (y + theta) * np.log1p(mean / theta) - y * z - log_rising_factorial
    actual = jax.jit(nj.NegativeBinomial.loss)(z, y, np.array([sigma], dtype))
    assert_close(actual, expected, rtol=(tolerance := 100 * np.finfo(dtype).eps), atol=tolerance)


def test_negative_binomial_matches_r():
    options = {"offset": np.log(CLINICS.years), "weights": "w"}
    fit = nj.glm.fit_formula("visits ~ arm + age", CLINICS, "negative_binomial", **options)
    theta = fit.ancillary["theta"], fit.ancillary_errors["theta"]
    assert_matches_r("negative_binomial", ancillary=theta, aic=fit.aic)
    assert f"{theta[0]:#.5g}" in pickle.loads(pickle.dumps(fit)).summary()
    poisson = nj.glm.fit_formula("visits ~ arm + age", CLINICS, "poisson", **options)
    assert nj.glm.lr_test(poisson, fit).df == 1


def test_negative_binomial_reports_underdispersion_and_separation():
    data = pd.DataFrame({"x": np.repeat([0, 1], 8), "y": [2, 3, 4, 3] * 2 + [5, 6, 7, 6] * 2})
    fit = fit_model_expecting_failure("y ~ x", data, "negative_binomial")
    assert fit.status == nj.Status.UNBOUNDED and "not overdispersed" in fit.message
    assert fit.ancillary == {"theta": np.inf}
    assert_close([fit.coef, fit.std_errors], [np.log([3, 2]), np.sqrt([1 / 24, 1 / 24 + 1 / 48])])

    fit = fit_model_expecting_failure(
        "y ~ x", data.assign(y=[0, 9, 1, 2] * 2 + [0] * 8), "negative_binomial"
    )
    assert fit.status == nj.Status.SEPARATED and fit.separated == ["x"]
    assert_close(fit.coef, [np.log(3), np.nan])


def test_negative_binomial_batch_converges_only_if_overdispersed(rng):
    """Without covariates, the estimated `theta` is finite only if `var(y) > mean(y)`."""
    thetas = 10 ** rng.uniform(-0.5, 2.5, (400, 1))
    y = rng.poisson(10 ** rng.uniform(0.5, 3, (400, 1)) * rng.gamma(thetas, 1 / thetas, (400, 30)))
    with pytest.warns(nj.ConvergenceWarning, match="not overdispersed"):
        fits = nj.glm.fit_many(np.empty((30, 0)), y, "negative_binomial")
    assert np.array_equal(fits.converged, y.var(axis=1) > y.mean(axis=1))
    assert_close(np.exp(fits.coef[:, 0]), y.mean(axis=1))
    theta, y = fits.ancillary["theta"][fits.converged, None], y[fits.converged]
    p = theta / (theta + y.mean(axis=1, keepdims=True))
    assert_close(fits.log_likelihood[fits.converged], stats.nbinom.logpmf(y, theta, p).sum(axis=1))
    score = special.digamma(y + theta) - special.digamma(theta) + np.log(p)
    assert_close(score.mean(axis=1), 0, atol=1e-11)


def test_ordinal_matches_r():
    data = CLINICS.assign(grade=pd.Categorical(GRADES[CLINICS.grade], GRADES))
    fit = nj.glm.fit_formula("grade ~ arm + age", data, "ordinal")
    assert fit.terms == ["arm[T.placebo]", "arm[T.usual]", "age"]
    assert list(fit.ancillary) == ["poor|fair", "fair|good", "good|best"]
    assert_matches_r("ordinal", coef=fit.coef, cutpoints=[*fit.ancillary.values()], aic=fit.aic)
    assert_matches_r("ordinal", model=[*fit.std_errors, *fit.ancillary_errors.values()])
    reduced = nj.glm.fit_formula("grade ~ age", data, "ordinal")
    assert_matches_r("ordinal", deviances=[fit.deviance, reduced.deviance, fit.df_residual])
    assert_matches_r(
        "ordinal", probabilities=fit.predict(data[:2]), profile=fit.conf_int(method="profile")
    )
    assert_close(nj.glm.lr_test(reduced, fit)[:2], [reduced.deviance - fit.deviance, 2])
    assert_close(fit.residuals("response"), np.eye(4)[CLINICS.grade] - fit.predict())
    robust = nj.glm.fit_formula("grade ~ arm + age", data, "ordinal", cluster="clinic")
    assert_matches_r("ordinal", cluster=[*robust.std_errors, *robust.ancillary_errors.values()])


def test_ordinal_intervals_without_covariates_match_proportions():
    fit = nj.glm.fit_formula("grade ~ 1", CLINICS, "ordinal")
    proportions = np.bincount(CLINICS.grade) / 150
    margin = special.ndtri(0.95) / np.sqrt(150 * proportions * (1 - proportions))
    assert_close(
        fit.predict(interval=0.9).upper[0], special.expit(special.logit(proportions) + margin)
    )
    assert_close(fit.null_deviance, -300 * proportions @ np.log(proportions))


def test_ordinal_reports_unordered_outcomes_and_separation():
    with pytest.raises(ValueError, match="no order but the alphabet's"):
        nj.glm.fit(CLINICS.age, GRADES[CLINICS.grade], "ordinal")
    data = CLINICS.assign(rare=(CLINICS.grade == 3) & (CLINICS.age > 60))
    fit = fit_model_expecting_failure("grade ~ age + rare", data, "ordinal")
    assert fit.status == nj.Status.SEPARATED and fit.separated == ["rare"]
    assert_close(
        fit.coef, [*nj.glm.fit_formula("grade ~ age", data[~data.rare], "ordinal").coef, np.nan]
    )


def test_newton_solve_accepts_ordinal_objective(dtype):
    counts, model = np.array([10, 20, 30, 40], dtype), nj.Ordinal()
    args = np.ones((4, 1), dtype), np.arange(4), counts
    cutpoints = special.logit(np.cumsum(counts)[:3] / 100)
    result = nj.newton_solve(model, np.zeros(3, dtype), args)
    assert_close(result.w, [-cutpoints[0], *np.log(np.diff(cutpoints))], rtol=1e-5)
    with pytest.raises(ValueError, match="then the ancillary parameters"):
        nj.newton_solve(model, np.zeros(1), args)
