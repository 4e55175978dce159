"""Elementary functions as branch-free scalar graphs, accurate to a few ULP.

As in XLA, subnormal inputs and results are flushed to zero.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from newtonjax.codegen.arrays import fill_array
from newtonjax.codegen.graph import (
    FLOAT64,
    INT32,
    Node,
    Operand,
    apply_op,
    cast_bits,
    cast_node,
    ensure_node,
    select_node,
)
from newtonjax.codegen.regions import build_switch

_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291048747")
# The number of terms in each Taylor series, keyed by the dtype's size in bytes. With these term
# counts, the truncation error is below half an ULP.
_EXP_TERMS, _LOG_TERMS, _SINE_TERMS = {4: 7, 8: 13}, {4: 4, 8: 10}, {4: 5, 8: 8}
# The maximum magnitude of an angle for inline argument reduction, which represents π/2 as a sum of
# three floats. A larger angle needs a more precise π/2, so it is passed to the C math library.
_MAX_REDUCED_ANGLE = 1e5
# The largest integer exponent that is expanded into multiplications, with an error within 2 ULP.
_MAX_EXPANDED_EXPONENT = 4
_SATURATION = 40  # The |x| above which exp(-|x|) is negligible compared with 1, even in float64.


def evaluate_polynomial(x: Node, coefficients: Sequence[Operand]) -> Node:
    """Evaluate a polynomial by Horner's rule. `coefficients[0]` is the constant term."""
    total = ensure_node(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = apply_op("fma", total, x, coefficient)
    return total


def _evaluate_even_odd_polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """Evaluate a polynomial in `x` as separate even and odd parts, which halves the latency."""
    even, odd = (evaluate_polynomial(x * x, coefficients[start::2]) for start in (0, 1))
    return apply_op("fma", odd, x, even)


def compute_integer_power(x: Node, exponent: int) -> Node:
    if exponent < 0:
        return 1 / compute_integer_power(x, -exponent)
    if exponent <= 1:
        return x if exponent else ensure_node(1, x.dtype)
    root = compute_integer_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def select_with_lazy_branch(
    condition: Node, compute_rare: Callable[[], Node], common: Node
) -> Node:
    """Return `compute_rare()` in the SIMD lanes where `condition` is true, and `common` elsewhere.

    The code of `compute_rare` runs only if `condition` is true in at least one lane.
    """
    branches = [lambda: [fill_array((), common)], lambda: [fill_array((), compute_rare())]]
    return build_switch(cast_node(condition, INT32), branches)[0][()]


def _get_float_bits(x: Node) -> Node:
    return cast_bits(x, np.dtype(f"i{x.dtype.itemsize}"))


def _get_rounding_shift(dtype: np.dtype) -> Node:
    """Return the constant `shift` that rounds a float of `dtype` to an integer when added to it.

    For a float `x`, the low mantissa bits of `x + shift` contain `round(x)`.
    """
    return ensure_node(1.5 * 2.0 ** np.finfo(dtype).nmant, dtype)


def _reduce_argument_range(x: Node, period: Fraction, part_count: int) -> tuple[Node, Node]:
    """Reduce `x` modulo `period`, and return `(quotient_bits, x - k * period)`.

    `k` is `round(x / period)`, and the integer `quotient_bits` contains `k` in its low bits.
    `period` is represented as a sum of `part_count` floats (Cody and Waite, 1980).
    """
    shift = _get_rounding_shift(x.dtype)
    shifted = apply_op("fma", x, float(1 / period), shift)
    for _ in range(part_count):
        part = x.dtype.type(period)
        x, period = apply_op("fma", shifted - shift, -part, x), period - Fraction(float(part))
    return _get_float_bits(shifted), x


def _decompose_exp(x: Node) -> tuple[Node, Node]:
    """Decompose `exp(x)` as `2**k * (1 + q)`, with an integer `k` and a small float `q`.

    Return `k`, shifted left into the exponent field of a float, and `q`.
    """
    k, r = _reduce_argument_range(x, _LN2, 2)
    series = [1 / math.factorial(n) for n in range(1, _EXP_TERMS[x.dtype.itemsize] + 1)]
    return apply_op("shl", k, np.finfo(x.dtype).nmant), r * _evaluate_even_odd_polynomial(r, series)


def _round_fraction_down(value: Fraction, dtype: np.dtype) -> np.floating:
    nearest = dtype.type(value)
    is_below = Fraction(float(nearest)) < value
    return nearest if is_below else np.nextafter(nearest, -np.inf, dtype=dtype)


def compute_exp(x: Node, binary_exponent: int = 0) -> Node:
    """Return `exp(x) * 2**binary_exponent`."""
    info, (k, q) = np.finfo(x.dtype), _decompose_exp(x)
    result = cast_bits(_get_float_bits(q + 1) + k + (binary_exponent << info.nmant), x.dtype)
    lowest = _round_fraction_down((info.minexp - binary_exponent) * _LN2, x.dtype)
    highest = _round_fraction_down((info.maxexp - binary_exponent) * _LN2, x.dtype)
    return select_node(x <= lowest, 0, select_node(x <= highest, result, x + np.inf))


def compute_expm1(x: Node) -> Node:
    k, q = _decompose_exp(x)
    scale = cast_bits(k + _get_float_bits(ensure_node(1, x.dtype)), x.dtype)
    moderate = apply_op("fma", scale, q, scale - 1)
    return select_node(abs(x) < _SATURATION, moderate, compute_exp(x) - 1)


def compute_exp2(x: Node) -> Node:
    """Return `2**x` as `exp(x * ln(2))`, corrected for the rounding error of `x * ln(2)`."""
    high = x.dtype.type(_LN2)
    product = apply_op("fma", x, high, 0)
    remainder = apply_op("fma", x, high, -product)
    error = apply_op("fma", x, float(_LN2 - Fraction(float(high))), remainder)
    result = compute_exp(product)
    return select_node(result < np.inf, result * (1 + select_node(result > 0, error, 0)), result)


def compute_log(x: Node, excess: Node | None = None) -> Node:
    """Return `log(x)`. The optional `excess` is `x - 1` without rounding error."""
    info, shift = np.finfo(x.dtype), _get_rounding_shift(x.dtype)
    # Decompose x as 2**k * (1 + f), with an integer k and 1 + f between 1/√2 and √2. `biased` is k
    # plus the exponent bias. That sum is nonnegative, so a logical right shift extracts it.
    one, lowest = (_get_float_bits(ensure_node(value, x.dtype)) for value in (1, 0.5**0.5))
    biased = apply_op("lshr", _get_float_bits(x) + (one - lowest), info.nmant)
    f = cast_bits(_get_float_bits(x) - apply_op("shl", biased, info.nmant) + one, x.dtype) - 1
    k = cast_bits(biased + _get_float_bits(shift), x.dtype) - (shift + (info.maxexp - 1))
    if excess is not None:
        f = select_node(apply_op("eq", k, 0), excess, f)
    # With s = f / (f + 2), log(1 + f) = 2 atanh(s) = f - s * (f - 2 s² / 3 - 2 s⁴ / 5 - ...).
    s = f / (f + 2)
    series = [-2 / (2 * n + 3) for n in range(_LOG_TERMS[x.dtype.itemsize])]
    result = f - s * apply_op("fma", s * s, _evaluate_even_odd_polynomial(s * s, series), f)
    result = select_node(x < np.inf, apply_op("fma", k, float(_LN2), result), x)
    # A subnormal `x` is treated as 0 explicitly, since a GPU does not flush subnormals to zero.
    nonpositive = select_node(x > -info.tiny, -np.inf, ensure_node(np.nan, x.dtype))
    return select_node(x >= info.tiny, result, nonpositive)


def compute_log1p(x: Node) -> Node:
    return compute_log(x + 1, x)


def compute_pow(x: Node, y: Node) -> Node:
    if y.value is not None and abs(y.value) <= _MAX_EXPANDED_EXPONENT and y.value % 1 == 0:
        return compute_integer_power(x, int(y.value))
    y = cast_node(y, x.dtype)
    if x.dtype == FLOAT64:
        return apply_op("pow", x, y)
    power = compute_exp(cast_node(y, FLOAT64) * compute_log(cast_node(x, FLOAT64)))
    is_regular = (x > 0) & (x < np.inf) & (abs(y) < np.inf)
    return select_with_lazy_branch(
        ~is_regular, lambda: apply_op("pow", x, y), cast_node(power, x.dtype)
    )


def compute_tanh(x: Node) -> Node:
    excess = compute_expm1(apply_op("min", 2 * abs(x), _SATURATION - 1))
    return apply_op("copysign", excess / (excess + 2), x)


def compute_cosh(x: Node) -> Node:
    half = compute_exp(abs(x), -1)
    return half + 0.25 / half


def compute_sinh(x: Node) -> Node:
    excess = compute_expm1(abs(x))
    moderate = 0.5 * (excess + excess / (excess + 1))
    magnitude = select_node(abs(x) < _SATURATION, moderate, compute_exp(abs(x), -1))
    return apply_op("copysign", magnitude, x)


def compute_trig_function(name: str, x: Node) -> Node:
    """Return the sine, cosine or tangent of `x`, for `name` "sin", "cos" or "tan"."""
    result = _evaluate_reduced_trig_function(name, *_reduce_argument_range(x, _HALF_PI, 3))
    return select_with_lazy_branch(abs(x) > _MAX_REDUCED_ANGLE, lambda: apply_op(name, x), result)


def compute_sinpi_or_cospi(name: str, x: Node) -> Node:
    """Return `sin(π * x)` or `cos(π * x)` for `name` "sin" or "cos", with exact range reduction."""
    quadrant, r = _reduce_argument_range(x - 2 * apply_op("roundeven", x * 0.5), Fraction(1, 2), 1)
    return _evaluate_reduced_trig_function(name, quadrant, r * math.pi)


def _evaluate_reduced_trig_function(name: str, quadrant: Node, r: Node) -> Node:
    """Evaluate the trigonometric function `name` at the angle `quadrant * π / 2 + r`."""
    orders = range(1, _SINE_TERMS[r.dtype.itemsize] + 1)
    sine_series = [(-1) ** n / math.factorial(2 * n + 1) for n in orders]
    cosine_series = [(-1) ** n / math.factorial(2 * n) for n in (0, *orders)]
    sine = apply_op("fma", r * r * r, evaluate_polynomial(r * r, sine_series), r)
    cosine = evaluate_polynomial(r * r, cosine_series)
    is_odd = apply_op("ne", quadrant & 1, 0)
    if name == "tan":
        return select_node(is_odd, -cosine, sine) / select_node(is_odd, sine, cosine)
    result = select_node(is_odd, *((cosine, sine) if name == "sin" else (sine, cosine)))
    sign = apply_op("shl", (quadrant + int(name == "cos")) & 2, 8 * r.dtype.itemsize - 2)
    return cast_bits(apply_op("xor", _get_float_bits(result), sign), r.dtype)
