"""One regression for each column of a matrix, with shared covariates."""
