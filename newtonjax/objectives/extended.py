"""Likelihoods with *ancillary* parameters in addition to their coefficients, such as a shape."""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logit
from jax.typing import DTypeLike

from newtonjax.objectives.base import BindContext, Likelihood
from newtonjax.objectives.families import Family, Logistic, Multinomial, Poisson
from newtonjax.objectives.linear_model import DelegatingProblem
from newtonjax.objectives.linear_problem import LinearProblem
from newtonjax.solver.linalg import add_diagonal
from newtonjax.solver.problem import QuadraticModel


class ExtendedFamily(Family):
    """A `Family` whose `loss(z, y, ancillary)` also takes a parameter vector common to all rows.

    That vector is estimated with the coefficients, follows them in `w0`, and is never penalized. A
    subclass defines `loss`, `mean`, `start` (instead of `link`) and `names`. Its `best_loss` also
    takes `ancillary`.

    Attributes:
        orthogonal: Set it to True if the expected information has no terms between the ancillary
            parameters and the coefficients. As in R, standard errors then hold `ancillary` fixed.
        unbounded: The message for an ancillary parameter that has no finite estimate.

    Examples:
        >>> class Normal(nj.ExtendedFamily):
        ...     mean = staticmethod(lambda z: z)
        ...     loss = staticmethod(lambda z, y, a: ((y - z) * jnp.exp(-a[0])) ** 2 / 2 + a[0])
        ...     start = staticmethod(lambda mean: jnp.stack([mean, 0 * mean], axis=-1))
        ...     names = staticmethod(lambda levels: ["log sigma"])
        >>> nj.register("normal", Normal, replace=True)
        >>> fit = nj.glm.fit([0, 0, 1, 1], [1, 5, 6, 10], "normal")
        >>> print(fit.coef.round(3), np.exp(fit.ancillary["log sigma"]).round(3))
        [3. 5.] 2.0
    """

    convex = False
    orthogonal: ClassVar[bool] = False
    unbounded: ClassVar[str] = "An ancillary parameter has no finite estimate."

    @staticmethod
    def start(mean: Array, /) -> Array:
        """Return, for each `mean`, a row of the initial predictor and ancillary parameters."""
        raise NotImplementedError

    @staticmethod
    def names(levels: Any, /) -> list[str]:
        """Return the ancillary parameters' names. `levels` is the outcome's classes, or None."""
        raise NotImplementedError

    @staticmethod
    def report(ancillary: Array, intercept: Array, /) -> Array:
        """Convert the ancillary parameters to the values that a fit reports under `names`."""
        return ancillary

    @staticmethod
    def best_loss(y: Array, *ancillary: Array) -> Array:
        return jnp.zeros_like(y)

    def _parse_w0_layout(self, call: BindContext, columns: int) -> tuple[tuple[int, ...], int]:
        shapes, count = call.layout.shapes, call.layout.size - columns
        expected_count = max(count, 1) if self.has_classes else len(self.names(None))
        if len(shapes) > 1 or len(shapes[0]) != 1 or count != expected_count:
            raise ValueError(
                f"w0 must be one vector: an entry for each of the {columns} columns of X, then the "
                f"ancillary parameters of {type(self).__name__}. It has shape {shapes[0]}."
            )
        return (columns,), count

    def _extend_problem(self, problem: LinearProblem) -> ExtendedProblem:
        return ExtendedProblem(problem)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExtendedProblem(DelegatingProblem, Likelihood):
    inner: LinearProblem

    def split_parameters(self, w: Array) -> tuple[LinearProblem, Array]:
        (columns,) = self.inner.shape
        return replace(self.inner, ancillary=(w[columns:],)), w[:columns]

    @property
    def l2(self) -> Array:  # type: ignore[override]
        return jnp.append(self.inner.l2, jnp.zeros_like(*self.inner.ancillary))

    def prepare_data(self, dtype: DTypeLike) -> tuple[ExtendedProblem, Array | bool]:
        linear, is_valid = self.inner.prepare_data(dtype)
        return ExtendedProblem(linear), is_valid

    def compute_value(self, w: Array) -> Array:
        linear, coef = self.split_parameters(w)
        return linear.compute_value(coef)

    def evaluate_quadratic_model(self, w: Array, subsample: Array | None = None) -> QuadraticModel:
        linear, coef = self.split_parameters(w)
        (loss, scores, ancillary_grad), weights, mixed, corner = self._compute_row_derivatives(w)
        gram, grad = linear.design.compute_normal_equations(weights, scores)
        border = linear.design.rmatvec(mixed.T)
        hessian = jnp.block([[add_diagonal(gram, linear.l2), border], [border.T, corner]])
        value, grad = linear.add_penalty(coef, loss, grad)
        return QuadraticModel(value, jnp.append(grad, ancillary_grad), hessian)

    def compute_hessian_diagonal(self, w: Array) -> Array:
        _, weights, _, corner = self._compute_row_derivatives(w)
        diagonal = self.inner.design.compute_gram_diagonal(weights)
        return jnp.append(diagonal, jnp.diagonal(corner)) + self.l2

    def _compute_row_derivatives(self, w: Array) -> tuple[tuple[Array, ...], Array, Array, Array]:
        """Return the loss and its gradients in the predictor `z` and in `ancillary`, then the
        second derivatives in (z, z), (ancillary, z) and (ancillary, ancillary)."""
        linear, coef = self.split_parameters(w)
        z, (ancillary,) = linear.compute_predictor(coef), linear.ancillary

        def sum_losses(z: Array, ancillary: Array) -> Array:
            return jnp.sum(replace(linear, ancillary=(ancillary,)).compute_losses(z))

        def differentiate_loss(point: tuple[Array, Array]) -> tuple[Array, ...]:
            value, grads = jax.value_and_grad(sum_losses, (0, 1))(*point)
            return value, *grads

        first_order, jvp = self.differentiator.linearize(differentiate_loss, (z, ancillary))
        axes = np.eye(1 + ancillary.size, dtype=w.dtype)
        _, rows, corner = jax.vmap(lambda axis: jvp((jnp.full_like(z, axis[0]), axis[1:])))(axes)
        return first_order, rows[0], rows[1:], corner[1:]

    def diagnose_status(self, w: Array, free: Array, status: Array) -> Array:
        linear, coef = self.split_parameters(w)
        return linear.diagnose_status(coef, free[: coef.size], status)

    def compute_log_density(self, w: Array, dispersion: Array | None) -> tuple[Array, Array]:
        linear, coef = self.split_parameters(w)
        return linear.compute_log_density(coef, dispersion)

    def estimate_workspace_size(self, size: int) -> int:
        rows, (columns,) = self.inner.y.shape[0], self.inner.shape
        return self.inner.estimate_workspace_size(columns) + 4 * rows * (1 + size - columns)

    def estimate_copy_size(self, is_fallback: bool) -> int:
        return self.inner.estimate_copy_size(is_fallback)


