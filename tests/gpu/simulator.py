"""A simulator that runs a GPU kernel's LLVM IR, with one CPU thread for each GPU thread."""

import ctypes
import re
import threading

import jax
import numpy as np

from newtonjax.codegen.compiler import LoadedCode, compile_module
from newtonjax.codegen.gpu_kernel import BLOCK_SIZE

# The timeout of a simulated thread, since divergent threads would deadlock at a barrier.
TIMEOUT_SECONDS = 120
BARRIER_WORDS = 8  # The number of words allocated for a pthread_barrier_t.
# A thread's context is an array of words: thread index, block index, block count, address of the
# group's barrier, address of the warp's registers, and the union of the masks used so far.
INTRINSICS = """
declare ptr @pthread_getspecific(i32)
declare i32 @pthread_barrier_wait(ptr)
define internal ptr @locate_word(i32 %index) {
  %context = call ptr @pthread_getspecific(i32 KEY)
  %word = getelementptr i64, ptr %context, i32 %index
  ret ptr %word
}
define internal void @simulated.bar.warp.sync(i32 %mask) {
  %masks = call ptr @locate_word(i32 5)
  atomicrmw or ptr %masks, i32 %mask monotonic
  %word = call ptr @locate_word(i32 3)
  %barrier = load ptr, ptr %word
  call i32 @pthread_barrier_wait(ptr %barrier)
  ret void
}
define internal i32 @exchange_registers(i32 %mask, i32 %value, i32 %warp_rank, i32 %source) {
  %word = call ptr @locate_word(i32 4)
  %registers = load ptr, ptr %word
  %own = getelementptr i32, ptr %registers, i32 %warp_rank
  store i32 %value, ptr %own
  call void @simulated.bar.warp.sync(i32 %mask)
  %other = getelementptr i32, ptr %registers, i32 %source
  %result = load i32, ptr %other
  call void @simulated.bar.warp.sync(i32 %mask)
  ret i32 %result
}
"""
REGISTER = """
define internal i32 @simulated.read.ptx.sreg.{name}.x() {{
  %word = call ptr @locate_word(i32 {index})
  %value = load i32, ptr %word
  ret i32 %value
}}
"""
# As in PTX's shfl.sync, a thread reads its own value if the source lane is outside its segment.
SHUFFLE = """
define internal i32 @simulated.shfl.sync.{mode}.i32(i32 %mask, i32 %value, i32 %b, i32 %c) {{
  %thread = call i32 @simulated.read.ptx.sreg.tid.x()
  %warp_rank = and i32 %thread, 31
  %segment = lshr i32 %c, 8
  %within = xor i32 %segment, 31
  %first = and i32 %warp_rank, %segment
  %clamp = and i32 %c, %within
  %last = or i32 %first, %clamp
  %offset = and i32 %b, %within
  %target = {target}
  %is_valid = icmp ule i32 %target, %last
  %source = select i1 %is_valid, i32 %target, i32 %warp_rank
  %result = call i32 @exchange_registers(i32 %mask, i32 %value, i32 %warp_rank, i32 %source)
  ret i32 %result
}}
"""
INTRINSICS += "".join(
    REGISTER.format(name=x, index=k) for k, x in enumerate(["tid", "ctaid", "nctaid"])
)
INTRINSICS += SHUFFLE.format(mode="bfly", target="xor i32 %warp_rank, %b")
INTRINSICS += SHUFFLE.format(mode="idx", target="or i32 %first, %offset")

libc, context_key = ctypes.CDLL(None), ctypes.c_uint()
libc.pthread_key_create(ctypes.byref(context_key), None)


def simulate_call(kernel, inputs, output_types, aliases):
    """Run `kernel` on the CPU, with the interface of `call_gpu_kernel`."""
    kernel.compilation.result()  # Wait for the PTX, so that a compilation error fails the test.
    text = re.sub(r"declare .* @llvm\.nvvm\..*", "", kernel.source.text)
    text = text.replace("llvm.nvvm.", "simulated.").replace("ptx_kernel", "")
    text += INTRINSICS.replace("KEY", str(context_key.value))
    code = LoadedCode(compile_module(text, optimize=False), "kernel")

    def launch_kernel(*inputs):
        buffers = [np.array(x, order="C") for x in inputs]
        outputs = [np.full(x.shape, 77, x.dtype) for x in output_types]
        for input_index, output_index in aliases.items():
            outputs[output_index] = buffers[input_index]
        memory = np.full(kernel.source.global_bytes + 1, 255, np.uint8)
        run_kernel_grid(code.addresses["kernel"], [*buffers, *outputs, memory], kernel.source)
        assert memory[-1] == 255
        return outputs

    return jax.pure_callback(launch_kernel, list(output_types), *inputs)


def run_kernel_grid(address, buffers, source):
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(buffers))(address)
    size, end_of_block = source.group_size, threading.Barrier(BLOCK_SIZE)
    barriers = np.zeros((BLOCK_SIZE // size, BARRIER_WORDS), np.int64)
    registers = np.zeros((BLOCK_SIZE // 32, 32), np.int32)
    contexts = np.zeros((BLOCK_SIZE, 6), np.int64)
    for barrier in barriers:
        libc.pthread_barrier_init(ctypes.c_void_p(barrier.ctypes.data), None, size)

    def run_thread(index):
        addresses = barriers[index // size].ctypes.data, registers[index // 32].ctypes.data
        libc.pthread_setspecific(context_key, ctypes.c_void_p(contexts[index].ctypes.data))
        for block in range(source.block_count):
            # Thread blocks run sequentially, since they all use the same shared memory buffer.
            contexts[index, :5] = index, block, source.block_count, *addresses
            function(*(x.ctypes.data for x in buffers))
            end_of_block.wait()

    threads = [
        threading.Thread(target=run_thread, args=(k,), daemon=True) for k in range(BLOCK_SIZE)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(TIMEOUT_SECONDS)
        assert not thread.is_alive(), "The threads of a group have deadlocked."
    group_masks = (2**size - 1) << np.arange(BLOCK_SIZE) % 32 // size * size
    assert np.all((contexts[:, 5] == 0) | (contexts[:, 5] == group_masks))
