"""A compiler from the jaxpr of one batch element to a native kernel for the entire batch.

The pipeline is `interpreter` (jaxpr to scalar graph), `schedule` (graph to loop nest), `emitter`
and `kernel` (LLVM IR), and `compiler` (machine code). `launcher` and `ffi` run the result.
"""
