"""Random problems with badly scaled parameters and poor initial points. Some have no solution.

Each problem family is a function of `(rng, count)` that returns a `Sample` of `count` problems.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from scipy.special import expit

import newtonjax as nj


class Sample(NamedTuple):
    kind: str  # "loss", "squares" or "root".
    # A function of `(w, *args)`, which the reference solver differentiates in float64.
    fn: Callable[..., Any]
    starts: np.ndarray
    args: tuple[np.ndarray, ...]  # The arguments of `fn`, each with a leading batch axis.
    objective: Any = None  # The objective for newtonjax, or None to build it from `fn` and `kind`.
    truth: np.ndarray | None = None  # The true parameters, which are near the global optimum.


def _sample_log_uniform_values(rng, low, high, shape):
    return np.exp(rng.uniform(np.log(low), np.log(high), shape))


def _sample_design_matrix(rng, count, rows):
    """Return `count` design matrices with `rows` rows each, and their linear predictors.

    The columns are an intercept, age, income, a standard normal variable and a rare indicator.
    """
    shape = count, rows
    rare = np.arange(rows) < rng.integers(2, 8, (count, 1))
    columns = np.ones(shape), rng.uniform(20, 70, shape), rng.lognormal(10, 0.5, shape)
    X = np.stack([*columns, rng.standard_normal(shape), rare], axis=-1)
    # The scale of the coefficients. A `strength` near 10 nearly separates the outcomes.
    strength = _sample_log_uniform_values(rng, 0.3, 10, (count, 1))
    return X, strength * (X[..., 3] + (X[..., 1] - 45) / 30) + X[..., 2] / 1e5


def sample_logistic_problems(rng, count):
    X, z = _sample_design_matrix(rng, count, 60)
    y = 1.0 * (rng.random(z.shape) < expit(z))

    def compute_loss(w, X, y):
        return jnp.sum(jnp.logaddexp(0, (1 - 2 * y) * (X @ w)))

    return Sample("loss", compute_loss, np.zeros((count, 5)), (X, y), nj.Logistic())


def sample_custom_logistic_problems(rng, count):
    return sample_logistic_problems(rng, count)._replace(objective=None)


def sample_poisson_problems(rng, count):
    X, z = _sample_design_matrix(rng, count, 60)
    y = 1.0 * rng.poisson(np.exp(np.clip(z / 3, -5, 5) + rng.uniform(-2, 4, (count, 1))))

    def compute_loss(w, X, y):
        return jnp.sum(jnp.exp(X @ w) - y * (X @ w))

    return Sample("loss", compute_loss, np.zeros((count, 5)), (X, y), nj.Poisson())


def _create_curve_family(model, x, low, high):
    """Return a sampler of fits of `model` at `x`, with true parameters between `low` and `high`.

    Each initial point is all ones, or within a factor of 2 or 10 of the true parameters.
    """

    def sample_problems(rng, count):
        truth = _sample_log_uniform_values(rng, low, high, (count, len(low)))
        clean = np.asarray(model(truth.T[..., None], x))
        y = clean + 0.03 * clean.std(axis=1, keepdims=True) * rng.standard_normal(clean.shape)
        spread = np.resize([1, 2, 10.0], (count, 1))
        starts = np.where(spread > 1, truth * spread ** rng.uniform(-1, 1, truth.shape), 1)
        return Sample("squares", lambda p, y: model(p, x) - y, starts, (y,), truth=truth)

    return sample_problems


CURVES = {
    "peak": _create_curve_family(
        lambda p, x: p[0] * jnp.exp(-(((x - p[1]) / p[2]) ** 2) / 2) + p[3],
        np.linspace(0, 50, 40),
        [1, 10, 2, 0.1],
        [100, 40, 8, 5],
    ),
    "decay": _create_curve_family(
        lambda p, x: p[0] * jnp.exp(-p[1] * x) + p[2],
        np.linspace(5, 100, 25),
        [5, 0.01, 0.5],
        [500, 0.1, 20],
    ),
    "two decays": _create_curve_family(
        lambda p, x: p[0] * jnp.exp(-p[1] * x) + p[2] * jnp.exp(-p[3] * x),
        np.geomspace(0.05, 20, 30),
        [1, 1, 1, 0.05],
        [10, 5, 10, 0.3],
    ),
    "sigmoid": _create_curve_family(
        lambda p, x: p[0] / (1 + jnp.exp(p[1] * (p[2] - x))),
        np.linspace(0, 30, 25),
        [1, 0.2, 8],
        [1000, 1.5, 22],
    ),
    "Hill": _create_curve_family(
        lambda p, x: p[0] * x ** p[2] / (p[1] ** p[2] + x ** p[2]),
        np.append(0, np.geomspace(0.1, 300, 15)),
        [10, 1, 0.7],
        [200, 50, 3],
    ),
    "sinusoid": _create_curve_family(
        lambda p, x: p[0] * jnp.sin(p[1] * x + p[2]) + p[3],
        np.linspace(0, 10, 40),
        [0.5, 0.5, 0.2, 0.5],
        [10, 2, 3, 10],
    ),
    "Lorentzian": _create_curve_family(
        lambda p, x: p[0] / (1 + ((x - p[1]) / p[2]) ** 2) + p[3],
        np.linspace(0, 20, 35),
        [1, 4, 0.7, 0.1],
        [50, 16, 3, 3],
    ),
    "Gompertz": _create_curve_family(
        lambda p, x: p[0] * jnp.exp(-p[1] * jnp.exp(-p[2] * x)),
        np.linspace(0, 24, 20),
        [1, 2, 0.1],
        [500, 20, 0.6],
    ),
    "ringing": _create_curve_family(
        lambda p, x: p[0] * jnp.exp(-p[1] * x) * jnp.cos(p[2] * x),
        np.linspace(0, 8, 40),
        [0.5, 0.1, 0.5],
        [50, 1, 3],
    ),
    # The model is nearly linear in x if p[1] * x is much less than 1.
    "saturation": _create_curve_family(
        lambda p, x: p[0] * (1 - jnp.exp(-p[1] * x)),
        np.linspace(1, 10, 12),
        [10, 0.002],
        [1000, 0.3],
    ),
}


def sample_negative_binomial_problems(rng, count):
    """Sample negative binomial fits. Without overdispersion, the size parameter diverges."""
    means, sizes = _sample_log_uniform_values(rng, 2, 10, (2, count, 1))
    spread = rng.negative_binomial(sizes, sizes / (sizes + means), (count, 60))
    y = np.where(rng.random((count, 1)) < 0.5, spread, rng.binomial(12, 0.4, (count, 60)))

    def compute_loss(w, y):
        mean, size = jnp.exp(w)
        log_coefficient = gammaln(y + size) - gammaln(size)
        return -jnp.sum(
            log_coefficient
            + size * jnp.log(size / (size + mean))
            + y * jnp.log(mean / (size + mean))
        )

    return Sample("loss", compute_loss, np.zeros((count, 2)), (1.0 * y,))


def sample_student_t_problems(rng, count):
    """Sample Student's t fits. Without heavy tails, the optimal degrees of freedom diverge."""
    y = rng.standard_t(_sample_log_uniform_values(rng, 2, 200, (count, 1)), (count, 50))
    y = y * _sample_log_uniform_values(rng, 0.1, 30, (count, 1)) + rng.normal(0, 10, (count, 1))

    def compute_loss(w, y):
        scale, df = jnp.exp(w[1:])
        constant = gammaln((df + 1) / 2) - gammaln(df / 2) - w[2] / 2 - w[1]
        return jnp.sum((df + 1) / 2 * jnp.log1p(((y - w[0]) / scale) ** 2 / df) - constant)

    return Sample("loss", compute_loss, np.zeros((count, 3)), (y,))


