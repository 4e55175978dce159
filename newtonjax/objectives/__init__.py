"""The objectives: user functions and linear models, bound to their data as solver problems."""
