"""The serialization format of `Result`, `History`, `Posterior`, `Comparison` and `Run`."""

import copy
import io
import pickle
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import newtonjax as nj
from tests.support import TABLE_ERRORS, TABLE_X, TABLE_Y, solve_expecting_failure

STORED = Path(__file__).parent / "stored"  # Pickles written in float32 by each release.
RELEASES = ["a3a6d97", "92a3bf5"]
SGD_OPTIONS = {"optimizers": {"SGD": optax.sgd(0.005)}, "optimizer_steps": 5}
STORED_KEYS = {
    "Result": "w value steps status aux history multipliers parameter_code",
    "Posterior": "mean std_errors covariance log_evidence dispersion valid covariance_factor",
    "Comparison": "optimum target optimal_value model",
    "Run": "steps reached seconds compile_seconds gap learning_rate path path_steps gaps",
}


class PublicUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("newtonjax") or name.split(".")[0] in nj.__all__, name
        return super().find_class(module, name)


def pickle_and_load_value(value):
    """Return `value` after a pickle round trip, and assert that only public classes are pickled."""
    return PublicUnpickler(io.BytesIO(pickle.dumps(value))).load()


def load_release_pickle(release, name):
    return pickle.loads((STORED / release / f"{name}.pkl").read_bytes())


@pytest.fixture(scope="module")
def samples():
    jax.config.update("jax_enable_x64", True)
    args = TABLE_X, TABLE_Y
    result = nj.newton_solve("logistic", np.zeros(2), args, history=True, max_steps=20)
    comparison = nj.compare("logistic", np.zeros(2), args, **SGD_OPTIONS)
    posterior = nj.laplace("logistic", comparison.optimum, args)
    return {type(x).__name__: x for x in (result, posterior, comparison, comparison["SGD"])}


@pytest.mark.parametrize("name", STORED_KEYS)
def test_state_has_version_and_fixed_keys(name, samples):
    state = samples[name].__getstate__()
    assert state.pop("format_version") == 1
    assert list(state) == STORED_KEYS[name].split()
    assert repr(pickle_and_load_value(samples[name])) == repr(samples[name])


@pytest.mark.parametrize("name", STORED_KEYS)
def test_loading_rejects_newer_format_version(name, samples, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("newtonjax.result.FORMAT_VERSION", 2)
        stored = pickle.dumps(samples[name])
    with pytest.raises(ValueError, match=r"format_version=2.*Upgrade newtonjax"):
        pickle.loads(stored)


def test_result_round_trip_keeps_history(samples):
    loaded = pickle_and_load_value(samples["Result"])
    assert isinstance(loaded.history, nj.History)
    jax.tree.map(np.testing.assert_array_equal, loaded, samples["Result"])


def test_result_round_trip_keeps_parameter_name_in_message():
    result = solve_expecting_failure(lambda p: p["scale"] ** 0.5, {"scale": 0.0})
    assert "with respect to scale" in pickle_and_load_value(result).message


def test_posterior_round_trip_keeps_covariance_factor(samples):
    loaded = pickle_and_load_value(samples["Posterior"])
    np.testing.assert_allclose(loaded.std_errors, TABLE_ERRORS)
    jax.tree.map(np.testing.assert_array_equal, loaded, samples["Posterior"])
    assert loaded.summary() == samples["Posterior"].summary()


def test_comparison_round_trip_keeps_builtin_objective(samples):
    run = samples["Run"]
    np.testing.assert_allclose(
        pickle_and_load_value(samples["Comparison"]).gaps_at(run.path), run.gaps
    )


def test_comparison_keeps_user_function_in_copies_but_not_in_pickles():
    comparison = nj.compare(lambda w: (w - 1) ** 2, 0.0, optimizers={})
    for duplicate in copy.copy(comparison), copy.deepcopy(comparison):
        assert list(duplicate) == ["Newton"] and duplicate.gaps_at([[3.0]]) == pytest.approx(4)
    loaded = pickle_and_load_value(comparison)
    assert str(loaded) == str(comparison)
    with pytest.raises(ValueError, match="pickled without f"):
        loaded.gaps_at([[3.0]])


@pytest.mark.parametrize("release", RELEASES)
def test_legacy_result_loads_with_history(release, x64_off):
    result = pickle_and_load_value(load_release_pickle(release, "history"))
    assert result.message == "Converged."
    np.testing.assert_allclose(np.asarray(result.history.w)[:2], [[0, 0], [1, 1]], atol=1e-4)


@pytest.mark.parametrize("release", RELEASES)
def test_legacy_posterior_loads(release, x64_off):
    posterior = pickle_and_load_value(load_release_pickle(release, "posterior"))
    assert "b[1]" in posterior.summary()
    errors = posterior.transform(lambda w: w["b"]).std_errors
    np.testing.assert_allclose(errors, [0.5**0.5] * 2, rtol=1e-6)


@pytest.mark.parametrize(
    "path", sorted(STORED.glob("*/comparison_*.pkl")), ids=lambda x: f"{x.parent.name}-{x.stem}"
)
def test_legacy_comparison_loads_with_its_objective(path, x64_off):
    comparison = pickle_and_load_value(pickle.loads(path.read_bytes()))
    assert list(comparison) == ["Newton", "SGD"] and "SGD" in str(comparison)
    run = comparison["SGD"]
    np.testing.assert_allclose(comparison.gaps_at(run.path), run.gaps, atol=1e-4)
