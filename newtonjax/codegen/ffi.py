"""Kernel launches as XLA custom calls, which execute without calling into Python.

An attribute of the custom call contains the machine code, so JAX's persistent cache stores that
code too. XLA's instantiate stage loads the code, and the state's deleter releases the code when the
executable is destroyed.
"""

import base64
import ctypes
import functools
import json
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from newtonjax.codegen.builder import Builder, Module
from newtonjax.codegen.compiler import Kernel, LoadedCode, compile_module, make_immortal
from newtonjax.codegen.launcher import (
    Launch,
    emit_field_address,
    get_worker,
    load_field,
    plan_launch,
)

_TARGET_NAME = "newtonjax_kernel"
# The FFI version of jaxlib 0.11.2. Newer XLA versions keep its struct layouts.
_API_VERSION = (0, 4)
# Field offsets in the structures of xla/ffi/api/c_api.h, in 8-byte words.
_EXTENSION, _FRAME_API, _FRAME_CONTEXT, _FRAME_STAGE = 1, 2, 3, 4
_FRAME_ARGUMENT_COUNT, _FRAME_RESULT_COUNT, _FRAME_ATTRIBUTES, _FRAME_FUTURE = 7, 12, 20, 21
_BUFFER_DATA, _EXTENSION_METADATA, _METADATA_VERSION, _METADATA_STATE_TYPE = 3, 3, 3, 5
_ERROR_CREATE, _ERROR_DESTROY, _STATE_SET, _STATE_GET = 6, 8, 13, 14
_SCHEDULE, _FUTURE_CREATE, _FUTURE_SET_AVAILABLE = 17, 19, 20
_INSTANTIATE_STAGE, _ABORTED_CODE = 0, 10


class _State(ctypes.Structure):
    _fields_ = (("launch", Launch), ("is_released", ctypes.c_int64))


_registration_lock = threading.Lock()
_type_id = make_immortal(ctypes.c_int64())
_instances: dict[int, tuple[_State, list[LoadedCode]]] = make_immortal({})


def call_passes(
    passes: Sequence[Kernel],
    inputs: Sequence[Any],
    output_types: Sequence[Any],
    element_count: int,
    core_count: int,
) -> Sequence[jax.Array]:
    """Trace an XLA custom call that runs the kernels `passes`, and return the output arrays.

    The kernels' table of buffer pointers lists `inputs`, followed by the outputs.
    """
    with _registration_lock:
        _register_ffi_handler()
    launch = plan_launch(passes, element_count, len(inputs) + len(output_types) + 1, core_count)
    codes = list(dict.fromkeys(x.object_code for x in passes))
    launch.kernels = tuple(codes.index(x.object_code) for x in passes)
    program = json.dumps([base64.b64encode(x).decode() for x in (bytes(launch), *codes)])
    memory = jax.ShapeDtypeStruct((launch.byte_count,), np.uint8)
    return jax.ffi.ffi_call(_TARGET_NAME, [*output_types, memory])(*inputs, program=program)[:-1]


def _instantiate_program(text: int, length: int, output: int) -> None:
    """Load a custom call's machine code from the JSON string of `length` bytes at address `text`.

    Store the address of the new `_State` at address `output`. Also unload the code of executables
    that XLA has destroyed.
    """
    for address, (state, _) in list(_instances.items()):
        if state.is_released:
            _instances.pop(address, None)
    header, *object_codes = map(base64.b64decode, json.loads(ctypes.string_at(text, length)))
    state = _State(Launch.from_buffer_copy(header))
    codes = [LoadedCode(x, "kernel") for x in object_codes]
    state.launch.kernels = tuple(codes[k].addresses["kernel"] for k in state.launch.kernels)
    _instances[ctypes.addressof(state)] = state, codes
    ctypes.c_void_p.from_address(output).value = ctypes.addressof(state)


