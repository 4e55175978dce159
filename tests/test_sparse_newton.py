"""Sparse and matrix-free Newton steps, and the detection of sparsity patterns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve

import newtonjax as nj
from newtonjax.solver.sparse import detection, fill, superlu
from newtonjax.solver.subproblems.bicgstab import run_bicgstab
from tests.support import assert_solved, solve_expecting_failure

SIZE = 400
EXPECTED = 2 + np.sin(np.arange(SIZE) / 30)


@pytest.fixture
def factorizations(monkeypatch):
    """Return a list that gains the kind of each matrix that a solve factorizes."""
    kinds, create_solver = [], superlu.create_solver
    monkeypatch.setattr(
        superlu, "create_solver", lambda *x: kinds.append(x[0]) or create_solver(*x)
    )
    return kinds


def apply_convection(u, xp=jnp):
    padded = xp.pad(u, 1)
    return 2 * u - 1.3 * padded[:-2] - 0.7 * padded[2:] + u**3 / 10


CONVECTION = nj.Root(lambda u, source: apply_convection(u) - source)
SOURCE = apply_convection(EXPECTED, np)


def compute_chain_energy(u, source):
    return jnp.sum(jnp.diff(u) ** 2) / 2 + jnp.sum(u**4 / 40 - source * u)


def create_products(matrix, dtype=float):
    return lambda vectors: (vectors.astype(dtype) @ matrix.astype(dtype).T).astype(float)


def test_sparse_root_is_detected_and_solved(factorizations, dtype):
    assert_solved(nj.newton_solve(CONVECTION, np.ones(SIZE), (SOURCE,)), EXPECTED)
    assert set(factorizations) == {"general"}


@pytest.mark.parametrize("method", ["sparse", "cg"])
def test_large_root_has_derivatives_in_both_modes(method, rng):
    def solve(source):
        return nj.newton_solve(CONVECTION, np.ones(SIZE), (source,), method=method).w

    diagonals, v = [-1.3, 2 + 0.3 * EXPECTED**2, -0.7], rng.standard_normal(SIZE)
    J = sparse.diags_array(diagonals, offsets=[-1, 0, 1], shape=(SIZE, SIZE), format="csc")
    w, jvp = jax.linearize(solve, SOURCE)
    np.testing.assert_allclose(jvp(v), spsolve(J, v), atol=1e-10)
    np.testing.assert_allclose(jax.linear_transpose(jvp, w)(v)[0], spsolve(J.T, v), atol=1e-10)


def test_sparse_root_composes_with_vmap(factorizations):
    expected = np.stack([EXPECTED, EXPECTED / 2])
    sources = np.stack([apply_convection(u, np) for u in expected])
    solve = jax.vmap(lambda source: nj.newton_solve(CONVECTION, np.ones(SIZE), (source,)))
    assert_solved(solve(sources), expected)
    assert factorizations


def test_large_system_without_a_root_fails():
    f = nj.Root(lambda u: (u - jnp.roll(u, 1)) / 4 + u**2 + 1e-6)
    solve_expecting_failure(f, np.ones(40), method="sparse")


def test_sparse_minimum_with_bounds_satisfies_the_kkt_conditions(factorizations):
    source = EXPECTED**3 / 10
    result = nj.newton_solve(compute_chain_energy, np.ones(SIZE), (source,), bounds=(0, 2.5))
    grad, is_active = jax.grad(compute_chain_energy)(result.w, source), result.w == 2.5
    assert result.converged and set(factorizations) == {"symmetric"} and is_active.any()
    assert np.all(np.where(is_active, grad < 0, abs(grad) < 1e-12))


def test_sparse_minimizer_leaves_a_saddle_point():
    def compute_energy(u):
        return jnp.sum(jnp.diff(u) ** 2) + jnp.sum((u**2 - 1) ** 2) / 100

    result = nj.newton_solve(compute_energy, np.zeros(12), method="sparse")
    assert result.converged and np.allclose(abs(result.w), 1)


def test_sparse_least_squares_follows_changed_indices(factorizations, rng):
    def compute_residuals(w, edges, differences):
        return jnp.append(w[edges[0]] - w[edges[1]] - differences, w[0])

    for offset in 2, 7:  # The second graph has the same shapes, but another pattern.
        starts = np.arange(SIZE - 7)
        edges = np.hstack([np.arange(SIZE - 1) + np.c_[[0, 1]], [starts, starts + offset]])
        differences, identity = rng.standard_normal(edges.shape[1]), np.eye(SIZE)
        A = np.vstack([identity[edges[0]] - identity[edges[1]], identity[0]])
        factorizations.clear()
        result = nj.newton_solve(
            nj.LeastSquares(compute_residuals), np.ones(SIZE), (edges, differences)
        )
        assert_solved(result, np.linalg.lstsq(A, np.append(differences, 0))[0], atol=1e-10)
        assert factorizations == ["gram"] and result.steps < 8


def test_wrong_sparsity_does_not_change_the_solution():
    result = nj.newton_solve(
        CONVECTION, np.ones(SIZE), (SOURCE,), method="sparse", sparsity=np.eye(SIZE)
    )
    assert_solved(result, EXPECTED)
    with pytest.raises(ValueError, match=r"sparsity must have the shape \(400, 400\)"):
        nj.newton_solve(CONVECTION, np.ones(SIZE), (SOURCE,), sparsity=np.eye(3))


def test_large_dense_system_is_solved_without_a_factorization(factorizations):
    expected = np.linspace(1, 2, 2000)
    f = nj.Root(lambda u: u**3 + jnp.mean(u) - expected**3 - 1.5)
    assert_solved(nj.newton_solve(f, np.ones(2000)), expected)
    assert not factorizations


@pytest.mark.parametrize("count", [2, 30])
@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_detect_jacobian_recovers_random_patterns(count, precision, rng):
    matrix = sparse.random_array((900, 3000), density=count / 3000, rng=rng, format="csr")
    matrix.data = rng.choice([-1, 1], matrix.nnz) * 10 ** rng.uniform(-1, 1, matrix.nnz)
    matrix = sparse.diags_array(10 ** rng.uniform(-6, 6, 900)) @ matrix
    multiply = create_products(matrix, precision)
    detected = detection.detect_jacobian(multiply, matrix.shape, float(np.finfo(precision).eps))
    assert (abs(matrix.sign()) > abs(detected.sign())).nnz == 0 and detected.nnz <= 1.1 * matrix.nnz
    pattern = detection.color_columns(matrix)
    assert (detection.evaluate_jacobian(create_products(matrix), pattern, 900) != matrix).nnz == 0


def test_detect_jacobian_rejects_a_dense_matrix(rng):
    assert (
        detection.detect_jacobian(create_products(rng.random((500, 500))), (500, 500), 2e-16)
        is None
    )


def test_factorization_estimate_separates_a_grid_from_a_random_graph(rng):
    line = sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(100, 100))
    assert 3e6 < fill.estimate_factorization_flops(sparse.kronsum(line, line), False, 1e9) < 1e8
    graph = sparse.random_array((10_000, 10_000), density=5e-4, rng=rng)
    assert fill.estimate_factorization_flops(graph, False, 1e9) == np.inf


@pytest.mark.parametrize("skew", [0.3, 10.0])
def test_bicgstab_solves_a_nonsymmetric_system(skew, rng):
    noise, rhs = rng.standard_normal((30, 30)) / 6, rng.standard_normal(30)
    A = np.eye(30) + skew * (noise - noise.T)
    result = run_bicgstab(lambda v: A @ v, rhs, lambda v: v, np.ones(30), 1e-12)
    np.testing.assert_allclose(result.x, np.linalg.solve(A, rhs), atol=1e-9)
