"""Validation of the arguments of a solve, and their conversion to a problem and its options."""

import numbers
from functools import partial
from typing import Any, get_args

import jax
import numpy as np

from newtonjax.objectives.base import BindContext
from newtonjax.objectives.constraints import bind_constraints
from newtonjax.objectives.methods import DENSE_LIMIT, select_linear_method
from newtonjax.objectives.registry import ObjectiveLike, as_objective
from newtonjax.runtime.plan import Backend, SolverOptions
from newtonjax.runtime.problem_instance import ParameterLayout, ProblemInstance
from newtonjax.runtime.sharding import add_varying_axes, get_varying_axes
from newtonjax.runtime.tracing import TracedFunction
from newtonjax.solver.problem import RootFindingProblem, has_l1_penalty
from newtonjax.util.arrays import as_arrays, can_broadcast, is_concrete, validate_alignment
from newtonjax.util.environment import set_target_platform
from newtonjax.util.static import hide_static_leaves

MAX_STEPS = 3000  # The default step limit. The slowest CUTEst problems need about 2,000 steps.
_BOUNDS_FORM = "bounds must be a tuple (lo, hi), each a number, an array or a pytree like w0"
_PAIRS_MESSAGE = f"{_BOUNDS_FORM}. For SciPy's pairs, pass bounds=tuple(np.transpose(pairs))."


def build_problem_instance(
    f: ObjectiveLike,
    w: Any,
    args: Any,
    maximize: bool = False,
    bounds: Any = None,
    has_aux: bool = False,
    tol: Any = None,
    constraints: Any = None,
) -> ProblemInstance:
    args, objective, w = validate_args(args), as_objective(f), as_arrays(w, "w0")
    layout = ParameterLayout.from_tree(w)
    if not layout.size:
        raise ValueError("w0 must contain at least one parameter.")
    if is_concrete(tol) and (
        np.ndim(tol) or np.asarray(tol).dtype.kind not in "fiu" or not 0 <= tol < np.inf
    ):
        raise ValueError(f"tol must be a finite number that is not negative, not {tol!r}.")
    tol = None if tol is None else as_arrays(tol, "tol")
    call = BindContext(layout, args, bool(maximize), bool(has_aux))

    def bind_functions(call: BindContext) -> ProblemInstance:
        instance = ProblemInstance(objective.bind(call), layout, w, _parse_bounds(bounds, w), tol)
        return instance._replace(constraints=bind_constraints(constraints, call))

    with set_target_platform():
        instance = bind_functions(call)
        _ = instance.problem.differentiator  # Raises `TypeError` if f has no derivative.
        if not (axes := get_varying_axes(*jax.tree.leaves(instance))):
            return instance
        # Inside `shard_map`, the solution varies along every mesh axis along which an input varies.
        instance = bind_functions(call._replace(varying_axes=axes))
    broadcast = partial(add_varying_axes, axes=axes)
    return jax.tree.map(broadcast, instance, is_leaf=lambda x: isinstance(x, TracedFunction))


