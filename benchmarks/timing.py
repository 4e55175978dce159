"""Time several solvers on one workload, at equal accuracy."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

# Each baseline solver is timed at the loosest of these tolerances whose error is <= `accuracy`.
TOLERANCES = (0.3, 0.1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 1e-6, 1e-7, 1e-8, 1e-10)
# Timing repeats for TIME_BUDGET_SECONDS, with between MIN_REPEATS and MAX_REPEATS repetitions.
TIME_BUDGET_SECONDS, MIN_REPEATS, MAX_REPEATS = 2, 3, 200

# A solver call, which returns the solution and the step count.
Solve = Callable[[], tuple[ArrayLike, ArrayLike]]


class Solver(NamedTuple):
    name: str
    solve: Solve
    first_call_seconds: float
    error: float
    mean_steps: float


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the elapsed seconds and the output of `function()`."""
    start = time.perf_counter()
    output = jax.block_until_ready(function())
    return time.perf_counter() - start, output


def measure_min_time(function: Callable[[], Any], repeats: int) -> float:
    return min(time_call(function)[0] for _ in range(repeats))


def compute_error_quantile(w: ArrayLike, expected: np.ndarray, quantile: float) -> float:
    """Return the `quantile`, over the batch, of each problem's maximum relative error in `w`.

    The relative error is `abs(w - expected) / max(1, abs(expected))`.
    """
    errors = abs(np.asarray(w) - expected) / np.maximum(1, abs(expected))
    max_errors = np.nan_to_num(errors, nan=np.inf).reshape(len(errors), -1).max(axis=1)
    return float(np.quantile(max_errors, quantile, method="higher"))


def measure_solver_time_and_error(
    name: str, solve: Solve, expected: np.ndarray, quantile: float = 1
) -> Solver:
    """Call `solve` once, and return a `Solver` with its time, error and mean step count.

    The error is the batch `quantile` of the errors relative to `expected`.
    """
    seconds, (w, steps) = time_call(solve)
    return Solver(
        name, solve, seconds, compute_error_quantile(w, expected, quantile), float(np.mean(steps))
    )


def tune_tolerance(
    name: str,
    solve: Callable[[float], tuple[ArrayLike, ArrayLike]],
    expected: np.ndarray,
    accuracy: float,
    tolerances: Iterable[float] = TOLERANCES,
    quantile: float = 1,
) -> Solver:
    """Return the `Solver` at the loosest of `tolerances` whose error is at most `accuracy`.

    If no tolerance reaches `accuracy`, return the `Solver` with the lowest error.
    """
    trials = []
    for tol in tolerances:
        trials.append(
            measure_solver_time_and_error(
                f"{name} ({tol:g})", partial(solve, tol), expected, quantile
            )
        )
        if trials[-1].error <= accuracy:
            break
    best = min(trials, key=lambda trial: np.nan_to_num(trial.error, nan=np.inf))
    return best._replace(first_call_seconds=trials[0].first_call_seconds)


def compare_solver_times(
    title: str, solvers: list[Solver], accuracy: float, fit_count: int = 1
) -> list[float]:
    """Time `solvers` in alternation, print a table, and return each solver's minimum time.

    The newtonjax solvers must precede the baseline solvers in `solvers`.
    """
    times = []
    while len(times) < MIN_REPEATS or (
        np.sum(times) < TIME_BUDGET_SECONDS and len(times) < MAX_REPEATS
    ):
        times.append([time_call(solver.solve)[0] for solver in solvers])
    min_times = np.min(times, axis=0).tolist()
    print(f"\n{title}\n  {'':38}{'ms':>9}{'ratio':>7}{'error':>9}{'steps':>7}{'first, s':>10}")
    for solver, seconds in zip(solvers, min_times, strict=True):
        note = "" if solver.error <= accuracy else "  (misses the accuracy)"
        print(
            f"  {solver.name:38}{1e3 * seconds:9.2f}{seconds / min_times[0]:7.2f}"
            f"{solver.error:9.1e}{solver.mean_steps:7.1f}{solver.first_call_seconds:10.2f}{note}"
        )
    first_baseline_index = sum(solver.name.startswith("newtonjax") for solver in solvers)
    ratio = min(min_times[first_baseline_index:]) / min_times[0]
    print(f"  => {ratio:.2f}x the fastest peer, {fit_count / min_times[0]:,.0f} fits/s", flush=True)
    return min_times
