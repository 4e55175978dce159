"""The interface between the solver and an objective that is bound to its data."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.solver.differentiation import Differentiator

LinearMap = Callable[[Array], Array]


class QuadraticModel(NamedTuple):
    value: Array
    grad: Array
    hessian: Array  # The exact Hessian, or an approximation such as Gauss-Newton.
    is_subsampled: Any = np.False_  # Whether the Hessian is estimated from a subsample of the rows.


class Problem:
    """A function of a flat vector to minimize. A subclass must define only `compute_value`."""

    @property
    def convex(self) -> bool:
        """Whether every stationary point is known to be a minimum."""
        return False

    @property
    def exact(self) -> bool:
        """Whether `evaluate_quadratic_model` returns the exact Hessian."""
        return True

    @property
    def differentiator(self) -> Differentiator:
        return Differentiator()

    @property
    def is_adaptive(self) -> bool:
        """Whether the function has a loop whose trip count depends on the parameters."""
        return False

    def has_costly_hessian(self, size: int) -> bool:
        """Return whether a Hessian costs at least `size` gradients, each of which is slow."""
        return False

    @property
    def resolution(self) -> Array | float:
        """The absolute tolerance on changes in the objective value."""
        return 0.0

    def compute_value(self, w: Array) -> Array:
        raise NotImplementedError

    def value_and_grad(self, w: Array) -> tuple[Array, Array]:
        return self.differentiator.compute_value_and_grad(self.compute_value, w)

    def evaluate_optimality_residual(self, w: Array) -> Array:
        """Return the vector that is zero at a solution: the gradient, or a system's residuals."""
        return self.compute_gradient(w)

    def evaluate_quadratic_model(self, w: Array, subsample: Array | None = None) -> QuadraticModel:
        """Return the value, gradient and Hessian. If `subsample`, the Hessian may be subsampled."""
        return self.compute_exact_quadratic_model(w)

    def compute_factor(self, w: Array) -> Array | None:
        """Return `R` such that `R.T @ R` is the model's Hessian, or None if it is unavailable."""
        return None

    def prepare_data(self, dtype: Any) -> tuple[Self, Array | bool]:
        """Return the problem, optimized for repeated evaluation, and whether its data are valid."""
        return self, True

    def diagnose_status(self, w: Array, free: Array, status: Array) -> Array:
        """Return a more specific status for a solve that ended at a singular Hessian."""
        return status

    def compute_gradient(self, w: Array) -> Array:
        return self.value_and_grad(w)[1]

    def compute_exact_quadratic_model(self, w: Array) -> QuadraticModel:
        def compute_gradient_with_aux(w: Array) -> tuple[Array, tuple[Array, Array]]:
            value, grad = self.value_and_grad(w)
            return grad, (value, grad)

        hessian, (value, grad) = self.differentiator.compute_jacobian(compute_gradient_with_aux, w)
        return QuadraticModel(value, grad, hessian)

    def compute_hessian(self, w: Array) -> Array:
        if self.exact:
            return self.evaluate_quadratic_model(w).hessian
        return self.compute_exact_quadratic_model(w).hessian

    def compute_value_and_jacobian(self, fn: LinearMap, w: Array) -> tuple[Array, Array]:
        jacobian, value = self.differentiator.compute_jacobian(lambda w: (fn(w),) * 2, w)
        return value, jacobian


class LeastSquaresProblem(Problem):
    """Half the sum of squared residuals, with the Gauss-Newton approximation of the Hessian."""

    exact = False

    def compute_residuals(self, w: Array) -> Array:
        raise NotImplementedError

    def compute_value(self, w: Array) -> Array:
        return jnp.sum(self.compute_residuals(w) ** 2) / 2

    def evaluate_quadratic_model(self, w: Array, subsample: Array | None = None) -> QuadraticModel:
        residuals, jacobian = self.compute_value_and_jacobian(self.compute_residuals, w)
        columns = jacobian.T
        return self._build_model(
            w, jnp.sum(residuals**2) / 2, columns @ residuals, columns @ columns.T
        )

    def _build_model(self, w: Array, value: Array, grad: Array, hessian: Array) -> QuadraticModel:
        if self.differentiator.jacobian_mode == "differences":  # The solution needs an exact grad.
            grad = self.compute_gradient(w)
        return QuadraticModel(value, grad, hessian)

    def compute_factor(self, w: Array) -> Array:
        return self.compute_value_and_jacobian(self.compute_residuals, w)[1]


class RootFindingProblem(LeastSquaresProblem):
    """A square system of equations. A solution must make every residual zero."""

    def evaluate_optimality_residual(self, w: Array) -> Array:
        return self.compute_residuals(w)


class PenalizedProblem(Problem):
    """A function that includes the penalty `sum(l1 * abs(w) + l2 * w**2 / 2)`."""

    l2: Array
    l1: Any = None  # None if there is no L1 penalty.

    @property
    def smooth(self) -> PenalizedProblem:
        """The function without its L1 penalty."""
        return self

    def compute_hessian_diagonal(self, w: Array) -> Array:
        """Return the Jacobi preconditioner for matrix-free steps."""
        raise NotImplementedError


def has_l1_penalty(problem: Problem) -> bool:
    return isinstance(problem, PenalizedProblem) and problem.l1 is not None
