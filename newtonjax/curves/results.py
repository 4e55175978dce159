"""`CurveFit`, the result of `curve_fit`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.curves.coordinates import convert_x, has_batch_axes, is_curve_list, read_columns
from newtonjax.curves.models import CurveModel, evaluate_model
from newtonjax.curves.validation import unpack_nested_curves, validate_point_labels
from newtonjax.result import Status, VersionedState, format_status_message
from newtonjax.runtime.tracing import TracedFunction, call_with_jit, trace_function
from newtonjax.util.environment import require_extra
from newtonjax.util.intervals import Prediction, compute_margin_of_error
from newtonjax.util.text import Verbatim, align_columns

_STATUS_MESSAGES = {
    Status.MAX_STEPS: "Reached the step limit. Raise maxfev, or restart from last_params.",
    Status.STALLED: (
        "Stalled: no step reduces the loss, but the gradient is nonzero. Check that the model is "
        "differentiable at last_params. If y is float32, convert it to float64."
    ),
    Status.INVALID_DATA: (
        "Not fitted: the curve is masked or has fewer points than parameters, or y contains an "
        "infinite value or a negative count."
    ),
    Status.NON_FINITE: (
        "The model or its derivative is not finite at p0, or x or sigma is NaN where y is "
        'not. With loss="poisson", the model must be positive at p0.'
    ),
    Status.UNBOUNDED: (
        "The loss keeps decreasing as the parameters diverge. Add bounds, or simplify the model."
    ),
    Status.UNDETERMINED: (
        "A parameter is not identifiable: y may have no signal, or p0 may be far from the data."
    ),
}
_INFINITE_COVARIANCE = (
    "Covariance of the parameters could not be estimated{scope}, and is infinite: the Jacobian is "
    "singular, or no degrees of freedom remain. Add points, or fix a parameter with equal bounds."
)
_UNRELIABLE_COVARIANCE = (
    "The covariance is NaN{scope}: too many residuals exceed f_scale, so the loss has many local "
    'minima. Raise f_scale to about twice the noise, pass sigma, or use loss="huber".'
)


@dataclass(frozen=True, repr=False, eq=False)
class CurveFit(VersionedState):
    """The result of `curve_fit`. Like SciPy's, it can be unpacked: `popt, pcov = fit`.

    Each array begins with the batch axes of `y`. The results of a failed curve are NaN.

    Attributes:
        names: The parameter names, from the model's signature.
        params: The estimates, on the last axis. `std_errors` has the same shape.
        covariance: The covariance matrix of `params`, on the last two axes. It is infinite if the
            Jacobian is rank-deficient or no degrees of freedom remain, and NaN if `f_scale` is
            too small for the loss `"cauchy"` or `"arctan"`.
        chi_square: `sum((residuals / sigma) ** 2)`; with `loss="poisson"`, Pearson's χ².
        n_used: The number of points that are not missing.
        status: A `Status` code; `INVALID_DATA` for a masked curve or one with too few points.
        last_params: The last iterate, even if the fit failed. NaN if `status` is `INVALID_DATA`.
        on_bound: Whether each of `params` equals one of its bounds.
    """

    _model: Callable[..., Any] = field(metadata={"key": "model"})
    names: list[str]
    params: np.ndarray
    covariance: np.ndarray
    chi_square: np.ndarray
    n_used: np.ndarray
    _degrees_of_freedom: np.ndarray = field(metadata={"key": "degrees_of_freedom"})
    status: np.ndarray
    _mask: np.ndarray = field(metadata={"key": "mask"})
    last_params: np.ndarray
    on_bound: np.ndarray

    @property
    def std_errors(self) -> np.ndarray:
        return np.sqrt(np.diagonal(self.covariance, axis1=-2, axis2=-1))

    @property
    def converged(self) -> np.ndarray:
        return self.status == Status.CONVERGED

    @property
    def message(self) -> str:
        """A description of the statuses of the unmasked curves, with advice on failures."""
        status = self.status[self._mask] if np.ndim(self.status) else self.status
        return format_status_message(status, _STATUS_MESSAGES)

    def at(self, *index: Any) -> CurveFit:
        """Return the fit of the curve or curves at `index` in the batch."""
        if len(index) > np.ndim(self.status):
            raise IndexError(f"Got {len(index)} indices for {np.ndim(self.status)} batch axes.")
        model, names, *arrays = (getattr(self, item.name) for item in fields(self))
        return CurveFit(model, names, *(array[index] for array in arrays))

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """Return Wald intervals at confidence `level`, with (lower, upper) on a new last axis."""
        margin = self._compute_margin_of_error(self.std_errors, level)
        return np.stack([self.params - margin, self.params + margin], axis=-1)

    def predict(self, x: Any, *, interval: float | None = None) -> Any:
        """Evaluate each fitted curve at `x`, of any type and shape that `curve_fit` accepts.

        With a confidence level as `interval`, return a `Prediction` from the delta method.
        """
        batch_shape, model = np.shape(self.status), CurveModel(self._model, len(self.names))

        def predict_curve(x: Any, w: Any, covariance: Any) -> Any:
            # trace_function keeps derivatives finite at singular points, such as log(x) at x = 0.
            curve, _ = trace_function(lambda w, x: evaluate_model(model, x, w), [w], (x,))
            return call_with_jit(_evaluate_with_std_errors, curve, w, covariance)

        with jax.enable_x64():
            x = read_columns(model, unpack_nested_curves(x))
            if len(batch_shape) == 1 and is_curve_list(model, x, batch_shape[0], None):
                return [self.at(i).predict(points, interval=interval) for i, points in enumerate(x)]
            validate_point_labels(x)
            x = jax.tree.map(lambda x: np.asarray(x, float), convert_x(x))
            x_axis = 0 if has_batch_axes(model, x, batch_shape, None) else None
            for _ in batch_shape:
                predict_curve = jax.vmap(predict_curve, (x_axis, 0, 0))
            covariance = None if interval is None else np.asarray(self.covariance, float)
            outputs = predict_curve(x, np.asarray(self.params, float), covariance)
        mean, errors = jax.tree.map(np.array, outputs)
        if interval is None:
            return mean
        margin = self._compute_margin_of_error(errors, interval)
        return Prediction(mean, mean - margin, mean + margin)

    def _compute_margin_of_error(self, errors: np.ndarray, level: float) -> np.ndarray:
        return compute_margin_of_error(errors.T, np.transpose(self._degrees_of_freedom), level).T

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with one row per curve, indexed by the batch index.

        A parameter whose column names would collide with others gets trailing underscores.
        """
        with require_extra("formula"):
            import pandas as pd
        columns: dict[str, Any] = {}
        for i, name in enumerate(_deduplicate_column_names(self.names)):
            columns |= {name: self.params[..., i], f"{name}_error": self.std_errors[..., i]}
        columns |= {"chi_square": self.chi_square, "n_used": self.n_used}
        columns["status"] = np.array([status.name for status in Status])[self.status]
        axes = list(map(range, np.shape(self.status)))
        index = pd.MultiIndex.from_product(axes) if len(axes) > 1 else None
        return pd.DataFrame({name: np.ravel(x) for name, x in columns.items()}, index)

    def summary(self, level: float = 0.95) -> str:
        """Return a text table: estimates with intervals at `level`, or quartiles for a batch."""
        if np.ndim(self.status):
            if not self.converged.any():
                return Verbatim(self.message)
            headers = ["lower quartile", "median", "upper quartile", "median error"]
            quartiles = np.quantile(self.params[self.converged], [0.25, 0.5, 0.75], axis=0)
            errors = self.std_errors[self.converged]
            errors = errors[is_known] if (is_known := ~np.isnan(errors[:, 0])).any() else errors
            columns, notes = [*quartiles, np.median(errors, axis=0)], []
        else:
            headers = ["estimate", "std. error", *(f"{50 + s * 50 * level:g}%" for s in (-1, 1))]
            columns = [self.params, self.std_errors, *self.conf_int(level).T]
            notes = [f"χ² {self.chi_square:.6g} from {self.n_used} points."]
        for i, name in enumerate(self.names):
            if (is_on_bound := self.on_bound[..., i]).any():
                notes.append(f"{name} is on a bound{_format_curve_count(is_on_bound)}.")
        notes += [*get_covariance_warnings(self), self.message]
        rows = [[name, *(f"{x[i]:#.5g}" for x in columns)] for i, name in enumerate(self.names)]
        return Verbatim("\n".join([*align_columns([["", *headers], *rows]), "", *notes]))

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.params, self.covariance))

    def __getitem__(self, index: int) -> np.ndarray:
        return tuple(self)[index]

    def __repr__(self) -> str:
        if np.ndim(self.status):
            return f"CurveFit({np.sum(self.converged)} of {np.sum(self._mask)} curves converged)"
        values = (f"{name}={x:.6g}" for name, x in zip(self.names, self.params, strict=True))
        return f"CurveFit({Status(int(self.status)).name}, {', '.join(values)})"


