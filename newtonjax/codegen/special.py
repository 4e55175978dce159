"""The digamma and polygamma functions, evaluated in float64. The C math library lacks them."""

import math

import numpy as np
from numpy.polynomial import Polynomial

from newtonjax.codegen.elementary import (
    compute_integer_power,
    compute_log1p,
    evaluate_polynomial,
    select_with_lazy_branch,
)
from newtonjax.codegen.graph import (
    FLOAT64,
    Node,
    UnsupportedError,
    apply_op,
    cast_node,
    ensure_node,
    select_node,
)

# The recurrence relation shifts the argument x to x + _SHIFT, where the asymptotic series is
# accurate in float64.
_SHIFT = 12
# The Bernoulli numbers B₂, B₄, ..., B₁₆.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
# The positive root of the digamma function, as a float64 value and its rounding error.
_DIGAMMA_ROOT = (1.4616321449683622, 9.549995429965697e-17)
# The highest supported polygamma order. The asymptotic series has too few terms for a higher order.
_MAX_ORDER = 6


def compute_polygamma(order: Node, x: Node) -> Node:
    """Return the polygamma function of `order` at `x`. Order 0 is the digamma function."""
    if order.value not in range(_MAX_ORDER + 1):
        raise UnsupportedError(f"polygamma needs a constant order of at most {_MAX_ORDER}")
    n, wide = int(order.value), cast_node(x, FLOAT64)
    mirrored = select_node(wide > 0, wide, 1 - wide)
    value = _compute_positive_polygamma(n, mirrored) if n else _compute_positive_digamma(mirrored)
    result = select_with_lazy_branch(wide <= 0, lambda: _reflect_polygamma(n, wide, value), value)
    return cast_node(result, x.dtype)


def _compute_positive_digamma(x: Node) -> Node:
    """Return the digamma function ψ at `x > 0`, computed as `ψ(x) - ψ(root)`.

    `root` is the positive root of ψ. Each term has the factor `x - root`, which avoids cancellation
    near `root`.
    """
    root, root_remainder = _DIGAMMA_ROOT
    distance, inverse, shifted_root = x - root - root_remainder, 1 / (x + _SHIFT), root + _SHIFT
    total = sum(1 / (root + k) / (x + k) for k in reversed(range(_SHIFT)))
    # The divided difference of the asymptotic series between `1 / (x + _SHIFT)` and
    # `1 / shifted_root`, by Horner's rule.
    coefficients = [1 / 2, *(c for k, b in enumerate(_BERNOULLI, 1) for c in (b / (2 * k), 0))]
    partial_sums = [
        Polynomial(coefficients[k:])(1 / shifted_root) for k in range(len(coefficients))
    ]
    total += evaluate_polynomial(inverse, partial_sums) * inverse * (1 / shifted_root)
    return select_node(x < np.inf, distance * total + compute_log1p(distance / shifted_root), x)


def _compute_positive_polygamma(n: int, x: Node) -> Node:
    """Return the polygamma function of order `n` at `x > 0`.

    The absolute value is `n! * ζ(n + 1, x)`, where ζ is the Hurwitz zeta function, and is summed by
    the Euler-Maclaurin formula (DLMF 5.15.5, 5.15.9).
    """
    inverse = 1 / (x + _SHIFT)
    series = [b * math.perm(2 * k + n - 1, n - 1) for k, b in enumerate(_BERNOULLI, 1)]
    tail = math.factorial(n) / 2 + inverse * evaluate_polynomial(inverse * inverse, series)
    total = (math.factorial(n - 1) + inverse * tail) * compute_integer_power(inverse, n)
    powers = (compute_integer_power(x + k, n + 1) for k in reversed(range(_SHIFT)))
    total += sum(math.factorial(n) / power for power in powers)
    return total if n % 2 else -total


def _reflect_polygamma(n: int, x: Node, mirrored_value: Node) -> Node:
    """Return the polygamma function of order `n` at `x <= 0`, by reflection (DLMF 5.15.6).

    `mirrored_value` is the value of that function at `1 - x`.
    """
    derivative = Polynomial([0, math.pi])  # Derivative of π cot(πx), as a polynomial in cot(πx).
    for _ in range(n):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    fraction = x - apply_op("round", x)
    pole = evaluate_polynomial(1 / apply_op("tan", math.pi * fraction), derivative.coef.tolist())
    at_pole = ensure_node(np.inf, x.dtype) if n % 2 else select_node(x < 0, np.nan, -1 / x)
    return select_node(apply_op("eq", fraction, 0), at_pole, (-1) ** n * mirrored_value - pole)
