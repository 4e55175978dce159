"""Benchmark of Newton's method against optax optimizers at the same target accuracy."""

import copy
import math
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from newtonjax.objectives.families import Family, is_builtin
from newtonjax.objectives.preparation import build_problem_instance, build_solver_options
from newtonjax.objectives.registry import ObjectiveLike, as_objective
from newtonjax.result import VersionedState, warn_if_failed
from newtonjax.runtime.derivatives import solve_instance
from newtonjax.runtime.problem_instance import ProblemInstance
from newtonjax.runtime.tracing import call_with_jit
from newtonjax.solver.problem import Problem
from newtonjax.util.environment import set_target_platform
from newtonjax.util.static import hide_static_leaves, restore_static_leaves
from newtonjax.util.text import align_columns

sys.modules[f"{__name__}.race"] = sys.modules[__name__]  # The module name in older pickles.

_SEARCH_STEPS = 200  # The step limit for each learning rate in the grid search.
_SEARCH_FACTORS = 2.0 ** np.arange(-14, 5, 0.5)  # Multiples of `typical_rate` to try.
_CANDIDATE_RATE_COUNT = 3  # Number of best grid-search rates rerun for `optimizer_steps` steps.
_MAX_PATH_ELEMENTS = 1 << 24  # Maximum elements stored in `Run.path`; a longer path is subsampled.
_MAX_TIMING_RUNS = 5
_TARGET_MARGIN = 1.5  # `reached` allows this ratio of final to target gap, for rounding error.

type _OptimizerFactory = Callable[[ArrayLike], optax.GradientTransformation]


@dataclass(frozen=True, eq=False)
class Run(VersionedState):
    """The performance of one method. A *gap* is the absolute error of the objective value.

    Attributes:
        steps: The number of steps to reach the target gap, or the step limit.
        reached: Whether the method reached the target gap.
        seconds: The wall time of `steps` steps in a compiled loop; the minimum of up to five runs.
        compile_seconds: The time to trace and compile that loop.
        gap: The gap after the last step.
        learning_rate: The learning rate selected by the grid search, or None without a search.
        path: The iterates, on a new leading axis. Subsampled above 2**24 elements.
        path_steps: The step number of each iterate in `path`.
        gaps: The gap of each iterate in `path`.
    """

    steps: int
    reached: bool
    seconds: float
    compile_seconds: float
    gap: float
    learning_rate: float | None
    path: Any = field(repr=False)
    path_steps: np.ndarray = field(repr=False)
    gaps: np.ndarray = field(repr=False)


@dataclass(eq=False, repr=False)
class Comparison(dict[str, Run], VersionedState):
    """A dictionary from each method's name to its `Run`. It prints as a table.

    Attributes:
        optimum: The parameters found by Newton's method. Gaps are relative to its objective value.
        target: The optimality gap (absolute error of the objective) at which each method stops.
    """

    optimum: Any
    target: float
    _optimal_value: float = field(metadata={"key": "optimal_value"})
    # A traced function cannot be pickled, but `(family, args)` rebuilds a built-in model.
    _model: tuple[Family, tuple[Any, ...]] | None = field(metadata={"key": "model"})
    _instance: ProblemInstance | None = None

    def gaps_at(self, points: Any) -> np.ndarray:
        """Return the optimality gap at each row of flattened parameters in `points`.

        After pickling, this method is available only if the objective is a built-in `Family`.
        """
        if self._instance is None:
            if self._model is None:
                raise ValueError("This Comparison was pickled without f. Call compare again.")
            self._instance = build_problem_instance(self._model[0], self.optimum, self._model[1])
        return _compute_objective_values(self._instance, points) - self._optimal_value

    def __copy__(self) -> Comparison:
        """Keep `_instance`, which the default copy through `__getstate__` would drop."""
        duplicate = replace(self)
        duplicate.update(self)
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Comparison:
        duplicate = replace(self, optimum=copy.deepcopy(self.optimum, memo))
        duplicate.update(copy.deepcopy(dict(self), memo))
        return duplicate

    def __repr__(self) -> str:
        rows = [["method", "steps", "seconds", "compile s", "final gap", "reached", "rate"]]
        for name, run in self.items():
            cells = f"{run.steps} {run.seconds:.6f} {run.compile_seconds:.2f} {run.gap:.1e}"
            rate = "-" if run.learning_rate is None else f"{run.learning_rate:.2g}"
            rows.append([name, *cells.split(), "yes" if run.reached else "no", rate])
        footer = f"Each method stops at a gap of {self.target:.1e}."
        return "\n".join([*align_columns(rows), footer])


