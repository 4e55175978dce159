"""Compilation of a jaxpr to PTX, and the XLA custom call that launches the PTX kernel."""

import functools
import importlib.util
import os
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import jax
import llvmlite.binding as llvm
import numpy as np

from newtonjax.codegen.compiler import Options, emit_size_limited_source, submit_compilation
from newtonjax.codegen.gpu_kernel import BLOCK_SIZE, GpuSource, Selector, emit_gpu_kernel
from newtonjax.codegen.graph import UnsupportedError
from newtonjax.codegen.kernel import Operand

_CALL_TARGET = "__gpu$xla.gpu.ptx"
_TRIPLE = "nvptx64-nvidia-cuda"
# Target the oldest architecture that CUDA 13 supports. The driver compiles the generated PTX for
# any later GPU.
_ARCHITECTURE, _PTX_VERSION = "sm_75", "+ptx70"
_LIBDEVICE = "nvvm/libdevice/libdevice.10.bc"


class GpuKernel(NamedTuple):
    source: GpuSource
    compilation: Future[str]  # The future of the PTX text, which a background thread compiles.


def compile_gpu_kernel(
    jaxpr: Any,
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    options: Options,
    element_count: int,
    selector: Selector | None = None,
) -> GpuKernel:
    """Compile `jaxpr` to a GPU kernel with `options.row_width` threads per batch element.

    Raise `UnsupportedError` if the compiler does not support `jaxpr`.
    """
    emit = functools.partial(emit_gpu_kernel, jaxpr, inputs, outputs, element_count, selector)
    source = emit_size_limited_source(jaxpr, emit, options)
    return GpuKernel(source, submit_compilation(compile_ptx, source.text))


def call_gpu_kernel(
    kernel: GpuKernel, inputs: Sequence[Any], output_types: Sequence[Any], aliases: dict[int, int]
) -> Sequence[jax.Array]:
    """Trace a custom call that launches `kernel` on the buffers of `inputs` and of the outputs.

    `aliases` maps the index of an input to the index of the output that reuses the input's buffer.
    """
    sizes = {f"{level}_{axis}": 1 for level in ("grid", "block") for axis in "yz"}
    sizes |= {"grid_x": kernel.source.block_count, "block_x": BLOCK_SIZE, "shared_mem_bytes": 0}
    memory = jax.ShapeDtypeStruct((max(kernel.source.global_bytes, 1),), np.uint8)
    call = jax.ffi.ffi_call(_CALL_TARGET, [*output_types, memory], input_output_aliases=aliases)
    attributes: Any = {name: np.int32(size) for name, size in sizes.items()}
    ptx = kernel.compilation.result()
    return call(*inputs, name="kernel", kernel_type="ptx", kernel_data=ptx, **attributes)[:-1]


def compile_ptx(text: str) -> str:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(_TRIPLE)
    machine = target.create_target_machine(_ARCHITECTURE, _PTX_VERSION, opt=1, codemodel="default")
    module = llvm.parse_assembly(text, context := llvm.create_context())
    module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    if calls := [
        x for x in module.functions if x.is_declaration and not x.name.startswith("llvm.")
    ]:
        for function in calls:  # Map each C math function to its equivalent in CUDA's libdevice.
            function.name = "__nv_" + function.name
        library = llvm.parse_bitcode(_read_libdevice(), context)
        library.triple, library.data_layout = module.triple, module.data_layout
        module.link_in(library)
        for function in module.functions:
            if not function.is_declaration and function.name != "kernel":
                function.linkage = "internal"
        passes.add_global_dead_code_eliminate_pass()
        passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)))
    return machine.emit_assembly(module)


@functools.cache
def _read_libdevice() -> bytes:
    """Read libdevice from the wheels of JAX's `cuda` extra, or else from `CUDA_ROOT`."""
    wheels = importlib.util.find_spec("nvidia")
    locations = (wheels and wheels.submodule_search_locations) or ()
    roots = [root for location in locations for root in Path(location).iterdir()]
    roots.append(Path(os.environ.get("CUDA_ROOT", "/usr/local/cuda")))
    for path in (root / _LIBDEVICE for root in roots):
        if path.is_file():
            return path.read_bytes()
    raise UnsupportedError(f'{_LIBDEVICE} is missing. Install "newtonjax[cuda]", or set CUDA_ROOT')
