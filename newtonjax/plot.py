"""Plotting functions that accept `ax` and return the axes. Requires the `plot` extra."""

from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any, Literal

import jax
import numpy as np
from scipy import special

from newtonjax.comparison import Comparison, Run
from newtonjax.curves import CurveFit
from newtonjax.curves.models import is_pointwise
from newtonjax.glm import Fit
from newtonjax.glm.inference.summary import format_term_names
from newtonjax.objectives.functions import Root
from newtonjax.objectives.preparation import build_problem_instance, build_solver_options
from newtonjax.posterior import Posterior
from newtonjax.result import Result, get_parameter_names
from newtonjax.runtime.derivatives import solve_instance
from newtonjax.util.arrays import validate_alignment
from newtonjax.util.environment import require_extra

with require_extra("plot"):
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.colors import LinearSegmentedColormap

# Line colors, from Okabe and Ito's colorblind-safe palette.
_BLUE, _ORANGE = "#0072B2", "#D55E00"
_COLORS = (_BLUE, _ORANGE, "#009E73", "#CC79A7", "#000000", "#E69F00", "#56B4E9")
_GRID_SIZE = 120


def paths(
    comparison: Comparison, coordinates: tuple[int, int] = (0, 1), *, ax: Axes | None = None
) -> Axes:
    """Plot each method's path over the objective's contours.

    `coordinates` selects two of the flattened parameters. The others are fixed at the optimum.
    """
    optimum, pair = _flatten_tree(comparison.optimum)[0], list(coordinates)
    if len(optimum) < 2:
        raise ValueError("paths needs two parameters. For one, use convergence or tangents.")
    iterates = {
        name: _flatten_tree(run.path, len(run.gaps))[:, pair] for name, run in comparison.items()
    }
    # The axis limits ignore iterates whose gap exceeds the initial gap, run.gaps[0].
    bounded = [iterates[name][run.gaps <= run.gaps[0]] for name, run in comparison.items()]
    xs, ys, plane = _build_meshgrid(np.concatenate([optimum[None, pair], *bounded]))
    gaps, points = np.empty(xs.shape), np.tile(optimum, (_GRID_SIZE, 1))
    for row, values in enumerate(np.split(plane, _GRID_SIZE)):
        points[:, pair] = values
        gaps[row] = comparison.gaps_at(points)

    ax = _get_or_create_axes(ax)
    levels = np.unique(np.nanquantile(gaps, np.linspace(0.05, 0.98, 14) ** 2))
    ax.contour(xs, ys, gaps, levels, colors="0.8", linewidths=0.8, linestyles="solid")
    for name, _, style in _assign_line_styles(comparison):
        ax.plot(*iterates[name].T, **style)
    ax.plot(*optimum[pair], "*", color="black", markersize=12, label="optimum", zorder=20)
    names = get_parameter_names(comparison.optimum)
    ax.set(xlim=xs[0, [0, -1]], ylim=ys[[0, -1], 0])
    ax.set_xlabel(names[pair[0]], parse_math=False)
    ax.set_ylabel(names[pair[1]], parse_math=False)
    return _add_legend(ax)


def convergence(
    comparison: Comparison, by: Literal["steps", "seconds"] = "steps", *, ax: Axes | None = None
) -> Axes:
    """Plot each method's optimality gap against `by`: steps, or seconds at a constant step time."""
    if by not in ("steps", "seconds"):
        raise ValueError(f'by must be "steps" or "seconds", not {by!r}.')
    ax, floor = _get_or_create_axes(ax), max(comparison.target / 10, 0)
    for _, run, style in _assign_line_styles(comparison):
        step_width = 1 if by == "steps" else run.seconds / max(run.steps, 1)
        visible = slice(by == "seconds", None)
        ax.plot(step_width * run.path_steps[visible], np.maximum(run.gaps[visible], floor), **style)
    if floor:
        ax.axhline(comparison.target, color="0.5", linestyle=":", label="target")
    ax.set_xscale(**{"value": "symlog", "linthresh": 1} if by == "steps" else {"value": "log"})
    ax.set(xlabel=by, ylabel="gap to the optimum", yscale="log")
    ax.set_xlim(left=0 if by == "steps" else None)
    return _add_legend(ax)


