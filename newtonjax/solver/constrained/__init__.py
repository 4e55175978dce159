"""Minimization under equality and inequality constraints, by sequential quadratic programming."""
