"""The solve as a JAX primitive, which selects the backend and runs the stages.

On concrete arrays, the host runs one program for each stage, and compiles a stage only if some
batch element needs it. Under `jit`, all stages are chained in one program. The `vmap` rule only
adds a batch axis, so an eager `vmap` also reaches the host with concrete arrays.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from newtonjax.result import Result
from newtonjax.runtime.host import align_host_array
from newtonjax.runtime.interrupts import call_interruptibly
from newtonjax.runtime.plan import ExecutionPlan, get_leaf_types, run_stages_from_host
from newtonjax.runtime.sharding import NO_AXES, get_mesh, get_varying_axes, set_varying_axes
from newtonjax.runtime.sub_batches import chain_stages, run_stage
from newtonjax.runtime.threads import can_use_thread_pool, run_stages_in_threads
from newtonjax.runtime.tracing import MAX_CACHED_PROGRAMS, find_programs, has_sharded_constants
from newtonjax.runtime.verbose import get_print_effects
from newtonjax.solver.sparse.matrix import release_factor
from newtonjax.solver.status import NEEDS_FALLBACK
from newtonjax.util.arrays import count_bytes, validate_static_shapes
from newtonjax.util.environment import get_platform, set_target_platform

_MAX_BROADCAST_BYTES = 256 << 20  # Caps the memory of the copies that merge two nested batch axes.
# The platforms where backend="auto" selects native kernels. GPU kernels do not yet outperform XLA.
_AUTO_NATIVE_PLATFORMS = ("cpu",)

solve_p = Primitive("newton_solve")
solve_p.multiple_results = True


@solve_p.def_impl
def _solve_concrete_arrays(*leaves: Any, plan: ExecutionPlan) -> list[Array]:
    platform, instance = get_platform(leaves), plan.get_instance(leaves)
    has_mesh = not jax.sharding.get_abstract_mesh().empty  # A worker thread would not inherit it.
    if instance.interrupt_flags is None or platform != "cpu" or any(plan.is_batched) or has_mesh:
        return _run_stages(plan, platform, leaves)

    def solve_with_flags(flags: np.ndarray) -> list[Array]:
        return _run_stages(
            plan, platform, jax.tree.leaves(instance._replace(interrupt_flags=flags))
        )

    try:
        return call_interruptibly(solve_with_flags)
    finally:
        release_factor()


def _run_stages(plan: ExecutionPlan, platform: str, leaves: Sequence[Any]) -> list[Array]:
    with jax.core.eval_context(), jax.disable_jit(False):
        if result := _try_native_backend(plan, platform, leaves, is_traced=False):
            return jax.tree.leaves(result)
        if platform == "cpu" and can_use_thread_pool(plan, leaves):
            return jax.tree.leaves(run_stages_in_threads(plan, leaves))
        leaves = tuple(map(align_host_array, leaves))
        programs = _get_xla_stages(plan, get_leaf_types(leaves), platform == "cpu")
        _, result = run_stages_from_host(programs, lambda i, output: programs[i](leaves, output))
    return jax.tree.leaves(result)


def _try_native_backend(
    plan: ExecutionPlan, platform: str, leaves: Sequence[Any], is_traced: bool
) -> Result | None:
    """Solve with the native backend, or return None if the XLA backend must be used."""
    if plan.backend == "xla" or (plan.backend == "auto" and platform not in _AUTO_NATIVE_PLATFORMS):
        return None
    # Import `native_stages` lazily, because importing it loads LLVM through llvmlite.
    from newtonjax.runtime.native_stages import UnsupportedError, trace_per_device

    try:
        if platform == "cpu":
            from newtonjax.runtime.native import run_eager_stages, trace_call
        elif platform == "gpu":
            from newtonjax.runtime.native_gpu import trace_call

            run_eager_stages = _run_jitted_stages
        else:
            raise UnsupportedError(f"it has no target for {platform}")
        if is_traced:
            return trace_per_device(trace_call, plan, leaves)
        return run_eager_stages(plan, leaves)
    except UnsupportedError as error:
        if plan.backend == "auto":
            return None
        message = f'backend="native" cannot compile this problem, because {error}.'
        raise ValueError(message) from None


def _run_jitted_stages(plan: ExecutionPlan, leaves: Sequence[Any]) -> Result:
    """Run only the first stage until a call needs a fallback, and then always run all stages."""
    programs = _get_jitted_stages(plan, get_leaf_types(leaves))
    result = programs[0](*leaves)
    if len(programs) > 1 and int(result.status.min()) == NEEDS_FALLBACK:
        programs[:] = programs[-1:]
        result = programs[0](*leaves)
    return result


@functools.lru_cache(maxsize=MAX_CACHED_PROGRAMS)
def _get_jitted_stages(plan: ExecutionPlan, types: tuple[Any, ...]) -> list[Callable[..., Result]]:
    def run_newton_stages(stage_count: int | None, *leaves: Any) -> Result:
        outputs = solve_p.bind(*leaves, plan=replace(plan, stage_count=stage_count))
        return plan.unflatten_result(types, outputs)

    return [jax.jit(functools.partial(run_newton_stages, count)) for count in (1, None)]


@functools.lru_cache(maxsize=MAX_CACHED_PROGRAMS)
def _get_xla_stages(plan: ExecutionPlan, types: tuple[Any, ...], is_cpu: bool) -> list[Any]:
    """Return a jitted function for each stage, in the form that `run_stages_from_host` takes."""

    @set_target_platform(is_cpu)
    def run_newton_stage(algorithm: Any, leaves: Any, previous: Any) -> tuple[Any, Array]:
        def compute_stage_output(leaves: Any, previous: Any) -> Any:
            stage_result = run_stage(plan, algorithm, leaves, previous and previous[0])
            return stage_result, plan.build_result(leaves, stage_result)

        output = _call_with_auto_axes(plan, compute_stage_output, leaves, previous)
        return output, jnp.min(output[0].status, initial=0)

    with set_target_platform(is_cpu):
        stages = plan.select_batch_stages(types)
    return [jax.jit(functools.partial(run_newton_stage, algorithm)) for algorithm in stages]


def _lower_solve(
    platform: str, context: mlir.LoweringRuleContext, *values: Any, plan: ExecutionPlan
) -> Any:
    # A `jax.export` program must run on other machines without newtonjax, so it must use XLA.
    target = "an export" if context.module_context.lowering_parameters.for_export else platform
    if plan.method == "sparse" and target != "cpu":
        plan = replace(plan, method="cg")

    def run_all_stages(leaves: Any) -> Result:
        result = _try_native_backend(plan, target, leaves, is_traced=True)
        return result or plan.build_result(leaves, chain_stages(plan, leaves))

    @set_target_platform(platform == "cpu")
    def solve_flat_inputs(*leaves: Any) -> list[Array]:
        return jax.tree.leaves(_call_with_auto_axes(plan, run_all_stages, leaves))

    avals_in = [set_varying_axes(x, NO_AXES) for x in context.avals_in]
    avals_out = [set_varying_axes(x, NO_AXES) for x in context.avals_out]
    context = context.replace(avals_in=avals_in, avals_out=avals_out)
    return mlir.lower_fun(solve_flat_inputs)(context, *values)


mlir.register_lowering(solve_p, functools.partial(_lower_solve, "this platform"))
mlir.register_lowering(solve_p, functools.partial(_lower_solve, "cpu"), "cpu")
mlir.register_lowering(solve_p, functools.partial(_lower_solve, "gpu"), "cuda")


def _call_with_auto_axes(plan: ExecutionPlan, fn: Any, leaves: Sequence[Any], *args: Any) -> Any:
    """Return `fn(leaves, *args)`. On explicit mesh axes, XLA chooses the shardings inside `fn`."""
    sharding = _get_output_sharding(plan, get_leaf_types(leaves))
    if sharding is None or not sharding.mesh.explicit_axes:
        return fn(leaves, *args)
    if not has_sharded_constants(plan.get_instance(leaves)):
        return jax.sharding.auto_axes(fn, out_sharding=sharding)(leaves, *args)
    if any(plan.is_batched):
        raise ValueError(
            "Under vmap, f cannot close over arrays on a mesh with explicit axes. "
            "Pass them in args, or use a mesh with AxisType.Auto."
        )
    return fn(leaves, *args)


def _get_output_sharding(plan: ExecutionPlan, types: Sequence[Any]) -> NamedSharding | None:
    """Return a sharding that splits the batch axis as the inputs do, and no other axis."""
    mesh = get_mesh(types)
    axes = [axis for x in compress(types, plan.is_batched) if (axis := x.sharding.spec[0])]
    return None if mesh is None else NamedSharding(mesh, PartitionSpec(*axes[:1]))


@solve_p.def_effectful_abstract_eval
def _infer_output_types(*types: Any, plan: ExecutionPlan) -> tuple[list[Any], frozenset[Any]]:
    validate_static_shapes(types)
    batch_shape, sharding = plan.get_batch_shape(types), _get_output_sharding(plan, types)
    leaves = jax.tree.leaves(plan.get_result_types(plan.get_element_types(types)))
    create_type = functools.partial(jax.ShapeDtypeStruct, sharding=sharding)
    outputs = [create_type((*batch_shape, *x.shape), x.dtype) for x in leaves]
    effects = [program.effects for program in find_programs(plan.get_instance(types))]
    effects += [get_print_effects()] if plan.verbose else []
    axes = get_varying_axes(*types)
    return [set_varying_axes(x, axes) for x in outputs], frozenset().union(*effects)


def _apply_batching_rule(leaves: Sequence[Any], axes: Sequence[Any], *, plan: ExecutionPlan) -> Any:
    is_batched = tuple(axis is not None for axis in axes)
    leaves = [jnp.moveaxis(x, axis, 0) if axis else x for x, axis in zip(leaves, axes, strict=True)]
    if any(plan.is_batched):
        outputs = _solve_nested_batch(leaves, is_batched, plan)
    else:
        outputs = solve_p.bind(*leaves, plan=replace(plan, is_batched=is_batched))
    return outputs, [0] * len(outputs)


batching.primitive_batchers[solve_p] = _apply_batching_rule


def _solve_nested_batch(leaves: list[Any], has_outer: Sequence[bool], plan: ExecutionPlan) -> Any:
    """Merge the outer and inner batch axes, or loop if the copies exceed _MAX_BROADCAST_BYTES."""
    outer_size, first = len(leaves[has_outer.index(True)]), plan.is_batched.index(True)
    inner_size = np.shape(leaves[first])[has_outer[first]]
    is_batched = tuple(map(any, zip(has_outer, plan.is_batched, strict=True)))

    def merge_leaf_axes(x: Array, has_outer_axis: bool, has_inner_axis: bool) -> Array:
        if not (has_outer_axis or has_inner_axis):
            return x
        x = jnp.expand_dims(x, [0] * (not has_outer_axis) + [1] * (not has_inner_axis))
        x = jnp.broadcast_to(x, (outer_size, inner_size, *x.shape[2:]))
        return x.reshape(outer_size * inner_size, *x.shape[2:])

    def merge_batch_axes(leaves: Sequence[Any]) -> list[Array]:
        return list(map(merge_leaf_axes, leaves, has_outer, plan.is_batched, strict=True))

    def solve_inner_batch(index: Array) -> list[Array]:
        pairs = zip(leaves, has_outer, strict=True)
        return solve_p.bind(*(jnp.asarray(x)[index] if flag else x for x, flag in pairs), plan=plan)

    merged_bytes = count_bytes(jax.eval_shape(merge_batch_axes, leaves))
    if merged_bytes - count_bytes(get_leaf_types(leaves)) > _MAX_BROADCAST_BYTES:
        return lax.map(solve_inner_batch, jnp.arange(outer_size))
    outputs = solve_p.bind(*merge_batch_axes(leaves), plan=replace(plan, is_batched=is_batched))
    return [x.reshape(outer_size, inner_size, *x.shape[1:]) for x in outputs]
