"""Curve fitting with standard errors, for one curve or a batch of curves."""

from newtonjax.curves.api import curve_fit
from newtonjax.curves.results import CurveFit

__all__ = ["CurveFit", "curve_fit"]