_STIRLING_SHIFT = 10  # The argument shift at which Stirling's series reaches float64 precision.
_STIRLING_COEFFICIENTS = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
_LOG1P_COEFFICIENTS = (1, -1 / 2, 1 / 3, -1 / 4, 1 / 5, -1 / 6)  # Taylor series of log1p(x) / x.


class NegativeBinomial(ExtendedFamily):
    """Counts with `mean = exp(z)` for the predictor `z`, and variance `mean + (sigma * mean)**2`.

    `sigma` is the last entry of `w`: 0 without overdispersion, and 1 is a good initial value. R's
    theta is `1 / sigma**2`.
    """

    saturates = orthogonal = True
    convex = True  # The loss is convex in the predictor z, for a fixed ancillary parameter.
    outcomes, rejects = Poisson.outcomes, staticmethod(Poisson.rejects)
    mean, log_likelihood = staticmethod(jnp.exp), staticmethod(Poisson.log_likelihood)
    unbounded = (
        "The counts are not overdispersed, so theta has no finite estimate, and the coefficients "
        'are those of a Poisson model. Use family="poisson".'
    )

    @staticmethod
    def loss(z: Array, y: Array, *ancillary: Array) -> Array:
        alpha, mean = ancillary[0][0] ** 2, jnp.exp(z)
        log_normalizer = (1 + alpha * y) * mean * _compute_log1p_ratio(alpha * mean)
        return log_normalizer - y * z - _compute_log_rising_factorial(y, alpha)

    @classmethod
    def best_loss(cls, y: Array, *ancillary: Array) -> Array:  # type: ignore[override]
        return jnp.where(y > 0, cls.loss(jnp.log(y), y, *ancillary), 0)

    @staticmethod
    def start(mean: Array) -> Array:
        return jnp.stack([jnp.log(mean), jnp.ones_like(mean)], axis=-1)

    @staticmethod
    def names(levels: Any) -> list[str]:
        return ["theta"]

    @staticmethod
    def report(ancillary: Array, intercept: Array) -> Array:
        return jnp.where(ancillary**2 > jnp.finfo(ancillary.dtype).eps, ancillary**-2, np.inf)