def sample_beta_binomial_problems(rng, count):
    """Sample beta-binomial fits. Without overdispersion, the optimal concentration diverges."""
    probabilities = rng.beta(
        *_sample_log_uniform_values(rng, 2, 300, (count, 1)) * [[[1]], [[2]]], (count, 40)
    )

    def compute_loss(w, y):
        a, b = jnp.exp(w)
        terms = gammaln(y + a) + gammaln(15 - y + b) - gammaln(15 + a + b)
        return -jnp.sum(terms + gammaln(a + b) - gammaln(a) - gammaln(b))

    def compute_stable_loss(w, y):
        """Return `compute_loss` without cancellation, for an accurate reference solution."""
        (a, b), k, y = jnp.exp(w), np.arange(15), y[:, None]
        logs = (k < y) * jnp.log(a + k) + (k < 15 - y) * jnp.log(b + k) - jnp.log(a + b + k)
        return -jnp.sum(logs)

    counts = 1.0 * rng.binomial(15, probabilities)
    return Sample(
        "loss", compute_stable_loss, np.zeros((count, 2)), (counts,), nj.Loss(compute_loss)
    )


def sample_zero_inflated_problems(rng, count):
    """Sample zero-inflated fits. Without excess zeros, the zero-inflation logit tends to -inf."""
    y = rng.poisson(_sample_log_uniform_values(rng, 0.7, 8, (count, 1)), (count, 50))
    y = y * (rng.random(y.shape) > rng.uniform(-0.3, 0.4, (count, 1)))

    def compute_loss(w, y):
        log_poisson = y * w[0] - jnp.exp(w[0])
        return jnp.sum(
            jnp.logaddexp(0, w[1])
            - jnp.where(y == 0, jnp.logaddexp(w[1], log_poisson), log_poisson)
        )

    return Sample("loss", compute_loss, np.zeros((count, 2)), (1.0 * y,))


