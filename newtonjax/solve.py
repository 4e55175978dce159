"""`newton_solve`, which validates its arguments and runs the solver."""

from typing import Any, Literal

from newtonjax.objectives.precision import run_in_sufficient_precision
from newtonjax.objectives.preparation import MAX_STEPS, build_problem_instance, build_solver_options
from newtonjax.objectives.registry import ObjectiveLike
from newtonjax.result import Result, warn_if_failed
from newtonjax.runtime.derivatives import solve_instance
from newtonjax.runtime.problem_instance import ProblemInstance
from newtonjax.util.static import hide_static_leaves


def newton_solve(
    f: ObjectiveLike,
    w0: Any,
    args: tuple[Any, ...] = (),
    *,
    maximize: bool = False,
    bounds: tuple[Any, Any] | None = None,
    constraints: Any = None,
    tol: float | None = None,
    max_steps: int = MAX_STEPS,
    method: Literal["auto", "dense", "sparse", "cg", "pure"] = "auto",
    sparsity: Any = None,
    has_aux: bool = False,
    history: bool = False,
    verbose: bool = False,
    backend: Literal["auto", "native", "xla"] = "auto",
) -> Result:
    """Find a local optimum or a root by Newton's method, with derivatives from autodiff.

    The call composes with `jit`, `vmap` and `grad`. A failed solve does not raise an exception:
    it sets `Result.status`, and emits `ConvergenceWarning` unless the call is traced.

    Args:
        f: A function `f(w, *args)` that returns a scalar, an objective such as `Root(f)` or
            `Logistic(l2=1.0)`, or the name of a registered objective.
        w0: The initial point: a scalar, an array or a pytree. Its dtype sets the working precision.
            Leaves that are neither numbers nor arrays, such as functions, pass through unchanged.
        args: Further arguments of `f`. They need not be arrays.
        maximize: Maximize `f`. It is an error for a root, least squares or a `Family`.
        bounds: `(lo, hi)`, each a number, an array or a pytree prefix of `w0`. For a scalar
            root, two finite bounds are a bracket.
        constraints: One `Constraint` or a sequence, which may include SciPy's `LinearConstraint`
            and `NonlinearConstraint`. `w0` may violate them. Iterates always satisfy `bounds`.
        tol: The relative tolerance in `w`, capped at 1e-3. The default is the dtype's precision.
        max_steps: The maximum number of trial points, rejected ones included.
        method: `"dense"` factorizes the Hessian, for up to 10,000 parameters. `"sparse"` finds its
            pattern and factorizes it with SuperLU. `"cg"` is matrix-free. `"auto"` chooses among
            those by estimated cost. `"pure"` takes full Newton steps, without damping.
        sparsity: A matrix whose nonzeros are those of the Jacobian or, for a loss, of the Hessian.
            It only saves the detection: a wrong pattern is replaced by the detected one.
        has_aux: Whether `f` returns a pair `(value, aux)`.
        history: Record the iterates in `Result.history`, in arrays of `max_steps + 1` rows.
        verbose: Print the value, gradient norm, step length and damping of each step as it ends.
        backend: `"native"` compiles a small problem to one kernel, and raises an error if it
            cannot. `"auto"` is native on a CPU where possible, and otherwise `"xla"`.

    Examples:
        >>> result = nj.newton_solve(lambda w, a: jnp.exp(w) - a * w, 0.0, args=(2.0,))
        >>> print(f"{result.w:.5f}", result.converged)
        0.69315 True
    """

    def run_solver(instance: ProblemInstance) -> Result:
        options = build_solver_options(
            instance, max_steps, method, history, backend, verbose, sparsity
        )
        return solve_instance(instance, options)

    def build_instance(w: Any) -> ProblemInstance:
        return build_problem_instance(f, w, args, maximize, bounds, has_aux, tol, constraints)

    w0, restore_leaves = hide_static_leaves(w0)
    result = run_in_sufficient_precision(build_instance, run_solver, w0)
    warn_if_failed(result)
    return restore_leaves(result)
