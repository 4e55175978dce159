"""The JVP rule of a solve: the implicit function theorem after convergence, otherwise NaN.

Multiplying a tangent by NaN would also turn the zero cotangent of a masked result into NaN. The
primitive `_propagate_p` maps 0 to 0 and any other number to NaN, in forward and reverse mode.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from newtonjax.result import Result, Status
from newtonjax.runtime.driver import solve_p
from newtonjax.runtime.interrupts import FLAG_COUNT, may_run_long
from newtonjax.runtime.plan import ExecutionPlan, SolverOptions
from newtonjax.runtime.problem_instance import ProblemInstance
from newtonjax.runtime.sharding import NO_AXES, cast_axes, get_varying_axes
from newtonjax.runtime.tracing import call_with_jit
from newtonjax.solver.constrained.sensitivity import build_kkt_input, solve_kkt_system
from newtonjax.solver.problem import PenalizedProblem, RootFindingProblem
from newtonjax.solver.stages import create_subproblem_solver
from newtonjax.solver.state import SolverInput

type IndexedLeaves = dict[int, Array]


def solve_instance(instance: ProblemInstance, options: SolverOptions) -> Result:
    # Pass max_steps as an array, so that changing it does not cause a recompilation.
    instance = instance._replace(max_steps=np.int32(options.max_steps), sparsity=options.sparsity)
    if options.sparsity or may_run_long(instance):
        instance = instance._replace(interrupt_flags=np.zeros(FLAG_COUNT, np.int32))
    leaves, structure = jax.tree.flatten(instance)
    plan = ExecutionPlan.from_options(structure, options)
    return plan.unflatten_result(leaves, solve_p.bind(*leaves, plan=plan))


def _differentiate_solve(leaves: Sequence[Any], tangents: Any, *, plan: ExecutionPlan) -> Any:
    def differentiate_element(leaves: Any, tangents: IndexedLeaves, result: Result) -> Any:
        outputs = result.w, result.value, result.aux, result.multipliers
        args = plan.get_instance(leaves), tangents, outputs, result.status
        return call_with_jit(_compute_output_tangents, replace(plan, is_batched=()), *args)

    outputs = solve_p.bind(*leaves, plan=plan)
    result, nonzero = plan.unflatten_result(leaves, outputs), get_nonzero_leaves(tangents)
    if any(plan.is_batched):
        in_axes = plan.in_axes, {i: plan.in_axes[i] for i in nonzero}, 0
        fields = jax.vmap(differentiate_element, in_axes)(list(leaves), nonzero, result)
    else:
        fields = differentiate_element(leaves, nonzero, result)
    zeros = jax.tree.map(lambda x: ad.Zero(jax.typeof(x).to_tangent_aval()), result)
    w, value, aux, multipliers = fields
    tangent = replace(zeros, w=w, value=value, aux=aux, multipliers=multipliers)
    return outputs, jax.tree.leaves(tangent, _is_ad_zero)


ad.primitive_jvps[solve_p] = _differentiate_solve


def _compute_output_tangents(
    plan: ExecutionPlan, instance: ProblemInstance, tangents: Any, outputs: Any, status: Array
) -> Any:
    is_converged, layout = status == Status.CONVERGED.value, instance.layout
    rebuild, primals, masked_tangents = split_perturbed_leaves(instance, tangents, is_converged)
    w = cast_axes(_mask_derivative(layout.ravel(outputs[0]), is_converged), NO_AXES)
    perturbation = primals, masked_tangents, cast_axes(is_converged, NO_AXES)
    if constraints := instance.constraints:
        y = cast_axes(_mask_derivative(constraints.layout.ravel(outputs[3]), is_converged), NO_AXES)
        dz = _compute_solution_tangent(
            solve_kkt_system,
            lambda x: build_kkt_input(rebuild(x).build_solver_input(), y),
            jnp.concatenate([w, y]),
            *perturbation,
        )
        dw, dy = dz[: w.size], constraints.layout.unravel(dz[w.size :])
    else:
        solve, dy = create_subproblem_solver(plan.method).solve_linear_system, None
        dw = _compute_solution_tangent(
            solve, lambda x: rebuild(x).build_solver_input(), w, *perturbation
        )

    def compute_outputs(inputs: tuple[IndexedLeaves, Array]) -> tuple[Any, Any]:
        problem, w = rebuild(inputs[0]).problem, inputs[1]
        return problem.compute_outputs(problem.compute_value(w), w)

    _, jvp = instance.problem.differentiator.linearize_for_transpose(compute_outputs, (primals, w))
    output_tangents = layout.unravel(dw), *jvp((masked_tangents, dw)), dy
    output_tangents = cast_axes(output_tangents, get_varying_axes(status))
    return add_undefined_tangents(is_converged, tangents.values(), outputs, output_tangents)


def _compute_solution_tangent[T](
    solve_linear_system: Callable[[SolverInput, Array, Array, Array], Array],
    build_inputs: Callable[[T], SolverInput],
    w: Array,
    primals: T,
    tangents: T,
    converged: Array,
) -> Array:
    """Return the derivative of the solution `w` of `build_inputs(primals)` along `tangents`."""
    inputs = build_inputs(primals)
    problem = inputs.problem
    # The bounds of a root-finding problem limit the search, and do not determine the root.
    is_free = ~inputs.bounds.is_on_bound(w) | isinstance(problem, RootFindingProblem)

    def evaluate_residual(primals: T) -> tuple[Array, Array]:
        """Return the optimality residual, and `w` with active entries replaced by their bounds."""
        inputs, tied_w = build_inputs(primals), w
        lo, hi = inputs.bounds
        if lo is not None:
            grad = lax.stop_gradient(problem.compute_gradient(w))
            is_upper = jnp.where(lo == hi, grad < 0, w >= hi)
            tied_w = jnp.where(is_free, w, jnp.where(is_upper, hi, lo))
        return inputs.problem.evaluate_optimality_residual(tied_w), tied_w

    _, jvp = problem.differentiator.linearize_for_transpose(evaluate_residual, primals)
    rhs, tied_tangent = jvp(tangents)
    if isinstance(problem, PenalizedProblem) and problem.l1 is not None:
        is_free &= (w != 0) | (problem.l1 == 0)  # An L1-penalized coefficient at 0 is fixed.
    is_free &= converged  # Without convergence, a singular matrix could give NaN cotangents.
    return tied_tangent - solve_linear_system(inputs, w, is_free, jnp.where(is_free, rhs, 0))


def get_nonzero_leaves(tangent: Any) -> IndexedLeaves:
    return {i: t for i, t in enumerate(jax.tree.leaves(tangent, _is_ad_zero)) if not _is_ad_zero(t)}


def _is_ad_zero(tangent: Any) -> bool:
    return isinstance(tangent, (SymbolicZero, ad.Zero))


def split_perturbed_leaves[T](
    tree: T, tangents: IndexedLeaves, is_valid: Array
) -> tuple[Callable[[IndexedLeaves], T], IndexedLeaves, IndexedLeaves]:
    """Return `tree` as a function of its perturbed leaves, those leaves, and their tangents.

    If `is_valid` is False, the derivatives of every order with respect to those leaves are 0.
    """
    leaves, structure = jax.tree.flatten(tree)

    def rebuild_tree(primals: IndexedLeaves) -> T:
        merged = [primals.get(i, leaf) for i, leaf in enumerate(leaves)]
        return cast_axes(jax.tree.unflatten(structure, merged), NO_AXES)

    # Inside `shard_map`, masking must not make a replicated leaf varying, so skip such leaves.
    axes = get_varying_axes(is_valid)
    masks = {i: is_valid if axes <= get_varying_axes(leaves[i]) else np.True_ for i in tangents}
    primals = {i: _mask_derivative(leaves[i], masks[i]) for i in tangents}
    return rebuild_tree, primals, {i: jnp.where(masks[i], t, 0) for i, t in tangents.items()}


def _mask_derivative(x: Array, is_valid: Any) -> Array:
    """Return `x`, with zero derivative unless `is_valid`, even if the incoming tangent is NaN."""
    return jnp.where(is_valid, x, lax.stop_gradient(x))


def add_undefined_tangents[T](
    is_valid: Array, input_tangents: Iterable[Array], outputs: T, output_tangents: T
) -> T:
    """Return `output_tangents`, or NaN if `is_valid` is False and an input tangent is nonzero."""
    total = sum(jnp.sum(_propagate_nan(t, jnp.zeros_like(t))) for t in input_tangents)
    total = jnp.where(is_valid, 0, total)

    def add_nan_tangent(output: Array, tangent: Array) -> Array:
        if not jnp.issubdtype(output.dtype, jnp.floating):
            return tangent
        undefined = _propagate_nan(jnp.zeros_like(output) + total.astype(output.dtype), output)
        return jnp.where(is_valid, tangent, undefined)

    return jax.tree.map(add_nan_tangent, outputs, output_tangents)


@jax.custom_jvp
def invalidate_derivative[T](is_valid: Array, inputs: Any, outputs: T) -> T:
    """Return `outputs`. Unless `is_valid`, their derivative with respect to `inputs` is NaN."""
    return outputs


@partial(invalidate_derivative.defjvp, symbolic_zeros=True)
def _compute_undefined_jvp(primals: Any, tangents: Any) -> Any:
    outputs = invalidate_derivative(*primals)
    perturbed = get_nonzero_leaves(tangents[1]).values()
    dense = jax.tree.map(lambda t: ad.zeros_like_aval(t.aval) if _is_ad_zero(t) else t, tangents[2])
    return outputs, add_undefined_tangents(primals[0], perturbed, outputs, dense)


def _propagate_nan(tangent: Array, primal: Array) -> Array:
    return _propagate_p.bind(tangent, primal)


def _evaluate_nan_mask(tangent: Array, primal: Array) -> Array:
    return jnp.where(tangent != 0, jnp.nan, jnp.zeros_like(tangent))


def _differentiate_nan_mask(dot: Array, tangent: Array, primal: Array) -> Array:
    """Return the JVP of `_propagate_nan`: NaN where `tangent` and `dot` are nonzero, else 0."""
    return jnp.where(tangent != 0, _propagate_nan(dot, jnp.zeros_like(dot)), 0)


def _transpose_nan_mask(cotangent: Any, tangent: Any, primal: Array) -> list[Any]:
    return [_propagate_nan(ad.instantiate_zeros(cotangent), primal), None]


_propagate_p = Primitive("undefined_tangent")
_propagate_p.def_impl(_evaluate_nan_mask)
_propagate_p.def_abstract_eval(lambda tangent, primal: tangent)
mlir.register_lowering(_propagate_p, mlir.lower_fun(_evaluate_nan_mask, multiple_results=False))
ad.defjvp(_propagate_p, _differentiate_nan_mask, _differentiate_nan_mask)
ad.primitive_transposes[_propagate_p] = _transpose_nan_mask
batching.defbroadcasting(_propagate_p)