@functools.cache
def _register_ffi_handler() -> None:
    module = Module()
    with module.define_function("release_state", "ptr %state") as builder:
        flag = builder.offset_pointer("%state", "i8", f"i64 {_State.is_released.offset}")
        builder.lines.append(f"store atomic i64 1, ptr {flag} release, align 8")
    with module.define_function("run_task", "ptr %launch") as builder:
        _emit_thread_task(builder)
    with module.define_function("handle_call", "ptr %frame", "ptr") as builder:
        _emit_ffi_handler(builder)
    code = make_immortal(LoadedCode(compile_module(str(module)), "release_state", "handle_call"))
    type_info = make_immortal((ctypes.c_int64 * 3)(24, 0, code.addresses["release_state"]))
    capsules: Any = {"type_id": ctypes.pointer(_type_id), "type_info": type_info}
    jax.ffi.register_ffi_type(_TARGET_NAME, jax.tree.map(jax.ffi.pycapsule, capsules))
    handler = jax.ffi.pycapsule(ctypes.c_void_p(code.addresses["handle_call"]))
    jax.ffi.register_ffi_target(_TARGET_NAME, {"instantiate": handler, "execute": handler})


def _emit_word_address(builder: Builder, pointer: str, index: object) -> str:
    return builder.offset_pointer(pointer, "i64", f"i64 {index}")


def _emit_word_load(builder: Builder, pointer: str, index: object, type_name: str = "ptr") -> str:
    return builder.emit_load(type_name, _emit_word_address(builder, pointer, index))


def _format_address(builder: Builder, value: Any) -> str:
    return builder.emit_ir(f"inttoptr i64 {ctypes.cast(value, ctypes.c_void_p).value} to ptr")


def _emit_xla_api_call(builder: Builder, api: str, function: int, *fields: str) -> tuple[str, str]:
    """Emit a call to the XLA API `function`, whose argument is a struct of word-sized `fields`.

    Return the error pointer, and the value of the last field after the call.
    """
    words = [f"i64 {8 * (len(fields) + 2)}", "ptr null", *fields]
    structure = builder.create_variable(f"[{len(words)} x i64]")
    for index, word in enumerate(words):
        type_name, value = word.split()
        builder.emit_store(type_name, value, _emit_word_address(builder, structure, index))
    error = builder.emit_call("ptr", _emit_word_load(builder, api, function), f"ptr {structure}")
    return error, _emit_word_load(builder, structure, len(words) - 1)


def _emit_thread_task(builder: Builder) -> None:
    """Emit the task that each thread runs. The last thread to finish completes the XLA future."""
    thread_count = load_field(builder, "%launch", "thread_count")
    builder.emit_call("void", _format_address(builder, get_worker()), "ptr %launch")
    counter = emit_field_address(builder, "%launch", "finished_threads")
    previous = builder.emit_ir(f"atomicrmw add ptr {counter}, i64 1 acq_rel")
    finished = builder.emit_ir(f"add i64 1, {previous}")
    with builder.emit_if_block(builder.emit_ir(f"icmp eq i64 {finished}, {thread_count}")):
        api, future = (load_field(builder, "%launch", name, "ptr") for name in ("api", "future"))
        _emit_xla_api_call(builder, api, _FUTURE_SET_AVAILABLE, f"ptr {future}")


