"""Regression with standard errors, against statsmodels."""

import numpy as np
import statsmodels.api as sm

import newtonjax as nj
from benchmarks.batches import make_logistic_data
from benchmarks.timing import compare_solver_times, measure_solver_time_and_error

# The required relative accuracy. The tolerance is loose because statsmodels computes standard
# errors at its second-to-last iterate.
ACCURACY = 1e-5


def time_glm_fits(batch_size, row_count, column_count):
    """Time `glm.fit` if `batch_size` is 1, else `glm.fit_many`, against a statsmodels loop."""
    X, y = (
        array.astype(float) for array in make_logistic_data(batch_size, row_count, column_count)
    )
    predictors = np.ascontiguousarray(X[..., 1:])

    def fit_with_newtonjax():
        fit = nj.glm.fit_many(predictors, y) if batch_size > 1 else nj.glm.fit(predictors[0], y[0])
        assert np.all(fit.converged)
        return np.hstack([fit.coef, fit.std_errors]), np.nan

    def fit_each_dataset(fit_one):
        fits = (fit_one(*data) for data in zip(y, X, strict=True))
        return np.array([np.append(fit.params, fit.bse) for fit in fits]), np.nan

    def fit_statsmodels_glm():
        return fit_each_dataset(lambda y, X: sm.GLM(y, X, sm.families.Binomial()).fit())

    def fit_statsmodels_logit():
        return fit_each_dataset(lambda y, X: sm.Logit(y, X).fit(disp=False))

    expected = fit_statsmodels_logit()[0]
    solvers = [measure_solver_time_and_error("newtonjax", fit_with_newtonjax, expected)]
    solvers += [
        measure_solver_time_and_error(baseline.__name__, baseline, expected)
        for baseline in (fit_statsmodels_glm, fit_statsmodels_logit)
    ]
    compare_solver_times(
        f"regression, {batch_size:,} of {row_count:,} x {column_count}",
        solvers,
        ACCURACY,
        batch_size,
    )
