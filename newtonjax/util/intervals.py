"""Wald confidence intervals and p-values."""

from typing import Any, NamedTuple

import numpy as np


class Prediction(NamedTuple):
    """The predicted `mean`, and the `lower` and `upper` limits of its confidence interval."""

    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def compute_margin_of_error(
    errors: np.ndarray, degrees_of_freedom: Any, level: float
) -> np.ndarray:
    """Return the half-width of a t interval at confidence `level`, from standard `errors`."""
    from scipy.special import stdtrit

    if not 0.5 <= level < 1:
        raise ValueError(f"A confidence level must be at least 0.5 and below 1, not {level}.")
    return stdtrit(degrees_of_freedom, (1 + level) / 2) * errors


def compute_wald_p_values(statistics: np.ndarray, degrees_of_freedom: Any) -> np.ndarray:
    from scipy.special import stdtr

    return 2 * stdtr(degrees_of_freedom, -abs(statistics))
