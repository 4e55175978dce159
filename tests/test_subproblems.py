"""Newton step subproblems against NumPy, and the program size of the fallback stages."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import newtonjax as nj
from newtonjax.objectives.preparation import build_problem_instance
from newtonjax.runtime.sub_batches import IndexBitset
from newtonjax.solver import linalg
from newtonjax.solver.loop import SubBatch, run_algorithm
from newtonjax.solver.stages import select_stages
from newtonjax.solver.state import Bounds, SolverInput
from newtonjax.solver.subproblems.dense import compute_damped_step
from tests.support import make_logistic_data


@pytest.mark.parametrize("size", [1, 5, 21, 37, 50])
def test_compute_inverse_factor_matches_numpy(size, rng, dtype):
    factors = rng.standard_normal((500, 3 * size + 2, size)) * 10 ** rng.uniform(-6, 6, size)
    matrices = factors.mT @ factors
    norms = np.linalg.norm(factors, axis=1)
    expected = np.linalg.inv(np.linalg.cholesky(matrices / norms[:, None] / norms[..., None]))
    matrices[0] *= -1
    actual = jax.jit(jax.vmap(linalg.compute_inverse_factor))(matrices)
    actual = np.asarray(actual)
    assert np.isnan(actual[0]).any()
    assert np.max(abs(actual * norms[:, None] - expected)[1:]) < 1000 * np.finfo(dtype).eps


@pytest.mark.parametrize("size", [4, 20])
def test_is_positive_definite_rejects_singular_matrices(size, rng, dtype):
    def is_matrix_definite(matrix):
        return linalg.is_positive_definite(
            linalg.compute_inverse_factor(matrix), jnp.diagonal(matrix)
        )

    factors = rng.standard_normal((2, 1000, 2 * size + 1, size))
    factors[1, ..., -1] = factors[1, ..., :3] @ [30, -30, 1]
    definite = np.asarray(jax.jit(jax.vmap(jax.vmap(is_matrix_definite)))(factors.mT @ factors))
    assert definite[0].all() and not definite[1].any()


def test_compute_damped_step_attains_a_fraction_of_the_optimal_reduction(rng):
    """Half of the gradients are orthogonal to the smallest eigenvalue's eigenvector.

    This is the hard case of the trust-region subproblem.
    """
    eigenvalues = np.sort(rng.standard_normal((2000, 3)), axis=1) - [0.5, 0, 0]
    grads = rng.standard_normal((2000, 3)) * 10 ** rng.uniform(-3, 1, (2000, 1))
    grads[::2, 0] = 0
    radii = np.ones(3) / 3**0.5
    solve_batch = jax.vmap(lambda h, g: compute_damped_step(jnp.diag(h), g, radii, np.True_)[0])
    steps = np.asarray(jax.jit(solve_batch)(eigenvalues, grads))
    sphere = rng.standard_normal((3000, 3))
    ball = sphere / np.linalg.norm(sphere, axis=1, keepdims=True) * rng.random((3000, 1)) ** 0.1
    best = np.min(grads @ ball.T + eigenvalues @ ball.T**2 / 2, axis=1)
    reached = np.sum(grads * steps + eigenvalues * steps**2 / 2, axis=1)
    assert np.linalg.norm(steps, axis=1).max() <= 1.25
    assert np.all(reached <= 0.3 * best)


def test_subsampled_hessian_is_accurate_with_a_rare_column(rng):
    @jax.jit
    def evaluate_model_at_zero(problem):
        return problem.prepare_data(X.dtype)[0].evaluate_quadratic_model(np.zeros(4), np.True_)

    X, y = make_logistic_data(rng, 20_000, 4)
    for is_rare in False, True:
        X[:, 3] = np.arange(len(X)) == 1 if is_rare else X[:, 3]
        problem = build_problem_instance("logistic", np.zeros(4), (X, y)).problem
        actual = jax.device_get(evaluate_model_at_zero(problem))
        error = np.max(abs(actual.hessian - X.T @ X / 4)) / len(X)
        assert actual.is_subsampled and 0 < error < 0.05
        assert actual.hessian[3, 3] == pytest.approx(X[:, 3] @ X[:, 3] / 4, rel=0.2)


def test_index_bitset_selects_indices_by_rank(rng):
    flags = rng.random((200, 101)) < rng.random((200, 1)) ** 3
    actual = jax.jit(
        jax.vmap(lambda flags: IndexBitset.from_mask(flags).select_indices(np.arange(101)))
    )(flags)
    for row, indices in zip(flags, np.asarray(actual), strict=True):
        np.testing.assert_array_equal(indices[: row.sum()], np.flatnonzero(row))


def count_primitives(jaxpr, name):
    subjaxprs = (x for eqn in jaxpr.eqns for x in jaxprs_in_params(eqn.params))
    count = sum(eqn.primitive.name == name for eqn in jaxpr.eqns)
    return count + sum(count_primitives(x, name) for x in subjaxprs)


@pytest.mark.parametrize(
    ("kind", "size", "max_count"),
    [(nj.Loss, 2, 10), (nj.LeastSquares, 2, 12), (nj.Root, 2, 18), (nj.Root, 1, 6)],
)
def test_fallback_stage_inlines_the_objective_a_bounded_number_of_times(kind, size, max_count):
    """Each inlined objective contains one `exp` primitive, whose result the derivatives reuse."""
    w0, f = np.ones(size), (lambda w: jnp.exp(w).sum()) if kind is nj.Loss else jnp.exp
    problem = build_problem_instance(kind(f), w0, ()).problem
    algorithm = select_stages(problem, "scalar" if size == 1 else "dense", size, 0, 0)[-1]

    def run_fallback_algorithm(w0):
        inputs = SolverInput(problem, w0, Bounds(w0 - 1, w0 + 1), None, 100)
        return run_algorithm(algorithm, inputs, np.int32(0), None, SubBatch())

    assert count_primitives(jax.make_jaxpr(run_fallback_algorithm)(w0).jaxpr, "exp") <= max_count
