"""Estimable coefficients and predictions are finite, and nonestimable ones are NaN."""

import pickle

import numpy as np
import pandas as pd
import pytest
from statsmodels.miscmodels.ordinal_model import OrderedModel

import newtonjax as nj

pytestmark = pytest.mark.usefixtures("x64_off")
assert_close = np.testing.assert_allclose


@pytest.fixture
def sites(rng):
    """Return noise-free data where site 1 has no reference group and site 2 has only one dose."""
    data = pd.DataFrame({"site": np.repeat([1, 2, 3], 30), "arm": list("abc") * 30})
    data["dose"], data["x"] = np.where(data.site == 2, 5, rng.random(90)), rng.normal(size=90)
    data["y"] = 1 + data.arm.map({"a": 0, "b": 2, "c": 3}) + 4 * data.dose + 5 * data.x
    return data[(data.site != 1) | (data.arm != "a")]


def test_grouped_fit_reports_nan_for_nonestimable_coefficients(sites):
    formula, nan = "y ~ arm + dose + x + I(2 * x)", np.nan
    fits = pickle.loads(pickle.dumps(nj.glm.fit_formula(formula, sites, "gaussian", by="site")))
    expected = [[nan, nan, nan, 4, 5, nan], [nan, 2, 3, nan, 5, nan], [1, 2, 3, 4, 5, nan]]
    assert_close(fits.coef, expected)
    assert_close(fits[2].coef, expected[1])
    assert fits[2].aliased == ["Intercept", "dose", "I(2 * x)"]
    assert "Not estimable apart from those terms: Intercept" in fits[2].summary()
    assert_close(fits.predict(sites), sites.y)
    with pytest.warns(UserWarning, match="predictions are NaN"):
        actual = fits.predict(
            {"site": [1, 1, 2, 2], "arm": list("abaa"), "dose": [0, 0, 0, 5], "x": 0}
        )
    assert_close(actual, [nan, 3, nan, 21])


def test_fit_many_reports_nan_if_weights_drop_reference_level():
    X, y = np.repeat(np.eye(3)[:, 1:], 2, axis=0), [0, 2, 3, 5, 8, 10]
    fits = nj.glm.fit_many(X, y, "gaussian", weights=[[1] * 6, [0, 0, 1, 1, 1, 1]])
    assert_close(fits.coef, [[1, 3, 8], [np.nan] * 3])
    assert_close(fits.predict()[1], [np.nan, np.nan, 4, 4, 9, 9])


def test_predict_tests_estimability_of_each_row_independently(sites):
    fit = nj.glm.fit(np.column_stack([sites.x, 2 * sites.x]), 3 * sites.x, "gaussian")
    with pytest.warns(UserWarning, match="predictions are NaN"):
        assert_close(fit.predict([[1, 3], [1e9, 2e9]]), [np.nan, 3e9])


def fit_ordered_model(x, y):
    """Regress ordinal `y` on `x` with statsmodels' ordered logit model.

    Return the slope, its standard error, the cutpoints and the AIC.
    """
    model = OrderedModel(y, x[:, None], distr="logit")
    fit = model.fit(method="newton", disp=False)
    return fit.params[0], fit.bse[0], model.transform_threshold_params(fit.params)[1:-1], fit.aic


@pytest.fixture
def grades(rng):
    x = rng.normal(size=200)
    return x, np.digitize(x + rng.logistic(size=200), [-1, 0, 1])


def test_ordinal_separation_of_lowest_level_keeps_cutpoints(grades):
    x, y = grades
    flag = (y == 0) & (np.arange(200) < 40)
    with pytest.warns(nj.ConvergenceWarning, match="separation by x1"):
        fit = nj.glm.fit(np.column_stack([x, flag]), y, "ordinal")
    slope, error, cutpoints, _ = fit_ordered_model(x[~flag], y[~flag])
    assert_close([fit.coef, fit.std_errors], [[slope, np.nan], [error, np.nan]], rtol=1e-4)
    assert_close([*fit.ancillary.values()], cutpoints, rtol=1e-4)


def test_ordinal_separation_at_middle_cutpoint_keeps_slope(grades):
    x, y = grades
    X = np.column_stack([x, y >= 2])
    with pytest.warns(nj.ConvergenceWarning, match="separation by x1"):
        fit = nj.glm.fit(X, y, "ordinal")
    # As `fit.coef[1]` diverges, the ordinal model reduces to two logistic models with a common
    # slope: one for the rows with y < 2, and one for the rows with y >= 2.
    expected = nj.glm.fit(X, y % 2)
    assert_close([fit.coef[0], fit.std_errors[0]], [expected.coef[1], expected.std_errors[1]])
    assert_close([*fit.ancillary.values()], [-expected.coef[0], np.nan, np.nan])


def test_ordinal_fit_with_empty_level_keeps_slope(grades):
    x, y = grades
    weights = np.array([y >= 0, y != 0, y != 1, y != 3, y % 2 == 1, y == 2])
    with pytest.warns(nj.ConvergenceWarning, match="level has no rows"):
        fits = nj.glm.fit_many(x, y, "ordinal", weights=weights)
    assert fits.status.tolist() == [nj.Status.CONVERGED] + [nj.Status.UNBOUNDED] * 5
    assert np.isnan(fits.coef[5]).all()
    cutpoint_indices = [[0, 1, 2], [-1, 0, 1], [0, 0, 1], [0, 1, -1], [-1, 0, 0]]
    for fit, used, indices in zip(fits, weights, cutpoint_indices, strict=False):
        slope, error, cutpoints, aic = fit_ordered_model(x[used], y[used])
        assert_close([fit.coef[0], fit.std_errors[0], fit.aic], [slope, error, aic], rtol=1e-4)
        assert_close([*fit.ancillary.values()], np.append(cutpoints, np.nan)[indices], rtol=1e-4)
        assert_close(fit.predict([0.5])[0, ~np.isin(range(4), y[used])], 0, atol=1e-30)
    expected = nj.glm.fit(x[y != 0], y[y != 0], "ordinal")
    assert_close(fits.conf_int(method="profile")[1], expected.conf_int(method="profile"), rtol=1e-6)
    assert_close(fits.margins().std_errors[1, 1:], expected.margins().std_errors, rtol=1e-6)
    assert_close(
        fits[1].predict([1], interval=0.9).upper[:, 1:], expected.predict([1], interval=0.9).upper
    )
