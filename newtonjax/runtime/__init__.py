"""The code that depends on JAX and XLA behavior: tracing, compilation, batching and devices."""