def tangents(
    f: Any, x0: float, args: tuple[Any, ...] = (), *, steps: int = 4, ax: Axes | None = None
) -> Axes:
    """Plot `steps` undamped Newton steps from `x0` toward a root of `f`, with their tangents."""
    instance = build_problem_instance(f if isinstance(f, Root) else Root(f), float(x0), args)
    options = build_solver_options(instance, steps, "pure", history=True)
    history: Any = solve_instance(instance, options).history
    is_recorded = np.isfinite(history.w)
    x, y = np.asarray(history.w)[is_recorded], np.ravel(history.value)[is_recorded]
    grid = np.linspace(*_get_axis_limits(x), 400, dtype=x.dtype)

    ax = _get_or_create_axes(ax)
    ax.axhline(0, color="0.5", linewidth=0.8)
    values = jax.vmap(instance.problem.compute_residuals)(grid[:, None])
    ax.plot(grid, values, color=_BLUE, label="f(x)")
    gap = np.full(len(x) - 1, np.nan)
    lines = np.ravel([x[:-1], x[1:], gap], "F"), np.ravel([y[:-1], 0 * y[1:], gap], "F")
    ax.plot(*lines, "--", color=_ORANGE, label="tangent")
    ax.vlines(x, 0, y, color="0.5", linestyle=":")
    ax.plot(x, y, "o", color="black", markersize=4, label="iterate")
    for k in np.flatnonzero(abs(np.diff(x, prepend=np.inf)) > np.ptp(grid) / 25):
        shift = (0, -13 if y[k] > 0 else 6)
        ax.annotate(f"$x_{{{k}}}$", (x[k], 0), shift, textcoords="offset points", ha="center")
    ax.set(xlabel="x", ylabel="f(x)")
    return _add_legend(ax)


def classifier(
    model: Any,
    X: Any,
    y: Any,
    features: Callable[[np.ndarray], Any] | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot a binary classifier's probability surface and boundary, over data with two columns.

    Args:
        model: Logistic coefficients or their `Result`; a `Posterior` or a `glm.Fit`, which add the
            boundary's 95% confidence band; or a scikit-learn classifier.
        X: The data points, with two columns.
        y: The binary class label of each point.
        features: Maps points to the columns that were fitted. For coefficients, the default
            prepends a constant if there are three coefficients.
    """
    points, (labels, codes) = np.asarray(X, float), np.unique(np.asarray(y), return_inverse=True)
    if points.ndim != 2 or points.shape[1] != 2 or len(labels) != 2:
        raise ValueError("classifier needs X with two columns and y with two classes.")
    xs, ys, plane = _build_meshgrid(points, margin=0.06)
    columns = plane if features is None else np.asarray(features(plane))
    surfaces = _compute_probabilities(model, columns)
    mean, *band = (np.reshape(surface, xs.shape) for surface in surfaces)

    ax = _get_or_create_axes(ax)
    colors = LinearSegmentedColormap.from_list("classes", ["#8FC1DD", "white", "#EDB88F"])
    surface = ax.contourf(xs, ys, mean, np.linspace(0, 1, 11), cmap=colors)
    event = model.event if isinstance(model, Fit) else labels[1]
    ax.figure.colorbar(surface, ax=ax).set_label(f"probability of {event}", parse_math=False)
    for code, (color, marker) in enumerate([(_BLUE, "o"), (_ORANGE, "^")]):
        ax.plot(*points[codes == code].T, marker, color=color, ms=3.5, label=str(labels[code]))
    for name, dashes, lines in ("boundary", "-", [mean]), ("95% band", "--", band):
        for line in lines:
            ax.contour(xs, ys, line, [0.5], colors="black", linestyles=dashes, linewidths=1)
        if lines:
            ax.plot([], [], dashes, color="black", linewidth=1, label=name)
    first, second = getattr(X, "columns", ("x[0]", "x[1]"))
    ax.set_xlabel(first, parse_math=False)
    ax.set_ylabel(second, parse_math=False)
    return _add_legend(ax)


def coefficients(model: Fit | Posterior, level: float = 0.95, *, ax: Axes | None = None) -> Axes:
    """Plot the estimates of one `glm.Fit` or `Posterior`, with confidence intervals at `level`."""
    if np.ndim(model.status if isinstance(model, Fit) else model.valid):
        raise ValueError("coefficients draws one model, not a batch. Select one with model[i].")
    if isinstance(model, Fit):
        classes = model.levels[1:] if model.levels and model.coef.ndim == 2 else None
        names = format_term_names(model.terms, classes)
        values, margin = model.coef.ravel(), model.std_errors.ravel()
        if not np.isnan(margin).all():  # A lasso fit has no intervals.
            margin = model.conf_int(level)[..., 1].ravel() - values
    else:
        names, values = get_parameter_names(model.mean), _flatten_tree(model.mean)[0]
        margin = special.ndtri((1 + level) / 2) * _flatten_tree(model.std_errors)[0]

    ax, rows = _get_or_create_axes(ax), np.arange(len(names))
    ax.axvline(0, color="0.5", linewidth=0.8)
    ax.errorbar(values, rows, xerr=margin, fmt="o", color=_BLUE, capsize=3)
    labels = [f"{names[i]} (no estimate)" if np.isnan(values[i]) else names[i] for i in rows]
    ax.set_yticks(rows, labels, parse_math=False)
    ax.set(xlabel=f"estimate and {100 * level:g}% interval", ylabel="term")
    ax.set_ylim(len(rows) - 0.5, -0.5)
    return ax


def curve(
    fit: CurveFit, x: Any, y: Any, sigma: Any = None, level: float = 0.95, *, ax: Axes | None = None
) -> Axes:
    """Plot a single `fit`, its confidence band at `level`, and the data with error bars `sigma`."""
    if np.ndim(fit.status) or np.ndim(x) != 1 or np.shape(x) != np.shape(y):
        raise ValueError("curve draws one curve over one coordinate. Select it with fit.at().")
    validate_alignment({"x": x, "y": y, "sigma": sigma})
    grid = np.asarray(x, float)
    knots = np.unique(grid[~np.isnan(grid)])
    # Subdivide each interval equally, since the points may be spaced for a log axis.
    indices = np.linspace(0, len(knots) - 1, 4 * _GRID_SIZE)
    fine_grid = np.union1d(np.interp(indices, range(len(knots)), knots), knots)
    # A model that is not pointwise gives different values on a different grid.
    if is_pointwise(fit._model, grid, len(fit.names), len(fine_grid)):
        grid = fine_grid
    mean, lower, upper = np.broadcast_arrays(*fit.predict(grid, interval=level), grid)[:3]
    ax = _get_or_create_axes(ax)
    ax.errorbar(x, y, sigma, fmt="o", color="0.2", markersize=4, label="data")
    ax.plot(grid, mean, color=_BLUE, label="fit" if fit.converged else "no fit")
    label = f"{100 * level:g}% band"
    ax.fill_between(grid, lower, upper, color=_BLUE, alpha=0.25, lw=0, label=label)
    ax.set(xlabel="x", ylabel="y")
    return _add_legend(ax)


def parameter_map(
    fit: CurveFit, name: str, *, errors: bool = False, ax: Axes | None = None
) -> Axes:
    """Plot a heat map of parameter `name`, or its standard error if `errors`. Failures are gray."""
    if np.ndim(fit.status) != 2:
        raise ValueError("parameter_map draws two batch axes. Select a slice with fit.at(...).")
    if name not in fit.names:
        raise ValueError(f"The model has the parameters {fit.names}, and not {name!r}.")
    values = (fit.std_errors if errors else fit.params)[..., fit.names.index(name)]
    ax = _get_or_create_axes(ax)
    finite = values[np.isfinite(values)]
    low, high = np.quantile(finite, [0.01, 0.99]) if finite.size else (0, 1)  # Clips outliers.
    colormap = plt.get_cmap("viridis").with_extremes(bad="0.85")
    image = ax.imshow(values, colormap, vmin=low, vmax=high)
    ax.figure.colorbar(image, ax=ax, label="std. error of " * errors + name, extend="both")
    ax.set(xlabel="column", ylabel="row")
    return ax


def _compute_probabilities(model: Any, columns: np.ndarray) -> tuple[Any, ...]:
    """Return the probability at each row, followed by its interval's endpoints if available."""
    if isinstance(model, Fit):
        return model.predict(columns, interval=0.95)
    if hasattr(model, "predict_proba"):
        return (model.predict_proba(columns)[:, 1],)
    w = model.w if isinstance(model, Result) else model
    w = model.mean if isinstance(model, Posterior) else w
    if len(w) == columns.shape[1] + 1:
        columns = np.insert(columns, 0, 1, axis=1)
    z = columns @ np.asarray(w)
    if not isinstance(model, Posterior):
        return (special.expit(z),)
    errors = np.sqrt(np.sum(columns @ np.asarray(model.covariance) * columns, axis=1))
    return tuple(special.expit(z + special.ndtri(q) * errors) for q in (0.5, 0.025, 0.975))


def _get_or_create_axes(ax: Axes | None) -> Axes:
    return ax or plt.subplots(layout="constrained")[1]


def _add_legend(ax: Axes) -> Axes:
    entries = len(ax.get_legend_handles_labels()[1])
    columns = entries if entries <= 4 else 3
    style = {"ncols": columns, "frameon": False, "columnspacing": 1}
    legend = ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), **style)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return ax