def _compute_log_rising_factorial(y: Array, alpha: Array) -> Array:
    """Return `log(gamma(y + 1/alpha) / gamma(1/alpha) * alpha**y)`, smooth at `alpha = 0`."""
    beta = alpha / (1 + _STIRLING_SHIFT * alpha)  # beta = 1 / (1/alpha + _STIRLING_SHIFT).
    shifted = y * ((1 + (y - 0.5) * beta) * _compute_log1p_ratio(y * beta) - 1)
    for x, sign in (beta / (1 + y * beta), 1), (beta, -1):
        shifted += sign * x * _evaluate_polynomial(_STIRLING_COEFFICIENTS, x * x)
    rates = alpha / (1 + np.arange(_STIRLING_SHIFT, dtype=y.dtype) * alpha)
    recurrence = jnp.sum(jnp.log1p(rates[:, None] * y[None]), axis=0)  # Undo _STIRLING_SHIFT.
    return shifted + y * jnp.log1p(_STIRLING_SHIFT * alpha) - recurrence


def _compute_log1p_ratio(x: Array) -> Array:
    """Return `log1p(x) / x`, by its series near 0, where the derivatives suffer cancellation."""
    is_small = x < jnp.finfo(x.dtype).eps ** (1 / len(_LOG1P_COEFFICIENTS))
    small, large = jnp.where(is_small, x, 0), jnp.where(is_small, 1, x)
    series = _evaluate_polynomial(_LOG1P_COEFFICIENTS, small)
    return jnp.where(is_small, series, jnp.log1p(large) / large)


def _evaluate_polynomial(coefficients: tuple[Any, ...], x: Array) -> Array:
    return reduce(lambda total, coefficient: total * x + coefficient, coefficients[::-1])


class Ordinal(ExtendedFamily):
    """Classes `0, 1, ...` with proportional odds: `P(y ≤ k) = expit(cutpoint[k] - z)`.

    The first cutpoint is 0, so `X` needs a constant column. The logs of the gaps between the
    cutpoints, `classes - 2` of them, follow the coefficients in `w`.
    """

    saturates = has_classes = True
    convex = True  # The loss is convex in the coefficients and the cutpoints.
    outcomes = "integers from 0 to one more than the number of gaps in w0"
    rejects = staticmethod(Multinomial.rejects)
    unbounded = (
        "A level has no rows, so its cutpoints coincide or have no finite estimate. Any "
        "coefficients are those of the model without that level."
    )

    @staticmethod
    def loss(z: Array, y: Array, *ancillary: Array) -> Array:
        """Return `-log(expit(upper - z) - expit(lower - z))`, for the cutpoints around `y`."""
        (log_gaps,), index = ancillary, y.astype(jnp.int32)
        cutpoints, last = jnp.pad(_compute_cutpoints(log_gaps), 1), len(log_gaps) + 1
        gap_losses = jnp.pad(-jnp.log(-jnp.expm1(-jnp.exp(log_gaps))), 1)
        above = jnp.where(y == 0, 0, Logistic.loss(z - cutpoints[index], jnp.ones_like(y)))
        below = jnp.where(y == last, 0, Logistic.loss(z - cutpoints[index + 1], 0 * y))
        return above + below + gap_losses[index]

    @classmethod
    def expected(cls, z: Array, *ancillary: Array) -> Array:
        classes = jnp.arange(len(ancillary[0]) + 2, dtype=z.dtype)
        loss_fn = jax.vmap(lambda k: cls.loss(z, jnp.full_like(z, k), *ancillary), out_axes=1)
        return jnp.exp(-loss_fn(classes))

    @staticmethod
    def start(frequencies: Array) -> Array:
        cutpoints = logit(jnp.cumsum(frequencies[:, :-1], axis=1))
        return jnp.hstack([-cutpoints[:, :1], jnp.log(jnp.diff(cutpoints))])

    @staticmethod
    def names(levels: Any) -> list[str]:
        return [f"{lower}|{upper}" for lower, upper in pairwise(levels)]

    @staticmethod
    def report(ancillary: Array, intercept: Array) -> Array:
        return _compute_cutpoints(ancillary) - intercept


def _compute_cutpoints(log_gaps: Array) -> Array:
    return jnp.pad(jnp.cumsum(jnp.exp(log_gaps)), (1, 0))
