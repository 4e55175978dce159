"""The serialization format of results, and loading of pickles from earlier releases."""

import io
import pickle
import runpy
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.base import clone

import newtonjax as nj
from newtonjax.estimators import LogisticRegression
from tests.support import REFERENCE, TABLE_ERRORS, TABLE_W, TABLE_X, TABLE_Y, needs_reference

pytestmark = pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")

STORED = REFERENCE.parent / "stored"
TABLE = pd.DataFrame({"x": TABLE_X[:, 1], "y": TABLE_Y, "site": ["a", "b"] * 20})
# The import paths stored in pickles. Moving any of these classes requires a migration.
PUBLIC_CLASS_PATHS = {
    "newtonjax.estimators.LogisticRegression",
    "newtonjax.glm.result.Fit",
    "newtonjax.glm.result.Margins",
    "newtonjax.glm.scans.api.Scan",
    "newtonjax.objectives.families.Logistic",
}
FIT_KEYS = {
    "spec": "family intercept firth lasso robust clustered correction",
    "penalty": "l2 l1",
    "reader": "spec columns categories offset variables modules row_dependent",
    "grouping": "columns keys",
    "data": "X y weights offset clusters",
    "variables": "values levels",
    "result": "estimate centers aliased separating infinite is_completely_separated n_used "
    "degrees_of_freedom nonestimable infinite_cutpoints empty_level_count",
}


