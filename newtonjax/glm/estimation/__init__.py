"""Estimation of the parameters and their covariance, with tests for aliasing and separation."""
