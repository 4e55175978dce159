"""The table that `verbose=True` prints while a solve runs."""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from newtonjax.result import History
from newtonjax.runtime.problem_instance import ProblemInstance
from newtonjax.solver.problem import RootFindingProblem
from newtonjax.solver.state import State

_HEADER = f"{'step':>6}{'value':>18}{'gradient norm':>15}{'step length':>13}{'damping':>10}"


def report_step(
    instance: ProblemInstance,
    is_running: Array,
    is_first: Array,
    old: State,
    new: State,
    damping: Array,
) -> None:
    """Print the row of the step from `old` to `new`. The value of a root is its residual norm."""
    w, value, grad = new.point
    _, value, norm = instance.convert_history_row(History(w, value, jnp.linalg.norm(grad)))
    value = norm if isinstance(instance.problem, RootFindingProblem) else value
    row = [new.steps, value, norm, jnp.linalg.norm(w - old.point.w), damping]
    _print_on_host(jnp.stack([jnp.asarray(x, w.dtype) for x in (is_running, is_first, *row)]))


@custom_vmap
def _print_on_host(rows: Array) -> tuple[()]:
    jax.debug.callback(_print_rows, rows)
    return ()


@_print_on_host.def_vmap
def _print_batch(batch_size: int, is_batched: Any, rows: Array) -> tuple[tuple[()], tuple[()]]:
    return _print_on_host(rows), ()  # The default rule would compile one callback per element.


def _print_rows(rows: Array) -> None:
    table = np.asarray(rows).reshape(-1, rows.shape[-1])
    for _, is_first, step, value, norm, length, damping in table[table[:, 0] != 0]:
        if is_first and rows.ndim == 1:
            print(_HEADER)
        print(f"{step:6.0f}{value:18.10g}{norm:15.3e}{length:13.3e}{damping:10.2g}", flush=True)


@cache
def get_print_effects() -> frozenset[Any]:
    return frozenset(jax.make_jaxpr(_print_on_host)(np.zeros(1)).effects)
