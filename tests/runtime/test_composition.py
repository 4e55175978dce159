"""A JAX feature used around or inside a solve must work, or raise an error that names it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import newtonjax as nj
from tests.support import assert_solved, fit_logistic_irls, make_logistic_data

TARGETS = np.array([2.0, 3.0, 5.0])


def solve_logarithm(a):
    return nj.newton_solve(lambda w: jnp.exp(w) - a * w, 0.0)


@pytest.mark.both_backends
def test_batch_solves_with_jit_disabled():
    with jax.disable_jit():
        assert_solved(jax.vmap(solve_logarithm)(TARGETS), np.log(TARGETS))


def test_nested_solve_over_numpy_data_finds_the_penalty(rng):
    Xs, ys = make_logistic_data(rng, 30, 2, (3,))
    target = sum(fit_logistic_irls(X, y, l2=2.0)[1] ** 2 for X, y in zip(Xs, ys, strict=True))

    def compute_residual(l2):
        fit = jax.vmap(lambda X, y: nj.newton_solve(nj.Logistic(l2=l2), np.zeros(2), (X, y)).w)
        return jnp.sum(fit(Xs, ys)[:, 1] ** 2) - target

    assert_solved(nj.newton_solve(nj.Root(compute_residual), 1.0, bounds=(0.1, 10)), 2.0)


@pytest.mark.parametrize("collective", [lambda a: lax.psum(a, "i"), lambda a: lax.axis_index("i")])
def test_collective_in_the_objective_raises(collective):
    def solve_with_collective(a):
        return nj.newton_solve(lambda w: (w - collective(a)) ** 2, 0.0)

    with pytest.raises(ValueError, match="axis name 'i'"):
        jax.vmap(solve_with_collective, axis_name="i")(TARGETS)


def test_collective_before_the_solve_works():
    solve_batch = jax.vmap(lambda a: solve_logarithm(a / lax.psum(a, "i")), axis_name="i")
    assert_solved(solve_batch(TARGETS), np.log(TARGETS / 10))


def test_jax_ref_in_the_objective_raises():
    reference = jax.new_ref(jnp.array(2.0))
    with pytest.raises(TypeError, match=r"jax\.Ref"):
        nj.newton_solve(lambda w: (w - reference[...]) ** 2, 0.0)


def test_symbolic_batch_size_raises_unless_it_is_looped_over():
    argument = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), float)
    with pytest.raises(ValueError, match=r"symbolic shape \(b,\)"):
        jax.export.export(jax.jit(jax.vmap(lambda a: solve_logarithm(a).w)))(argument)
    looped = jax.jit(lambda targets: lax.map(lambda a: solve_logarithm(a).w, targets))
    np.testing.assert_allclose(jax.export.export(looped)(argument).call(TARGETS), np.log(TARGETS))


@pytest.mark.both_backends
def test_custom_vjp3_rule_is_used(request):
    previous = jax.config.jax_custom_vjp3
    request.addfinalizer(lambda: jax.config.update("jax_custom_vjp3", previous))
    jax.config.update("jax_custom_vjp3", True)
    exp = jax.custom_vjp(lambda x: lax.stop_gradient(jnp.exp(x)))
    exp.defvjp(lambda x: (jnp.exp(x),) * 2, lambda value, cotangent: (value * cotangent,))
    assert_solved(nj.newton_solve(lambda w: exp(w) - 3 * w, 0.0), np.log(3))
