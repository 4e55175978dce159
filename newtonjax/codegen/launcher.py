"""Multithreaded execution of kernels over a batch.

A launch has a list of *passes*, each of which is a kernel. Every batch element enters pass 0. A
kernel's route output is 0 for a finished element, and otherwise the index of a later pass. Each
thread queues the unfinished elements until they fill a SIMD vector, so that they do not delay the
other elements.
"""

import ctypes
import functools
import math
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from newtonjax.codegen.builder import Builder, Module
from newtonjax.codegen.compiler import Kernel, LoadedCode, compile_module, make_immortal
from newtonjax.codegen.emitter import CACHE_LINE_BYTES

MAX_PASS_COUNT = 4
_MAX_CHUNK_SIZE = 1024  # The maximum number of batch elements that a thread claims at once.
# The target instruction count (about 0.2 ms) of a chunk of batch elements, which amortizes the cost
# of claiming the chunk and computing its loop invariants.
_CHUNK_OPERATIONS = 1e6
_CHUNKS_PER_THREAD = 8  # The minimum number of chunks per thread, for load balancing.
# The minimum instruction count per thread. A lower count does not amortize waking a thread.
_MIN_THREAD_OPERATIONS = 3e5
# The maximum instruction count (about 1 ms) of a launch that runs on the calling thread. Such a
# short launch needs neither worker threads nor an interruptible wait.
_MAX_INLINE_OPERATIONS = 5e6
_POLL_SECONDS = 0.1


class Launch(ctypes.Structure):
    """The header of a launch's memory. The buffer table and each thread's memory follow it."""

    _fields_ = (
        *(
            (name, ctypes.c_int64)
            for name in (
                "element_count",
                # The address of an int32 array of batch indices, or 0 for range(element_count).
                "elements",
                "chunk_size",
                "queue_capacity",
                "pass_count",
                "thread_count",
                "thread_bytes",
                "first_thread_offset",
                # next_position, started_threads and finished_threads are updated atomically.
                "next_position",
                "started_threads",
                "finished_threads",
                "api",  # api and future are set only in a multithreaded XLA call.
                "future",
            )
        ),
        ("kernels", ctypes.c_int64 * MAX_PASS_COUNT),
        ("widths", ctypes.c_int64 * MAX_PASS_COUNT),
    )

    @property
    def byte_count(self) -> int:
        return self.first_thread_offset + self.thread_count * self.thread_bytes + CACHE_LINE_BYTES


def plan_launch(
    passes: Sequence[Kernel], element_count: int, buffer_count: int, core_count: int
) -> Launch:
    """Return a `Launch` header with all fields set except the addresses."""
    width, operations = passes[0].batch_width, max(passes[0].operation_count, 1)
    vector_count = math.ceil(element_count / width)
    useful_count = min(vector_count, int(vector_count * operations / _MIN_THREAD_OPERATIONS))
    thread_count = max(min(core_count, useful_count), 1)
    max_vectors = vector_count / (_CHUNKS_PER_THREAD * thread_count)
    vectors = min(_CHUNK_OPERATIONS / operations, max_vectors)
    chunk_size = width * max(int(min(vectors, _MAX_CHUNK_SIZE / width)), 1)
    # A queue holds `chunk_size` batch elements, plus up to two SIMD vectors per pass: one for the
    # elements left over from the previous chunk, and one for padding.
    capacity = _round_to_cache_line(chunk_size + 2 * sum(x.batch_width for x in passes))
    queue_bytes = (MAX_PASS_COUNT + 1) * capacity * np.int32().itemsize
    return Launch(
        element_count=element_count,
        chunk_size=chunk_size,
        queue_capacity=capacity,
        pass_count=len(passes),
        thread_count=thread_count,
        thread_bytes=queue_bytes + max(x.scratch_bytes for x in passes),
        first_thread_offset=ctypes.sizeof(Launch) + 8 * buffer_count,
        widths=tuple(x.batch_width for x in passes),
    )