def _emit_ffi_handler(builder: Builder) -> None:
    type_id = _format_address(builder, ctypes.pointer(_type_id))
    extension = _emit_word_load(builder, "%frame", _EXTENSION)
    with builder.emit_if_block(builder.emit_ir(f"icmp ne ptr {extension}, null")):
        metadata = _emit_word_load(builder, extension, _EXTENSION_METADATA)
        version = _emit_word_address(builder, metadata, _METADATA_VERSION)
        numbers = "<i32 {}, i32 {}, i32 0>".format(*_API_VERSION)
        builder.emit_store("<3 x i32>", numbers, f"{version}, align 4")
        state_type = _emit_word_address(builder, metadata, _METADATA_STATE_TYPE)
        builder.emit_store("i64", builder.emit_load("i64", type_id), state_type)
        builder.lines.append("ret ptr null")

    api, context = (_emit_word_load(builder, "%frame", k) for k in (_FRAME_API, _FRAME_CONTEXT))
    state_key = f"ptr {context}", f"i32 {_INSTANTIATE_STAGE}", f"ptr {type_id}"
    stage = _emit_word_load(builder, "%frame", _FRAME_STAGE, "i32")
    with builder.emit_if_block(builder.emit_ir(f"icmp eq i32 {stage}, {_INSTANTIATE_STAGE}")):
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
        callback = _format_address(builder, make_immortal(signature(_instantiate_program)))
        span = _emit_word_load(builder, _emit_word_load(builder, "%frame", _FRAME_ATTRIBUTES), 0)
        text, length = _emit_word_load(builder, span, 0), _emit_word_load(builder, span, 1, "i64")
        output = builder.create_variable("ptr", "null")
        builder.emit_call("void", callback, f"ptr {text}", f"i64 {length}", f"ptr {output}")
        state = builder.emit_load("ptr", output)
        # state is null if _instantiate_program raised an exception.
        with builder.emit_if_block(builder.emit_ir(f"icmp eq ptr {state}, null")):
            message = _format_address(builder, make_immortal(b"Loading a newtonjax kernel failed."))
            fields = f"ptr {message}", f"i32 {_ABORTED_CODE}"
            error, _ = _emit_xla_api_call(builder, api, _ERROR_CREATE, *fields)
            builder.lines.append(f"ret ptr {error}")
        error, _ = _emit_xla_api_call(builder, api, _STATE_SET, *state_key, f"ptr {state}")
        builder.lines.append(f"ret ptr {error}")
    error, state = _emit_xla_api_call(builder, api, _STATE_GET, *state_key, "ptr null")
    with builder.emit_if_block(builder.emit_ir(f"icmp ne ptr {error}, null")):
        builder.lines.append(f"ret ptr {error}")
    _emit_launch(builder, api, context, state)


def _emit_launch(builder: Builder, api: str, context: str, state: str) -> None:
    """Emit the FFI execute stage, which runs the kernels on XLA's thread pool.

    The custom call's last result buffer holds the `Launch` header and each thread's memory.
    """
    counts, lists = [], []
    for position in _FRAME_ARGUMENT_COUNT, _FRAME_RESULT_COUNT:
        counts.append(_emit_word_load(builder, "%frame", position, "i64"))
        lists.append(_emit_word_load(builder, "%frame", position + 2))
    last = _emit_word_load(builder, lists[1], builder.emit_ir(f"sub i64 {counts[1]}, 1"))
    launch = _emit_word_load(builder, last, _BUFFER_DATA)
    builder.emit_memcpy(launch, state, ctypes.sizeof(Launch))
    table = builder.offset_pointer(launch, "i8", f"i64 {ctypes.sizeof(Launch)}")
    for count, buffers in zip(counts, lists, strict=True):
        with builder.emit_for_loop(0, count) as k:
            data = _emit_word_load(builder, _emit_word_load(builder, buffers, k), _BUFFER_DATA)
            builder.emit_store("ptr", data, _emit_word_address(builder, table, k))
        table = _emit_word_address(builder, table, count)

    thread_count = load_field(builder, launch, "thread_count")
    with builder.emit_if_block(builder.emit_ir(f"icmp eq i64 {thread_count}, 1")):
        builder.emit_call("void", _format_address(builder, get_worker()), f"ptr {launch}")
        builder.lines.append("ret ptr null")
    _, future = _emit_xla_api_call(builder, api, _FUTURE_CREATE, "ptr null")
    builder.emit_store("ptr", future, _emit_word_address(builder, "%frame", _FRAME_FUTURE))
    builder.emit_store("ptr", future, emit_field_address(builder, launch, "future"))
    builder.emit_store("ptr", api, emit_field_address(builder, launch, "api"))
    with builder.emit_for_loop(1, thread_count):
        fields = f"ptr {context}", "ptr @run_task", f"ptr {launch}"
        error, _ = _emit_xla_api_call(builder, api, _SCHEDULE, *fields)
        # Scheduling fails if XLA has no thread pool. The task then runs on the calling thread.
        with builder.emit_if_block(builder.emit_ir(f"icmp ne ptr {error}, null")):
            _emit_xla_api_call(builder, api, _ERROR_DESTROY, f"ptr {error}")
            builder.emit_call("void", "run_task", f"ptr {launch}")
    builder.emit_call("void", "run_task", f"ptr {launch}")
    builder.lines.append("ret ptr null")
