"""Average marginal effects, against statsmodels and against finite differences of predictions."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import newtonjax as nj
from tests.support import CLINICS

pytestmark = pytest.mark.usefixtures("x64_off")
assert_close = np.testing.assert_allclose
X = CLINICS[["age", "years"]]


@pytest.mark.parametrize(
    ("family", "outcome", "reference_model"),
    [("logistic", "cured", sm.Logit), ("multinomial", "grade", sm.MNLogit)],
)
def test_margins_match_statsmodels(family, outcome, reference_model):
    margins = nj.glm.fit(X, CLINICS[outcome], family).margins()
    expected = (
        reference_model(CLINICS[outcome], sm.add_constant(X))
        .fit(disp=False, tol=1e-12)
        .get_margeff()
    )
    assert_close(
        [margins.effects.T, margins.std_errors.T],
        [expected.margeff, expected.margeff_se],
        rtol=1e-6,
    )
    assert margins.terms == ["age", "years"] and len(margins.to_frame()) == margins.effects.size


def test_margins_report_categories_as_contrasts():
    data = CLINICS.assign(treated=CLINICS.arm == "drug")
    margins = nj.glm.fit_formula("cured ~ treated + age", data).margins()
    expected = smf.logit("cured ~ treated + age", data).fit(disp=False).get_margeff(dummy=True)
    order = [margins.terms.index(name) for name in ("treated[True vs False]", "age")]
    actual = np.array([margins.effects, margins.std_errors, margins.p_values])[:, order]
    assert_close(actual, [expected.margeff, expected.margeff_se, expected.pvalues], rtol=1e-6)
    assert "treated[True vs False]" in margins.summary()


@pytest.mark.parametrize(("family", "outcome"), [("logistic", "cured"), ("ordinal", "grade")])
def test_margins_differentiate_transforms_and_interactions(family, outcome):
    data = CLINICS.assign(dose=CLINICS.years**12)  # `dose` spans nine orders of magnitude.
    formula = f"{outcome} ~ arm * poly(age, 2) + np.log(dose) + age:np.log(dose)"
    fit = nj.glm.fit_formula(formula, data, family, weights="w")
    margins = fit.margins()
    effects = dict(zip(margins.terms, margins.effects.T, strict=True))

    def compute_mean_difference(name, low, high, step=1):
        difference = fit.predict(data.assign(**{name: high})) - fit.predict(
            data.assign(**{name: low})
        )
        return np.average((difference.T / np.asarray(step)).T, axis=0, weights=data.w)

    assert_close(effects["arm[usual vs drug]"], compute_mean_difference("arm", "drug", "usual"))
    for name in "age", "dose":
        x = data[name]
        assert_close(
            effects[name],
            compute_mean_difference(name, x * (1 - 1e-5), x * (1 + 1e-5), 2e-5 * x),
            rtol=1e-6,
        )


def test_margins_handle_groups_aliased_terms_and_step_functions():
    data = CLINICS.assign(half=CLINICS.clinic > 5)
    data = data[~(data.half & (data.arm == "usual"))]
    fits = nj.glm.fit_formula("cured ~ arm + age", data, by="half")
    margins = fits.margins()
    assert np.isnan(margins.effects).tolist() == [[0, 0, 0], [0, 0, 1]]
    assert_close(margins.std_errors[1], fits[True].margins().std_errors, rtol=1e-6)
    assert list(margins.to_frame().columns[:3]) == ["half", "term", "effect"]
    for step in "I(age > 40)", "I(age > 40.5)":
        with pytest.warns(UserWarning, match="age has no marginal effect"):
            assert np.isnan(nj.glm.fit_formula(f"cured ~ {step}", CLINICS).margins().effects).all()


def test_margins_are_nan_only_for_nonestimable_effects():
    data = CLINICS.assign(long=CLINICS.years > 2)
    data = data[~(data.long & (data.arm == "drug"))]
    fit = nj.glm.fit_formula("cured ~ cr(age, df=3) + arm * long", data)
    margins = fit.margins()
    effects = dict(zip(margins.terms, margins.effects, strict=True))
    assert len(fit.aliased) == 2 and [x for x in effects if not np.isnan(effects[x])] == ["age"]
    restored = pickle.loads(pickle.dumps(fit.without_data()))
    assert_close(restored.predict(data), fit.predict())
    with pytest.warns(UserWarning, match="never do"):
        assert np.array_equal(
            np.isnan(restored.predict(data.assign(long=True))), data.arm == "drug"
        )


@pytest.fixture
def data_with_gap(rng):
    """Return data in which no `x` lies between 3 and 7."""
    x = np.append(rng.uniform(0, 3, 40), rng.uniform(7, 10, 40))
    return {"x": x, "g": np.resize(list("abc"), 80), "y": rng.normal(size=80)}


@pytest.mark.parametrize(
    "term",
    [
        "x + np.floor(x / 5)",
        "x + np.round(x, 2)",
        "x + C(np.digitize(x, [4.5]))",
        "I(x - 1e-4 * (x > 5))",
        "x + x:I(x > 5)",
        "x + np.where((g == 'c') & (x > 5), 1, 0)",
    ],
)
def test_margins_are_nan_for_discontinuity_between_rows(term, data_with_gap):
    fit = nj.glm.fit_formula(f"y ~ {term}", data_with_gap, "gaussian")
    with pytest.warns(UserWarning, match="x has no marginal effect"):
        margins = fit.margins()
    assert np.isnan(margins.effects).tolist() == [name == "x" for name in margins.terms]


@pytest.mark.parametrize(
    "term", ["np.maximum(x - 5, 0)", "I(x > 5):I(x - 5)", "np.cbrt(x - 5)", "bs(x, df=4, degree=1)"]
)
def test_margins_match_finite_differences_for_continuous_terms(term, data_with_gap):
    fit, x = nj.glm.fit_formula(f"y ~ {term}", data_with_gap, "gaussian"), data_with_gap["x"]
    low, high = (np.clip(x + step, x.min(), x.max()) for step in (-1e-6, 1e-6))
    slopes = (fit.predict({"x": high}) - fit.predict({"x": low})) / (high - low)
    assert_close(fit.margins().effects, [slopes.mean()], rtol=1e-5)


@pytest.mark.parametrize(
    "term", ["C(g, contr.treatment(base='c'))", "C(g, levels=['c', 'a', 'b'])", "C(g, contr.SAS)"]
)
def test_margins_contrast_with_specified_reference_level(term, data_with_gap):
    margins = nj.glm.fit_formula(f"y ~ {term}", data_with_gap, "gaussian").margins()
    a, b, c = (data_with_gap["y"][data_with_gap["g"] == level].mean() for level in "abc")
    assert margins.terms == ["g[a vs c]", "g[b vs c]"]
    assert_close(margins.effects, [a - c, b - c])
