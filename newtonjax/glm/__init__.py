"""Regression with inference that follows R's conventions and always computes in float64."""

from newtonjax.glm.api import fit, fit_formula, fit_many
from newtonjax.glm.inference.likelihood_ratio import LikelihoodRatio
from newtonjax.glm.result import Fit, Margins, lr_test
from newtonjax.glm.scans.api import Scan, scan
from newtonjax.util.intervals import Prediction

__all__ = [
    "Fit",
    "LikelihoodRatio",
    "Margins",
    "Prediction",
    "Scan",
    "fit",
    "fit_formula",
    "fit_many",
    "lr_test",
    "scan",
]
