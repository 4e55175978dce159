"""Tests that repeated solves reuse the compiled program, and never use a stale program."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint

import newtonjax as nj
from tests.support import assert_solved


def compute_squared_distance(w, center=1.0):
    return jnp.sum((w - center) ** 2)


def test_new_lambdas_share_one_program(compilations):
    for step in range(4):
        data = np.arange(7.0) + step
        result = nj.newton_solve(lambda w: jnp.sum((w - data) ** 4 + w * 0.0), 1.0)  # noqa: B023
        assert_solved(result, 3 + step)
        if step == 0:
            assert compilations
            compilations.clear()
    assert not compilations


def test_rebound_data_is_never_stale():
    def compute_loss(w):
        return compute_squared_distance(w, center)

    def make_jitted_loss(center):
        return jax.jit(lambda w: compute_squared_distance(w, center))

    for center in np.array([1.0, 2]), np.array([5.0, 6]), 3.0, 4.0:
        assert_solved(nj.newton_solve(compute_loss, np.zeros(2)), center * np.ones(2))
        assert_solved(nj.newton_solve(make_jitted_loss(center), np.zeros(2)), center * np.ones(2))


def test_changed_custom_rule_misses_the_cache():
    def differentiate_solution(factor):
        identity = jax.custom_jvp(lambda a: a)
        identity.defjvp(lambda a, t: (a[0], factor * t[0]))
        return jax.grad(
            lambda a: nj.newton_solve(lambda w: compute_squared_distance(w, identity(a)), 0.0).w
        )(1.0)

    assert [differentiate_solution(factor) for factor in (2.0, 3.0)] == pytest.approx([2, 3])


def test_program_cache_holds_no_reference_to_data():
    def solve_and_get_weakref(data):
        nj.newton_solve(lambda w: compute_squared_distance(w, data), 0.0)
        return weakref.ref(data)

    references = [solve_and_get_weakref(np.ones(101)), solve_and_get_weakref(jnp.ones(102))]
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def override_derivative(fn, factor):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvps(lambda t, value, x: factor * t)
    return wrapped


def build_solution_function(fn):
    return lambda a: nj.newton_solve(lambda w: compute_squared_distance(w, fn(a)), 0.0).w


def test_changed_rule_of_a_jax_function_misses_the_cache():
    slopes = [
        jax.grad(build_solution_function(override_derivative(jax.nn.softplus, k)))(1.0)
        for k in (2.0, 3.0)
    ]
    assert slopes == pytest.approx([2, 3])


@pytest.mark.parametrize("depth", [2, 3])
def test_changed_nested_rule_misses_the_cache(depth):
    def attach_derivative(derivative):
        fn = jax.custom_jvp(lambda a: a)
        fn.defjvp(lambda a, t: (fn(a[0]), derivative(a[0]) * t[0]))
        return fn

    for factor in 2.0, 3.0:
        fn = override_derivative(lambda a: a, factor)
        for _ in range(depth - 1):
            fn = attach_derivative(fn)
        derivative = build_solution_function(fn)
        for _ in range(depth):
            derivative = jax.jacfwd(derivative)
        assert derivative(1.0) == pytest.approx(factor)


def test_unused_custom_rule_may_raise():
    opaque = jax.custom_jvp(lambda a: a)

    @opaque.defjvp
    def raise_not_implemented(a, t):
        raise NotImplementedError

    assert_solved(
        nj.newton_solve(lambda w, a: compute_squared_distance(w, opaque(a)), 0.0, (np.array(2.0),)),
        2,
    )


def test_each_equation_keeps_its_context():
    def sample_center(key, partitionable):
        with jax.threefry_partitionable(partitionable):
            return jnp.float32(jax.random.bits(key, (3,), np.uint8))

    key = jax.random.key(0)
    assert (sample_center(key, True) != sample_center(key, False)).any()
    for flag in True, False:
        result = nj.newton_solve(
            lambda w, flag=flag: compute_squared_distance(w, sample_center(key, flag)), np.zeros(3)
        )
        assert_solved(result, sample_center(key, flag))


def test_odeint_objective_converges_and_is_cached(compilations):
    def compute_decay_rate(y, t, k):
        return -k * y

    def compute_squared_error(k, target):
        return (odeint(compute_decay_rate, 1.0, jnp.array([0.0, 1.0]), k)[1] - target) ** 2

    assert_solved(nj.newton_solve(compute_squared_error, 0.3, (0.5,)), np.log(2), atol=1e-7)
    compilations.clear()
    assert_solved(nj.newton_solve(compute_squared_error, 0.9, (0.25,)), np.log(4), atol=1e-7)
    assert not compilations


def test_jitted_custom_vjp_uses_its_captured_arrays():
    def build_scaled_exp(factors):
        fn = jax.custom_vjp(lambda x: factors * jnp.exp(x))
        fn.defvjp(lambda x: (fn(x), x), lambda x, g: (g * factors * jnp.exp(x),))
        return jax.jit(fn)

    for factors in np.array([1.0, 2]), np.array([3.0, 4]):
        fn = build_scaled_exp(factors)
        result = nj.newton_solve(lambda w, fn=fn: jnp.sum(fn(w) - 5 * w), np.zeros(2))
        assert_solved(result, np.log(5 / factors))