def _assign_line_styles(comparison: Comparison) -> Iterator[tuple[str, Run, dict[str, Any]]]:
    styles = zip(cycle(_COLORS), cycle("os^Dv"), cycle(["-", "--", "-."]))
    for index, (name, run) in enumerate(comparison.items()):
        color, marker, dashes = next(styles)
        style = {"color": color, "marker": marker, "linestyle": dashes, "markersize": 4}
        spacing = None if len(run.gaps) < 30 else 0.08
        yield name, run, style | {"label": name, "markevery": spacing, "zorder": 3 + (index == 0)}


def _flatten_tree(tree: Any, rows: int = 1) -> np.ndarray:
    return np.concatenate([np.reshape(x, (rows, -1)) for x in jax.tree.leaves(tree)], axis=1)


def _get_axis_limits(values: np.ndarray, margin: float = 0.15) -> tuple[float, float]:
    low, high = np.nanmin(values), np.nanmax(values)
    padding = margin * (high - low or 1)
    return low - padding, high + padding


def _build_meshgrid(points: np.ndarray, margin: float = 0.15) -> tuple[np.ndarray, ...]:
    xs, ys = np.meshgrid(*(np.linspace(*_get_axis_limits(x, margin), _GRID_SIZE) for x in points.T))
    return xs, ys, np.column_stack([xs.ravel(), ys.ravel()])
