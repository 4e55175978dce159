"""`glm.scan`, against a separate fit for each column."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

import newtonjax as nj

pytestmark = [
    pytest.mark.usefixtures("x64_off"),
    pytest.mark.filterwarnings("ignore::newtonjax.ConvergenceWarning"),
]
assert_close = np.testing.assert_allclose


@pytest.fixture
def study(rng):
    """Return genotypes `G`, outcomes `y` and covariates.

    Column 0 of `G` is constant, column 1 is collinear with a covariate, and column 2 separates `y`.
    """
    C = np.column_stack([rng.normal(50, 10, 300), rng.integers(0, 2, 300)])
    G = rng.binomial(2, 0.3, (300, 12)).astype(np.int8)
    y = 1.0 * (G[:, 3] + C[:, 0] / 10 - 5.5 + rng.logistic(size=300) > 0)
    G[rng.random(G.shape) < 0.05] = -9
    G[:, 0], G[:, 1], G[:, 2] = 1, 2 * C[:, 1], (y == 0) & (np.arange(300) < 12)
    C[7, 0] = np.nan
    return G, y, C


def build_column_data(study, column):
    G, y, C = study
    used = (G[:, column] != -9) & ~np.isnan(C[:, 0])
    return y[used], sm.add_constant(np.column_stack([C, G[:, column]])[used])


@pytest.mark.parametrize("family", ["logistic", "gaussian", "poisson"])
def test_scan_matches_statsmodels(family, study):
    wald, lrt = (nj.glm.scan(*study, family, missing=-9, test=test) for test in ("wald", "lrt"))
    assert list(wald.status[:2]) == [nj.Status.COLLINEAR] * 2 and wald.converged[2:].all()
    assert np.isnan(wald.p_values[:2]).all() and wald.firth.sum() == (family != "gaussian")
    sm_family = getattr(sm.families, family.title().replace("Logistic", "Binomial"))()
    for j in range(3, 12):
        y, X = build_column_data(study, j)
        full, null = (
            sm.GLM(y, x, sm_family).fit(tol=1e-13, use_t=family == "gaussian")
            for x in (X, X[:, :-1])
        )
        actual = wald.coef[j], wald.std_errors[j], wald.p_values[j], wald.n_used[j]
        assert_close(actual, [full.params[-1], full.bse[-1], full.pvalues[-1], len(y)], rtol=2e-6)
        assert_close(lrt.p_values[j], stats.chi2.sf(2 * (full.llf - null.llf), 1), rtol=1e-6)


def test_scan_applies_firth_to_separated_column(study):
    scan, (y, X) = nj.glm.scan(*study, missing=-9, test="lrt"), build_column_data(study, 2)
    expected = nj.glm.fit(X[:, 1:], y, firth=True)
    assert_close(
        [scan.coef[2], scan.std_errors[2]], [expected.coef[-1], expected.std_errors[-1]], rtol=1e-5
    )

    def compute_firth_loss(w):
        z = X @ w
        information = X.T * special.expit(z) * special.expit(-z) @ X
        return np.sum(np.logaddexp(0, z) - y * z) - np.linalg.slogdet(information)[1] / 2

    null = optimize.minimize(
        lambda w: compute_firth_loss([*w, 0]), expected.coef[:-1], method="Powell", tol=1e-12
    )
    assert_close(
        scan.p_values[2],
        stats.chi2.sf(2 * (null.fun - compute_firth_loss(expected.coef)), 1),
        rtol=1e-4,
    )
    assert scan.event == 1 and scan.firth[2] and "1 have Firth" in scan.message
    assert nj.glm.scan(*study, missing=-9, firth=False).status[2] == nj.Status.SEPARATED
    assert nj.glm.scan(*study, missing=-9, firth=True).firth[2:].all()


def test_scan_handles_all_nan_column_and_tiny_p_value(rng):
    G = pd.DataFrame({"strong": rng.standard_normal(400), "empty": np.nan})
    y = 3 * G.strong + rng.standard_normal(400)
    table = nj.glm.scan(G, y, family="gaussian").to_frame()
    assert list(table.status) == ["CONVERGED", "COLLINEAR"] and list(table.n_used) == [400, 0]
    assert_close(table.p_values["strong"], stats.linregress(G.strong, y).pvalue, rtol=1e-8)
    assert 0 < table.p_values["strong"] < 1e-150


def test_scan_error_message_names_invalid_input(study):
    G, y, C = study
    with pytest.raises(ValueError, match="G has 12 rows"):
        nj.glm.scan(G.T, y, C)
    with pytest.raises(ValueError, match="uint8, which cannot hold the code missing=-9"):
        nj.glm.scan(G.astype(np.uint8), y, C, missing=-9)
    with pytest.raises(ValueError, match=r"covariates alone has no estimate.*separation by x0"):
        nj.glm.scan(G, y, y)


@pytest.fixture
def cohort(rng):
    """Return genotypes, outcomes and covariates. The last covariate marks rows 0-7 as one site."""
    G = rng.binomial(2, 0.3, (150, 3)).astype(float)
    C = np.column_stack([rng.normal(size=150), np.arange(150) < 8])
    return G, 1.0 * (G[:, 0] + C[:, 0] + rng.logistic(size=150) > 0.5), C


def assert_matches_fit_without_site(wald, lrt, cohort, column, family):
    G, y, C = (array[8:] for array in cohort)
    X = sm.add_constant(np.column_stack([C[:, 0], G[:, column]]))
    sm_family = {"logistic": sm.families.Binomial, "gaussian": sm.families.Gaussian}[family]()
    full, null = (
        sm.GLM(y, x, sm_family).fit(tol=1e-13, use_t=family == "gaussian") for x in (X, X[:, :2])
    )
    actual = wald.coef[column], wald.std_errors[column], wald.p_values[column]
    assert_close(actual, [full.params[-1], full.bse[-1], full.pvalues[-1]], rtol=1e-5)
    assert_close(lrt.p_values[column], stats.chi2.sf(2 * (full.llf - null.llf), 1), rtol=1e-5)
    assert not wald.firth[column]


@pytest.mark.parametrize("family", ["logistic", "gaussian"])
def test_scan_drops_covariate_made_redundant_by_missing_rows(family, cohort):
    G, y, C = cohort
    G[:8, 1], y[:8], C[:, 1] = np.nan, [0, 1] * 4, 3 * C[:, 0] - C[:, 1]
    scans = [nj.glm.scan(G, y, C, family, test=test) for test in ("wald", "lrt")]
    assert_matches_fit_without_site(*scans, cohort, 1, family)


def test_scan_applies_firth_with_redundant_covariate(cohort):
    G, y, C = cohort
    y[:8] = [0, 1] * 4
    G[:, 1] = np.where(C[:, 1], np.nan, (y == 1) & (np.arange(150) < 20))
    scan, expected = nj.glm.scan(G, y, C), nj.glm.fit(np.c_[C[8:, 0], G[8:, 1]], y[8:], firth=True)
    assert scan.firth.tolist() == [False, True, False]
    assert_close(
        [scan.coef[1], scan.std_errors[1]], [expected.coef[2], expected.std_errors[2]], rtol=1e-5
    )


@pytest.mark.parametrize("control_count", [0, 1])
def test_scan_keeps_estimate_with_separating_covariate(control_count, cohort):
    """The site indicator `C[:, 1]`, which marks rows 0-7, separates the outcome `y`.

    With `control_count=1`, it does so only after row 0, where `G[0, 1]` is NaN, is dropped.
    """
    G, y, C = cohort
    y[:8], G[0, 1], G[:, 2] = np.arange(8) >= control_count, np.nan, np.arange(150) == 3
    scans = [nj.glm.scan(G, y, C, test=test) for test in ("wald", "lrt")]
    assert_matches_fit_without_site(*scans, cohort, 1, "logistic")
    assert scans[0].n_used.tolist() == [150, 149, 150] and scans[0].firth[2]
    assert_close(scans[0].coef[2], nj.glm.fit(np.c_[C, G[:, 2]], y, firth=True).coef[3], rtol=1e-4)


@pytest.mark.parametrize("convert", [np.asarray, pd.Categorical])
def test_scan_applies_missing_code_to_outcome_and_covariates(convert, cohort):
    G, y, C = cohort
    coded_y, coded_C = np.where(np.arange(150) < 5, -9, y + 1).astype(int), C[:, :1].copy()
    coded_C[5:8] = -9
    scans = [nj.glm.scan(G, convert(coded_y), coded_C, missing=-9, test=x) for x in ("wald", "lrt")]
    assert scans[0].event == 2 and scans[0].n_used[0] == 142
    assert_matches_fit_without_site(*scans, cohort, 0, "logistic")
