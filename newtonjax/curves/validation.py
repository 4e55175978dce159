"""Validation of the arguments of `curve_fit`: SciPy's options, arrays and pandas labels."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from newtonjax.curves.models import CurveModel, trace_model
from newtonjax.curves.problem import LOSS_NAMES
from newtonjax.objectives.preparation import MAX_STEPS
from newtonjax.util.arrays import as_real, validate_alignment
from newtonjax.util.text import Verbatim

type Shape = tuple[int, ...]
type Bounds = tuple[Any, ...]  # (lower, upper), or () if no parameter is bounded.

REQUIRED: Any = Verbatim("<required>")  # Sentinel default for `model`, `x` and `y`.

_SYMMETRY_TOLERANCE = 1e-6  # Maximum |sigma - sigma.T| / max|sigma|; allows float32 rounding error.
_DEFAULT_TOLERANCE = 1e-8  # SciPy's default ftol. Each extra digit costs a Gauss-Newton step.
_MAX_STEP_LIMIT = 2**31 - 1  # The solver counts steps in int32.
_ALIASES = {"model": "f", "x": "xdata", "y": "ydata"}
_TOLERANCES = ("ftol", "xtol", "gtol")
_STEP_LIMITS = ("maxfev", "max_nfev")
# Options that tune SciPy's steps and finite differences, and do not change the solution.
_IGNORED = {"col_deriv", "diag", "diff_step", "epsfcn", "factor", "jac_sparsity", "tr_options"}
_IGNORED |= {"tr_solver", "workers", "x_scale"}
_UNSUPPORTED = {
    "full_output": "Read chi_square, status and message from the result, or call predict().",
    "verbose": "Use progress=True, or print the result's summary().",
    "callback": "The solver is compiled, so it cannot call Python between steps.",
    "args": "Bind the arguments in a closure.",
    "kwargs": "Bind the arguments with functools.partial.",
}


def resolve_argument_aliases(options: dict[str, Any], **arguments: Any) -> list[Any]:
    """Return the values of `arguments`, or of their SciPy aliases, popped from `options`."""
    values = []
    for name, value in arguments.items():
        alias = _ALIASES[name]
        if alias in options and value is not REQUIRED:
            raise TypeError(f"curve_fit() got both {name} and {alias}, which are aliases.")
        values.append(options.pop(alias, value))
        if values[-1] is REQUIRED:
            raise TypeError(f"curve_fit() is missing the argument {name} ({alias} in SciPy).")
    return values


def convert_scipy_options(
    method: str | None, jac: Any, nan_policy: str | None, options: dict[str, Any]
) -> tuple[float, int]:
    for name, value in options.items():
        if name not in {*_TOLERANCES, *_STEP_LIMITS, *_IGNORED, *_UNSUPPORTED}:
            raise TypeError(f"curve_fit() got an unexpected keyword argument {name!r}.")
        if name in _UNSUPPORTED and value:
            raise ValueError(f"{name}={value!r} is not supported. {_UNSUPPORTED[name]}")
    _validate_choice("method", method, ("lm", "trf", "dogbox"))
    _validate_choice("jac", None if callable(jac) else jac, ("2-point", "3-point", "cs"))
    _validate_choice("nan_policy", nan_policy, ("raise", "omit"))
    tol = min([_DEFAULT_TOLERANCE, *_get_stopping_limits(options, _TOLERANCES)])
    max_steps = min(_get_stopping_limits(options, _STEP_LIMITS), default=MAX_STEPS)
    return float(tol), int(min(max_steps, _MAX_STEP_LIMIT))


def validate_loss(loss: str, f_scale: float, sigma: Any) -> None:
    if callable(loss):
        raise ValueError(
            "A callable loss is not supported, since its covariance formula is unknown. Pass the "
            "name of a loss, or minimize the custom loss with newton_solve."
        )
    if loss not in LOSS_NAMES:
        raise ValueError(f"loss must be one of {', '.join(LOSS_NAMES)}, not {loss!r}.")
    if not 0 < f_scale < math.inf:
        raise ValueError(f"f_scale must be a positive number, not {f_scale}.")
    if loss == "poisson" and sigma is not None:
        raise ValueError('loss="poisson" takes no sigma, since the variance equals the mean.')


def _validate_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value is not None and not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name}={value!r} is not supported. Use None or one of {choices}.")


def _get_stopping_limits(options: dict[str, Any], names: tuple[str, ...]) -> list[Any]:
    """Return the values of the options in `names`. In SciPy, None and 0 disable a limit."""
    values = {name: options[name] for name in names if options.get(name) is not None}
    for name, value in values.items():
        if not isinstance(value, numbers.Real) or not float(value) >= 0:
            raise ValueError(f"{name} must be a nonnegative number or None, not {value!r}.")
    return [value for value in values.values() if value]


def convert_to_array(values: Any, name: str) -> np.ndarray:
    """Return a real array with NaN for masked entries. An `np.memmap` is returned unchanged."""
    return values if isinstance(values, np.memmap) else np.asarray(as_real(values, name))


def convert_to_floats(values: Any, name: str) -> np.ndarray:
    return np.asarray(as_real(values, name), float)


def unpack_nested_curves(values: Any) -> Any:
    """Convert an object column with one curve per cell, as from `groupby().agg`, to a list."""
    cells = np.asarray(values if hasattr(values, "dtype") else ())
    is_nested = cells.dtype == object and cells.size and np.ndim(cells.flat[0])
    return list(cells) if is_nested else values


def broadcast_argument(array: np.ndarray, shape: Shape, name: str) -> np.ndarray:
    """Broadcast `array` to `shape`, or to `shape[-1:]` if `array.ndim <= 1`."""
    try:
        broadcast = np.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(f"{name} has shape {array.shape}, incompatible with {shape}.") from None
    return broadcast if array.ndim > 1 else np.broadcast_to(array, shape[-1:])


def convert_mask(mask: Any, batch_shape: Shape) -> np.ndarray:
    if mask is None:
        return np.ones(batch_shape, bool)
    values = convert_to_array(mask, "mask")
    if values.shape != batch_shape:
        raise ValueError(f"mask must have the batch shape {batch_shape}, not {values.shape}.")
    if (invalid := values[(values != 0) & (values != 1)]).size:
        raise ValueError(
            f"mask must contain only True and False, or 1 and 0, but contains {invalid[0]}. "
            "Replace missing or masked entries, and pass a comparison such as mask > 0."
        )
    return np.array(values, bool)


def count_parameters(p0: Any) -> int | None:
    if p0 is None:
        return None
    return len(p0) if isinstance(p0, Mapping) else (1, *convert_to_floats(p0, "p0").shape)[-1]


def split_bounds(bounds: Any) -> Bounds:
    if bounds is None:
        return ()
    if hasattr(bounds, "lb"):
        return bounds.lb, bounds.ub
    if isinstance(bounds, Mapping) or hasattr(bounds, "iloc") or len(bounds) != 2:
        raise ValueError("bounds must be a pair: (all lower bounds, all upper bounds).")
    return bounds[0], bounds[1]


def convert_bounds(bounds: Bounds, names: list[str], shape: Shape) -> Bounds:
    """Return `(lower, upper)` as arrays. A parameter omitted from named bounds is unbounded."""
    if not bounds:
        return ()
    lower, upper = (
        broadcast_argument(_order_parameters(side, names, "bounds", default), shape, "bounds")
        for side, default in zip(bounds, (-np.inf, np.inf), strict=True)
    )
    if np.any(lower > upper):
        raise ValueError("Each lower bound must be at most its upper bound, in (lower, upper).")
    return () if np.isinf(lower).all() and np.isinf(upper).all() else (lower, upper)


@np.errstate(invalid="ignore")
def convert_initial_parameters(p0: Any, bounds: Bounds, names: list[str], shape: Shape) -> Any:
    """Broadcast `p0` to `shape`. As in SciPy, the default is 1 or a point inside the bounds."""
    if p0 is None:
        lower, upper = bounds or (-np.inf, np.inf)
        cases = [np.isfinite(lower) & np.isfinite(upper), np.isfinite(lower), np.isfinite(upper)]
        p0 = np.select(cases, [(lower + upper) / 2, lower + 1, upper - 1], 1)
    p0 = _order_parameters(p0, names, "p0")
    return np.broadcast_to(broadcast_argument(p0, shape, "p0"), shape)


def _order_parameters(
    values: Any, names: list[str], argument: str, default: float | None = None
) -> np.ndarray:
    """Return `values` with the parameters on the last axis, in the order of `names`."""
    keys = list(values.keys()) if isinstance(values, Mapping) or hasattr(values, "iloc") else None
    # pandas' default labels 0, 1, ... are matched by position.
    if keys is None or (hasattr(values, "iloc") and keys == list(range(len(names)))):
        return convert_to_floats(values, argument)
    is_complete = default is not None or len(keys) == len(names)
    if not (is_complete and len(set(keys)) == len(keys) and set(keys) <= set(names)):
        raise ValueError(
            f"{argument} has the labels {keys}, but the model's parameters are {names}. "
            "Use those names, or pass an array to match by position."
        )
    columns = [convert_to_floats(values.get(name, default), argument) for name in names]
    return np.stack(np.broadcast_arrays(*columns), axis=-1)


def validate_single_curve(y: np.ndarray, loss: str) -> None:
    if (indices := np.flatnonzero(np.isinf(y))).size:
        raise ValueError(f"y[{indices[0]}] is infinite. Use NaN for a missing point.")
    if loss == "poisson" and np.any(y < 0):
        raise ValueError(f'loss="poisson" needs counts, but y contains {np.nanmin(y)}.')


def validate_output_shape(model: CurveModel, x: Any, y_shape: Shape, is_x_batched: bool) -> None:
    shape = trace_model(model, x, len(y_shape) - 1 if is_x_batched else 0).out_avals[0].shape
    is_column_vector = len(y_shape) > 1 and y_shape[-1] == 1 and model.parameter_count > 1
    if shape not in ((), y_shape[-1:]) or is_column_vector:
        raise ValueError(
            f"The model returns shape {shape} for x of shape {jax.tree.map(np.shape, x)}, and y "
            f"has shape {y_shape}. The points of a curve must be on the last axis of both."
        )


def validate_sigma(sigma: np.ndarray | None, y: np.ndarray) -> None:
    """Raise `ValueError` unless `sigma` is a valid covariance matrix or standard deviations > 0."""
    if sigma is None:
        return
    if sigma.ndim > y.ndim:
        is_symmetric = np.allclose(sigma, sigma.T, atol=_SYMMETRY_TOLERANCE * np.max(abs(sigma)))
        if not (is_symmetric and np.linalg.eigvalsh(sigma)[0] > 0):
            raise ValueError("A covariance matrix sigma must be symmetric positive definite.")
        return
    # In a batch, NaN in sigma raises no error; the affected curve gets the status NON_FINITE.
    is_invalid = sigma <= 0 if y.ndim > 1 else ~(sigma > 0)
    if np.any(is_invalid) and np.any(is_invalid & ~np.isnan(y)):
        raise ValueError(f"sigma must be positive, but contains {sigma[is_invalid][0]}.")


def validate_curve_labels(x: Any, y: Any, sigma: Any, mask: Any, p0: Any, bounds: Bounds) -> None:
    """Raise `ValueError` if the pandas inputs with one row per curve have different indexes."""
    if _has_point_index(y):  # y is a single curve.
        return
    inputs = {"y": y, "mask": mask}
    has_nested_curves = isinstance(unpack_nested_curves(y), list) and hasattr(y, "iloc")
    for name, value in {"x": x, "sigma": sigma}.items():
        if not isinstance(value, list):  # A Series inside a list is indexed by point, not by curve.
            for label, item in _find_pandas_inputs(**{name: value}).items():
                if has_nested_curves or not _has_point_index(item):
                    inputs[label] = item
    for name, value in zip(("p0", "bounds[0]", "bounds[1]"), (p0, *bounds), strict=False):
        if not _is_pandas_object(value, ndim=1):  # A Series is indexed by parameter name.
            inputs |= _find_pandas_inputs(**{name: value})
    validate_alignment(inputs)


def validate_point_labels(x: Any, y: Any = None, sigma: Any = None) -> None:
    """Raise `ValueError` if the point labels (Series index or DataFrame columns) differ."""
    inputs = _find_pandas_inputs(x=x, sigma=sigma)
    if _is_pandas_object(y, ndim=2):  # Each DataFrame has a row per curve and a column per point.
        inputs = {name: _get_first_row(value) for name, value in inputs.items()}
    elif _is_pandas_object(sigma, ndim=2):
        inputs["sigma.T"] = sigma.T
        if np.ndim(y) > 1:
            del inputs["sigma"]
    for name, curve in (_find_pandas_inputs(y=y) or {"y": None}).items():
        validate_alignment({name: _get_first_row(curve), **inputs})


def _find_pandas_inputs(**inputs: Any) -> dict[str, Any]:
    result = {}
    for name, value in inputs.items():
        if hasattr(value, "iloc"):
            result[name] = value
        elif isinstance(value, (Mapping, list, tuple)):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            result |= {f"{name}[{key!r}]": item for key, item in items if hasattr(item, "iloc")}
    return result


def _is_pandas_object(value: Any, ndim: int) -> bool:
    return hasattr(value, "iloc") and value.ndim == ndim


def _has_point_index(value: Any) -> bool:
    return _is_pandas_object(value, ndim=1) and unpack_nested_curves(value) is value


def _get_first_row(value: Any) -> Any:
    return value.iloc[0] if _is_pandas_object(value, ndim=2) and len(value) else value
