"""Elementwise primitives: their accuracy against mpmath, and their special values against XLA."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.special
from jax import lax
from jax.scipy import special, stats

from tests.codegen.support import assert_matches_xla, assert_native_matches, run_native_kernel

MAX_ULP = 4
SIGNED, POSITIVE = (-1, 1), (1,)
# Each entry is a JAX function, its mpmath reference, the signs of its test inputs, and their
# minimum and maximum magnitudes. A magnitude of None means the limit of the dtype.
FUNCTIONS = {
    "exp": (lax.exp, mpmath.exp, SIGNED, 1e-9, 710),
    "exp2": (lax.exp2, lambda x: 2**x, SIGNED, 1e-9, 1025),
    "expm1": (lax.expm1, mpmath.expm1, SIGNED, 1e-20, 710),
    "log": (lax.log, mpmath.log, POSITIVE, None, None),
    "log near 1": (lax.log, mpmath.log, POSITIVE, 0.5, 2),
    "log2": (jnp.log2, lambda x: mpmath.log(x, 2), POSITIVE, None, None),
    "log1p": (lax.log1p, mpmath.log1p, POSITIVE, None, None),
    "log1p near 0": (lax.log1p, mpmath.log1p, SIGNED, 1e-3, 0.999),
    "logistic": (lax.logistic, mpmath.sigmoid, SIGNED, 1e-9, 80),
    "rsqrt": (lax.rsqrt, lambda x: x**-0.5, POSITIVE, None, None),
    "pow": (lambda x: x**x, lambda x: x**x, POSITIVE, 1e-6, 150),
    **{
        name: (getattr(lax, name), getattr(mpmath, name), SIGNED, 1e-6, 1e9)
        for name in ("sin", "cos", "tan", "atan", "asinh")
    },
    **{
        name: (getattr(lax, name), getattr(mpmath, name), SIGNED, 1e-6, 712)
        for name in ("sinh", "cosh", "tanh")
    },
    **{
        name: (getattr(lax, name), getattr(mpmath, name), SIGNED, 1e-6, 1)
        for name in ("asin", "acos", "atanh")
    },
    "acosh": (lax.acosh, mpmath.acosh, POSITIVE, 1.001, None),
    "cbrt": (lax.cbrt, mpmath.cbrt, POSITIVE, None, None),
    **{  # sinpi and cospi are new in jax 0.12.
        name: (getattr(lax, name), getattr(mpmath, name), SIGNED, 1e-6, 1e6)
        for name in ("sinpi", "cospi")
        if hasattr(lax, name)
    },
    "erf": (lax.erf, mpmath.erf, SIGNED, 1e-6, 7),
    "erfc": (lax.erfc, mpmath.erfc, SIGNED, 1e-3, 27),
    "lgamma": (lax.lgamma, mpmath.loggamma, POSITIVE, 1e-6, 1e9),
    "digamma": (lax.digamma, mpmath.digamma, POSITIVE, 1e-6, 1e9),
    "digamma at its root": (lax.digamma, mpmath.digamma, POSITIVE, 1.46, 1.463),
    "trigamma": (partial(special.polygamma, 1), partial(mpmath.psi, 1), POSITIVE, 1e-6, 1e9),
    "tetragamma": (partial(special.polygamma, 2), partial(mpmath.psi, 2), POSITIVE, 1e-3, 1e6),
}
SPECIAL_VALUES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, -2.5, 3, 1e4, -1e4]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_error_is_within_max_ulp(name, dtype, rng):
    function, reference, signs, low, high = FUNCTIONS[name]
    info = np.finfo(dtype)
    logs = rng.uniform(np.log(low or float(info.tiny)), np.log(high or float(info.max)), 600)
    x = (np.exp(logs) * rng.choice(signs, len(logs))).astype(dtype)
    [(actual,)] = run_native_kernel(function, [x], ["batch unrolled"])
    with mpmath.workdps(40), np.errstate(over="ignore"):
        exact = [reference(mpmath.mpf(float(value))) for value in x]
        rounded = np.array([float(value) for value in exact]).astype(dtype)
        errors = np.array([float(abs(e - float(a))) for a, e in zip(actual, exact, strict=True)])
    is_normal = (abs(rounded) >= info.tiny) & np.isfinite(rounded)
    assert np.max(errors[is_normal] / np.spacing(abs(rounded[is_normal]))) <= MAX_ULP
    np.testing.assert_array_equal(actual[np.isinf(rounded)], rounded[np.isinf(rounded)])
    assert np.all(abs(actual[abs(rounded) < info.tiny]) <= info.tiny)


def test_polygamma_reflects_negative_arguments(rng):
    x = -rng.uniform(0, 30, 100)
    (outputs,) = run_native_kernel(
        lambda x: [special.polygamma(n, x) for n in range(4)], [x], ["rows"]
    )
    for order, actual in enumerate(outputs):
        expected = [float(mpmath.psi(order, value)) for value in x]
        np.testing.assert_allclose(actual, expected, rtol=1e-13, atol=1e-12)


def test_unary_primitives_propagate_special_values(dtype):
    names = "exp exp2 expm1 log log1p logistic sqrt rsqrt cbrt sin cos tan asin acos atan sinh cosh"
    names += " tanh asinh acosh atanh erf erfc lgamma neg abs sign floor ceil round square"
    functions = [getattr(lax, name) for name in f"{names} is_finite".split()]
    functions += [jnp.round, jnp.log2, jnp.log10, special.ndtr, special.log_ndtr, special.logit]
    functions += [partial(lax.integer_pow, y=y) for y in (0, 3, -2)]
    functions += [lambda x, y=y: x**y for y in (0.0, 0.5, 2.0, -1.0, 2.5)]
    functions += [
        lambda x: 0 * x,
        lambda x: x - x,
        lambda x: 0 / x,
        lambda x: x * np.zeros(2, dtype),
    ]
    functions += [
        partial(lax.convert_element_type, new_dtype=t) for t in (bool, "i1", "u2", "i4", "f4")
    ]
    x = np.array(SPECIAL_VALUES, dtype)
    assert_matches_xla(lambda x: [function(x) for function in functions], x)
    # SciPy is the reference for digamma, since jax 0.11 ignores the sign of a zero argument.
    assert_native_matches(lax.digamma, [x], [scipy.special.digamma(x)])


def test_binary_primitives_propagate_special_values(dtype):
    names = "add sub mul div rem pow atan2 max min eq ne lt le gt ge nextafter"
    functions = [getattr(lax, name) for name in names.split()]
    functions += [jnp.logaddexp, jnp.hypot, jnp.fmin, jnp.mod, jnp.copysign, special.xlogy]
    functions += [
        lambda x, y: lax.clamp(x, y, x + 1),
        lambda x, y: (jnp.maximum(x, 1), jnp.minimum(np.nan, y)),
    ]
    x, y = np.array(list(itertools.product(SPECIAL_VALUES, repeat=2)), dtype).T
    assert_matches_xla(lambda x, y: [function(x, y) for function in functions], x, y)


@pytest.mark.parametrize("integer_type", [np.int8, np.uint8, np.int32, np.uint32, np.int64])
def test_integer_primitives_overflow_as_in_xla(integer_type):
    names = "add sub mul div rem max min lt ge bitwise_and bitwise_or bitwise_xor shift_left"
    names += " shift_right_logical shift_right_arithmetic"
    functions = [getattr(lax, name) for name in names.split()]
    functions += [lambda x, y: (-x, ~x, abs(x), jnp.sign(x), x**3, x // y, x % y, x > 0, x * 1.0)]
    functions += [lambda x, y: [x.astype(t) for t in (bool, "i1", "u2", "i8", "u8")]]
    info = np.iinfo(integer_type)
    values = np.array([info.min, info.max, 0, 1, -1, 2, 7, -7, 31, 32, 64]).astype(integer_type)
    x, y = np.array(list(itertools.product(values, repeat=2))).T
    assert_matches_xla(lambda x, y: [function(x, y) for function in functions], x, y)


def test_boolean_primitives_match_xla():
    def apply_boolean_ops(a, b):
        return (
            a & b,
            a | b,
            a ^ b,
            ~a,
            a == b,
            a < b,
            jnp.maximum(a, b),
            a & True,
            b | False,
            a * 2.0,
        )

    assert_matches_xla(
        apply_boolean_ops, *np.array(list(itertools.product([False, True], repeat=2))).T
    )


def test_function_derivatives_match_xla(dtype, rng):
    names = (
        "exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh atanh erf erfc lgamma"
    )
    functions = [getattr(lax, name) for name in names.split()]
    functions += [special.ndtr, special.log_ndtr, jax.nn.softplus, lambda x: x**x]
    x = rng.uniform(0.05, 0.95, 50).astype(dtype)
    assert_matches_xla(lambda x: [(jax.grad(f)(x), jax.hessian(f)(x)) for f in functions], x)
    # JAX computes ndtri as a rational function, whose second derivative loses precision to
    # cancellation on both backends.
    assert_matches_xla(jax.grad(special.ndtri), x)
    assert_matches_xla(jax.hessian(special.ndtri), x, epsilons=256)


def test_derivatives_of_beta_and_t_densities_match_mpmath(dtype, rng):
    """The reference is mpmath, since XLA needs over 10 s to compile each second derivative."""

    def compute_t_log_density(df):
        log_kernel = -(df + 1) / 2 * mpmath.log1p(0.3**2 / df)
        return log_kernel - mpmath.log(mpmath.sqrt(df) * mpmath.beta(0.5, df / 2))

    functions = [partial(special.betaln, 2.5), partial(stats.t.logpdf, 0.3)]
    references = [lambda b: mpmath.log(mpmath.beta(2.5, b)), compute_t_log_density]
    x = rng.uniform(0.05, 0.95, 50).astype(dtype)
    expected = [
        np.array([mpmath.diff(reference, float(value), order) for value in x], dtype)
        for reference in references
        for order in (1, 2)
    ]
    assert_native_matches(
        lambda x: [(jax.grad(f)(x), jax.hessian(f)(x)) for f in functions], [x], expected
    )
