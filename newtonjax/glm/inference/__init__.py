"""Computations on a fitted model: predictions, residuals, intervals, tests and tables."""
