"""Input types, outcome codings and validation in `glm`."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest

import newtonjax as nj
from tests.support import TABLE_ERRORS, TABLE_W, TABLE_X, TABLE_Y

pytestmark = pytest.mark.usefixtures("x64_off")
x, y = TABLE_X[:, 1], TABLE_Y
labels = np.where(y == 1, "yes", "no")


def assert_matches_table(fit):
    np.testing.assert_allclose([fit.coef, fit.std_errors], [TABLE_W, TABLE_ERRORS], rtol=1e-12)


def replace_fourth_row(array, value):
    return np.where(np.arange(len(array)) == 3, value, array)


@pytest.mark.parametrize(
    ("outcome", "event"),
    [
        (y.astype(int).tolist(), 1),
        (y == 1, True),
        (2 * y - 1, 1),
        (y + 1, 2),
        (labels, "yes"),
        (labels.tolist(), "yes"),
        (pd.array(labels, "string"), "yes"),
        (pd.array(y == 1, "boolean"), True),
        (pd.Categorical(np.where(y == 1, "dead", "well"), ["unused", "well", "dead"]), "dead"),
    ],
)
def test_fit_accepts_any_binary_outcome_coding(outcome, event):
    frame = pd.DataFrame({"x": x, "y": outcome})
    for fit in nj.glm.fit(x, outcome), nj.glm.fit_formula("y ~ x", frame):
        assert_matches_table(fit)
        assert fit.event == event and f"event: {event!r}" in fit.summary()


@pytest.mark.parametrize(
    "column_dtype", ["int8", "float32", "bool", "Int64", "Float32", "boolean", object]
)
def test_fit_accepts_any_numeric_column_dtype(column_dtype):
    frame = pd.DataFrame({"the dose": pd.Series(x).astype(column_dtype), "y": y})
    assert_matches_table(nj.glm.fit(frame[["the dose"]], frame["y"]))
    fit = nj.glm.fit_formula("y ~ `the dose`", frame)
    assert_matches_table(fit)
    assert fit.terms == ["Intercept", "the dose"]


def test_fit_accepts_counts_and_proportions_with_weights():
    assert_matches_table(nj.glm.fit([0, 0, 1, 1], [0, 1, 0, 1], weights=[14, 6, 5, 15]))
    assert_matches_table(nj.glm.fit([0, 1], [6 / 20, 15 / 20], weights=[20, 20]))


def test_fit_formula_drops_only_rows_missing_a_used_column():
    frame = pd.DataFrame(
        {"x": pd.array([*x, None, 1, 0], "Int64"), "y": [*labels, "no", None, "no"]}
    )
    frame = frame.assign(unused=np.nan, n=[1] * 42 + [np.nan]).set_axis([7] * 43)
    fit = nj.glm.fit_formula("y ~ x", frame, weights="n")
    assert_matches_table(fit)
    assert "40 rows used (3 dropped for missing values)" in fit.summary()


def test_fit_formula_expands_dot_to_unused_columns():
    assert_matches_table(
        nj.glm.fit_formula("y ~ .", {"x": x, "y": y, "n": np.ones(40)}, weights="n")
    )


def test_fit_formula_avoids_integer_overflow():
    frame = pd.DataFrame({"x": (x * 4_000_000).astype(int), "y": y})
    assert nj.glm.fit_formula("y ~ I(x**3)", frame).coef[1] * 6.4e19 == pytest.approx(TABLE_W[1])


@pytest.mark.parametrize("cells", [["1,5", "2,25"] * 20, ["1.5", "2.5"] * 19 + ["3", "n.a."]])
def test_fit_rejects_numbers_stored_as_text(cells):
    frame = pd.read_csv(io.StringIO("\n".join(["dose", *cells])), sep=";").assign(y=y)
    with pytest.raises(ValueError, match=f"'dose' looks numeric.*{cells[-1]}|'dose'.*1,5"):
        nj.glm.fit_formula("y ~ dose", frame)
    with pytest.raises(TypeError, match="'dose'"):
        nj.glm.fit(frame[["dose"]], y)
    assert nj.glm.fit_formula("y ~ C(dose)", frame, l2=1).converged


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((replace_fourth_row(x, np.inf), y), {}, "'x0' has an infinite value in row 3"),
        ((x, replace_fourth_row(y, np.nan)), {}, "y has a missing"),
        ((x, y), {"weights": -x}, "weights must not be negative"),
        ((x, y - 1), {"family": "poisson"}, "counts that are not negative"),
        ((x, y), {"family": "gamma"}, "positive numbers"),
        ((x, 0 * y), {}, "one class"),
        ((x, ["a"] * 40), {}, "one class"),
        ((x, y), {"weights": y}, "one class"),
        ((x, x + y), {}, "3 distinct values"),
        ((x[:0], y[:0]), {}, "no rows"),
        ((x, y[1:]), {}, "40 rows, but y"),
        ((x, y), {"family": "binary"}, "Known names: logistic"),
        ((x, y), {"l2": -1}, "l2 must be"),
        ((pd.Series(x), pd.Series(y)[::-1]), {}, "different indexes"),
    ],
)
def test_fit_error_message_names_invalid_input(data, options, message):
    with pytest.raises(ValueError, match=message):
        nj.glm.fit(*data, **options)


def test_fit_formula_rejects_nan_from_transform():
    with pytest.raises(ValueError, match=r"log\(x - 0.5\)"):
        nj.glm.fit_formula("y ~ log(x - 0.5)", {"x": x, "y": y})


def test_predict_matches_columns_by_name(rng):
    frame = pd.DataFrame({"a": x, "b": rng.standard_normal(40)})
    shuffled = frame.assign(extra="text")[["extra", "b", "a"]]
    for fit in nj.glm.fit(frame, y), nj.glm.fit_formula("y ~ a + scale(b)", frame.assign(y=y)):
        restored = pickle.loads(pickle.dumps(fit))
        np.testing.assert_allclose(restored.predict(shuffled[5:9]), fit.predict()[5:9])
        with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
            fit.predict(frame[["a"]])


@pytest.mark.parametrize(
    ("term", "reference_level", "other_level"), [("g", "a", "b"), ("C(g)", 10, 20)]
)
def test_predict_handles_missing_and_unseen_categories(term, reference_level, other_level):
    fit = nj.glm.fit_formula(
        f"y ~ {term}", {"g": np.where(x == 1, other_level, reference_level), "y": y}
    )
    np.testing.assert_allclose(
        fit.predict({"g": [other_level, None, other_level]}), [0.75, np.nan, 0.75]
    )
    with pytest.raises(ValueError, match="'g' holds categories that the fit has not seen"):
        fit.predict({"g": [reference_level, 2 * other_level]})


def test_predict_requires_fitted_offset():
    frame = pd.DataFrame({"x": x, "y": y, "t": np.log(2)})
    fit = nj.glm.fit_formula("y ~ x", frame, "poisson", offset="t")
    np.testing.assert_allclose(fit.predict({"x": [0], "t": [np.log(4)]}), [0.6])
    with pytest.raises(ValueError, match="needs offset"):
        fit.predict({"x": [0]})


def test_summary_escapes_control_characters():
    summary = nj.glm.fit(pd.DataFrame({"a\x1b[2J\nb": x}), y).summary()
    assert "\x1b" not in summary and r"a\x1b[2J\nb" in summary


def test_glm_functions_reject_misaligned_indexes():
    frame, zeros = pd.DataFrame({"x": x, "y": y}), pd.Series(np.zeros(40))[::-1]
    fit, outcomes = nj.glm.fit_formula("y ~ x", frame), pd.DataFrame([y, y])
    for call in [
        lambda: nj.glm.fit_many(frame[["x"]], [y, y], offset=zeros),
        lambda: nj.glm.fit_many(frame[["x"]], outcomes.iloc[:, ::-1]),
        lambda: nj.glm.fit_many(x, outcomes, weights=1 + outcomes[::-1]),
        lambda: nj.glm.fit_formula("y ~ x", dict(frame.items()), offset=zeros),
        lambda: fit.predict(frame, offset=zeros),
        lambda: fit.predict(offset=zeros),
    ]:
        with pytest.raises(ValueError, match=r"to_numpy\(\)"):
            call()
    np.testing.assert_allclose(nj.glm.fit_many(frame[["x"]], outcomes).coef, [TABLE_W] * 2)


def test_fit_matches_penalty_series_by_column_name(rng):
    frame = pd.DataFrame({"dose": x, "noise": rng.normal(size=40)})
    fit = nj.glm.fit(frame, y, l1=pd.Series({"noise": 1e3, "dose": 0}))
    np.testing.assert_allclose(fit.coef, [*TABLE_W, 0])
    with pytest.raises(ValueError, match="The index of l2"):
        nj.glm.fit(frame, y, l2=pd.Series([0, 1]))
