"""Unit tests of the termination criteria. Each test varies one metric at a time."""

import jax
import numpy as np
import pytest

from newtonjax import Status
from newtonjax.solver import degeneracy, termination
from newtonjax.solver.loop import SubBatch
from newtonjax.solver.problem import Problem
from newtonjax.solver.scales import Reduction
from newtonjax.solver.state import Bounds, Iterate, SolverInput
from newtonjax.solver.status import NEEDS_FALLBACK, PENDING_TERMINATION_TEST, RUNNING, decode_status

INPUTS = SolverInput(Problem(), np.ones(1), Bounds(), None, 100)
QUADRATIC_CONVERGENCE = {
    "is_regular": True,
    "step_norm": 1e-9,
    "contraction_ratio": 1e-4,
    "hessian_change": 2e-4,
    "is_within_noise": False,
    "tolerance": termination.get_relative_tolerance(INPUTS),
}


def make_convergence_metrics(**changes):
    fields = QUADRATIC_CONVERGENCE | changes
    return termination.ConvergenceMetrics(**{name: np.array(x) for name, x in fields.items()})


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"is_regular": False}, False),
        ({"step_norm": 1e-6, "contraction_ratio": 1e-9}, False),
        ({"step_norm": 1e-20, "hessian_change": 0.5}, False),
        ({"contraction_ratio": 0.1}, False),
        ({"contraction_ratio": 1.0, "is_within_noise": True}, True),
        ({"contraction_ratio": 0.5, "is_within_noise": True}, False),
        ({"contraction_ratio": 1e4, "is_within_noise": True}, False),
        ({"hessian_change": np.nan}, False),
    ],
)
def test_has_converged_requires_every_condition(changes, expected):
    assert jax.jit(termination.has_converged)(make_convergence_metrics(**changes)) == expected


@pytest.mark.parametrize(
    ("step_norm", "changes", "expected"),
    [
        (1.0, {}, RUNNING),
        (1.0, {"stall_count": 8}, NEEDS_FALLBACK),
        (1.0, {"step_count": 200}, NEEDS_FALLBACK),
        (1.0, {"is_step_exhausted": True}, NEEDS_FALLBACK),
        (1e-9, {"stall_count": 8}, PENDING_TERMINATION_TEST),
        (1e-9, {"needs_fallback": True}, NEEDS_FALLBACK),
        (1e-9, {"has_diverged": True}, Status.UNBOUNDED),
    ],
)
def test_check_termination_applies_its_conditions_in_order(step_norm, changes, expected):
    metrics = termination.IterationMetrics(make_convergence_metrics(step_norm=step_norm), 7, 199)
    options = termination.TerminationOptions(True, 8, 200, NEEDS_FALLBACK)
    assert termination.check_termination(metrics._replace(**changes), options)[0] == expected


@pytest.mark.parametrize(
    ("changes", "actual", "expected"),
    [
        ({}, 1.0, True),
        ({}, 1.01, False),
        ({"hessian_change": 0.1, "contraction_ratio": 0.05}, 1.01, True),
        ({"hessian_change": 0.1, "contraction_ratio": 0.0}, 1.0, False),
        ({"hessian_change": 0.5, "contraction_ratio": 0.2}, 1.0, False),
    ],
)
def test_is_decrease_consistent_rejects_mismatches_and_spurious_zeros(changes, actual, expected):
    reduction = Reduction(*np.array([actual, 1, 2, 5]))
    assert (
        termination.is_decrease_consistent(make_convergence_metrics(**changes), reduction, 1e-9)
        == expected
    )


@pytest.mark.parametrize(
    ("w", "pivot", "expected"), [(2, 1e-3, True), (2, 1.0, True), (9, 1.0, True), (9, 1e-3, False)]
)
def test_verify_minimum_rejects_a_diverged_insensitive_parameter(w, pivot, expected):
    point = Iterate(np.full(1, w, float), 10.0, None)
    assert termination.verify_minimum(INPUTS, point, pivot) == expected


@pytest.mark.parametrize(
    ("is_regular", "step_norm", "expected"),
    [(True, 1e-8, True), (False, 1e-8, False), (True, 1e-5, False)],
)
def test_verify_exact_step_requires_a_negligible_regular_step(is_regular, step_norm, expected):
    assert termination.verify_exact_step(INPUTS, is_regular, step_norm) == expected


