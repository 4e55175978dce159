"""Tests of array primitives, control flow and their random compositions, compared with XLA."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from newtonjax.codegen.graph import UnsupportedError
from newtonjax.solver.linalg import create_identity
from tests.codegen.support import (
    BATCH_SIZE,
    LAYOUTS,
    assert_matches_xla,
    assert_native_matches,
    run_native_kernel,
)


def add_special_values(array, rng):
    is_replaced = rng.random(array.shape) < 0.1
    is_replaced[::2] = False
    return np.where(is_replaced, rng.choice([np.nan, np.inf, -np.inf, 0], array.shape), array)


def test_shape_primitives_match_xla(dtype, rng):
    def rearrange_elements(x, image):
        return (
            x.T,
            x[::-1, 1:],
            x[2:17:3, ::2],
            x.reshape(3, -1),
            x.T.ravel(),
            lax.reshape(x, (57,), (1, 0)),
            image.ravel() + 1,
            image.transpose(2, 0, 1).reshape(4, -1),
            jnp.concatenate([x, x[:0], 2 * x[:2]]),
            jnp.stack([x[:, 0], x[:, 2]], axis=1),
            jnp.split(x, [4, 4, 9]),
            jnp.unstack(image, axis=1),
            jnp.tile(x[0], (2, 5)),
            jnp.roll(x, 4, axis=0),
            lax.pad(x, x[0, 0], [(2, -3, 1), (-1, 1, 2)]),
            jnp.triu(x) + jnp.arange(19)[:, None] + np.arange(3.0, dtype=dtype),
            jnp.broadcast_to(x[:, :1], (2, 19, 4)),
            jnp.diag(x[:, 0]),
            jnp.pad(jnp.cumsum(x[0]), (1, 0))[1:3],
        )

    x, image = (
        rng.standard_normal((BATCH_SIZE, 19, 3)),
        rng.integers(0, 9, (BATCH_SIZE, 2, 5, 4), np.int16),
    )
    assert_matches_xla(rearrange_elements, add_special_values(x, rng), image)


@pytest.mark.parametrize("length", [3, 21])
def test_out_of_range_indices_behave_as_in_jax(length, dtype, rng):
    def gather_and_scatter_elements(x, index, indices):
        rows, values = x.at[indices], jnp.arange(18, dtype=dtype).reshape(9, 2)
        return (
            x[index],
            x[indices, 1],
            x[np.array([2, 0, 99])],
            rows.get(mode="fill", fill_value=7),
            jnp.take_along_axis(x, jnp.stack([indices, indices[::-1]], 1), axis=0),
            lax.dynamic_slice(x, (index, index), (2, 1)),
            lax.dynamic_update_slice(x, values[:2], (index, 0 * index)),
            x.at[index].set(5),
            x.at[index, 1].multiply(3),
            rows.add(values),
            rows.add(values, mode="clip"),
            rows.subtract(1),
            rows.min(values - 9),
            rows.max(values - 9),
            jax.vmap(lambda column, i: column.at[i].add(1), (1, 0))(x, indices[:2]),
            jax.grad(lambda x: jnp.sum(x[indices] ** 2))(x),
            jnp.interp(x[:, 0], jnp.linspace(-1, 1, length), x[:, 1]),
        )

    x, indices = (
        rng.standard_normal((BATCH_SIZE, length, 2)),
        rng.integers(-2 * length, 2 * length, (BATCH_SIZE, 9)),
    )
    indices[:2, 0] = 2**31 - 1, -(2**31)
    assert_matches_xla(gather_and_scatter_elements, x, indices[:, 0], indices)


@pytest.mark.parametrize("shape", [(3, 2), (37, 5), (1100, 2)])
def test_reductions_match_xla(shape, dtype, rng):
    def reduce_axes(x):
        reducers = jnp.sum, jnp.argmax, jnp.argmin, jnp.nanmean
        reducers += (
            lambda x, axis: (jnp.any(x > 1, axis), jnp.all(x > -1, axis), jnp.sum(x > 0, axis)),
        )
        cumulative = [
            (f(x, axis=0), f(x, axis=1, reverse=True)) for f in (lax.cumsum, lax.cummax, lax.cummin)
        ]
        products = jnp.prod(x[:9], axis=0), jnp.cumprod(x[:9], axis=0)
        return [f(x, axis=axis) for f in reducers for axis in (0, 1, None)], cumulative, products

    x = add_special_values(rng.standard_normal((BATCH_SIZE, *shape)), rng)
    assert_matches_xla(reduce_axes, x, floor=shape[0] ** 0.5)

    # NumPy is the reference here, since XLA in jax 0.11 does not propagate NaN through a long max
    # or min reduction.
    def find_extrema(x):
        return [f(axis=axis) for f in (x.max, x.min) for axis in (-2, -1, (-2, -1))]

    assert_native_matches(find_extrema, [x], find_extrema(x.astype(dtype)), epsilons=0)


def test_long_float32_sum_has_small_rounding_error():
    x = np.full((1, 100_000), np.log(2), np.float32)
    for (total,) in run_native_kernel(jnp.sum, [x], LAYOUTS):
        assert total == pytest.approx(1e5 * np.log(2), rel=4e-6)


def test_sort_is_stable_and_orders_nan_last(dtype, rng):
    x = add_special_values(rng.integers(-3, 3, (BATCH_SIZE, 14, 2)) * 1.0, rng)
    assert_matches_xla(lambda x: (jnp.sort(x, axis=0), jnp.argsort(x[:, 0]), jnp.argsort(x > 0)), x)


@pytest.mark.parametrize("in_axes", [(0, 0), (None, 0)])
@pytest.mark.parametrize("shape", [(2, 2), (29, 3), (21, 14)])
def test_matrix_products_match_xla(shape, in_axes, dtype, rng):
    def compute_matrix_products(x, w):
        weighted, cube = x * (x @ w)[:, None], jnp.stack([x, -x * w])
        return (
            x.T @ x,
            weighted.T @ x,
            (x + 1).T @ weighted,
            x @ x.T,
            jnp.outer(w, w),
            jnp.einsum("bij,bik->bjk", cube, cube),
            jnp.tensordot(cube, x, 2),
            (x > 0).astype(np.int32).T @ jnp.arange(len(x), dtype=np.int32),
        )

    x, w = rng.standard_normal((BATCH_SIZE, *shape)), rng.standard_normal((BATCH_SIZE, shape[1]))
    x = x[0] if in_axes[0] is None else add_special_values(x, rng)
    assert_matches_xla(compute_matrix_products, x, w, in_axes=in_axes, floor=shape[0])


def test_empty_arrays_match_xla(rng):
    def apply_ops_to_empty_array(x, empty):
        stacked = lax.scan(lambda total, row: (total + row, row), x, empty[:, None] * x)
        return (
            empty + 1,
            jnp.sum(empty),
            empty @ empty,
            jnp.append(x, empty),
            jnp.pad(empty, 1),
            stacked,
            jnp.cumsum(empty),
        )

    assert_matches_xla(
        apply_ops_to_empty_array, rng.standard_normal((BATCH_SIZE, 5)), np.zeros((BATCH_SIZE, 0))
    )


def test_divergent_control_flow_matches_xla(dtype, rng):
    def run_control_flow(x, count):
        def take_step(state):
            k, a, b = state
            inner = lax.while_loop(lambda y: y < k, lambda y: y + 2, 0 * k)
            a = lax.cond(k % 2 == 0, lambda: a.at[k].add(inner), lambda: jnp.roll(a, 1))
            return k + 1, b, a

        return (
            lax.while_loop(lambda state: state[0] < count, take_step, (0 * count, x, -x)),
            lax.fori_loop(0, count, lambda k, y: y.at[k + 1].set(y[k] + 1), x),
            lax.switch(count - 2, [lambda: x, lambda: x * x, lambda: x[::-1]]),
            lax.scan(lambda s, y: (s * 0.5 + y * x[:2], (s, y > 0)), x[:2], x, reverse=True),
            lax.map(lambda y: lax.cond(y > 0, jnp.log, jnp.exp, y), x),
        )

    x, counts = rng.standard_normal((BATCH_SIZE, 9)), rng.integers(0, 12, BATCH_SIZE)
    assert_matches_xla(run_control_flow, x, counts)

    def decrement_even_count(x, count):
        # The loop never terminates for an odd `count`, so the kernel must mask those SIMD lanes.
        def decrement_to_zero():
            return x + lax.while_loop(lambda k: k != 0, lambda k: k - 2, count)

        return lax.cond(count % 2 == 0, decrement_to_zero, lambda: x)

    for (actual,) in run_native_kernel(decrement_even_count, [x, counts], LAYOUTS):
        np.testing.assert_array_equal(actual, x.astype(dtype))


@pytest.mark.parametrize("size", [1, 4, 13])
def test_factorizations_match_xla(size, dtype, rng):
    def compute_factorizations(a, tall):
        gram = tall.T @ tall
        values, vectors = jnp.linalg.eigh(a + a.T)
        triangles = [
            lax.linalg.triangular_solve(
                gram, a, left_side=left, lower=lower, transpose_a=left == lower, unit_diagonal=unit
            )
            for left, lower, unit in [
                (True, True, False),
                (True, False, False),
                (False, True, False),
            ]
        ]
        return (
            jnp.linalg.cholesky(jnp.stack([gram, -gram])),
            triangles,
            lax.linalg.lu(a),
            jnp.linalg.solve(gram, a[0]),
            jnp.linalg.slogdet(gram),
            jnp.linalg.qr(tall * 1e25, mode="r") / 1e25,
            values,
            vectors * values @ vectors.T,
        )

    a, tall = (rng.standard_normal((BATCH_SIZE, rows, size)) for rows in (size, 3 * size + 9))
    assert_matches_xla(compute_factorizations, a, tall, epsilons=256)


def sample_random_function(rng):
    """Return a random smooth function of `(w, x)`, for `w` of shape (d,) and `x` of (n, d)."""
    unary = [
        jnp.sin,
        jnp.tanh,
        jax.nn.softplus,
        jax.nn.sigmoid,
        jnp.cumsum,
        jnp.flip,
        jax.nn.softmax,
    ]
    unary += [lambda v: jnp.log1p(v * v), lambda v: jnp.exp(-v * v), lambda v: v - v.mean()]
    unary += [
        lambda v: jnp.where(v > 0, v, jnp.expm1(-abs(v))),
        lambda v: jnp.append(jnp.diff(v), v[0]),
    ]
    unary += [lambda v: lax.scan(lambda s, y: (jnp.tanh(s / 2 + y), s), v[-1], v)[1]]
    unary += [lambda v: lax.cond(v[0] > 0, jnp.cos, jnp.arctan, v), jax.checkpoint(jnp.arcsinh)]
    binary = [jnp.add, jnp.multiply, jnp.logaddexp, lambda a, b: a / (2 + jnp.cos(b))]
    steps = [(rng.choice(unary), rng.choice(binary), rng.integers(0, 3 + k, 2)) for k in range(4)]

    def evaluate_random_function(w, x):
        values = [x @ w, x[:, 1:] @ w[1:] + w[0], x[:, 0] * w[-1]]
        for transform, combine, (first, second) in steps:
            values.append(combine(transform(values[first]), values[second]))
        return jnp.mean(sum(values[3:]))

    return evaluate_random_function


@pytest.mark.parametrize("seed", range(6))
def test_derivatives_of_random_compositions_match_xla(seed, dtype):
    rng = np.random.default_rng([seed, dtype().itemsize])
    function, (row_count, size) = sample_random_function(rng), rng.integers([2, 2], [30, 6])

    def compute_derivatives(w, x):
        def compute_jvp(tangent):
            return jax.jvp(partial(jax.value_and_grad(function), x=x), (w,), (tangent,))

        return jax.vmap(compute_jvp)(create_identity(len(w), w.dtype))

    w, x = (
        rng.standard_normal((BATCH_SIZE, size)) / 2,
        rng.standard_normal((BATCH_SIZE, row_count, size)),
    )
    assert_matches_xla(compute_derivatives, w, x, epsilons=1024)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: jnp.convolve(x, x), "conv_general_dilated"),
        (lambda x: x.astype(jnp.float16), "float16"),
        (lambda x: jnp.sort(jnp.tile(x, 100)), "sort has more than"),
        (lambda x: jnp.linalg.qr(x[:, None])[0], "mode='r'"),
        (lambda x: jnp.cumsum(jnp.tile(x, 10**6)), "scratch memory"),
    ],
)
def test_compile_kernel_error_names_unsupported_feature(function, reason):
    with pytest.raises(UnsupportedError, match=reason):
        run_native_kernel(function, [np.ones((1, 3))], ["batch rolled"])
