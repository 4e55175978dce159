"""`curve_fit`: argument validation, and dispatch on whether `y` is an array or a list."""

import warnings
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from newtonjax.curves import batching, coordinates, missing, validation
from newtonjax.curves.batching import CurveBatch, cast_array, fit_batch
from newtonjax.curves.models import CurveModel, get_parameter_names
from newtonjax.curves.problem import CurveEstimate, CurveFitOptions
from newtonjax.curves.results import CurveFit, get_covariance_warnings
from newtonjax.curves.validation import REQUIRED, convert_scipy_options, validate_loss
from newtonjax.result import ConvergenceWarning, Status
from newtonjax.util.padding import scatter_results


def curve_fit(
    model: Callable[..., Any] = REQUIRED,
    x: Any = REQUIRED,
    y: Any = REQUIRED,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = None,
    method: Literal["lm", "trf", "dogbox"] | None = None,
    jac: Any = None,
    *,
    nan_policy: Literal["raise", "omit"] | None = None,
    loss: str = "linear",
    f_scale: float = 1.0,
    mask: Any = None,
    progress: bool | None = None,
    backend: Literal["auto", "native", "xla"] = "auto",
    **options: Any,
) -> CurveFit:
    """Fit `model` to one curve or to a batch of curves, with the interface of SciPy's `curve_fit`.

    The fit uses float64 regardless of `jax_enable_x64`, unless `y` is float32 and that precision
    suffices for the data.

    Args:
        model: `model(x, *params)`, written with `jax.numpy`.
        x: An array with the points on its last axis, after any coordinate axis; or a tuple,
            dictionary or DataFrame of coordinates. Leading batch axes give one `x` per curve.
        y: An array, possibly memory-mapped, with the points on the last axis, after the batch axes.
            NaN marks a missing point. For curves of unequal length, `x` and `y` are lists.
        p0: The initial parameters: an array with the parameters on its last axis, or a mapping by
            name. The default is 1 for each parameter, or a point within `bounds`.
        sigma: The standard deviations, broadcast against `y`; or the covariance of a single curve.
        absolute_sigma: If true, the covariance is not scaled by the reduced χ².
        check_finite: If true, NaN or infinity in `x` or `y` is an error.
        bounds: `(lower, upper)`, each specified like `p0`. Equal bounds fix a parameter.
        method: Accepted as in SciPy. All three values select the same solver.
        jac: Accepted as in SciPy, and never called: JAX differentiates the model.
        nan_policy: `"raise"` rejects NaN. `"omit"` removes each point where `x` or `y` is NaN.
        loss: `"linear"`; SciPy's `"soft_l1"`, `"huber"`, `"cauchy"` or `"arctan"`; or `"poisson"`
            for counts.
        f_scale: The residual, in units of `sigma`, above which a robust loss reduces the weight.
        mask: A Boolean array over the batch axes that selects the curves to fit.
        progress: Whether to show a progress bar, as in `batch_solve`.
        backend: The compilation backend, as in `newton_solve`.
        **options: SciPy's `f`, `xdata` and `ydata`, and the options of its `least_squares` and
            `leastsq`, such as `maxfev` and `xtol`. An unsupported option raises an error.

    Examples:
        >>> def decay(t, height, rate):
        ...     return height * jnp.exp(-rate * t)
        >>> t = np.arange(6.0)
        >>> fit = nj.curve_fit(decay, t, [3 * np.exp(-t / 2), 5 * np.exp(-t / 4)])
        >>> print(fit.names, fit.params.round(4).tolist())
        ['height', 'rate'] [[3.0, 0.5], [5.0, 0.25]]
    """
    model, x, y = validation.resolve_argument_aliases(options, model=model, x=x, y=y)
    tol, max_steps = convert_scipy_options(method, jac, nan_policy, options)
    validate_loss(loss, f_scale, sigma)
    names = get_parameter_names(model, validation.count_parameters(p0))
    curve_model = CurveModel(model, len(names))
    fit_options = CurveFitOptions(
        curve_model, loss, f_scale, bool(absolute_sigma), tol, max_steps, backend, progress
    )
    nan_handling = missing.NanHandling(bool(check_finite), nan_policy)
    with jax.enable_x64():
        batch = _read_curve_batch(curve_model, names, x, y, p0, sigma, bounds, mask)
        fit_curves = _fit_curve_list if isinstance(batch.y, list) else _fit_curve_array
        estimate = fit_curves(fit_options, batch, nan_handling)
    params = estimate.params.copy()
    params[estimate.status != Status.CONVERGED] = np.nan
    on_bound = np.zeros(params.shape, bool)
    if batch.bounds:
        lower, upper = (cast_array(bound, params.dtype) for bound in batch.bounds)
        on_bound = (params <= lower) | (params >= upper)
    fit = CurveFit(model, names, params, *estimate[1:], batch.mask, estimate.params, on_bound)
    if not np.all(fit.converged | ~batch.mask):
        warnings.warn(fit.message, ConvergenceWarning, stacklevel=2)
    for message in get_covariance_warnings(fit):
        from scipy.optimize import OptimizeWarning  # scipy.optimize is slow to import.

        warnings.warn(message, OptimizeWarning, stacklevel=2)
    return fit


