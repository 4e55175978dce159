"""The regression of one column of a scan, as a problem for the solver."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from newtonjax.glm.estimation.solve import FirthProblem, compute_log_determinant
from newtonjax.objectives.design import DesignMatrix
from newtonjax.objectives.families import Family, Logistic
from newtonjax.objectives.linear_problem import LinearProblem
from newtonjax.objectives.preparation import build_solver_options
from newtonjax.runtime.derivatives import solve_instance
from newtonjax.runtime.problem_instance import ObjectiveProblem, ParameterLayout, ProblemInstance
from newtonjax.solver import linalg
from newtonjax.solver.problem import QuadraticModel

_TOL = 1e-6  # Relative solver tolerance. 1e-8 would cost one more Newton step per column.


class SharedScanData(NamedTuple):
    covariates: DesignMatrix  # An orthogonal basis of the intercept and the covariates.
    column_products: Any  # Pairwise covariate products; used to form weighted Gram matrices.
    y: Any
    start: np.ndarray  # The coefficients of the model with only the covariates.
    missing_code: np.ndarray  # The sentinel for a missing entry of G, or NaN if there is none.


class ColumnEstimate(NamedTuple):
    coef: Any
    std_error: Any
    value: Any  # The objective value at the solution.
    status: Any

    @classmethod
    def from_status(cls, status: np.ndarray) -> ColumnEstimate:
        return cls._make([*np.full((3, len(status)), np.nan), status])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _AugmentedDesignMatrix:
    """The covariates and one column of `G`, with the interface of `DesignMatrix`."""

    covariates: DesignMatrix
    column_products: Array
    column: Array

    @property
    def matrix(self) -> Array:  # Copies the data; only the solver's fallback stage needs `matrix`.
        return jnp.column_stack([self.covariates.matrix, self.column])

    def optimize_layout(self) -> _AugmentedDesignMatrix:
        return self

    def matvec(self, w: Array) -> Array:
        return self.covariates.matvec(w[:-1]) + w[-1] * self.column

    def rmatvec(self, rows: Array) -> Array:
        return jnp.append(self.covariates.rmatvec(rows), rows @ self.column)

    def compute_gram(self, weights: Array) -> Array:
        count = self.covariates.matrix.shape[1]
        corner = DesignMatrix.unpack_gram(weights @ self.column_products, count)
        border = self.rmatvec(weights * self.column)
        return jnp.block([[corner, border[:-1, None]], [border[None]]])

    def compute_normal_equations(self, weights: Array, scores: Array) -> tuple[Array, Array]:
        return self.compute_gram(weights), self.rmatvec(scores)

    def get_subsample_stride(self) -> int:
        return 0

    def estimate_copy_size(self, is_fallback: bool) -> int:
        return self.covariates.estimate_copy_size(is_fallback)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ColumnProblem(ObjectiveProblem):
    """The regression on `column`, which has the dtype of `G` until `prepare_data` is called."""

    shared: SharedScanData
    column: Array
    redundant: Array | None  # A mask of the covariates that are aliased on this column's rows.
    family: type[Family] = field(metadata={"static": True})
    firth: bool = field(metadata={"static": True})

    def prepare_data(self, dtype: Any) -> tuple[Any, bool]:
        likelihood = self.build_likelihood()
        return _ApproximateFirthProblem(likelihood, None) if self.firth else likelihood, True

    def build_likelihood(self) -> LinearProblem:
        covariates, column_products, y, start, missing_code = self.shared
        column = self.column.astype(y.dtype)
        used = ~jnp.isnan(column) & (column != missing_code)
        centered = jnp.where(used, column - jnp.mean(column, where=used), 0)
        design: Any = _AugmentedDesignMatrix(covariates, column_products, centered)
        weights, size = used.astype(y.dtype), len(start) + 1
        loss, l2 = Partial(self.family.loss), jnp.zeros(size)
        if self.redundant is not None:  # l2 sets the coefficients of aliased covariates to 0.
            l2 = len(y) * jnp.pad(self.redundant.astype(y.dtype), (0, 1))
        return LinearProblem(
            loss, design, y, weights, None, l2, self.family, (size,), is_sanitized=True
        )

    def estimate_workspace_size(self, size: int) -> int:
        return (size if self.firth else 2) * self.column.shape[0]

    def estimate_copy_size(self, is_fallback: bool) -> int:
        return self.shared.covariates.estimate_copy_size(is_fallback)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _ApproximateFirthProblem(FirthProblem):
    """A `FirthProblem` whose Hessian omits the penalty term that needs a pass per parameter."""

    exact = False

    def evaluate_quadratic_model(self, w: Array, subsample: Array | None = None) -> QuadraticModel:
        weights = self.likelihood.compute_working_weights(self.likelihood.compute_predictor(w))
        if self.likelihood.model is Logistic:  # The penalty scales weights by 1 + leverage.
            grad = jax.grad(lambda x: compute_log_determinant(self._compute_information(x)))
            weights = weights + weights * grad(weights) * weights
        return QuadraticModel(*self.value_and_grad(w), self._compute_information(weights))

    def _compute_information(self, weights: Array) -> Array:
        return linalg.add_diagonal(self.likelihood.design.compute_gram(weights), self.likelihood.l2)


def fit_column(problem: ColumnProblem, is_null_model: bool, max_steps: int) -> ColumnEstimate:
    """Fit one column. With `is_null_model`, the column's coefficient is fixed at 0."""
    start = problem.shared.start
    w0, limit = np.append(start, 0), np.append(np.full(len(start), np.inf), 0)
    layout, bounds = ParameterLayout.from_tree(w0), ([-limit], [limit]) if is_null_model else None
    instance = ProblemInstance(problem, layout, w0, bounds, _TOL, Partial(_extract_coef_and_error))
    result = solve_instance(instance, build_solver_options(instance, max_steps, "dense"))
    return ColumnEstimate._make([*result.aux, result.value, result.status])


def _extract_coef_and_error(problem: ColumnProblem, w: Array) -> tuple[Array, Array]:
    likelihood = problem.build_likelihood()
    z, rank = likelihood.compute_predictor(w), w.size - jnp.count_nonzero(likelihood.l2)
    inverse = linalg.compute_inverse_factor(likelihood.compute_information(z))
    return w[-1], inverse[-1, -1] * jnp.sqrt(likelihood.estimate_dispersion(z, rank))