def sample_weibull_problems(rng, count):
    y = rng.weibull(_sample_log_uniform_values(rng, 0.5, 8, (count, 1)), (count, 40))

    def compute_loss(w, y):
        return jnp.sum((y / w[0]) ** w[1] - jnp.log(w[1] / w[0]) - (w[1] - 1) * jnp.log(y / w[0]))

    return Sample(
        "loss",
        compute_loss,
        np.ones((count, 2)),
        (y * _sample_log_uniform_values(rng, 0.01, 1000, (count, 1)),),
    )


def _create_equation_family(fn, low, high):
    def sample_problems(rng, count):
        return Sample("root", fn, rng.uniform(low, high, count), (rng.uniform(-1, 1, (count, 3)),))

    return sample_problems


EQUATIONS = {
    "quartic": _create_equation_family(
        lambda x, c: x**4 + 3 * c[0] * x**2 + c[1] * x + c[2], -5, 5
    ),
    "Kepler": _create_equation_family(lambda x, c: x - abs(c[0]) * jnp.sin(x) - 3 * c[1], -3, 3),
    "square root": _create_equation_family(
        lambda x, c: jnp.sqrt(x - c[0]) + c[1] + jnp.sign(c[1]) / 50, 1, 1000
    ),
    "bump": _create_equation_family(
        lambda x, c: (x - c[0]) * jnp.exp(-(x**2)) + jnp.maximum(c[1], 0) / 4, -12, 12
    ),
    "pole": _create_equation_family(
        lambda x, c: 1 / (x - c[0]) + jnp.maximum(c[1], 0) * x + c[2], -3, 3
    ),
}


def sample_equilibrium_problems(rng, count):
    """Sample equilibrium equations of a weak base in water, with unscaled concentrations."""

    def compute_balance_residuals(w, k):
        h, o, n, m = w
        return jnp.array([h * o - 1e-14, m * o - k[0] * n, n + m - k[1], h + m - o])

    k = _sample_log_uniform_values(rng, [1e-9, 1e-3], [1e-3, 1], (count, 2))
    starts = np.column_stack([np.full((count, 2), 1e-7), k[:, 1], np.zeros(count)])
    return Sample("root", compute_balance_residuals, starts, (k,))


def sample_circle_intersection_problems(rng, count):
    """Sample equations for the intersection of two circles. Some pairs do not intersect."""

    def compute_circle_residuals(w, centers, radii):
        return jnp.sum((w[None] - centers) ** 2, axis=1) - radii**2

    args = rng.normal(0, 1, (count, 2, 2)), rng.uniform(0.3, 2, (count, 2))
    return Sample("root", compute_circle_residuals, rng.normal(0, 10, (count, 2)), args)


def sample_inverse_kinematics_problems(rng, count):
    """Sample the inverse kinematics of a two-link arm, whose target may be unreachable."""

    def compute_position_error(w, target):
        angles = jnp.cumsum(w)
        return jnp.array([jnp.cos(angles), jnp.sin(angles)]) @ jnp.array([1, 0.6]) - target

    return Sample(
        "root",
        compute_position_error,
        rng.uniform(-3, 3, (count, 2)),
        (rng.normal(0, 1, (count, 2)),),
    )


FAMILIES = CURVES | EQUATIONS
FAMILIES |= {
    "logistic": sample_logistic_problems,
    "own logistic": sample_custom_logistic_problems,
    "poisson": sample_poisson_problems,
    "negative binomial": sample_negative_binomial_problems,
    "student": sample_student_t_problems,
    "beta binomial": sample_beta_binomial_problems,
    "weibull": sample_weibull_problems,
    "zero inflated": sample_zero_inflated_problems,
    "equilibrium": sample_equilibrium_problems,
    "circles": sample_circle_intersection_problems,
    "arm": sample_inverse_kinematics_problems,
}