class RecordingUnpickler(pickle.Unpickler):
    """An unpickler that records the newtonjax classes to which a pickle refers."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.class_paths = set()

    def find_class(self, module, name):
        if module.startswith("newtonjax"):
            self.class_paths.add(f"{module}.{name}")
        return super().find_class(module, name)


def load_first_release_pickle(name):
    """Load the pickle `name` from the first release. Each pickle is a fit of `TABLE`."""
    return pickle.loads((STORED / "a3a6d97" / f"{name}.pkl").read_bytes())


def load_legacy_fit_state(path):
    """Return the attributes of the `Fit` pickled at `path`, without applying migrations."""

    class StateUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return SimpleNamespace if name == "Fit" else super().find_class(module, name)

    return vars(StateUnpickler(io.BytesIO((STORED / path).read_bytes())).load())


def restore_object(cls, state):
    instance = cls.__new__(cls)
    instance.__setstate__(state)
    return instance


@pytest.fixture(scope="module")
def results():
    """Return fits that together use every record type of the serialization format."""
    grouped = nj.glm.fit_formula("y ~ x + special.expit(x)", TABLE, by="site")
    single = nj.glm.fit(TABLE[["x"]], TABLE.y)
    return {
        "fit": single,
        "grouped": grouped,
        "without_data": grouped.without_data(),
        "margins": single.margins(),
        "scan": nj.glm.scan(TABLE[["x"]], TABLE.y),
        "estimator": LogisticRegression().fit(TABLE[["x"]], TABLE.y),
    }


@pytest.mark.parametrize("name", ["fit", "grouped", "without_data", "margins", "scan", "estimator"])
def test_pickle_names_only_public_classes_and_round_trips(name, results):
    original = results[name]
    unpickler = RecordingUnpickler(pickle.dumps(original))
    loaded = unpickler.load()
    assert unpickler.class_paths and unpickler.class_paths <= PUBLIC_CLASS_PATHS
    assert original.__getstate__()["format_version"] == 1
    assert not hasattr(loaded, "format_version")
    if name == "estimator":
        np.testing.assert_array_equal(loaded.coef_, original.coef_)
    else:
        pd.testing.assert_frame_equal(loaded.to_frame(), original.to_frame())
    if isinstance(original, nj.glm.Fit):
        np.testing.assert_array_equal(loaded.predict(TABLE), original.predict(TABLE))


@pytest.mark.parametrize("name", ["fit", "margins", "scan", "estimator"])
def test_newer_format_version_is_rejected(name, results):
    state = results[name].__getstate__() | {"format_version": 2}
    with pytest.raises(ValueError, match=r"format_version=2.*Upgrade newtonjax"):
        restore_object(type(results[name]), state)


def test_format_version_1_keeps_its_keys(results):
    """The serialized keys are field names, so renaming a field needs a new format version.

    A new format version also needs a migration from the previous version.
    """
    state = results["grouped"].__getstate__()
    assert {key: " ".join(state[key]) for key in FIT_KEYS} == FIT_KEYS
    assert " ".join(key for key in state if key not in FIT_KEYS) == (
        "terms levels has_offset dropped_count format_version group_indices dependencies"
    )
    assert " ".join(state["result"]["estimate"]) == (
        "w factor status steps log_likelihood deviance null_deviance dispersion ancillary"
    )
    dependencies = results["without_data"].__getstate__()["dependencies"]
    assert " ".join(dependencies[0]) == "null_vectors tolerances"
    margins = results["margins"].__getstate__()["margins"]
    assert " ".join(margins) == "terms classes values std_errors degrees_of_freedom"


@pytest.mark.parametrize("path", ["results.Prediction", "nested.LikelihoodRatio"])
def test_legacy_path_of_public_tuple_loads(path):
    module, name = path.split(".")
    assert pickle.loads(f"cnewtonjax.glm.{module}\n{name}\n.".encode()) is getattr(nj.glm, name)


@needs_reference
def test_second_release_pickles_match_recorded_outputs():
    check_release = runpy.run_path(str(STORED / "check.py"))["check_release"]
    assert not check_release(STORED / "92a3bf5")


@needs_reference
def test_second_release_fit_keeps_captured_modules():
    module_record = pickle.loads(b"cnewtonjax.glm.factors\n_Module\n.")
    state = load_legacy_fit_state("92a3bf5/fit_ridge.pkl")
    state["_setting"].reader.variables = {"sp": module_record("scipy.special"), "k": 2}
    reader = restore_object(nj.glm.Fit, state).__getstate__()["reader"]
    assert (reader["modules"], reader["variables"]) == ({"sp": "scipy.special"}, {"k": 2})


@needs_reference
def test_first_release_result_loads():
    result = load_first_release_pickle("result")
    assert result.converged and result.message == "Converged." and "CONVERGED" in repr(result)
    np.testing.assert_allclose(special.expit(np.cumsum(result.w)), [0.3, 0.75], rtol=1e-5)


@needs_reference
@pytest.mark.parametrize(("name", "rows"), [("fit", [0, 1]), ("formula_fit", {"x": [0, 1]})])
def test_first_release_fit_loads(name, rows):
    fit = load_first_release_pickle(name)
    np.testing.assert_allclose([fit.coef, fit.std_errors], [TABLE_W, TABLE_ERRORS])
    np.testing.assert_allclose(fit.predict(rows, interval=0.9).mean, [0.3, 0.75])
    assert "40 rows used" in fit.summary() and len(fit.predict()) == 40
    np.testing.assert_allclose(np.sum(fit.residuals() ** 2), fit.deviance)
    assert len(fit.without_data().to_frame()) == 2


@needs_reference
def test_first_release_ridge_fit_rejects_profile_intervals():
    state = load_legacy_fit_state("a3a6d97/fit.pkl")
    state["_setting"].penalised = True
    fit = restore_object(nj.glm.Fit, state)
    assert "l2 penalty" in fit.summary()
    with pytest.raises(ValueError, match="stored without its penalty"):
        fit.conf_int(method="profile")


@needs_reference
def test_first_release_estimator_loads():
    model = load_first_release_pickle("estimator")
    np.testing.assert_allclose(model.predict_proba([[0], [1]])[:, 1], [0.3, 0.75])
    np.testing.assert_allclose(clone(model).fit(TABLE_X[:, 1:], TABLE_Y).coef_, model.coef_)