def get_covariance_warnings(fit: CurveFit) -> list[str]:
    variance = fit.covariance[..., 0, 0]  # A covariance is non-finite in all entries or in none.
    cases = {
        _INFINITE_COVARIANCE: np.isinf(variance),
        _UNRELIABLE_COVARIANCE: np.isnan(variance) & fit.converged,
    }
    return [text.format(scope=_format_curve_count(x)) for text, x in cases.items() if x.any()]


def _format_curve_count(is_affected: np.ndarray) -> str:
    return f" in {is_affected.sum()} of {is_affected.size} curves" if is_affected.ndim else ""


def _deduplicate_column_names(names: list[str]) -> list[str]:
    reserved, columns = {"chi_square", "n_used", "status"}, {}
    for name in sorted(names, key=len):  # Sort by length, so a name `a` reserves `a_error` first.
        column = name
        while {column, f"{column}_error"} & reserved or (column != name and column in names):
            column += "_"
        columns[name] = column
        reserved |= {column, f"{column}_error"}
    return [columns[name] for name in names]


def _evaluate_with_std_errors(curve: TracedFunction, w: Array, covariance: Array | None) -> Any:
    if covariance is None:
        return curve(w), None
    jacobian = jax.jacfwd(curve)(w)
    return curve(w), jnp.sqrt(jnp.sum(jacobian @ covariance * jacobian, axis=-1))
