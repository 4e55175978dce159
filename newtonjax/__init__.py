"""Newton-Raphson on JAX: optimization, root finding and regression, singly or in batches."""

import importlib
from typing import TYPE_CHECKING, Any

from jax.scipy.special import expit, logit

from newtonjax.batch import batch_solve
from newtonjax.migration import register_legacy_modules
from newtonjax.objectives.base import Objective
from newtonjax.objectives.constraints import Constraint
from newtonjax.objectives.extended import ExtendedFamily, NegativeBinomial, Ordinal
from newtonjax.objectives.families import (
    Cloglog,
    Family,
    Gamma,
    Gaussian,
    Logistic,
    Multinomial,
    Poisson,
    Probit,
    QuasiPoisson,
)
from newtonjax.objectives.functions import LeastSquares, Loss, Root
from newtonjax.objectives.linear_model import LinearModel
from newtonjax.objectives.registry import objective, register, registered
from newtonjax.posterior import Posterior, laplace
from newtonjax.result import ConvergenceWarning, History, Result, Status
from newtonjax.solve import newton_solve

if TYPE_CHECKING:
    from newtonjax import glm
    from newtonjax.comparison import Comparison, Run, compare
    from newtonjax.curves import CurveFit, curve_fit

__version__ = "0.1.0"

register_legacy_modules()

__all__ = [
    "Cloglog",
    "Comparison",
    "Constraint",
    "ConvergenceWarning",
    "CurveFit",
    "ExtendedFamily",
    "Family",
    "Gamma",
    "Gaussian",
    "History",
    "LeastSquares",
    "LinearModel",
    "Logistic",
    "Loss",
    "Multinomial",
    "NegativeBinomial",
    "Objective",
    "Ordinal",
    "Poisson",
    "Posterior",
    "Probit",
    "QuasiPoisson",
    "Result",
    "Root",
    "Run",
    "Status",
    "batch_solve",
    "compare",
    "curve_fit",
    "expit",
    "glm",
    "laplace",
    "logit",
    "newton_solve",
    "objective",
    "register",
    "registered",
]


def __getattr__(name: str) -> Any:
    """Import the modules that depend on SciPy or optax on first use, since those load slowly."""
    if name in ("estimators", "glm", "plot"):
        return importlib.import_module(f"newtonjax.{name}")
    if name in ("Comparison", "Run", "compare"):
        return getattr(importlib.import_module("newtonjax.comparison"), name)
    if name in ("CurveFit", "curve_fit"):
        return getattr(importlib.import_module("newtonjax.curves"), name)
    raise AttributeError(f"module 'newtonjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
