"""Grouped fits, their conversion to DataFrames, and indexing of a batched result."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import newtonjax as nj
from newtonjax.util.padding import bucket_by_length
from tests.support import TABLE_W, TABLE_X, TABLE_Y

pytestmark = pytest.mark.usefixtures("x64_off")


def test_grouped_fits_match_statsmodels_and_fail_independently(rng):
    sizes = {"large": 3000, "small": 60, "two arms": 200, "cured": 30, "infinite": 50, "empty": 5}
    site = rng.permutation(np.repeat(list(sizes), list(sizes.values())))
    data = pd.DataFrame({"site": site, "age": rng.normal(50, 9, len(site))})
    data["arm"] = np.where(
        site == "two arms", rng.choice(["a", "c"], len(site)), rng.choice(list("abc"), len(site))
    )
    data["y"] = 1 * ((data.age / 10 - 5 + rng.logistic(size=len(site)) > 0) | (site == "cured"))
    data.loc[site == "empty", "age"], data.loc[np.argmax(site == "infinite"), "age"] = (
        np.nan,
        np.inf,
    )
    with pytest.warns(nj.ConvergenceWarning, match="3 of 6"):
        fits = pickle.loads(pickle.dumps(nj.glm.fit_formula("y ~ .", data, by="site")))
    table, predicted = fits.to_frame().set_index(["site", "term"]), fits.predict(data)

    assert fits.groups == sorted(sizes) and fits.n_dropped == 5
    assert list(table.status[::4][:3]) == ["SEPARATED", "INVALID_DATA", "NON_FINITE"]
    assert fits.aliased[-1] == ["arm[T.b]"] and "200 rows used" in fits["two arms"].summary()
    for name in "large", "small", "two arms":
        expected = smf.logit("y ~ age + arm", data[site == name]).fit(disp=False, tol=1e-13)
        actual = table.loc[name].loc[expected.params.index]
        assert_allclose([actual.coef, actual.std_error], [expected.params, expected.bse], rtol=1e-8)
        assert_allclose(predicted[site == name], expected.predict(), rtol=1e-8)
    assert_allclose(fits.predict(), predicted[site != "empty"])
    with pytest.raises(ValueError, match=r"groups that the fit has not seen: \['new'\]"):
        fits.predict(data[:1].assign(site="new"))


def test_grouped_fit_drops_rows_with_a_missing_key():
    data = {"x": np.tile(TABLE_X[:, 1], 3), "y": np.tile(TABLE_Y, 3)}
    data |= {"year": np.repeat([2020, 2021, 2021], 40), "site": np.repeat(["a", "a", None], 40)}
    fits = nj.glm.fit_formula("y ~ x", data, by=["site", "year"])
    assert fits.groups == [("a", 2020), ("a", 2021)] and fits.n_dropped == 40
    assert list(fits.to_frame().year) == [2020, 2020, 2021, 2021]
    assert_allclose(fits.coef, [TABLE_W] * 2)


def test_bucket_by_length_bounds_the_padding(rng):
    sizes = np.append(rng.lognormal(3, 2, 5000).astype(int), 10**7)
    actual = bucket_by_length(sizes, 1000)
    assert sorted(np.concatenate(actual)) == list(range(5001)) and len(actual) < 10
    assert sum(len(x) * sizes[x].max() for x in actual) <= 2 * sizes.sum() + 1000 * len(actual)


def test_to_frame_has_a_class_column_for_multinomial():
    table = nj.glm.fit(TABLE_X[:, 1], TABLE_Y, "multinomial").to_frame()
    assert list(table.columns[:4]) == ["class", "term", "coef", "std_error"]
    assert_allclose(table.coef, TABLE_W)


def test_result_indexing_selects_batch_elements():
    squares = np.array([4.0, 9, np.nan])
    results = jax.vmap(lambda c: nj.newton_solve(nj.Root(lambda x: x * x - c), 1.0))(squares)
    assert results[1].w == 3 and "non-finite" in results[-1].message
    assert list(results[results.converged].w) == [2, 3] and list(results[[1, 0]].w) == [3, 2]
    assert [bool(result.converged) for result in results] == [True, True, False]
    with pytest.raises(IndexError, match="0 batch axes"):
        results[0][0]


def make_grouped_table(keys, name="site"):
    """Return columns with one copy of `TABLE_X` and `TABLE_Y` for each of `keys`.

    The column `name` contains the key, and `x` is divided by `i + 1` for the key at index `i`.
    """
    x = np.concatenate([TABLE_X[:, 1] / (i + 1) for i in range(len(keys))])
    return {name: np.repeat(keys, 40), "x": x, "y": np.tile(TABLE_Y, len(keys))}


def test_integer_key_is_not_read_as_an_index():
    fits = nj.glm.fit_formula("y ~ x", make_grouped_table([2, -1, 1]), by="site")
    assert_allclose(
        [fits[key].coef[1] for key in (2, -1, np.int8(1))], TABLE_W[1] * np.arange(1, 4)
    )
    assert_allclose([fit.coef for fit in fits], fits.coef)
    with pytest.raises(KeyError, match=r"fits\[fits.groups\[i\]\]"):
        fits[0]


@pytest.mark.parametrize("name", ["status", "coef", "n_used"])
def test_a_key_column_does_not_duplicate_a_result_column(name):
    fits = nj.glm.fit_formula("y ~ x", make_grouped_table(["a", "b"], name), by=name)
    assert fits.to_frame().columns.is_unique
    assert list(fits.margins().to_frame().iloc[:, 0]) == ["a", "b"]
    assert list(fits.to_frame()[f"{name}_group"]) == list("aabb")


def test_unicode_spellings_of_a_key_are_one_group():
    data = make_grouped_table(["Lyon", "Ni\u0302mes"])
    data["site"][-7:] = "N\u00eemes"
    fits = nj.glm.fit_formula("y ~ x", data, by="site")
    assert list(fits.n_used) == [40, 40]
    assert_allclose(fits["Ni\u0302mes"].coef, TABLE_W * [1, 2])
    assert_allclose(fits.predict({"site": ["Ni\u0302mes"], "x": [0.5]}), [0.75])
