"""The result of a solve, its status codes and their messages."""

import enum
import warnings
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array

from newtonjax.migration import FORMAT_VERSION, upgrade_state
from newtonjax.util.static import hide_static_leaves
from newtonjax.util.text import Verbatim

MAX_MASK_SIZE = 24  # The largest parameter count whose bit mask fits in an int32 with a status.


class ConvergenceWarning(UserWarning):
    """A solve did not converge. Traced solves do not warn, so check their `status`."""


class Status(enum.IntEnum):
    """The reason that a solve terminated. `Result.status` compares equal to one of these."""

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    NON_FINITE = 3
    UNBOUNDED = 4
    BAD_BRACKET = 5
    NO_ROOT = 6
    SADDLE = 7
    SEPARATED = 8
    COLLINEAR = 9
    INVALID_DATA = 10
    UNDETERMINED = 11
    INFEASIBLE = 12

    @property
    def message(self) -> str:
        """A description of the status, with possible remedies."""
        return _MESSAGES[self]


_USE_FLOAT64 = 'in float32, switch to float64 with jax.config.update("jax_enable_x64", True)'

_MESSAGES = {
    Status.CONVERGED: "Converged.",
    Status.MAX_STEPS: (
        "Reached the step limit. Raise max_steps, improve w0, or check that a solution exists."
    ),
    Status.STALLED: (
        "Stalled: no step makes progress, yet the gradient is not zero. Check the objective for "
        "nondifferentiable points, noise (as from an ODE solver's loose tolerance) or an "
        f"incorrect custom derivative; {_USE_FLOAT64}."
    ),
    Status.NON_FINITE: (
        "The objective or its gradient is non-finite (NaN or infinite). Check the data for "
        'missing values, and that w0 lies inside the function\'s domain. With method="pure", a '
        "step may have reached a zero derivative or a singular Hessian."
    ),
    Status.UNBOUNDED: (
        "Found no finite optimum: the objective is unbounded, or approaches a limit as the "
        "parameters diverge. Check its sign (maximize=), add a penalty or bounds, or change w0."
    ),
    Status.BAD_BRACKET: (
        "Bad bracket: the function must have opposite signs at the two bounds. Widen or move them."
    ),
    Status.NO_ROOT: (
        "Found no root: the search ended at a pole, a jump, an asymptote or a nonzero minimum of "
        "the residual. Try another w0 or, for one equation, a bracket with bounds=(lo, hi)."
    ),
    Status.SADDLE: (
        "The undamped steps ended at a saddle point or at the wrong kind of optimum. "
        'Use method="auto", which follows directions of negative curvature.'
    ),
    Status.SEPARATED: (
        "Separation: some columns predict outcomes perfectly, so no finite estimate exists. "
        "Add a penalty with l2 > 0, or use glm.fit, which names the terms and offers firth=True."
    ),
    Status.COLLINEAR: (
        "The columns of X are collinear at the working precision, so the estimate is not unique. "
        f"Drop or center columns, or add a penalty with l2 > 0; {_USE_FLOAT64}."
    ),
    Status.INVALID_DATA: (
        "Invalid input: an outcome outside the model's range (binary labels must be 0 or 1), "
        "a negative weight or penalty, or a lower bound above its upper bound."
    ),
    Status.UNDETERMINED: (
        "The solve ended in a flat region, where a parameter has no effect on the value. Choose w0 "
        "closer to the solution, fix that parameter with equal bounds, or remove it. For a root, "
        "the residual is exactly 0 on an interval."
    ),
    Status.INFEASIBLE: (
        "Found no feasible point: the solve ended at a local minimum of the constraint violation. "
        "Check that the constraints and bounds do not contradict each other, or change w0."
    ),
}
# The messages of the statuses that one constraint can cause.
_CONSTRAINT_MESSAGES = {
    Status.INFEASIBLE: _MESSAGES[Status.INFEASIBLE] + " The most violated is {name}.",
    Status.NON_FINITE: (
        "The value or the gradient of {name} is non-finite (NaN or infinite) at w0. Check its "
        "data, or move w0 into its domain. Iterates stay within bounds, but not within constraints."
    ),
    Status.INVALID_DATA: "Invalid input: {name} has lower > upper, or a limit that is NaN.",
}
_NON_FINITE_DERIVATIVE_MESSAGE = (
    "The objective is finite at w0, but its derivative with respect to {name} is non-finite. Look "
    "for sqrt or a norm at 0, an exp that overflows, or NaN in the unused branch of a where; or "
    "change w0."
)


def format_status_message(status: Any, wording: Mapping[Status, str] | None = None) -> str:
    """Return a status message, or a line per failure in a batch. `wording` overrides messages."""
    status, messages = np.asarray(status), {**_MESSAGES, **(wording or {})}
    if status.ndim == 0:
        return messages[Status(int(status))]
    lines = [f"{np.sum(status == Status.CONVERGED)} of {status.size} problems converged."]
    for code, count in zip(*np.unique(status, return_counts=True), strict=True):
        if code != Status.CONVERGED:
            lines.append(f"{count} {Status(code).name}: {messages[code]}")
    return "\n".join(lines)


