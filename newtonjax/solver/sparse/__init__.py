"""Sparse matrices: their patterns, their evaluation by coloring, and their factorization."""