def validate_args(args: Any) -> tuple[Any, ...]:
    if not isinstance(args, (tuple, list)):
        raise TypeError("args must be a tuple. For one argument, write args=(x,).")
    leaves = jax.tree.leaves_with_path(args)
    validate_alignment({f"args{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves})
    return tuple(args)


def build_solver_options(
    instance: ProblemInstance,
    max_steps: int = MAX_STEPS,
    method: str = "auto",
    history: bool = False,
    backend: Backend = "auto",
    verbose: bool = False,
    sparsity: Any = None,
) -> SolverOptions:
    if not isinstance(max_steps, numbers.Integral):
        raise TypeError(f"max_steps must be a Python integer, not {type(max_steps).__name__}.")
    if not 0 <= int(max_steps) < 2**31:
        raise ValueError(f"max_steps must be between 0 and 2**31 - 1, not {max_steps}.")
    if backend not in get_args(Backend):
        raise ValueError(f'backend must be "auto", "native" or "xla", not {backend!r}.')
    selected, pattern = _select_method(method, instance, sparsity)
    return SolverOptions(selected, int(max_steps), bool(history), backend, bool(verbose), pattern)


def _select_method(method: str, instance: ProblemInstance, sparsity: Any) -> tuple[Any, Any]:
    size = instance.layout.size
    if method not in ("auto", "dense", "sparse", "cg", "pure"):
        raise ValueError(
            f'method must be "auto", "dense", "sparse", "cg" or "pure", not {method!r}.'
        )
    if sparsity is not None and method not in ("auto", "sparse"):
        raise ValueError(f'sparsity applies to method="auto" or "sparse", not to {method!r}.')
    if instance.constraints is not None:
        _validate_constrained_method(method, instance, sparsity)
        return "constrained", None
    if method in ("dense", "pure") and size > DENSE_LIMIT:
        raise ValueError(
            f"method={method!r} forms the Hessian and is limited to {DENSE_LIMIT:,} parameters, "
            f'but w0 has {size:,}. Use method="cg".'
        )
    if method == "pure":
        if instance.bounds is not None:
            raise ValueError('method="pure" takes undamped steps, so it does not support bounds.')
        if has_l1_penalty(instance.problem):
            raise ValueError('method="pure" needs a smooth f, but l1 is nondifferentiable at 0.')
        return method, None
    if isinstance(instance.problem, RootFindingProblem) and instance.layout.shapes == ((),):
        return "scalar", None
    if method in ("auto", "sparse"):
        return select_linear_method(method, instance, sparsity)
    return method, None


def _validate_constrained_method(method: str, instance: ProblemInstance, sparsity: Any) -> None:
    if method not in ("auto", "dense") or sparsity is not None:
        raise ValueError('constraints need method="auto" or "dense", and no sparsity.')
    if isinstance(instance.problem, RootFindingProblem):
        raise ValueError(
            "Root does not support constraints. Use bounds, or pass the equations as equality "
            "constraints of a loss, such as the distance from w0."
        )
    if has_l1_penalty(instance.problem):
        raise ValueError("constraints need a smooth f, but l1 is nondifferentiable at 0.")


def _parse_bounds(bounds: Any, w0: Any) -> tuple[list[Any], list[Any]] | None:
    """Return `(lo, hi)`, each with one array for each leaf of `w0`."""
    if bounds is None:
        return None
    if not isinstance(bounds, (tuple, list)):
        raise TypeError(_PAIRS_MESSAGE if np.ndim(bounds) == 2 else f"{_BOUNDS_FORM}.")
    # With two parameters, SciPy's [(lo, hi), (lo, hi)] would be misread as (lo, hi).
    has_pairs = any(isinstance(side, tuple) and len(side) == 2 for side in bounds)
    has_pairs |= isinstance(bounds, list) and any(isinstance(x, (tuple, list)) for x in bounds)
    if len(bounds) != 2 or (has_pairs and not isinstance(w0, (tuple, list))):
        raise ValueError(_PAIRS_MESSAGE)
    lower, upper = _broadcast_bound(bounds[0], -np.inf, w0), _broadcast_bound(bounds[1], np.inf, w0)
    for lo, hi in zip(lower, upper, strict=True):
        if is_concrete(lo) and is_concrete(hi) and not np.all(np.asarray(lo) <= np.asarray(hi)):
            raise ValueError("bounds must satisfy lo <= hi everywhere, and contain no NaN.")
    return lower, upper


def _broadcast_bound(side: Any, default: float, w0: Any) -> list[Any]:
    """Return the bound `side` as one array per leaf of `w0`, with None replaced by `default`."""
    is_object_array = isinstance(side, np.ndarray) and side.dtype == object
    if is_object_array or (isinstance(side, tuple) and hasattr(w0, "shape")):
        side = list(side)
    side = hide_static_leaves(side)[0]
    side = jax.tree.map(lambda x: default if x is None else x, side, is_leaf=lambda x: x is None)
    try:
        leaves = jax.tree.leaves(jax.tree.broadcast(as_arrays(side, "bounds"), w0))
    except ValueError:
        raise ValueError(f"{_BOUNDS_FORM}; their structures do not match.") from None
    for bound, w in zip(leaves, jax.tree.leaves(w0), strict=True):
        if not can_broadcast(bound.shape, w.shape):
            raise ValueError(f"bounds of shape {bound.shape} do not fit w0 of shape {w.shape}.")
    return leaves