class VersionedState:
    """Mixin that pickles a dataclass as a dictionary with a `"format_version"`.

    A public field is stored under its name, and a private field only if its metadata has a `"key"`.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def _get_stored_keys(self) -> dict[str, str]:
        keys = {item.name: item.metadata.get("key", item.name) for item in fields(self)}
        return {name: key for name, key in keys.items() if not key.startswith("_")}

    def __getstate__(self) -> dict[str, Any]:
        state = {key: getattr(self, name) for name, key in self._get_stored_keys().items()}
        return {"format_version": FORMAT_VERSION, **state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrade_state(type(self).__name__, state)
        vars(self).update({name: state.get(key) for name, key in self._get_stored_keys().items()})


class History(NamedTuple):
    """The iterates of a solve. Row `k` is the state after `k` steps, and unused rows are NaN.

    Attributes:
        w: The parameters, in the structure of `w0`.
        value: The objective value, as in `Result.value`.
        grad_norm: The norm of the gradient or, for a root, of the residual.
    """

    w: Any
    value: Array
    grad_norm: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class Result(VersionedState):
    """The result of a solve. It is a pytree, so under `vmap` each field gains a leading axis.

    Attributes:
        w: The solution, in the structure of `w0`; after a failure, the last accepted point.
        value: The value of `f` at `w`, also with `maximize=True`; for a root, the residual.
        steps: The number of trial points, rejected ones included.
        status: The `Status` code, as an integer array.
        aux: The function's second output at `w` with `has_aux=True`, else None.
        history: The iterates with `history=True`, else None.
        multipliers: With `constraints`, a tuple of one array for each, shaped like its output.
            In the parameters that are not on a bound, `grad(f) + sum(multiplier * grad(fn))` is 0,
            with `-f` if `maximize=True`. So a multiplier is positive at an upper limit, negative at
            a lower limit, and 0 if the constraint is inactive.
    """

    w: Any
    value: Any
    steps: Array
    status: Array
    aux: Any = None
    history: History | None = None
    multipliers: tuple[Array, ...] | None = None
    # The flat index of the parameter that caused the failure, or -1. With UNBOUNDED and at most
    # MAX_MASK_SIZE parameters, a bit mask of the diverging parameters.
    _parameter_code: Array | None = field(default=None, metadata={"key": "parameter_code"})

    @property
    def converged(self) -> Array:
        """Whether `status` is `CONVERGED`: `w` passed the test for a root or a local optimum."""
        return self.status == Status.CONVERGED.value

    @property
    def message(self) -> str:
        """A description of the status, with possible remedies. For a batch, the status counts."""
        if isinstance(self.status, jax.core.Tracer):
            return "The status is not known until the traced function has run."
        message = format_status_message(self.status)
        if np.ndim(self.status) or self._parameter_code is None or self._parameter_code < 0:
            return message
        names, code = get_parameter_names(self.w), int(self._parameter_code)
        if self.multipliers and self.status != Status.UNBOUNDED and code >= len(names):
            shapes = enumerate(map(np.shape, self.multipliers))
            rows = [
                f"constraints[{i}]{list(x) or ''}" for i, shape in shapes for x in np.ndindex(shape)
            ]
            return _CONSTRAINT_MESSAGES[Status(int(self.status))].format(
                name=rows[code - len(names)]
            )
        if self.status == Status.NON_FINITE:
            return _NON_FINITE_DERIVATIVE_MESSAGE.format(name=names[code])
        if self.status != Status.UNBOUNDED:
            return message.replace("a parameter", names[code], 1)
        if len(names) > MAX_MASK_SIZE:
            return f"{message} The first that diverges is {names[code]}."
        diverging = [name for index, name in enumerate(names) if code >> index & 1]
        return f"{message} Diverging: {', '.join(diverging)}."

    def __getitem__(self, index: Any) -> Result:
        """Return one problem of a batch, or a selection, by indexing the batch axes."""
        index = index if isinstance(index, tuple) else (index,)
        if len(index) > np.ndim(self.status) or any(item is Ellipsis for item in index):
            raise IndexError(f"The result has {np.ndim(self.status)} batch axes to index.")
        if not any(isinstance(item, jax.core.Tracer) for item in index):
            index = tuple(np.asarray(x) if isinstance(x, list) else x for x in index)
            np.broadcast_to(0, self.status.shape)[index]  # Raises IndexError; JAX would clip.
        arrays, restore_leaves = hide_static_leaves(self)
        return restore_leaves(jax.tree.map(lambda x: x[index], arrays))

    def __repr__(self) -> str:
        if isinstance(self.status, jax.core.Tracer) or not hasattr(self.status, "ndim"):
            return f"Result(status={self.status})"
        if self.status.ndim:
            count, max_steps = np.sum(self.converged), np.max(self.steps, initial=0)
            return f"Result({count} of {self.status.size} converged, steps<={max_steps})"
        w, value = jax.tree.map(_format_truncated_array, (self.w, self.value))
        return f"Result({Status(int(self.status)).name}, steps={self.steps}, {value=}, {w=})"


def warn_if_failed(result: Result) -> None:
    """Emit `ConvergenceWarning` at the caller of the public function, unless `result` is traced."""
    if not isinstance(result.status, jax.core.Tracer) and np.asarray(result.status).any():
        warnings.warn(result.message, ConvergenceWarning, stacklevel=3)


def get_parameter_names(w: Any) -> list[str]:
    """Return a name, such as `slopes[1]`, for each entry of the flattened pytree `w`."""
    names = []
    for path, leaf in jax.tree.leaves_with_path(hide_static_leaves(w)[0]):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "w"
        names += [f"{name}{list(index) or ''}" for index in np.ndindex(leaf.shape)]
    return names


def _format_truncated_array(array: Array) -> str:
    if not hasattr(array, "shape"):
        return Verbatim(repr(array))
    return Verbatim(np.array2string(np.asarray(array), precision=6, threshold=6, edgeitems=2))
