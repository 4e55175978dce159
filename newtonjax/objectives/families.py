"""The likelihoods of generalized linear models. Each loss omits terms that are constant in `w`."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import expit, gammaln, log_ndtr, logit, ndtr, ndtri, xlogy
from jax.tree_util import Partial

from newtonjax.objectives.base import BindContext
from newtonjax.objectives.linear_model import LinearModel
from newtonjax.objectives.linear_problem import LinearProblem
from newtonjax.solver.batch_ops import run_if_any
from newtonjax.util.arrays import is_concrete


def is_builtin(objective: object) -> TypeGuard[Family]:
    """Return whether `objective` is a built-in `Family`, whose pure loss needs no tracing."""
    return isinstance(objective, Family) and type(objective).__module__.startswith("newtonjax.")


class Family(LinearModel):
    """A `LinearModel` whose row loss is a negative log-likelihood, convex in the predictor.

    Subclass it with the static methods `loss`, `mean` and `link`, and `register` the class to use
    it in `glm`. To include the constant terms in the deviance and AIC, add `best_loss` and
    `log_likelihood`. Standard errors assume that the loss's second derivative is linear in `y`.

    Attributes:
        convex: Set it to False if the loss is not convex in the predictor.
        saturates: Set it to True if a row's loss can approach a finite limit as its predictor
            diverges. The solver then tests for separation.
        has_dispersion: Set it to True, and define `pearson(z, y)`, to estimate a dispersion.
        outcomes: Describes the valid outcomes in the error raised if `rejects(y, outputs)` is True.

    Examples:
        >>> class Exponential(nj.Family):
        ...     mean, link = staticmethod(jnp.exp), staticmethod(jnp.log)
        ...
        ...     @staticmethod
        ...     def loss(z, y):
        ...         return y * jnp.exp(-z) + z
        >>> nj.register("exponential", Exponential, replace=True)
        >>> print(np.exp(nj.glm.fit([0, 0, 1, 1], [1, 3, 5, 7], "exponential").coef).round(3))
        [2. 3.]
    """

    convex = True
    takes_integers = False
    outcomes: ClassVar[str] = "possible outcomes"
    predictor_axes: ClassVar[int] = 1  # The `ndim` of the predictor: 2 with several outputs.
    has_classes: ClassVar[bool] = False  # Whether the mean is a probability for each of 3+ classes.

    def __init__(self, l2: Any = 0.0, l1: Any = 0.0):
        super().__init__(self.loss, l2, l1)

    @staticmethod
    def loss(z: Array, y: Array) -> Array:
        """Return each row's negative log-likelihood at the predictor `z` and the outcome `y`."""
        raise NotImplementedError

    @staticmethod
    def mean(z: Array, /) -> Array:
        """Return the expected outcome at the predictor `z`: the inverse of the link."""
        raise NotImplementedError

    @classmethod
    def expected(cls, z: Array, *ancillary: Array) -> Array:
        """Return `mean(z)`. Override if the mean also depends on ancillary parameters."""
        return cls.mean(z)

    @staticmethod
    def link(mean: Array, /) -> Array:
        """Return the predictor at which the expected outcome is `mean`."""
        raise NotImplementedError

    @staticmethod
    def best_loss(y: Array) -> Array:
        """Return each row's loss in the saturated model, from which deviance is measured."""
        return jnp.zeros_like(y)

    @classmethod
    def check_outcomes(cls, y: np.ndarray, used: np.ndarray, outputs: int) -> None:
        if np.any(mask := cls.rejects(y, outputs) & used):
            raise ValueError(f"For {cls.__name__}, y must hold {cls.outcomes}, not {y[mask][0]}.")

    def _bind_row_loss(self, call: BindContext, problem: LinearProblem) -> Callable[..., Array]:
        name, y, weights = type(self).__name__, problem.y, problem.weights
        call.reject_maximize(f"{name}, which minimizes the negative log-likelihood")
        if len(problem.shape) != self.predictor_axes:
            shape = "(columns,)" if self.predictor_axes == 1 else "(columns, classes - 1)"
            raise ValueError(f"w0 must have shape {shape} for {name}.")
        if y.ndim != 1:
            raise ValueError(f"y must have one entry for each row, but has shape {y.shape}.")
        if is_concrete(y) and (weights is None or is_concrete(weights)):
            used = np.broadcast_to(True if weights is None else np.asarray(weights) != 0, y.shape)
            self.check_outcomes(np.asarray(y), used, problem.output_count)
        return Partial(self.loss) if is_builtin(self) else super()._bind_row_loss(call, problem)


