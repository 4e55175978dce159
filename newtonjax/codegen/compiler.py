"""Compilation of a jaxpr to machine code for the host CPU, and loading of that code."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import llvmlite.binding as llvm
import numpy as np

from newtonjax.codegen.graph import CodeSizeError, Graph, UnsupportedError, current_graph
from newtonjax.codegen.kernel import Operand, emit_kernel

COMPILE_EVENT = "/newtonjax/native_compile"
# The scratch memory limit per thread. A larger scratch buffer would exceed the CPU caches.
MAX_SCRATCH_BYTES = 32 << 20
# The maximum node count of an unrolled graph, which LLVM compiles in about 1 s. A larger graph is
# rebuilt with loops.
_MAX_UNROLLED_NODE_COUNT = 15_000
# The unroll limit for rebuilding a graph that exceeds `_MAX_UNROLLED_NODE_COUNT`.
_MIN_UNROLL_LIMIT = 4
# The maximum node count of any graph. In a larger graph, spilled registers could overflow a
# thread's stack.
_MAX_NODE_COUNT = 60_000

_llvm_thread = ThreadPoolExecutor(1, "newtonjax-llvm")


class ScratchSizeError(UnsupportedError):
    """The kernel's scratch memory exceeds `MAX_SCRATCH_BYTES`."""


class Options(NamedTuple):
    """Code generation options.

    A SIMD vector holds `batch_width` batch elements or `row_width` rows, so at least one of the two
    widths must be 1.
    """

    batch_width: int = 1
    row_width: int = 1
    # The maximum length of an unrolled axis. A longer axis becomes a loop. Code size grows with the
    # cube of `unroll_limit`.
    unroll_limit: int = 12
    # Whether LLVM optimizes the machine code. With `optimize=False`, compilation is five times as
    # fast, but the kernel runs slower.
    optimize: bool = True
    # The maximum dimension of a matrix product that is computed in one loop. The accumulators of a
    # larger product would not fit in the CPU's 16 vector registers.
    max_fused_side: int = 5
    # The minimum number of terms per block in blocked summation. Shorter blocks add loop overhead.
    min_block_length: int = 16


class LoadedCode:
    """Machine code that is linked against the C library. Its memory is freed with this object."""

    def __init__(self, object_code: bytes, *function_names: str):
        library = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
        for name in function_names:
            library.export_symbol(name)
        # Create one linker per library: a shared linker would leak 9 kB for each library it loads.
        linker = llvm.create_lljit_compiler(_create_target_machine(), use_jit_link=True)
        tracker = library.link(linker, "newtonjax")
        self.addresses = {name: tracker[name] for name in function_names}
        weakref.finalize(self, lambda: (tracker.close(), linker.close())).atexit = False


def make_immortal[T](value: T) -> T:
    """Leak a reference to `value`, which XLA's threads may use during interpreter shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@dataclass(frozen=True)
class Kernel:
    # A future that resolves to the object code. LLVM releases the GIL, so Python can trace the next
    # kernel during compilation.
    compilation: Future[bytes]
    batch_width: int
    scratch_bytes: int
    operation_count: float  # The estimated instruction count for one SIMD vector of batch elements.

    @property
    def object_code(self) -> bytes:
        return self.compilation.result()

    @functools.cached_property
    def loaded_code(self) -> LoadedCode:
        return LoadedCode(self.object_code, "kernel")


def compile_kernel(
    jaxpr: Any, inputs: Sequence[Operand], outputs: Sequence[Operand], options: Options
) -> Kernel:
    """Compile `jaxpr`, which computes one batch element, or raise `UnsupportedError`."""
    emit = functools.partial(emit_kernel, jaxpr, inputs, outputs, options.batch_width)
    source = emit_size_limited_source(jaxpr, emit, options)
    if source.scratch_bytes > MAX_SCRATCH_BYTES:
        raise ScratchSizeError(
            f"its scratch memory of {source.scratch_bytes:,} bytes exceeds {MAX_SCRATCH_BYTES:,}"
        )
    compilation = submit_compilation(compile_module, source.text, options.optimize)
    return Kernel(compilation, options.batch_width, source.scratch_bytes, source.operation_count)


def emit_size_limited_source[T](jaxpr: Any, emit: Callable[[], T], options: Options) -> T:
    """Call `emit` with a new `Graph`, and return its result.

    If `emit` raises `CodeSizeError`, retry with `unroll_limit` at most `_MIN_UNROLL_LIMIT`.
    """

    def emit_source(unroll_limit: int, max_node_count: int) -> T:
        limits = options.row_width, options.max_fused_side, options.min_block_length
        graph = Graph(unroll_limit, *limits, max_node_count)
        with current_graph.set(graph), np.errstate(all="ignore"):
            return emit()

    if jaxpr.effects:
        raise UnsupportedError(f"the function has the side effects {set(jaxpr.effects)}")
    try:
        return emit_source(options.unroll_limit, _MAX_UNROLLED_NODE_COUNT)
    except CodeSizeError:
        return emit_source(min(options.unroll_limit, _MIN_UNROLL_LIMIT), _MAX_NODE_COUNT)


def submit_compilation[T](compile_text: Callable[..., T], *args: Any) -> Future[T]:
    jax.monitoring.record_event(COMPILE_EVENT)
    return _llvm_thread.submit(compile_text, *args)


def compile_module(text: str, optimize: bool = True) -> bytes:
    """Compile the LLVM IR `text` to object code, with machine code optimization if `optimize`.

    The graph is already optimized, so the only IR pass is scalar replacement of aggregates (SROA).
    """
    machine = _create_target_machine(optimize)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)))
    return machine.emit_object(module)


@functools.cache
def get_vector_bytes() -> int:
    features = llvm.get_host_cpu_features()
    return 64 if features.get("avx512f") else 32 if features.get("avx2") else 16


def _create_target_machine(optimize: bool = True) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        opt=int(optimize),
        reloc="pic",
        codemodel="small",
    )
