"""Formula evaluation in `glm.fit_formula`, on pandas, polars and Arrow data."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import newtonjax as nj
from tests.support import TABLE_W, TABLE_X, TABLE_Y

pytestmark = pytest.mark.usefixtures("x64_off")
assert_close = np.testing.assert_allclose
x, y = TABLE_X[:, 1], TABLE_Y


def encode_labels(flags, false_label, true_label):
    return [true_label if flag else false_label for flag in flags]


@pytest.mark.parametrize(
    "term",
    ["C(g.map({'a': 'A', 'b': 'B'}))", "g.map({'a': 'A', 'b': 'B'})", "pd.cut(k, [0, 1, 2])"],
)
def test_fit_formula_drops_rows_with_computed_missing_category(term):
    data = {
        "g": encode_labels(x, "a", "b") + ["c"] * 9,
        "k": [*x + 1] + [7] * 9,
        "y": [*y] + [1] * 9,
    }
    fit = pickle.loads(pickle.dumps(nj.glm.fit_formula(f"y ~ {term}", data)))
    assert_close(fit.coef, TABLE_W)
    assert fit.n_dropped == 9
    assert_close(fit.predict({"g": ["b", "c"], "k": [2, 7]}), [0.75, np.nan])


def test_fit_formula_rejects_levels_that_omit_a_category():
    with pytest.raises(ValueError, match=r"levels= omits: \{'c'\}"):
        nj.glm.fit_formula("y ~ C(g, levels=['a', 'b'])", {"g": list("abcabc"), "y": y[3:9]})


def test_fit_formula_excludes_outcome_from_predictors():
    assert nj.glm.fit_formula("scale(y) ~ .", {"x": x, "y": y}, "gaussian").terms[1:] == ["x"]
    with pytest.raises(ValueError, match="y is among the predictors"):
        nj.glm.fit_formula("y ~ x + y", {"x": x, "y": y})


def test_fit_formula_resolves_caller_variables_and_functions():
    power, scale, other = 3, 0.5, 2 * x  # noqa: F841
    C, halve = 1.0, np.polynomial.Polynomial([0, 0.5])  # noqa: F841
    data = {"x": 2 * x, "y": y}
    for term, unit in {
        "I(x**power)": 8,
        "halve(x)": 1,
        "I(scale * x)": 1,
        "C(x)": 1,
        "other": 2,
    }.items():
        fit = nj.glm.fit_formula(f"y ~ {term}", data)
        assert_close(fit.coef * [1, unit], TABLE_W)
        assert_close(fit.predict({"x": [2], "other": [2]}), [0.75])
    with pytest.raises(ValueError, match="name 'absent' is not defined"):
        nj.glm.fit_formula("y ~ I(x**absent)", data)


def test_fit_formula_computes_transform_state_from_all_rows():
    dose = np.array([*x, 9, np.nan])
    data = {"x": dose, "y": [*y, np.nan, 1]}
    std, mean = np.nanstd(dose, ddof=1), np.nanmean(dose)
    fit = nj.glm.fit_formula("y ~ scale(x)", data)
    assert_close(fit.coef, [TABLE_W @ [1, mean], TABLE_W[1] * std])
    assert_close(nj.glm.fit_formula("y ~ I(x - x.mean())", data).coef[0], fit.coef[0])
    assert_close(fit.predict({"x": [0, 1]}), [0.3, 0.75])


def test_fit_formula_keeps_rows_that_formula_imputes():
    fit = nj.glm.fit_formula("y ~ I(x.fillna(0))", {"x": np.where(x, 1, np.nan), "y": y})
    assert_close(fit.coef, TABLE_W)


@pytest.mark.parametrize("term", ["flag", "C(count)", "I(~~flag)"])
def test_fit_formula_accepts_nullable_booleans_and_integers(term):
    data = {
        "flag": [*(x == 1).tolist(), None],
        "count": pd.array([*x, None], "Int64"),
        "y": [*y, 1],
    }
    fit = nj.glm.fit_formula(f"y ~ {term}", data)
    assert_close(fit.coef, TABLE_W)
    assert ".0" not in fit.terms[1]


@pytest.mark.parametrize("convert", [list, pd.Categorical])
def test_fit_formula_strips_whitespace_from_levels(convert):
    arm = convert(
        [label + " " * (i % 3) for i, label in enumerate(encode_labels(x, "control", "drug"))]
    )
    cured = convert(
        [" " * (i % 2) + label for i, label in enumerate(encode_labels(y, "no", "yes"))]
    )
    fit = nj.glm.fit_formula("cured ~ arm", {"arm": arm, "cured": cured})
    assert fit.terms[1:] == ["arm[T.drug]"] and fit.event == "yes"
    assert_close([fit.coef, nj.glm.fit(x, cured).coef], [TABLE_W] * 2)
    assert_close(fit.predict({"arm": [" drug"]}), [0.75])


def test_fit_rejects_labels_that_differ_only_in_case():
    genotype = encode_labels(x, "aa", "Aa")
    with pytest.raises(ValueError, match="'g' holds both 'aa' and 'Aa'"):
        nj.glm.fit_formula("y ~ g", {"g": genotype, "y": y})
    with pytest.raises(ValueError, match="outcome holds both 'aa' and 'Aa'"):
        nj.glm.fit(y, genotype)
    assert_close(nj.glm.fit_formula("y ~ C(g)", {"g": genotype, "y": y}).coef, TABLE_W)
    assert_close(
        nj.glm.fit_formula("y ~ g", {"g": pd.Categorical(genotype, ["aa", "Aa"]), "y": y}).coef,
        TABLE_W,
    )


def test_fit_sorts_levels_case_insensitively():
    data = {"arm": encode_labels(x, "control", "Drug"), "y": encode_labels(y, "no", "Yes")}
    for fit in nj.glm.fit(x, data["y"]), nj.glm.fit_formula("y ~ arm", data):
        assert fit.event == "Yes"
        assert_close(fit.coef, TABLE_W)


@pytest.mark.parametrize(
    "convert", [lambda frame: frame, pl.DataFrame.to_arrow], ids=["polars", "Arrow"]
)
def test_fit_accepts_polars_and_arrow_frames(convert):
    status = pl.Series(
        [*encode_labels(y, "control", "case"), "case"], dtype=pl.Enum(["control", "case"])
    )
    data = {
        "x": [*x.astype(int).tolist(), None],
        "arm": [*encode_labels(x, "a", "b"), None],
        "y": status,
    }
    frame = convert(pl.DataFrame(data))
    fits = [nj.glm.fit_formula(f"y ~ {term}", frame) for term in ("x", "arm", "C(x)")]
    fits.append(nj.glm.fit(frame.select(["x"])[:40], frame["y"][:40]))
    for fit in fits:
        assert fit.event == "case"
        assert_close(fit.coef, TABLE_W)
        assert_close(fit.predict(frame[38:]), [0.75, 0.75, np.nan])


def test_fit_sorts_unordered_polars_and_arrow_outcomes():
    labels = encode_labels(y, "no", "yes")
    for outcome in pl.Series(labels, dtype=pl.Categorical), pa.array(labels):
        assert_close(nj.glm.fit(x, outcome).coef, TABLE_W)


def test_fit_is_unaffected_by_later_mutation_of_input():
    X = x[:, None].copy()
    fit = nj.glm.fit(X, y)
    X -= 5
    assert_close(fit.predict(), np.where(x, 0.75, 0.3))


@pytest.mark.parametrize("term", ["id", "C(k)", "C(k % 200):C(k // 200)"])
def test_fit_formula_names_term_with_too_many_levels(term):
    data = {"k": np.arange(40_000), "y": np.resize(y, 40_000)}
    data["id"] = [f"patient {k}" for k in data["k"]]
    with pytest.raises(ValueError, match=f"The term '{term[0]}.* has 40,000 levels"):
        nj.glm.fit_formula(f"y ~ {term}", data)


def test_fit_formula_merges_equivalent_unicode_labels():
    composed, decomposed = "s\u00ed", "si\u0301"
    outcome = [(composed, decomposed)[i % 2] if flag else "no" for i, flag in enumerate(y)]
    data = {"g": encode_labels(x, "no", decomposed), "y": outcome}
    for term in "g", f"I(g == '{decomposed}')":
        fit = nj.glm.fit_formula(f"y ~ {term}", data)
        assert_close(fit.coef, TABLE_W)
        assert_close(fit.predict({"g": [composed, decomposed]}), [0.75, 0.75])


def winsorize_upper_tail(values):
    return np.minimum(values, np.quantile(values, 0.99))


@pytest.mark.parametrize(
    "term",
    [
        "I(z / np.std(z))",
        "z.rank()",
        "np.cumsum(z)",
        "winsorize_upper_tail(z)",
        "pd.qcut(z, 3)",
        "center(z - z.min())",
        "I(z.groupby(x).transform('mean'))",
    ],
)
def test_predict_rejects_new_data_for_row_dependent_factor(term, rng):
    fit = nj.glm.fit_formula(f"y ~ {term}", {"x": x, "z": rng.normal(size=40), "y": y})
    assert_close(fit.predict().mean(), y.mean())
    for call in lambda: fit.without_data().predict({"x": [1], "z": [0.5]}), fit.margins:
        with pytest.raises(ValueError, match=r"z.* depends on the other rows.*center\(\)"):
            call()


def test_predict_detects_row_dependence_in_new_data():
    fit = nj.glm.fit_formula("y ~ x.fillna(x.mean())", {"x": x, "y": y})
    assert_close(fit.predict({"x": [0, 1]}), [0.3, 0.75])
    with pytest.raises(ValueError, match="depends on the other rows"):
        fit.predict({"x": [0, np.nan]})


@pytest.mark.parametrize(
    "term", ["bs(z, df=4)", "cr(z, df=3) - 1", "poly(z, 2)", "C(z > 0):scale(z)"]
)
def test_predict_applies_stateful_transforms_to_any_subset(term, rng):
    data = pd.DataFrame({"z": rng.normal(size=40), "y": y})
    fit = nj.glm.fit_formula(f"y ~ {term}", data)
    for rows in [3], [9, 2], [4, 4, 30]:
        assert_close(fit.predict(data.iloc[rows]), fit.predict()[rows])
