import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets, linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import newtonjax as nj
from newtonjax.estimators import LogisticRegression
from tests.support import TABLE_X, TABLE_Y, fit_liblinear_lasso, make_logistic_data

pytestmark = pytest.mark.usefixtures("x64_off")


def test_estimator_passes_scikit_learn_checks():
    results = check_estimator(LogisticRegression(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


# scikit-learn 1.10 and later warn that the parameter `C` is deprecated.
@pytest.mark.filterwarnings("ignore:'C' was deprecated")
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("options", [{"class_weight": "balanced"}, {"fit_intercept": False}])
def test_estimator_matches_scikit_learn(classes, options, rng):
    X, y = datasets.load_iris(return_X_y=True)
    y, weights = np.array(["b", "c", "a"])[np.minimum(y, classes - 1)], rng.random(150)
    actual = LogisticRegression(C=0.5, **options).fit(X, y, weights)
    expected = linear_model.LogisticRegression(C=0.5, solver="newton-cg", tol=1e-10, **options)
    expected.fit(X, y, weights)
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-6)
    np.testing.assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-6)


def test_estimator_supports_pipelines_grid_search_and_pickling():
    X, y = datasets.load_wine(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), LogisticRegression())
    search = GridSearchCV(pipeline, {"logisticregression__C": [1e-4, 1]}, cv=3).fit(X, y)
    assert search.best_params_ == {"logisticregression__C": 1}
    assert pickle.loads(pickle.dumps(search)).score(X, y) > 0.98


def test_folds_and_penalties_share_one_program(compilations):
    X, y = datasets.load_wine(return_X_y=True)
    LogisticRegression().fit(X, y)
    compilations.clear()
    GridSearchCV(LogisticRegression(), {"C": [0.01, 1]}, cv=4).fit(X[:, :9], y)
    assert not compilations


def test_penalized_fit_does_not_warn_of_separation(recwarn):
    model = LogisticRegression().fit([[0], [1e22]], [0, 1])
    assert list(model.predict([[0], [1e22]])) == [0, 1]
    assert not [warning for warning in recwarn if "eparation" in str(warning.message)]


def test_lasso_matches_liblinear(rng):
    X, y = make_logistic_data(rng, 150, 12)
    model = LogisticRegression(alpha=4, l1_ratio=1, fit_intercept=False)
    np.testing.assert_allclose(model.fit(X, y, 2).coef_[0], fit_liblinear_lasso(X, y, 2), atol=1e-7)


def test_multiclass_elastic_net_matches_saga():
    X, y = datasets.load_iris(return_X_y=True)
    X, options = StandardScaler().fit_transform(X), {"C": 0.2, "l1_ratio": 0.8}
    actual = LogisticRegression(**options).fit(X, y)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        expected = linear_model.LogisticRegression(
            solver="saga", tol=1e-10, max_iter=10**4, **options
        )
        expected.fit(X, y)
    assert np.array_equal(actual.coef_ == 0, expected.coef_ == 0)
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-6)
    np.testing.assert_allclose(actual.intercept_, expected.intercept_, atol=1e-6)


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
def test_estimator_accepts_sparse_one_hot_columns(rng):
    X = rng.integers(0, 60, (2000, 3))
    y = (X[:, 0] + rng.integers(0, 30, 2000)) // 30
    expected = linear_model.LogisticRegression(solver="newton-cg", tol=1e-10)
    actual, expected = (
        make_pipeline(OneHotEncoder(), x).fit(X, y) for x in (LogisticRegression(), expected)
    )
    np.testing.assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("category", [ConvergenceWarning, nj.ConvergenceWarning])
def test_convergence_warning_subclasses_both_categories(category):
    with pytest.warns(category, match="Separation"):
        LogisticRegression(alpha=0).fit([[0], [1], [2], [3]], [0, 0, 1, 1])


def test_fit_rejects_alpha_together_with_c():
    with pytest.raises(ValueError, match="not both"):
        LogisticRegression(C=2, alpha=2).fit([[0], [1]], [0, 1])


def test_fit_rejects_reordered_indexes_and_pairs_unrelated_ones_by_position():
    X, y = pd.DataFrame({"x": TABLE_X[:, 1]}), pd.Series(TABLE_Y)
    model = LogisticRegression(alpha=0).fit(X, y.set_axis(y.index + 100))
    np.testing.assert_allclose(model.coef_, [[np.log(7)]])
    for method in model.fit, model.score:
        with pytest.raises(ValueError, match="X and y have different indexes"):
            method(X, y[::-1])
        with pytest.raises(ValueError, match="X and sample_weight have different indexes"):
            method(X, y, sample_weight=1 + y[::-1])
