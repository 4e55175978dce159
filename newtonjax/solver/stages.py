"""Selection of the solver stages. Each later stage solves the problems with NEEDS_FALLBACK."""

from typing import Literal

from newtonjax.solver.algorithms.damped_newton import DampedNewton
from newtonjax.solver.algorithms.large_system import LargeSystemNewton
from newtonjax.solver.algorithms.proximal import ProximalNewton
from newtonjax.solver.algorithms.pure_newton import PureNewton
from newtonjax.solver.algorithms.quasi_newton import QuasiNewton
from newtonjax.solver.algorithms.scalar_root import SafeguardedNewton, ScalarNewton, UnrolledNewton
from newtonjax.solver.algorithms.sqp import SequentialQuadratic
from newtonjax.solver.algorithms.system_root import SumOfSquares, SystemNewton
from newtonjax.solver.algorithms.trust_region import FastTrustRegion, TrustRegion
from newtonjax.solver.loop import Algorithm
from newtonjax.solver.problem import PenalizedProblem, Problem, RootFindingProblem, has_l1_penalty
from newtonjax.solver.subproblems.cg import ConjugateGradientSolver
from newtonjax.solver.subproblems.dense import DenseSolver
from newtonjax.solver.subproblems.interface import SubproblemSolver
from newtonjax.solver.subproblems.sparse import SparseSolver

# "fast_only" is "dense" without the fallback stage.
Method = Literal["scalar", "dense", "sparse", "cg", "pure", "fast_only", "constrained"]

_MIN_REUSE_SIZE = 16  # With fewer parameters, reusing a Hessian across steps saves no time.
# Below this FLOP count per Hessian, reusing Hessians saves less time than it adds to compilation.
_MIN_REUSE_FLOPS = 1e8
_MAX_REUSE_STEPS = 10  # A reused Hessian that has not converged in this many steps is inaccurate.
_PARAMETERS_PER_CG_ITERATION = 4  # CG gets size / 4 iterations, which cost about one dense Hessian.
_MIN_CG_ITERATIONS = 16  # Even a well-conditioned problem needs about this many CG iterations.


def create_subproblem_solver(method: Method) -> SubproblemSolver:
    if method == "sparse":
        return SparseSolver()
    return ConjugateGradientSolver() if method == "cg" else DenseSolver()


def select_stages(
    problem: Problem, method: Method, size: int, hessian_flops: float, unroll_count: int
) -> tuple[Algorithm, ...]:
    """Return the algorithms in order, for a problem with `size` parameters.

    `hessian_flops` estimates the cost of one Hessian of every batch element. `unroll_count` is the
    number of steps that a scalar root may take in a single kernel, without a history.
    """
    if method == "pure":
        return (PureNewton(),)
    if method == "constrained":
        return (SequentialQuadratic(),)
    if method == "scalar":
        unrolled = [UnrolledNewton(unroll_count)] if unroll_count else []
        return *unrolled, ScalarNewton(), SafeguardedNewton()
    if has_l1_penalty(problem):
        return _select_proximal_stages(problem, method, size)
    solver = create_subproblem_solver(method)
    fast, fallback = _select_fast_stage(problem, solver, size, hessian_flops), TrustRegion(solver)
    last = SumOfSquares(fallback) if isinstance(problem, RootFindingProblem) else fallback
    return tuple(filter(None, (fast, None if method == "fast_only" else last)))


def _select_fast_stage(
    problem: Problem, solver: SubproblemSolver, size: int, hessian_flops: float
) -> Algorithm | None:
    is_system = isinstance(problem, RootFindingProblem)
    if isinstance(solver, ConjugateGradientSolver):
        if is_system:
            return LargeSystemNewton(solver)
        if isinstance(problem, PenalizedProblem) and problem.convex:
            return ProximalNewton(is_dense=False, is_final=False)
        return FastTrustRegion(solver) if isinstance(solver, SparseSolver) else None
    if is_system:
        return SystemNewton()
    if problem.has_costly_hessian(size):
        return QuasiNewton()
    is_reused = size >= _MIN_REUSE_SIZE and hessian_flops >= _MIN_REUSE_FLOPS
    return DampedNewton(_MAX_REUSE_STEPS if is_reused else 0)


def _select_proximal_stages(problem: Problem, method: Method, size: int) -> tuple[Algorithm, ...]:
    if method == "cg":
        return (ProximalNewton(is_dense=False, is_final=True),)
    fast = ProximalNewton(is_dense=True, is_final=False)
    if problem.convex and (limit := size // _PARAMETERS_PER_CG_ITERATION) >= _MIN_CG_ITERATIONS:
        fast = ProximalNewton(is_dense=False, is_final=False, max_cg_iterations=limit)
    return fast, ProximalNewton(is_dense=True, is_final=True)
