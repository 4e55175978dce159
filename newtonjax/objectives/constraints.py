"""`Constraint`, and the conversion of a user's constraints to one traced function."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.objectives.base import BindContext
from newtonjax.runtime.derivative_modes import select_differentiator
from newtonjax.runtime.problem_instance import ConstraintSet, ParameterLayout
from newtonjax.util.arrays import as_arrays, can_broadcast, is_concrete, is_sparse
from newtonjax.util.static import hide_static_leaves

# A step takes tens of dense factorizations, which is impractical above these sizes.
MAX_PARAMETER_COUNT, MAX_ROW_COUNT = 1000, 2000


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Constraint:
    """Require `lower <= fn(w, *args) <= upper`, elementwise. Equal limits give an equality.

    Args:
        fn: A function of the parameters that returns a number or an array.
        lower: A number, or an array that broadcasts to the output of `fn`. It may be traced.
        upper: The upper limit, in the same form as `lower`.
        args: The further arguments of `fn`, which does not receive the objective's `args`.

    Examples:
        >>> disk = nj.Constraint(lambda w: w @ w, upper=2.0)
        >>> result = nj.newton_solve(jnp.sum, [0.0, 0.0], constraints=disk)
        >>> print(result.w.round(4), f"{result.multipliers[0]:.4f}")
        [-1. -1.] 0.5000
    """

    fn: Callable[..., Any] = field(metadata={"static": True})
    lower: Any = -np.inf
    upper: Any = np.inf
    args: tuple[Any, ...] = ()


def bind_constraints(constraints: Any, call: BindContext) -> ConstraintSet | None:
    """Validate and trace one constraint or a sequence of them. Return None if there are none."""
    if constraints is None:
        return None
    items = constraints if isinstance(constraints, (tuple, list)) else [constraints]
    items = [_as_constraint(x, f"constraints[{i}]", call.layout) for i, x in enumerate(items)]
    if not items:
        return None

    def evaluate_constraints(w: Any, *all_args: Any) -> tuple[Array, ...]:
        pairs = enumerate(zip(items, all_args, strict=True))
        return tuple(_evaluate_constraint(item.fn, w, args, i) for i, (item, args) in pairs)

    call = call._replace(args=tuple(tuple(item.args) for item in items), has_aux=False)
    fn, outputs = call.trace_with_args(evaluate_constraints)
    layout = ParameterLayout(
        jax.tree.structure(outputs), tuple(x.shape for x in outputs), call.layout.dtype
    )
    if not layout.size:
        raise ValueError("The constraints must return at least one number, but return none.")
    if call.layout.size > MAX_PARAMETER_COUNT or layout.size > MAX_ROW_COUNT:
        raise ValueError(
            f"A constrained solve uses dense matrices, and is limited to {MAX_PARAMETER_COUNT:,} "
            f"parameters and {MAX_ROW_COUNT:,} constraint rows. This one has "
            f"{call.layout.size:,} and {layout.size:,}."
        )
    select_differentiator(fn)  # Raises `TypeError` if a constraint has no derivative.
    pairs = enumerate(zip(items, layout.shapes, strict=True))
    lower, upper = zip(
        *(_parse_limits(x, shape, f"constraints[{i}]") for i, (x, shape) in pairs), strict=True
    )
    return ConstraintSet(fn, layout, lower, upper)


def _as_constraint(item: Any, name: str, layout: ParameterLayout) -> Constraint:
    """Return `item`, converted if it is SciPy's `LinearConstraint` or `NonlinearConstraint`."""
    if isinstance(item, Constraint):
        if not callable(item.fn) or not isinstance(item.args, (tuple, list)):
            raise TypeError(f"{name} needs a function as fn, and a tuple as args.")
        return item
    if hasattr(item, "lb") and hasattr(item, "fun"):
        return Constraint(lambda w: jnp.atleast_1d(jnp.asarray(item.fun(w))), item.lb, item.ub)
    if hasattr(item, "lb") and hasattr(item, "A"):
        if item.A.shape[1] != layout.size:
            raise ValueError(
                f"{name}.A has {item.A.shape[1]} columns, but w0 has {layout.size} parameters."
            )
        matrix = item.A.toarray() if is_sparse(item.A) else item.A
        return Constraint(
            lambda w, A: A @ layout.ravel(hide_static_leaves(w)[0]), item.lb, item.ub, (matrix,)
        )
    raise TypeError(
        f"{name} is a {type(item).__name__}, but must be a Constraint(fn, lower, upper), or "
        "SciPy's LinearConstraint or NonlinearConstraint. For SciPy's dictionaries, 'eq' is "
        "Constraint(fun, 0, 0) and 'ineq' is Constraint(fun, lower=0)."
    )


def _evaluate_constraint(fn: Callable[..., Any], w: Any, args: Any, index: int) -> Array:
    try:
        output = jnp.asarray(fn(w, *args))
    except Exception as error:
        error.add_note(f"The error is in constraints[{index}], whose fn must return one array.")
        raise
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise TypeError(
            f"constraints[{index}] must return real floating-point numbers, not {output.dtype}. "
            "For g(w) <= b, pass Constraint(g, upper=b)."
        )
    return output


def _parse_limits(item: Constraint, shape: tuple[int, ...], name: str) -> tuple[Any, Any]:
    limits = []
    for side, limit, default in ("lower", item.lower, -np.inf), ("upper", item.upper, np.inf):
        limit = default if limit is None else list(limit) if isinstance(limit, tuple) else limit
        limits.append(limit := as_arrays(limit, f"{name}.{side}"))
        if not hasattr(limit, "shape") or not can_broadcast(limit.shape, shape):
            raise ValueError(
                f"{name}.{side} has shape {np.shape(limit)}, but fn returns shape {shape}."
            )
    lower, upper = limits
    if is_concrete(lower) and is_concrete(upper):
        lo, hi = np.asarray(lower), np.asarray(upper)
        if not np.all((lo <= hi) & (lo < np.inf) & (hi > -np.inf)):
            raise ValueError(
                f"{name} must have lower <= upper, lower < inf, upper > -inf and no NaN."
            )
    return lower, upper