def compare(
    f: ObjectiveLike,
    w0: Any,
    args: tuple[Any, ...] = (),
    *,
    optimizers: Mapping[str, optax.GradientTransformation] | None = None,
    maximize: bool = False,
    accuracy: float = 1e-8,
    optimizer_steps: int = 10_000,
    **options: Any,
) -> Comparison:
    """Run Newton's method and optax optimizers to the same objective value, and time each.

    Args:
        f: The objective. `f`, `w0`, `args`, `maximize` and `options` are as in `newton_solve`.
            `method="pure"` adds a row for undamped Newton steps.
        optimizers: optax transformations by name, run as given. The default is Adam, L-BFGS and
            `"Gradient descent"`, which is named `"Gradient ascent"` for a `Family` or with
            `maximize`. A grid search selects the learning rates of Adam and gradient descent.
        accuracy: The target gap as a fraction of the initial gap, limited by rounding error.
        optimizer_steps: The maximum number of steps of each optax optimizer.

    Examples:
        >>> def loss(w):
        ...     return (w[0] - 1) ** 2 + 50 * (w[1] - w[0]) ** 2
        >>> runs = nj.compare(loss, [0.0, 0.0], optimizers={"SGD": optax.sgd(0.005)})
        >>> runs["Newton"].steps, runs["SGD"].steps > 500
        (1, True)
    """
    for name, optimizer in (optimizers or {}).items():
        if not hasattr(optimizer, "update"):
            raise TypeError(f"optimizers[{name!r}] must be a transformation, as optax.sgd(0.1) is.")
    bounds, has_aux = options.pop("bounds", None), options.pop("has_aux", False)
    objective, tol = as_objective(f), options.pop("tol", None)
    w0 = hide_static_leaves(w0)[0]
    instance = build_problem_instance(objective, w0, args, maximize, bounds, has_aux, tol)
    instance = jax.device_put(instance)
    options.pop("history", None)
    methods = {"Newton": options}
    if options.get("method") == "pure":
        methods = {"Newton": options | {"method": "auto"}, "Newton (pure)": options}

    result = solve_instance(instance, build_solver_options(instance, **methods["Newton"]))
    warn_if_failed(result)
    start = _initialize_optimizer(optax.sgd, instance, 0.0)
    minimum = float(_compute_objective_values(instance, instance.layout.ravel(result.w)[None])[0])
    initial_gap = float(start.value) - minimum
    rounding_error = float(8 * np.finfo(instance.layout.dtype).eps * abs(minimum))
    # If Newton's method failed, `target` is -inf, so every method runs to its step limit.
    target = max(accuracy * initial_gap, rounding_error) if result.converged else -math.inf
    model = (objective, tuple(args)) if is_builtin(objective) else None
    comparison = Comparison(restore_static_leaves(result.w), target, minimum, model, instance)
    runner = _ComparisonRunner(instance, minimum, target, optimizer_steps)

    for name, method_options in methods.items():
        comparison[name] = runner.run_newton(method_options)
    if optimizers is None:
        slope = float(optax.tree.norm(start.grad, squared=True))
        distance = float(optax.tree.norm(optax.tree.sub(result.w, start.w), ord="inf"))
        is_ascent = maximize or isinstance(objective, Family)  # A likelihood is maximized.
        name = "Gradient ascent" if is_ascent else "Gradient descent"
        comparison[name] = runner.run_optimizer(optax.sgd, initial_gap / slope if slope else 1.0)
        comparison["Adam"] = runner.run_optimizer(optax.adam, distance)
        optimizers = {"L-BFGS": optax.lbfgs()}
    for name, optimizer in optimizers.items():
        comparison[name] = runner.run_optimizer(lambda _, fixed=optimizer: fixed)  # type: ignore[misc]
    return comparison


