"""The numerical algorithms for a single problem, independent of the objective and the device."""