GROWN, FAR = {"growth_ratio": 9.0}, {"growth_ratio": 1e6}
COLLINEAR, ONE_SIDED = {"is_collinear": True}, {"has_one_sided_increase": True}
FLAT_STEPS, FLAT_PROFILE = {"has_flat_steps": True}, {"profile_increases": [False, False]}


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({}, "CONVERGED"),
        (COLLINEAR | FLAT_PROFILE | {"profile_lengths": [6.0, 6]}, "CONVERGED"),
        (ONE_SIDED | {"is_verified_minimum": True}, "CONVERGED"),
        ({"is_verified_minimum": True, "descent_distance": 0.1}, "STALLED"),
        ({"descent_distance": 1e-9}, "CONVERGED"),
        ({"is_stationary": False}, "STALLED"),
        ({"is_gradient_noisy": True}, "STALLED"),
        (GROWN | {"is_gradient_noisy": True}, "UNBOUNDED"),
        ({"has_negative_curvature": True}, "CONVERGED"),
        (FLAT_STEPS | {"has_negative_curvature": True}, "STALLED"),
        ({"nonidentifiable_index": np.int32(3)}, "UNDETERMINED"),
        (ONE_SIDED, "UNDETERMINED"),
        (ONE_SIDED | {"is_value_zero": True}, "CONVERGED"),
        (ONE_SIDED | FLAT_STEPS, "UNBOUNDED"),
        (ONE_SIDED | GROWN | {"is_value_zero": True, "has_underflowed": True}, "UNBOUNDED"),
        ({"profile_increases": [False, True]}, "UNDETERMINED"),
        (GROWN | {"profile_increases": [False, True]}, "UNBOUNDED"),
        ({"profile_increases": [True, False]}, "UNDETERMINED"),
        ({"profile_increases": [True, False], "profile_lengths": [3.0, 6]}, "CONVERGED"),
        (COLLINEAR | GROWN, "CONVERGED"),
        (COLLINEAR | GROWN | {"has_restarted": True}, "UNBOUNDED"),
        (COLLINEAR | FAR, "UNBOUNDED"),
        (COLLINEAR | FAR | FLAT_STEPS | FLAT_PROFILE, "UNBOUNDED"),
        (FAR | {"has_restarted": True, "descent_distance": 0.1}, "UNBOUNDED"),
        (COLLINEAR | {"profile_lengths": [1.0, 1], "had_full_rank": True}, "UNDETERMINED"),
        (COLLINEAR | {"profile_lengths": [1.0, 1], "has_excess_noise": True}, "UNDETERMINED"),
        (COLLINEAR | {"profile_lengths": [0, 0.1], "has_negative_curvature": True}, "UNDETERMINED"),
    ],
)
def test_classify_degenerate_point_on_variations_of_a_singular_minimum(changes, status):
    fields = dict.fromkeys(degeneracy.DegeneracyMetrics._fields, False)
    fields |= {"is_stationary": True, "descent_distance": 0.0, "growth_ratio": 1.0}
    fields |= {"profile_increases": [True, True], "profile_lengths": [0.0, 0]}
    fields |= {"nonidentifiable_index": np.int32(-1)} | changes
    metrics = degeneracy.DegeneracyMetrics(**{name: np.array(x) for name, x in fields.items()})
    assert (
        decode_status(jax.jit(degeneracy.classify_degenerate_point)(metrics))[0] == Status[status]
    )


def test_sub_batch_exits_early_only_with_allow_early_exit():
    allowed, forbidden = (SubBatch(100, np.bool_(flag)) for flag in (True, False))
    assert allowed.should_continue(30, 4) and not allowed.should_continue(3, 4)
    assert forbidden.should_continue(3, 4)


@pytest.mark.parametrize(
    ("increase", "step_norm", "expected"),
    [(7e4, 0.9, True), (1e-9, 0.9, False), (7e4, 1e-9, False)],
)
def test_has_objective_increased_requires_a_large_increase_and_step(increase, step_norm, expected):
    reduction = Reduction(*np.array([-increase, 0, 0, 130]))
    assert termination.has_objective_increased(reduction, np.float64(step_norm)) == expected
