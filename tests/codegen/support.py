"""Helpers that compile a function of one batch element natively, and compare it with XLA."""

import jax
import numpy as np

from newtonjax.codegen.compiler import Options, compile_kernel
from newtonjax.codegen.kernel import Operand
from newtonjax.codegen.launcher import run_passes
from newtonjax.util.environment import set_target_platform

# A low `unroll_limit` makes small test arrays use the loops and buffers that large arrays use.
LAYOUTS = {
    "batch unrolled": Options(batch_width=8),
    "batch rolled": Options(batch_width=4, unroll_limit=2),
    "rows": Options(row_width=2, unroll_limit=3),
}
BATCH_SIZE = 11  # Not a multiple of any `batch_width`, so the last SIMD vector is padded.


def run_native_kernel(function, arrays, layouts, in_axes=None):
    """Return the leaves of `jax.vmap(function, in_axes)(*arrays)` for each name in `layouts`."""
    in_axes = in_axes or (0,) * len(arrays)
    arrays = [np.array(x, jax.dtypes.canonicalize_dtype(x.dtype), order="C") for x in arrays]
    batch_size = len(arrays[in_axes.index(0)])
    elements = [x if axis is None else x[0] for x, axis in zip(arrays, in_axes, strict=True)]
    with set_target_platform(cpu=True, native=True):
        jaxpr = jax.make_jaxpr(lambda route, *x: (route, function(*x)))(np.int32(0), *elements)
    types = jaxpr.out_avals[1:]
    inputs = [Operand(k, axis == 0) for k, axis in enumerate(in_axes)]
    operands = [Operand(len(arrays) + k) for k in range(len(types))]
    kernels = [compile_kernel(jaxpr, inputs, operands, LAYOUTS[name]) for name in layouts]
    results = [[np.empty((batch_size, *x.shape), x.dtype) for x in types] for _ in kernels]
    for kernel, outputs in zip(kernels, results, strict=True):
        run_passes([kernel], [*arrays, *outputs], batch_size, 2, lambda count: None)
    return results


def assert_matches_xla(function, *arrays, in_axes=None, **tolerances):
    expected = jax.tree.leaves(jax.jit(jax.vmap(function, in_axes or 0))(*arrays))
    assert_native_matches(function, arrays, expected, in_axes, **tolerances)


def assert_native_matches(function, arrays, expected, in_axes=None, epsilons=64, floor=1.0):
    """Assert that the native outputs of `function` match `expected` in each of `LAYOUTS`.

    The tolerance for floats is `epsilons * eps * (abs(expected) + floor)`.
    """
    results = run_native_kernel(function, arrays, LAYOUTS, in_axes)
    for name, outputs in zip(LAYOUTS, results, strict=True):
        for k, (actual, reference) in enumerate(zip(outputs, expected, strict=True)):
            message = f"output {k}, layout {name!r}"
            assert actual.dtype == reference.dtype, message
            if actual.dtype.kind != "f":
                np.testing.assert_array_equal(actual, reference, message)
                continue
            rtol = epsilons * np.finfo(actual.dtype).eps
            np.testing.assert_allclose(actual, reference, rtol, rtol * floor, err_msg=message)
