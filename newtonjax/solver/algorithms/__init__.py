"""Implementations of `loop.Algorithm`. Each one computes the next iterate."""
