"""Robust standard errors and hypothesis tests when few clusters or rows determine an estimate."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import newtonjax as nj

pytestmark = pytest.mark.usefixtures("x64_off")
assert_close = np.testing.assert_allclose


@pytest.fixture
def trial(rng):
    """Return data on twelve sites, of which only site 0 is treated."""
    site = np.repeat(np.arange(12), 15)
    data = pd.DataFrame({"site": site, "treated": site == 0, "x": rng.normal(size=180)})
    return data.assign(y=rng.poisson(3, 180), grade=rng.integers(0, 4, 180))


@pytest.mark.parametrize(("family", "outcome"), [("poisson", "y"), ("ordinal", "grade")])
def test_clustered_error_is_nan_with_one_treated_cluster(family, outcome, trial):
    with pytest.warns(UserWarning, match="errors of treated are NaN: too few clusters"):
        fit = nj.glm.fit_formula(f"{outcome} ~ x + treated", trial, family, cluster="site")
    expected = [term == "treated" for term in fit.terms]
    assert np.isnan([fit.std_errors, fit.p_values]).tolist() == [expected] * 2
    assert np.isfinite(fit.coef).all() and "too few clusters" in fit.summary()
    upper = fit.predict({"x": [1, 1], "treated": [False, True]}, interval=0.9).upper
    assert np.isfinite(upper[0]).all() and np.isnan(upper[1]).all()
    with pytest.warns(UserWarning, match="too few clusters"):
        margins = fit.margins()
    is_treatment = np.array(["treated" in term for term in margins.terms])
    assert np.all(np.isnan(margins.std_errors) == is_treatment)


def test_clustered_slope_error_is_finite_with_cluster_fixed_effects(trial):
    with pytest.warns(UserWarning, match="too few clusters"):
        fit = nj.glm.fit_formula("y ~ x + C(site)", trial, "gaussian", cluster="site")
    x, y = (trial[name] - trial.groupby("site")[name].transform("mean") for name in "xy")
    scores = (x * (y - x @ y / (x @ x) * x)).groupby(trial.site).sum()
    assert_close(fit.std_errors[1], np.sqrt(12 / 11 * scores @ scores) / (x @ x))
    assert np.isnan(fit.std_errors[2:]).all()


@pytest.mark.parametrize("covariance", ["hc0", "hc1"])
def test_robust_error_is_nan_for_level_with_one_row(covariance, trial):
    X = np.column_stack([trial.x, trial.index == 5])
    with pytest.warns(UserWarning, match="errors of x1 are NaN: too few rows"):
        fit = nj.glm.fit(X, trial.y, "gaussian", covariance=covariance)
    assert np.isnan(fit.std_errors).tolist() == [False, False, True]


def test_clustered_test_matches_t_test_of_balanced_cluster_means(trial):
    fit = nj.glm.fit_formula("x ~ 1", trial, "gaussian", cluster="site")
    expected = stats.ttest_1samp(trial.groupby("site").x.mean(), 0)
    assert_close(fit.p_values, expected.pvalue, rtol=1e-6)
    assert_close(fit.conf_int(0.8)[0], expected.confidence_interval(0.8), rtol=1e-6)
    assert "from the clusters: 11.0." in fit.summary()


def test_clustered_intervals_match_t_intervals_for_two_arms(trial):
    trial["arm"] = 1.0 * (trial.site < 6)
    fit = nj.glm.fit_formula("x ~ arm", trial, "gaussian", cluster="site")
    means = trial.groupby("site").x.mean()
    expected = stats.ttest_ind(means[:6], means[6:]).confidence_interval()
    assert_close([fit.conf_int()[1], fit.margins().conf_int()[0]], [expected] * 2, rtol=1e-6)
    expected = stats.ttest_1samp(means[6:], 0).confidence_interval()
    assert_close(np.ravel(fit.predict({"arm": [0]}, interval=0.95)[1:]), expected, rtol=1e-6)


@pytest.mark.parametrize(("sizes", "treated_count"), [([8] * 30, 3), ([40] + [8] * 19, 10)])
def test_clustered_intervals_reach_nominal_coverage(sizes, treated_count, rng):
    cluster = np.repeat(np.arange(len(sizes)), sizes)
    y = rng.normal(size=(1000, len(sizes)))[:, cluster] / 2 + rng.normal(size=(1000, len(cluster)))
    fits = nj.glm.fit_many(cluster < treated_count, y, "gaussian", cluster=cluster)
    # The confidence intervals are conservative if cluster sizes differ, so coverage may exceed 95%.
    assert 0.935 < np.mean(fits.p_values[:, 1] > 0.05) < 0.995