def _round_to_cache_line(count: int) -> int:
    return -(-count // CACHE_LINE_BYTES) * CACHE_LINE_BYTES


def run_passes(
    passes: Sequence[Kernel],
    arrays: Sequence[np.ndarray],
    elements: int | np.ndarray,
    core_count: int,
    report_progress: Callable[[int], object],
) -> None:
    """Run `passes` on `elements`, a count or an array of int32 indices, and wait interruptibly.

    `arrays` is the buffer table, and each array must be C-contiguous and aligned. The launch uses
    at most `core_count` threads. `report_progress` receives the number of batch elements claimed
    since its previous call.
    """
    count = elements if isinstance(elements, int) else len(elements)
    header = plan_launch(passes, count, len(arrays), core_count)
    header.elements = 0 if isinstance(elements, int) else elements.ctypes.data
    header.kernels = tuple(x.loaded_code.addresses["kernel"] for x in passes)
    memory = np.empty(header.byte_count // 8 + 1, np.int64)
    words = [*np.frombuffer(header, np.int64), *(x.ctypes.data for x in arrays)]
    memory[: len(words)] = words
    launch, run_worker = Launch.from_buffer(memory), get_worker()

    def run_thread(*referenced_objects: object) -> None:
        """Call `run_worker`, and keep `referenced_objects` alive even after a KeyboardInterrupt."""
        run_worker(ctypes.addressof(launch))

    vector_count = math.ceil(count / passes[0].batch_width)
    if vector_count * passes[0].operation_count <= _MAX_INLINE_OPERATIONS:
        run_thread()
        report_progress(count)
        return
    pool, reported = ThreadPoolExecutor(header.thread_count), 0
    try:
        references = passes, arrays, elements
        pending = {pool.submit(run_thread, references) for _ in range(header.thread_count)}
        while pending:
            pending = wait(pending, _POLL_SECONDS).not_done
            position = min(launch.next_position, count) if pending else count
            report_progress(position - reported)
            reported = position
    finally:  # After an interrupt, each thread stops when it finishes its current chunk.
        launch.next_position = count
        pool.shutdown(wait=False)


@functools.cache
def get_worker() -> Callable[[int], None]:
    """Return the function that each thread of a launch calls. Its code is never unloaded."""
    module = Module()
    with module.define_function("run_worker", "ptr %launch") as builder:
        _emit_worker(builder)
    code = make_immortal(LoadedCode(compile_module(str(module)), "run_worker"))
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.addresses["run_worker"])


def emit_field_address(builder: Builder, launch: str, name: str, index: object = 0) -> str:
    field = builder.offset_pointer(launch, "i8", f"i64 {getattr(Launch, name).offset}")
    return builder.offset_pointer(field, "i64", f"i64 {index}")


def load_field(builder: Builder, launch: str, name: str, kind: str = "i64", index: Any = 0) -> str:
    return builder.emit_load(kind, emit_field_address(builder, launch, name, index))


def _emit_worker(builder: Builder) -> None:
    read_field = functools.partial(load_field, builder, "%launch")

    def increment_field(name: str, amount: object) -> str:
        field = emit_field_address(builder, "%launch", name)
        return builder.emit_ir(f"atomicrmw add ptr {field}, i64 {amount} monotonic")

    def emit_i64_op(op: str, a: object, b: object) -> str:
        return builder.emit_ir(f"{op} i64 {a}, {b}")

    def emit_queue_entry_address(queue: object, position: object) -> str:
        offset = emit_i64_op("add", emit_i64_op("mul", queue, capacity), position)
        return builder.offset_pointer(queues, "i32", f"i64 {offset}")

    def emit_queue_length_address(queue: object) -> str:
        return builder.offset_pointer(lengths, "i64", f"i64 {queue}")

    def claim_chunk() -> str:
        """Enqueue the next chunk for pass 0, and return whether the batch is exhausted."""
        start = increment_field("next_position", chunk_size := read_field("chunk_size"))
        remaining = emit_i64_op("sub", read_field("element_count"), start)
        count = builder.emit_call("i64", "llvm.smin.i64", f"i64 {remaining}", f"i64 {chunk_size}")
        elements = read_field("elements", "ptr")
        is_listed = builder.emit_ir(f"icmp ne ptr {elements}, null")
        with builder.emit_for_loop(0, count) as k:
            position = emit_i64_op("add", start, k)
            truncated = builder.emit_ir(f"trunc i64 {position} to i32")
            builder.emit_store("i32", truncated, entry := emit_queue_entry_address(0, k))
            with builder.emit_if_block(is_listed):
                source = builder.offset_pointer(elements, "i32", f"i64 {position}")
                builder.emit_store("i32", builder.emit_load("i32", source), entry)
        builder.emit_store("i64", count, lengths)
        return emit_i64_op("icmp sle", remaining, 0)

    def run_pass(index: str, is_exhausted: str) -> None:
        length, width = (
            builder.emit_load("i64", emit_queue_length_address(index)),
            read_field("widths", index=index),
        )
        must_flush = builder.emit_ir(f"or i1 {is_exhausted}, {emit_i64_op('icmp eq', index, 0)}")
        remainder = emit_i64_op("urem", length, width)
        kept = builder.emit_ir(f"select i1 {must_flush}, i64 0, i64 {remainder}")
        with builder.emit_if_block(
            emit_i64_op("icmp sgt", count := emit_i64_op("sub", length, kept), 0)
        ):
            builder.emit_store("i64", kept, emit_queue_length_address(index))
            last = builder.emit_load(
                "i32", emit_queue_entry_address(index, emit_i64_op("sub", length, 1))
            )
            with builder.emit_for_loop(length, emit_i64_op("add", length, width)) as k:
                builder.emit_store("i32", last, emit_queue_entry_address(index, k))
            elements, routes = (
                emit_queue_entry_address(index, kept),
                emit_queue_entry_address(MAX_PASS_COUNT, 0),
            )
            arguments = f"ptr {buffers}", f"ptr {scratch}", f"ptr {elements}", f"i64 {count}"
            index32 = builder.emit_ir(f"trunc i64 {index} to i32")
            kernel = read_field("kernels", "ptr", index)
            any_route = builder.emit_call(
                "i32", kernel, *arguments, f"i32 {index32}", f"ptr {routes}"
            )
            with (
                builder.emit_if_block(builder.emit_ir(f"icmp ne i32 {any_route}, 0")),
                builder.emit_for_loop(0, count) as k,
            ):
                route = builder.emit_load("i32", emit_queue_entry_address(MAX_PASS_COUNT, k))
                route = builder.emit_ir(f"zext i32 {route} to i64")
                with (
                    builder.emit_if_block(emit_i64_op("icmp ugt", route, index)),
                    builder.emit_if_block(emit_i64_op("icmp ult", route, pass_count)),
                ):
                    end = builder.emit_load("i64", emit_queue_length_address(route))
                    source = emit_queue_entry_address(index, emit_i64_op("add", kept, k))
                    element = builder.emit_load("i32", source)
                    builder.emit_store("i32", element, emit_queue_entry_address(route, end))
                    builder.emit_store(
                        "i64", emit_i64_op("add", end, 1), emit_queue_length_address(route)
                    )

    restore_mode = _flush_subnormals(builder)
    capacity, pass_count = read_field("queue_capacity"), read_field("pass_count")
    buffers = builder.offset_pointer("%launch", "i8", f"i64 {ctypes.sizeof(Launch)}")
    offset = emit_i64_op("mul", increment_field("started_threads", 1), read_field("thread_bytes"))
    offset = emit_i64_op("add", offset, read_field("first_thread_offset"))
    offset = emit_i64_op("add", offset, CACHE_LINE_BYTES - 1)
    unaligned = builder.offset_pointer("%launch", "i8", f"i64 {offset}")
    alignment_mask = f"i64 {-CACHE_LINE_BYTES}"
    queues = builder.emit_call("ptr", "llvm.ptrmask.p0.i64", f"ptr {unaligned}", alignment_mask)
    scratch = emit_queue_entry_address(MAX_PASS_COUNT + 1, 0)
    lengths = builder.create_variable(f"[{MAX_PASS_COUNT} x i64]", "zeroinitializer")
    with builder.emit_infinite_loop() as emit_loop_condition:
        is_exhausted = claim_chunk()
        with builder.emit_for_loop(0, pass_count) as index:
            run_pass(index, is_exhausted)
        emit_loop_condition(builder.emit_ir(f"xor i1 {is_exhausted}, 1"))
    restore_mode()


def _flush_subnormals(builder: Builder) -> Callable[[], object]:
    """Emit code that flushes subnormals to zero on this thread, as XLA does.

    Return a function that emits code to restore the previous floating-point mode.
    """
    if platform.machine().lower() in ("arm64", "aarch64"):
        mode = builder.emit_call("i64", "llvm.aarch64.get.fpcr")
        flushing = builder.emit_ir(f"or i64 {mode}, {1 << 24}")  # The flush-to-zero bit.
        builder.emit_call("void", "llvm.aarch64.set.fpcr", f"i64 {flushing}")
        return lambda: builder.emit_call("void", "llvm.aarch64.set.fpcr", f"i64 {mode}")
    saved, flushing = builder.create_variable("i32"), builder.create_variable("i32")
    builder.emit_call("void", "llvm.x86.sse.stmxcsr", f"ptr {saved}")
    # Set the flush-to-zero and denormals-are-zero bits of the MXCSR register.
    mode = builder.emit_ir(f"or i32 {builder.emit_load('i32', saved)}, {0x8040}")
    builder.emit_store("i32", mode, flushing)
    builder.emit_call("void", "llvm.x86.sse.ldmxcsr", f"ptr {flushing}")
    return lambda: builder.emit_call("void", "llvm.x86.sse.ldmxcsr", f"ptr {saved}")
