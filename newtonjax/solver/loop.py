"""The `Algorithm` interface, and the loop that runs every stage of every solve."""

from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from newtonjax.result import History, Status
from newtonjax.solver.batch_ops import count_across_batch, select_tree
from newtonjax.solver.scales import zero_negligible_start
from newtonjax.solver.state import Iterate, SolverInput, State
from newtonjax.solver.status import NEEDS_FALLBACK, RUNNING, select_status

_REQUEUE_COST = 2  # The cost of redoing an iteration in a new sub-batch, relative to one iteration.


class Algorithm:
    """One stage of a solve. Instances are hashable, since they are keys of compiled programs.

    The loop calls `initialize_state`, then `take_step` while the status is RUNNING, then
    `finalize_state`. Under `vmap`, the last two methods also receive finished batch elements.
    """

    # The step count after `initialize_state`. If -1, that method returns a placeholder and the
    # first `take_step` evaluates the initial point, so that the objective is compiled once.
    initial_step_count: int = 0
    is_iterative: ClassVar[bool] = True  # If False, the status after `initialize_state` is final.
    defers_failures: ClassVar[bool] = False  # Whether a NaN derivative gives NEEDS_FALLBACK.
    may_resume: ClassVar[bool] = False  # Whether `finalize_state` may return RUNNING.
    zeroes_start: ClassVar[bool] = False  # Whether `zero_negligible_start` is applied to `w0`.

    def initialize_state(self, inputs: SolverInput, start: Array) -> tuple[Iterate, Any, Any]:
        """Return the first iterate, the algorithm state (any pytree) and the status."""
        raise NotImplementedError

    def get_multipliers(self, state: State) -> Array | None:
        return None

    def get_damping(self, old: State, new: State) -> Array | float:
        """Return the damping of the trial from `old` to `new`, which is 0 for a full step."""
        return 0.0

    def take_step(self, inputs: SolverInput, state: State) -> State:
        """Evaluate a trial point, and accept or reject it."""
        raise NotImplementedError

    def finalize_state(self, inputs: SolverInput, state: State) -> State:
        """Replace PENDING_TERMINATION_TEST by the termination test's status, once per sub-batch."""
        raise NotImplementedError


class StageResult(NamedTuple):
    w: Array
    value: Array
    steps: Array
    status: Array
    history: History | None
    multipliers: Array | None = None


class SubBatch(NamedTuple):
    """The batch elements that iterate in lockstep."""

    size: int = 1
    allow_early_exit: Any = None  # Whether the loop may end with RUNNING elements, to requeue them.

    def should_continue(self, running_count: Array, iteration_count: Array) -> Array:
        """Return False if `running_count` is 0, or if requeuing costs less than an iteration."""
        if self.allow_early_exit is None:
            return running_count > 0
        is_requeue_cheaper = _REQUEUE_COST * iteration_count * running_count < self.size
        return (running_count > 0) & ~(self.allow_early_exit & is_requeue_cheaper)


class _LoopState(NamedTuple):
    state: State
    running_count: Array
    iteration_count: Any


def run_algorithm(
    algorithm: Algorithm, inputs: SolverInput, steps: Any, history: History | None, batch: SubBatch
) -> StageResult:
    """Run one stage from `inputs.w0`, continuing the `steps` and `history` of earlier stages."""
    problem, is_valid = inputs.problem.prepare_data(inputs.w0.dtype)
    start, inputs = inputs.w0, inputs._replace(problem=problem)
    inputs = zero_negligible_start(inputs) if algorithm.zeroes_start else inputs

    def create_loop_state(state: State, iteration_count: ArrayLike) -> _LoopState:
        return _LoopState(state, count_across_batch(state.is_running(inputs)), iteration_count)

    def should_iterate(loop: _LoopState) -> Array:
        return batch.should_continue(loop.running_count, loop.iteration_count)

    @jax.jit  # `vmap` processes a loop body several times, but a jitted call only once.
    def run_iteration(loop: _LoopState) -> _LoopState:
        state = algorithm.take_step(inputs, loop.state)
        if inputs.report_step:
            flags = loop.state.is_running(inputs), (loop.iteration_count == 1) & (steps == 0)
            inputs.report_step(*flags, loop.state, state, algorithm.get_damping(loop.state, state))
        if (interrupts := inputs.interrupt_flags) is not None:
            is_interrupted = interrupts[loop.iteration_count % len(interrupts)] != 0
            status = select_status((is_interrupted, Status.MAX_STEPS), default=state.status)
            state = state._replace(status=status)
        if batch.size > 1:  # Batch elements that are not running keep their state.
            state = select_tree(loop.state.is_running(inputs), state, loop.state)
        return create_loop_state(state, loop.iteration_count + 1)

    def run_loop_and_finalize(loop: _LoopState) -> _LoopState:
        if algorithm.is_iterative:
            loop = lax.while_loop(should_iterate, run_iteration, loop)
        state = jax.jit(lambda state: algorithm.finalize_state(inputs, state))(loop.state)
        return create_loop_state(state, loop.iteration_count)

    point, algorithm_state, status = algorithm.initialize_state(inputs, start)
    is_valid &= inputs.bounds.is_valid()
    status = select_status((is_valid, status), default=Status.INVALID_DATA)
    state = State(point, algorithm_state, status, steps, history).record_history()
    state = state._replace(steps=steps + np.int32(algorithm.initial_step_count))
    if batch.size > 1 and algorithm.is_iterative:
        # Broadcast `state` across the batch, or `vmap` retraces the loop for each unbatched field.
        state = jax.tree.map(lambda x: lax.select(steps >= 0, x, x), state)
    loop = create_loop_state(state, np.int32(1))
    if algorithm.may_resume:
        state = lax.while_loop(should_iterate, run_loop_and_finalize, loop).state
    else:
        state = run_loop_and_finalize(loop).state

    # `state.steps` is -1 after invalid data, or max_steps + 1 after a restart in `finalize_state`.
    limit = np.int32(inputs.max_steps) if isinstance(inputs.max_steps, int) else inputs.max_steps
    state = state._replace(steps=lax.clamp(steps, state.steps, limit)).record_history()
    is_unfinished = (state.status == RUNNING) | (state.status == NEEDS_FALLBACK)
    is_exhausted = is_unfinished & (state.steps == limit)
    status = select_status((is_exhausted, Status.MAX_STEPS), default=state.status)
    return StageResult(
        state.point.w,
        state.point.value,
        state.steps,
        status,
        state.history,
        algorithm.get_multipliers(state),
    )