def _read_curve_batch(
    model: CurveModel, names: list[str], x: Any, y: Any, p0: Any, sigma: Any, bounds: Any, mask: Any
) -> CurveBatch:
    """Convert `y`, `p0`, `bounds` and `mask` to arrays. `y` stays a list for ragged input."""
    x, bounds = coordinates.read_columns(model, x), validation.split_bounds(bounds)
    validation.validate_curve_labels(x, y, sigma, mask, p0, bounds)
    x, y, sigma = map(validation.unpack_nested_curves, (x, y, sigma))
    if coordinates.is_ragged(model, x, y):
        y, batch_shape = list(y), (len(y),)
    else:
        validation.validate_point_labels(x, y, sigma)
        y = validation.convert_to_array(y, "y")
        if not (y.ndim and y.size):
            raise ValueError(f"y must have the points on its last axis, but has shape {y.shape}.")
        batch_shape = y.shape[:-1]
    shape = (*batch_shape, len(names))
    bounds = validation.convert_bounds(bounds, names, shape)
    p0 = validation.convert_initial_parameters(p0, bounds, names, shape)
    return CurveBatch(x, y, sigma, p0, bounds, validation.convert_mask(mask, batch_shape))


def _fit_curve_array(
    options: CurveFitOptions, batch: CurveBatch, nan_handling: missing.NanHandling
) -> CurveEstimate:
    model, x, y, sigma = options.model, coordinates.convert_x(batch.x), batch.y, batch.sigma
    nan_handling.validate_data(x, y)
    if sigma is not None:
        sigma = validation.convert_to_array(sigma, "sigma")
        if y.ndim > 1 or sigma.shape != y.shape * 2:  # sigma is not a covariance matrix.
            sigma = validation.broadcast_argument(sigma, y.shape, "sigma")
    if y.ndim == 1:
        x, y, sigma = nan_handling.omit_points(x, y, sigma)
        validation.validate_single_curve(y, options.loss)
    is_x_batched = coordinates.has_batch_axes(model, x, y.shape[:-1], y.shape[-1])
    validation.validate_output_shape(model, x, y.shape, is_x_batched)
    if y.ndim > 1:
        y = nan_handling.mask_points(model, x, y, is_x_batched)
    if is_x_batched:
        x = missing.fill_batched_x(model, x, y)
    else:
        x = missing.fill_shared_x(model, x, y, batch.mask)
    validation.validate_sigma(sigma, y)
    batch = batch._replace(x=x, y=y, sigma=sigma, is_x_batched=is_x_batched)
    if y.ndim > 1:
        return fit_batch(options, batch)
    sigma = sigma[None] if np.ndim(sigma) == 2 else sigma
    batch = CurveBatch(x, y[None], sigma, batch.p0[None], batch.bounds, batch.mask[None])
    return CurveEstimate(*(array[0] for array in fit_batch(options, batch)))


def _fit_curve_list(
    options: CurveFitOptions, batch: CurveBatch, nan_handling: missing.NanHandling
) -> CurveEstimate:
    model, curve_count, curves = options.model, len(batch.y), []
    is_sigma_shared = batch.sigma is None or np.isscalar(batch.sigma)
    sigmas = [batch.sigma] * curve_count if is_sigma_shared else batch.sigma
    for name, items in ("x", batch.x), ("sigma", sigmas):
        if isinstance(items, dict) or not hasattr(items, "__len__") or len(items) != curve_count:
            raise ValueError(f"y lists {curve_count} curves, so {name} must have as many items.")
    for index, (x, y, sigma) in enumerate(zip(batch.x, batch.y, sigmas, strict=True)):
        x = coordinates.read_columns(model, x)
        validation.validate_point_labels(x, y, sigma)
        x, y = coordinates.convert_x(x), validation.convert_to_floats(y, "y")
        if any(leaf.shape[-1:] != y.shape for leaf in jax.tree.leaves(x)):
            shapes = f"x of shape {jax.tree.map(np.shape, x)} and y of shape {y.shape}"
            raise ValueError(f"Curve {index} has {shapes}. Their last axes must match.")
        nan_handling.validate_data(x, y)
        if batch.sigma is not None:
            sigma = validation.convert_to_floats(1 if sigma is None else sigma, "sigma")
            sigma = validation.broadcast_argument(sigma, y.shape, "sigma")
        x, y, sigma = nan_handling.omit_points(x, y, sigma)
        validation.validate_sigma(sigma, y[None])
        curves.append((x, y, sigma))
    x, y, _ = max(curves, key=lambda curve: len(curve[1]))
    validation.validate_output_shape(model, x, y.shape, is_x_batched=False)

    estimates = batching.allocate_estimates(curve_count, model.parameter_count, float)
    for indices, (x, y, sigma) in batching.pad_curves(model, curves):
        x = missing.fill_batched_x(model, x, y)
        bounds = tuple(bound[indices] if bound.ndim > 1 else bound for bound in batch.bounds)
        padded = CurveBatch(x, y, sigma, batch.p0[indices], bounds, batch.mask[indices], True)
        scatter_results(estimates, indices, fit_batch(options, padded))
    return estimates
