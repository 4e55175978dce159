"""Scaling of time and memory with the problem size. Peak memory is read from Linux's /proc."""

import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import newtonjax as nj
from benchmarks.batches import CURVES, compute_logistic_loss, fit_logistic_model, make_logistic_data
from benchmarks.timing import measure_min_time


def _benchmark_batch_solve(solve, *args):
    """Return the minimum time, memory usage and step counts of `vmap(solve)(*args)`.

    The time is in seconds. The memory usage is in bytes, and excludes the inputs.
    """
    args = jax.device_put(args)
    program = jax.jit(jax.vmap(solve)).lower(*args).compile()
    result, sizes = program(*args), program.memory_analysis()
    assert result.converged.all(), result.message
    seconds = measure_min_time(lambda: program(*args), 7)
    return seconds, sizes.temp_size_in_bytes + sizes.output_size_in_bytes, np.asarray(result.steps)


def measure_time_and_memory_scaling():
    def benchmark_batch_shape(batch_size, row_count):
        data = make_logistic_data(batch_size, row_count, 8)
        return np.array(
            _benchmark_batch_solve(lambda *args: fit_logistic_model(np.zeros(8), *args), *data)[:2]
        )

    baseline = benchmark_batch_shape(4000, 200)
    print("\nten times a batch of 4,000 fits of 200 x 8")
    for name, shape in ("batch size", (40_000, 200)), ("rows", (4000, 2000)):
        time_ratio, memory_ratio = benchmark_batch_shape(*shape) / baseline
        print(f"  {name}: time x {time_ratio:.1f}, memory x {memory_ratio:.1f}")


def time_slowly_converging_problems():
    X, y = make_logistic_data(20_000, 200, 8)
    is_slow, w0 = np.arange(len(X)) % 100 == 0, np.zeros((len(X), 8), np.float32)
    baseline_seconds, _, _ = _benchmark_batch_solve(fit_logistic_model, w0, X, y)
    mixed_seconds, _, steps = _benchmark_batch_solve(
        fit_logistic_model, w0 + 1e6 * is_slow[:, None], X, y
    )
    step_ratio = steps[is_slow].mean() / steps[~is_slow].mean()
    print(f"\n1% of the problems take {step_ratio:.0f} times the steps", end="")
    print(f": time x {mixed_seconds / baseline_seconds:.2f}")


def time_failing_problems():
    """Time batches in which one problem in 500 has no finite solution.

    Such a problem is a logistic fit to separated outcomes, or an exponential fit to linear data.
    """
    X, y = make_logistic_data(20_000, 200, 8)
    t, is_failing = np.linspace(0, 4, 30, dtype=np.float32), np.arange(len(X))[:, None] % 500 == 0
    rng = np.random.default_rng(0)
    rates = rng.uniform(0.5, 2, is_failing.shape)
    decays = 2 * np.exp(-t * rates) + rng.normal(0.5, 0.02, (len(X), 30))
    decay = nj.LeastSquares(lambda p, y: CURVES["decay"][0](p, t) - y)
    separated = np.float32(np.where(is_failing, X[..., 1] > 0, y))
    with_lines = np.where(is_failing, 3 - t / 2, decays)
    unpenalized_loss = partial(compute_logistic_loss, l2=0.0)
    cases = {
        "logistic": ("logistic", np.zeros(8), (X, y), (X, separated)),
        "custom loss": (unpenalized_loss, np.zeros(8), (X, y), (X, separated)),
        "curves": (decay, np.array([2, 1, 0.5]), (decays,), (with_lines,)),
    }
    print("\none problem in 500 has no optimum")
    for name, (f, w0, *batches) in cases.items():
        batch = jax.vmap(lambda *args, f=f, w0=w0: nj.newton_solve(f, w0, args))
        for title, solve in {"jit": jax.jit(batch), "eager": batch}.items():
            runs = (partial(solve, *args) for args in jax.device_put(batches))
            baseline_seconds, mixed_seconds = (measure_min_time(run, 5) for run in runs)
            print(f"  {name}, {title}: time x {mixed_seconds / baseline_seconds:.2f}")


def measure_peak_memory():
    print()
    for workload in solve_high_dimensional_problem, solve_memory_mapped_batch, scan_memory_map:
        subprocess.run([sys.executable, "-m", "benchmarks.scaling", workload.__name__], check=True)


def solve_high_dimensional_problem(parameter_count=1_000_000):
    def compute_chain_objective(w, targets):
        return jnp.sum(jnp.cosh(w - targets)) + jnp.sum(jnp.diff(w) ** 2 + jnp.diff(w) ** 4)

    with jax.enable_x64():
        return nj.newton_solve(
            compute_chain_objective,
            np.zeros(parameter_count),
            (np.sin(np.arange(parameter_count)),),
        ).message


def solve_memory_mapped_batch(block_count=100, batch_size=5000):
    """Solve `block_count * batch_size` memory-mapped problems, which is 4.4 GB by default."""
    with tempfile.TemporaryDirectory() as directory:
        memory_maps = []
        for name, block in zip("Xy", make_logistic_data(batch_size, 200, 10), strict=True):
            shape = (block_count, *block.shape)
            array = np.memmap(Path(directory, name), block.dtype, "w+", shape=shape)
            array[:] = block
            memory_maps.append(array.reshape(-1, *shape[2:]))
        return nj.batch_solve(nj.Logistic(1.0), np.zeros(10), memory_maps, progress=False).message


def scan_memory_map(row_count=5000, block_count=400, column_count=1000):
    """Run `glm.scan` on a memory-mapped genotype matrix, which is 2 GB by default."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        G = np.memmap(
            Path(directory, "G"), np.int8, "w+", shape=(row_count, block_count, column_count)
        )
        G[:] = rng.binomial(2, 0.3, (row_count, 1, column_count)).astype(np.int8)
        y, covariates = rng.random(row_count) < 0.3, rng.standard_normal((row_count, 3))
        return nj.glm.scan(G.reshape(row_count, -1), y, covariates, progress=False).message


def _monitor_peak_memory(workload):
    """Run `workload`, and print its peak anonymous resident memory, which excludes mapped files."""
    start, peak_kilobytes = time.perf_counter(), 0
    with ThreadPoolExecutor() as pool:
        future = pool.submit(workload)
        while not future.done():
            status = Path("/proc/self/status").read_text()
            peak_kilobytes = max(peak_kilobytes, int(re.search(r"RssAnon:\s*(\d+)", status)[1]))
            time.sleep(0.005)
    seconds = time.perf_counter() - start
    print(f"{workload.__name__}: {future.result()} {seconds:.0f} s", end="")
    print(f", peak {peak_kilobytes * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    _monitor_peak_memory(globals()[sys.argv[1]])