class Binomial(Family):
    """A family for outcomes 0 or 1, or for proportions weighted by their numbers of trials."""

    saturates = True
    outcomes = "0 or 1, or proportions between them (glm.fit takes labels in any coding)"

    @staticmethod
    def rejects(y: Array | np.ndarray, outputs: int) -> Array | np.ndarray:
        return (y < 0) | (y > 1)

    @staticmethod
    def best_loss(y: Array) -> Array:
        return _evaluate_for_proportions(y, lambda: -xlogy(y, y) - xlogy(1 - y, 1 - y))

    @staticmethod
    def log_likelihood(loss: Array, y: Array, weights: Array, dispersion: Array) -> Array:
        def compute_log_binomial() -> Array:
            return gammaln(weights + 1) - gammaln(weights * y + 1) - gammaln(weights * (1 - y) + 1)

        return _evaluate_for_proportions(y, compute_log_binomial) - weights * loss / dispersion


def _evaluate_for_proportions(y: Array, term: Callable[[], Array]) -> Array:
    """Return `term()` where `y` is neither 0 nor 1, else 0. Skip the call if all `y` are binary."""
    mask = (y != 0) & (y != 1)
    return run_if_any(mask.any(), lambda: jnp.where(mask, term(), 0), jnp.zeros_like(y))


class Logistic(Binomial):
    """Logistic regression, with `args`, `l2` and `l1` as for `LinearModel`.

    Examples:
        >>> X = jnp.array([[1.0, 0], [1, 0], [1, 1], [1, 1]])
        >>> y, counts = jnp.array([0, 1, 0, 1]), jnp.array([14, 6, 5, 15])
        >>> result = nj.newton_solve("logistic", jnp.zeros(2), args=(X, y, counts))
        >>> print(f"odds ratio {jnp.exp(result.w[1]):.3f}")
        odds ratio 7.000
    """

    @staticmethod
    def loss(z: Array, y: Array) -> Array:
        # Unlike `jnp.abs` and `jnp.maximum`, `jnp.where` gives the correct derivatives at z = 0.
        positive = z > 0
        return jnp.where(positive, 1 - y, -y) * z + jnp.log1p(jnp.exp(jnp.where(positive, -z, z)))

    mean, link = staticmethod(expit), staticmethod(logit)


class Probit(Binomial):
    """Binary regression where `P(y = 1)` is the standard normal CDF of the linear predictor."""

    @staticmethod
    def loss(z: Array, y: Array) -> Array:
        log_tail, tail_weight = log_ndtr(jnp.where(z > 0, -z, z)), jnp.where(z > 0, 1 - y, y)
        return -tail_weight * log_tail - (1 - tail_weight) * jnp.log1p(-jnp.exp(log_tail))

    mean, link = staticmethod(ndtr), staticmethod(ndtri)


class Cloglog(Binomial):
    """Binary regression with `P(y = 1) = 1 - exp(-exp(z))`, where `z` is the linear predictor."""

    @staticmethod
    def loss(z: Array, y: Array) -> Array:
        # Clamp z in each branch, so that the branch and its derivatives stay finite where unused.
        low = jnp.exp(jnp.where(z < -7, z, -7))
        middle = jnp.exp(jnp.where((z >= -7) & (z < 0), z, 0))
        high = jnp.exp(jnp.where(z < 0, 0, jnp.minimum(z, 7)))
        log_event = jnp.where(z < 0, jnp.log(-jnp.expm1(-middle)), jnp.log1p(-jnp.exp(-high)))
        log_event = jnp.where(z < -7, z - low / 2 + low**2 / 24, log_event)
        return (1 - y) * jnp.exp(jnp.where(y == 1, 0, z)) - y * log_event

    @staticmethod
    def mean(z: Array) -> Array:
        return -jnp.expm1(-jnp.exp(z))

    @staticmethod
    def link(mean: Array) -> Array:
        return jnp.log(-jnp.log1p(-mean))


class Poisson(Family):
    """Poisson regression for counts with mean `exp(z)`, where `z` is the linear predictor."""

    saturates = True
    outcomes = "counts that are not negative"

    @staticmethod
    def loss(z: Array, y: Array) -> Array:
        return jnp.exp(z) - y * z

    mean, link = staticmethod(jnp.exp), staticmethod(jnp.log)

    @staticmethod
    def rejects(y: Array | np.ndarray, outputs: int) -> Array | np.ndarray:
        return y < 0

    @staticmethod
    def best_loss(y: Array) -> Array:
        return y - xlogy(y, y)

    @staticmethod
    def log_likelihood(loss: Array, y: Array, weights: Array, dispersion: Array) -> Array:
        return -weights * (loss / dispersion + gammaln(y + 1))


