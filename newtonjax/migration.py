"""The version of the stored format, and the loading of pickles from earlier releases.

A stored result is a dictionary with a `"format_version"`. The two earlier releases pickled internal
classes instead. Those load as the plain records below, which `upgrade_state` then converts.
"""

import math
import pkgutil
import sys
from collections import namedtuple
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

FORMAT_VERSION = 1

type _State = dict[str, Any]


def _define_record(fields: str) -> Any:
    """Return a named tuple class whose `fields` default to None, as old pickles may lack some."""
    return namedtuple("LegacyRecord", fields, defaults=[None] * len(fields.split()))


_ModuleName = _define_record("path")
_Instance = _define_record("problem layout w bounds tol postprocess_fn")
_ESTIMATE = "w factor status steps log_likelihood deviance null_deviance dispersion ancillary"
_RESULT = "estimate centers aliased separating infinite is_completely_separated n_used"

# For each removed module: the current path of each pickled class, or a class that holds its fields.
_MOVED_CLASSES: dict[str, dict[str, str | type]] = {
    "glm.changes": {"Variables": _define_record("values levels")},
    "glm.engine": {"Diagnosed": _define_record(_RESULT)},
    "glm.estimable": {"Relations": _define_record("null_vectors tolerances")},
    "glm.factors": {"_Module": _ModuleName},
    "glm.formula": {"FormulaReader": SimpleNamespace},
    "glm.groups": {"Grouping": SimpleNamespace, "LongTable": SimpleNamespace},
    "glm.inputs": {"Columns": SimpleNamespace},
    "glm.likelihood": {"Estimate": _define_record(_ESTIMATE), "Specification": SimpleNamespace},
    "glm.margins": {"Margins": "glm.Margins"},
    "glm.nested": {"LikelihoodRatio": "glm.LikelihoodRatio"},
    "glm.penalty": {"Penalty": _define_record("l2 l1")},
    "glm.results": {"Fit": "glm.Fit", "Prediction": "glm.Prediction", "Setting": SimpleNamespace},
    "glm.scans.results": {"Scan": "glm.Scan"},
    "glm.table": {"Table": _define_record("X y weights offset clusters")},
    "call": {"Posed": _Instance},
    "core.layout": {"Layout": SimpleNamespace},
    "runtime.posed": {"Posed": _Instance},
    "runtime.layout": {"Layout": SimpleNamespace},
    "comparison.race": {"Comparison": "comparison.Comparison", "Run": "comparison.Run"},
    "objectives.lasso": {"LassoProblem": SimpleNamespace},
    "objectives.loss": {"Loss": "objectives.functions.Loss"},
    "objectives.root": {"Root": "objectives.functions.Root"},
    "objectives.least_squares": {"LeastSquares": "objectives.functions.LeastSquares"},
    "objectives.negative_binomial": {"NegativeBinomial": "objectives.extended.NegativeBinomial"},
    "objectives.ordinal": {"Ordinal": "objectives.extended.Ordinal"},
}
_RENAMED_KEYS = {
    "_culprit": "parameter_code",
    "_root": "covariance_factor",
    "_factor": "covariance_factor",
    "_best": "optimal_value",
    "_model": "model",
    "_freedom": "degrees_of_freedom",
    "_mask": "mask",
}


def register_legacy_modules() -> None:
    for name, classes in _MOVED_CLASSES.items():
        module = sys.modules[f"newtonjax.{name}"] = ModuleType(f"newtonjax.{name}")
        vars(module)["__getattr__"] = partial(_import_moved_class, classes)


def _import_moved_class(classes: dict[str, str | type], name: str) -> type:
    if name not in classes:
        raise AttributeError(f"{name} is not a class that an earlier release pickled.")
    target = classes[name]
    return pkgutil.resolve_name(f"newtonjax.{target}") if isinstance(target, str) else target


def upgrade_state(class_name: str, state: _State) -> _State:
    """Return the pickled `state` of a public class in the current format, without its version."""
    state = dict(state)
    if (version := state.pop("format_version", None)) is None:
        renamed = {_RENAMED_KEYS.get(key, key): value for key, value in state.items()}
        return _UPGRADES.get(class_name, dict)(renamed)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This {class_name} was stored with format_version={version}, but this release of "
            f"newtonjax reads versions up to {FORMAT_VERSION}. Upgrade newtonjax to load it."
        )
    return state


def _upgrade_fit(state: _State) -> _State:
    setting, result, data = state["_setting"], state["_found"], state["_data"]
    reader, variables = dict(vars(setting.reader)), state.get("_variables")
    if "spec" in reader:
        captured = reader.get("variables") or {}
        modules = {name: x.path for name, x in captured.items() if isinstance(x, _ModuleName)}
        captured = {name: x for name, x in captured.items() if name not in modules}
        reader |= {"variables": captured, "modules": modules, "row_dependent": []}
    if penalty := getattr(setting, "penalty", None):
        l2, l1 = penalty
    else:  # The first release recorded only whether there was a ridge penalty.
        l2, l1 = np.zeros((2, len(setting.terms)))
        l2[setting.spec.intercept :] = np.nan if setting.penalised else 0
    data, group_indices = (data.rows, data.lanes) if hasattr(data, "lanes") else (data, None)
    return {
        "spec": vars(setting.spec),
        "penalty": {"l2": l2, "l1": l1},
        "terms": setting.terms,
        "levels": setting.levels,
        "reader": reader,
        "has_offset": setting.has_offset,
        "dropped_count": setting.dropped,
        "grouping": getattr(setting, "grouping", None) and vars(setting.grouping),
        "result": result._asdict() | {"estimate": result.estimate._asdict()},
        "data": data and data._asdict(),
        "group_indices": group_indices,
        "variables": variables and variables._asdict(),
        "dependencies": {index: x._asdict() for index, x in state.get("_relations", {}).items()},
    }


def _upgrade_margins(state: _State) -> _State:
    fit, effects = state["_fit"], state["effects"]  # `fit` is already in the new format.
    family = (stored_fit := fit.__getstate__())["spec"]["family"]
    df = np.where(family.has_dispersion, fit.df_residual, np.inf)
    table = {"terms": state["terms"], "values": effects, "std_errors": state["std_errors"]}
    table["classes"] = fit.levels if family.has_classes else None
    table["degrees_of_freedom"] = np.broadcast_to(df, effects.T.shape).T
    return stored_fit | {"margins": table}


def _upgrade_comparison(state: _State) -> _State:
    """Recover `(family, args)` from the attributes of a linear problem, unless X was sparse."""
    problem = vars(state["_posed"].problem)
    l1 = problem.get("l1")
    while "inner" in problem:
        problem = vars(problem["inner"])
    if "stored" not in (design := vars(problem["design"])):
        return state
    l1 = 0.0 if l1 is None else l1[: math.prod(problem["shape"])].reshape(problem["shape"])
    args = design["stored"], problem["y"], problem["weights"], problem["offset"]
    return state | {"model": (problem["model"](problem["l2"], l1), args)}


def _upgrade_curve_fit(state: _State) -> _State:
    params = state["params"]
    return state | {"last_params": params, "on_bound": np.zeros(params.shape, bool)}


_UPGRADES: dict[str, Callable[[_State], _State]] = {
    "Comparison": _upgrade_comparison,
    "CurveFit": _upgrade_curve_fit,
    "Fit": _upgrade_fit,
    "Margins": _upgrade_margins,
    "LogisticRegression": lambda state: {"alpha": 1.0, "l1_ratio": 0.0} | state,
}
