"""Matmul precision: by default, a GPU's float32 products have only three significant digits."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import newtonjax as nj


def compute_loss(w, X, y):
    return jnp.sum(jnp.logaddexp(0, X @ w) - y * (X @ w))


def build_solver(f, **options):
    return lambda X, y: nj.newton_solve(f, np.zeros(3), (X, y), **options).w


solve_logistic = build_solver("logistic")
CALLS = {
    "single problem": (solve_logistic, (), ()),
    "vmap": (jax.vmap(solve_logistic), (9,), (9,)),
    "shared X": (jax.vmap(solve_logistic, (None, 0)), (), (9,)),
    "nested vmap": (jax.vmap(jax.vmap(build_solver(compute_loss))), (2, 9), (2, 9)),
    "least squares": (
        jax.vmap(build_solver(nj.LeastSquares(lambda w, X, y: X @ w - y))),
        (9,),
        (9,),
    ),
    "matrix-free": (jax.vmap(build_solver(compute_loss, method="cg")), (9,), (9,)),
    "vmap of grad": (jax.vmap(jax.grad(lambda X, y: solve_logistic(X, y)[0])), (9,), (9,)),
    "laplace": (
        jax.vmap(lambda X, y: nj.laplace(compute_loss, y[:3], (X, y)).covariance),
        (9,),
        (9,),
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_cuda_lowering_uses_highest_precision_for_every_product(call, x64_off):
    fn, x_batch_shape, y_batch_shape = CALLS[call]
    traced = jax.jit(fn).trace(np.ones((*x_batch_shape, 20, 3)), np.ones((*y_batch_shape, 20)))
    products = re.findall(r"dot_general.*", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert products
    assert [product for product in products if "[HIGHEST, HIGHEST]" not in product] == []
