"""Trust-region steps by conjugate gradients, preconditioned by a sparse factorization."""

from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from newtonjax.solver.problem import LeastSquaresProblem, LinearMap
from newtonjax.solver.sparse.matrix import SparseFactor, get_sparse_function
from newtonjax.solver.state import SolverInput
from newtonjax.solver.subproblems import cg
from newtonjax.solver.subproblems.interface import Subproblem

# Below this forcing term, the last step was under 3%. Least squares then uses the exact Hessian,
# whose quadratic convergence saves factorizations.
_MAX_EXACT_HESSIAN_FORCING = 1e-3


@dataclass(frozen=True)
class SparseSolver(cg.ConjugateGradientSolver):
    factor: SparseFactor | None = None  # The factorization of an earlier step, if there is one.

    def create_state(self, inputs: SolverInput) -> SparseFactor:
        return SparseFactor.from_pattern(inputs.sparsity, inputs.w0.dtype)

    def bind_state(self, state: SparseFactor) -> SparseSolver:
        return SparseSolver(state)

    def create_model_operator(self, inputs: SolverInput, subproblem: Subproblem) -> LinearMap:
        model = super().create_model_operator(inputs, subproblem)
        if not isinstance(inputs.problem, LeastSquaresProblem):
            return model
        exact = cg.create_hessian_operator(inputs.problem, subproblem.point.w)
        is_exact = subproblem.use_exact_hessian | (subproblem.forcing <= _MAX_EXACT_HESSIAN_FORCING)
        return partial(lax.cond, is_exact, exact, model)

    def create_preconditioner(
        self,
        inputs: SolverInput,
        w: Array,
        free: Array,
        matvec: LinearMap,
        is_symmetric: bool = True,
    ) -> cg.Preconditioner:
        problem, pattern = inputs.problem, inputs.sparsity
        jvp = problem.differentiator.linearize(get_sparse_function(problem), w)[1]
        factor = SparseFactor(values := pattern.compute_values(jvp, w.dtype), free)
        if self.factor is not None:
            factor = self.factor.update_if_stale(pattern, factor)
        if is_symmetric and isinstance(problem, LeastSquaresProblem):
            kind, diagonal = "gram", pattern.sum_columns(values**2)
        else:
            kind = "symmetric" if is_symmetric else "general"
            is_diagonal = pattern.rows == pattern.columns
            diagonal = abs(pattern.sum_columns(jnp.where(is_diagonal, values, 0)))
        solve = partial(factor.solve_system, pattern, kind)
        return cg.Preconditioner(jnp.where(free, diagonal, 1), solve, factor)