class _ComparisonRunner(NamedTuple):
    instance: ProblemInstance
    minimum: float
    target: float
    max_steps: int

    def run_newton(self, keywords: dict[str, Any]) -> Run:
        instance, options = self.instance, build_solver_options(self.instance, **keywords)
        steps = int(solve_instance(instance, options).steps)
        history = solve_instance(instance, replace(options, max_steps=steps, history=True)).history
        assert history is not None
        path = jax.vmap(instance.layout.ravel)(history.w)
        gaps = _compute_objective_values(instance, path) - self.minimum
        steps = int(indices[0]) if (indices := np.flatnonzero(gaps <= self.target)).size else steps
        options = replace(options, max_steps=steps)
        solve, compile_seconds = _time_compilation(lambda x: solve_instance(x, options), instance)
        times = _measure_min_wall_time(lambda: solve(instance)), compile_seconds
        return self._build_run(np.arange(steps + 1), path[: steps + 1], times)

    def run_optimizer(self, factory: _OptimizerFactory, typical_rate: float | None = None) -> Run:
        """Run an optax optimizer. With `typical_rate`, first search for the best learning rate."""
        instance, to_float = self.instance, self.instance.layout.dtype.type
        start = _initialize_optimizer(factory, instance, to_float(1))
        target_value = to_float(self.minimum + self.target)
        loop_args = instance, to_float(1), start, target_value, np.int32(0)
        loop, compile_seconds = _time_compilation(partial(_run_optimizer_loop, factory), *loop_args)

        def run_loop(rate: float, limit: int = self.max_steps, state: Any = start) -> _LoopState:
            return loop(instance, to_float(rate), state, target_value, np.int32(limit))

        def score_learning_rate(rate: float, limit: int = self.max_steps) -> tuple[float, int]:
            final = run_loop(rate, limit)
            value = np.nan_to_num(float(final.value), nan=np.inf)
            return max(value, target_value), int(final.steps)

        rate = 1.0
        if typical_rate is not None:
            score_short_run = partial(score_learning_rate, limit=min(_SEARCH_STEPS, self.max_steps))
            ranked_rates = sorted(typical_rate * _SEARCH_FACTORS, key=score_short_run)
            rate = float(min(ranked_rates[:_CANDIDATE_RATE_COUNT], key=score_learning_rate))

        steps = int(run_loop(rate).steps)
        stride = max(1, math.ceil(steps * instance.layout.size / _MAX_PATH_ELEMENTS))
        path_steps, state, path = np.append(np.arange(0, steps, stride), steps), start, []
        for limit in path_steps:
            state = run_loop(rate, limit, state)
            path.append(np.concatenate(jax.tree.leaves(jax.device_get(state.w)), axis=None))
        times = _measure_min_wall_time(lambda: run_loop(rate)), compile_seconds
        run = self._build_run(path_steps, np.stack(path), times)
        return run if typical_rate is None else replace(run, learning_rate=rate)

    def _build_run(self, steps: np.ndarray, path: ArrayLike, times: tuple[float, float]) -> Run:
        gaps = _compute_objective_values(self.instance, path) - self.minimum
        reached = bool(gaps[-1] <= _TARGET_MARGIN * self.target)
        iterates = restore_static_leaves(self.instance.layout.unravel(np.asarray(path)))
        return Run(int(steps[-1]), reached, *times, float(gaps[-1]), None, iterates, steps, gaps)


class _LoopState(NamedTuple):
    w: Any  # The parameters as a pytree like w0, since an optimizer may depend on the structure.
    value: Array
    grad: Any
    optimizer_state: optax.OptState
    steps: Array


def _initialize_optimizer(
    factory: _OptimizerFactory, instance: ProblemInstance, rate: ArrayLike
) -> _LoopState:
    w = _project_to_bounds(instance, instance.w)
    value, grad = jax.value_and_grad(partial(_evaluate_loss, instance))(w)
    return _LoopState(w, value, grad, factory(rate).init(w), jnp.int32(0))


def _run_optimizer_loop(
    factory: _OptimizerFactory,
    instance: ProblemInstance,
    rate: ArrayLike,
    start: _LoopState,
    target: Array,
    max_steps: Array,
) -> _LoopState:
    """Iterate until the objective value is at most `target` or is NaN, up to step `max_steps`."""
    loss = partial(_evaluate_loss, instance)
    optimizer = optax.with_extra_args_support(factory(rate))
    # Reuse the value and gradient cached by a line search, unless bounds may project the iterate.
    stored_grads = optax.tree.get_all_with_path(start.optimizer_state, "grad")
    can_reuse = any(grad is not None for _, grad in stored_grads) and instance.bounds is None

    def take_step(old: _LoopState) -> _LoopState:
        extra_args = {"value": old.value, "grad": old.grad, "value_fn": loss}
        updates, state = optimizer.update(old.grad, old.optimizer_state, old.w, **extra_args)
        w = _project_to_bounds(instance, optax.apply_updates(old.w, updates))
        if can_reuse:
            value, grad = optax.value_and_grad_from_state(loss)(w, state=state)
        else:
            value, grad = jax.value_and_grad(loss)(w)
        return _LoopState(w, value, grad, state, old.steps + 1)

    return lax.while_loop(lambda x: (x.value > target) & (x.steps < max_steps), take_step, start)


def _evaluate_loss(instance: ProblemInstance, w: Any) -> Array:
    return instance.problem.compute_value(instance.layout.ravel(w))


def _project_to_bounds(instance: ProblemInstance, w: Any) -> Any:
    return instance.layout.unravel(instance.flat_bounds.clip(instance.layout.ravel(w)))


def _compute_objective_values(instance: ProblemInstance, points: ArrayLike) -> np.ndarray:
    points = np.asarray(points, instance.layout.dtype)
    return np.asarray(call_with_jit(_map_objective, instance.problem, points), float)


def _map_objective(problem: Problem, points: Array) -> Array:
    return lax.map(problem.compute_value, points)


def _time_compilation(fn: Callable[..., Any], *args: Any) -> tuple[Callable[..., Any], float]:
    start = time.perf_counter()
    with set_target_platform():
        program = jax.jit(fn).lower(*args).compile()
    return program, time.perf_counter() - start


def _measure_min_wall_time(run: Callable[[], Any]) -> float:
    """Return the minimum wall time of `run`, repeated for 1 second or `_MAX_TIMING_RUNS` calls."""
    times: list[float] = []
    while len(times) < _MAX_TIMING_RUNS and sum(times) < 1:
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return min(times)
