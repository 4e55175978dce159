import importlib
import sys

import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
import pytest

import newtonjax as nj
from newtonjax import plot
from newtonjax.estimators import LogisticRegression
from tests.support import TABLE_ERRORS, TABLE_W, TABLE_X, TABLE_Y, make_logistic_data


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def get_lines_by_label(ax):
    """Return the lines of `ax` by label, after asserting that `ax` renders and has axis labels."""
    ax.figure.canvas.draw()
    assert ax.get_xlabel() and ax.get_ylabel()
    return {line.get_label(): line.get_xydata() for line in ax.lines}


def test_paths_and_convergence_plot_each_run():
    optimizers = {"SGD": optax.sgd(0.1)}
    comparison = nj.compare("logistic", [0.0, 0.0], (TABLE_X, TABLE_Y), optimizers=optimizers)
    ax = plt.subplots()[1]
    assert plot.paths(comparison, ax=ax) is ax
    for name in "Newton", "SGD":
        np.testing.assert_allclose(
            get_lines_by_label(ax)[name][[0, -1]], [[0, 0], TABLE_W], atol=1e-3
        )
        assert (
            get_lines_by_label(plot.convergence(comparison))[name][-1, 0] == comparison[name].steps
        )
        seconds = get_lines_by_label(plot.convergence(comparison, "seconds"))[name][-1, 0]
        assert seconds == pytest.approx(comparison[name].seconds)


def test_tangents_plots_the_newton_iterates():
    iterates = get_lines_by_label(plot.tangents(lambda x: x**2 - 2, 1, steps=3))["iterate"]
    np.testing.assert_allclose(iterates[:, 0], [1, 3 / 2, 17 / 12, 577 / 408])


def test_classifier_plots_the_same_boundary_for_each_model_type(rng):
    X, y = make_logistic_data(rng, 200, 3)
    result, points = nj.newton_solve("logistic", np.zeros(3), (X, y)), X[:, 1:]
    posterior, fit = nj.laplace("logistic", result.w, (X, y)), nj.glm.fit(points, y)
    for model in result, result.w, posterior, fit, LogisticRegression(np.inf).fit(points, y):
        ax = plot.classifier(model, points, y)
        assert ("95% band" in get_lines_by_label(ax)) == (model is posterior or model is fit)
        boundary = ax.collections[1].get_paths()[0].vertices
        np.testing.assert_allclose(result.w[0] + boundary @ result.w[1:], 0, atol=1e-4)


def test_coefficients_plots_wald_intervals():
    posterior = nj.laplace("logistic", TABLE_W, (TABLE_X, TABLE_Y))
    for model in posterior, nj.glm.fit(TABLE_X[:, 1], TABLE_Y):
        endpoints = np.array(plot.coefficients(model).collections[0].get_segments())[..., 0]
        expected = TABLE_W[:, None] + np.outer(TABLE_ERRORS, [-1.959964, 1.959964])
        np.testing.assert_allclose(endpoints, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("module", "dependency", "extra"),
    [
        ("plot", "matplotlib.pyplot", "plot"),
        ("estimators", "sklearn.base", "sklearn"),
        ("glm.data.formula", "formulaic", "formula"),
    ],
)
def test_import_without_an_extra_reports_the_install_command(
    module, dependency, extra, monkeypatch
):
    monkeypatch.setitem(sys.modules, dependency, None)
    monkeypatch.delitem(sys.modules, f"newtonjax.{module}", raising=False)
    with pytest.raises(ImportError, match=rf'pip install "newtonjax\[{extra}\]"'):
        importlib.import_module(f"newtonjax.{module}")


def test_curve_is_interpolated_only_for_a_pointwise_model():
    t = np.array([0.0, 1.0, 3.0, np.nan])
    fit = nj.curve_fit(lambda t, a: a * t, t, 2 * t)
    x, y = get_lines_by_label(plot.curve(fit, t, 2 * t))["fit"].T
    assert len(x) > 100
    np.testing.assert_allclose(y, 2 * x)

    t = t[:3]
    fit = nj.curve_fit(lambda t, a: a * t if len(t) < 5 else a + t, t, 2 * t)
    np.testing.assert_allclose(get_lines_by_label(plot.curve(fit, t, 2 * t))["fit"].T, [t, 2 * t])
    with pytest.raises(ValueError, match="different indexes"):
        plot.curve(fit, pd.Series(t), pd.Series(2 * t)[::-1])