class QuasiPoisson(Poisson):
    """Poisson regression with variance `dispersion * mean`, and the coefficients of `Poisson`."""

    has_dispersion = True

    @staticmethod
    def pearson(z: Array, y: Array) -> Array:
        return jnp.where(y == 0, jnp.exp(z), (y - jnp.exp(z)) ** 2 * jnp.exp(-z))

    @staticmethod
    def log_likelihood(loss: Array, y: Array, weights: Array, dispersion: Array) -> Array:
        return jnp.full_like(loss, np.nan)  # A quasi-likelihood model has no likelihood.


class Gamma(Family):
    """Gamma regression with a log link and a constant coefficient of variation."""

    has_dispersion = True
    outcomes = "positive numbers"

    @staticmethod
    def loss(z: Array, y: Array) -> Array:
        return y * jnp.exp(-z) + z

    mean, link = staticmethod(jnp.exp), staticmethod(jnp.log)

    @staticmethod
    def rejects(y: Array | np.ndarray, outputs: int) -> Array | np.ndarray:
        return y <= 0

    @staticmethod
    def best_loss(y: Array) -> Array:
        return 1 + jnp.log(y)

    @staticmethod
    def pearson(z: Array, y: Array) -> Array:
        return (y * jnp.exp(-z) - 1) ** 2

    @staticmethod
    def log_likelihood(loss: Array, y: Array, weights: Array, dispersion: Array) -> Array:
        shape = 1 / dispersion
        return weights * (shape * (jnp.log(shape * y) - loss) - jnp.log(y) - gammaln(shape))


class Gaussian(Family):
    """Linear regression. Weights are inverse variances."""

    has_dispersion = True
    outcomes = "real numbers"

    @staticmethod
    def loss(z: Array, y: Array) -> Array:
        return (z - y) ** 2 / 2

    mean = link = staticmethod(jnp.asarray)

    @staticmethod
    def pearson(z: Array, y: Array) -> Array:
        return (z - y) ** 2

    @staticmethod
    def log_likelihood(loss: Array, y: Array, weights: Array, dispersion: Array) -> Array:
        return -weights * loss / dispersion - jnp.log(2 * jnp.pi * dispersion / weights) / 2


class Multinomial(Family):
    """Classes `0, 1, ...`, with `w` of shape `(columns, classes - 1)` and class 0 as reference."""

    saturates = has_classes = True
    outcomes = "integers from 0 to the number of columns of w0"
    predictor_axes = 2

    @staticmethod
    def loss(z: Array, y: Array) -> Array:
        # Logits relative to the true class keep the gradient accurate as its probability nears 1.
        is_true = y[:, None] == jnp.arange(1, z.shape[1] + 1, dtype=y.dtype)[None]
        true = jnp.sum(jnp.where(is_true, z, 0), axis=1, keepdims=True)
        logits = jnp.where(is_true, -true, z - true)  # Class 0 takes the true class's column.
        shift = lax.stop_gradient(jnp.max(logits, axis=1, initial=0))
        loss = shift + jnp.log(jnp.exp(-shift) + jnp.sum(jnp.exp(logits - shift[:, None]), axis=1))
        return jnp.where(jnp.isnan(y), jnp.nan, loss)

    @staticmethod
    def mean(z: Array) -> Array:
        return jax.nn.softmax(jnp.concatenate([jnp.zeros_like(z[..., :1]), z], axis=-1))

    @staticmethod
    def link(mean: Array) -> Array:
        return jnp.log(mean[..., 1:] / mean[..., :1])

    @staticmethod
    def rejects(y: Array | np.ndarray, outputs: int) -> Array | np.ndarray:
        return (y < 0) | (y > outputs) | (y % 1 > 0)


class SymmetricMultinomial(Multinomial):
    """A multinomial model whose logits sum to 0, so that `l2` penalizes all classes equally."""

    @staticmethod
    def build_basis(classes: int) -> np.ndarray:
        """Return Helmert contrasts, with a row for each output and a column for each class."""
        rows = np.tri(classes - 1, classes) - np.diag(np.arange(1, classes), 1)[:-1]
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    @staticmethod
    def loss(z: Array, y: Array) -> Array:
        basis = SymmetricMultinomial.build_basis(z.shape[1] + 1)
        return Multinomial.loss(z @ (basis[:, 1:] - basis[:, :1]), y)


class Softmax(Multinomial):
    """A multinomial model with no reference class, so that `l1` penalizes all classes equally."""

    @staticmethod
    def loss(z: Array, y: Array) -> Array:
        return Multinomial.loss(z[:, 1:] - z[:, :1], y)
