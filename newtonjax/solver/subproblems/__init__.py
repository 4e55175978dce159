"""Solvers that compute a step from a quadratic model."""
