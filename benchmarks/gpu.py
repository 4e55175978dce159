"""Print a table of batch workload times on both backends, at 1,000 problems and at full size.

Usage: python -m benchmarks.gpu
"""

import contextlib
import sys

import jax

from benchmarks import batches

WORKLOADS = {
    "logistic fits, own `X`, 200×10": (batches.build_logistic_workload, 200, 10),
    "logistic fits, shared `X`, 500×12": (
        batches.build_shared_design_workload,
        500,
        12,
        "outcomes",
    ),
    "custom loss, 200×10": (batches.build_custom_loss_workload, 200, 10),
    "Kepler's equation": (batches.build_root_workload, 2, "kepler"),
    "decay curves of 20 points": (batches.build_curve_workload, 50_000, 20, "decay"),
}
BACKENDS = ("native", "xla")


def benchmark_table_row(title, workload, *case, batch_size):
    with contextlib.redirect_stdout(sys.stderr):
        seconds, batch_size = batches.compare_backends(
            workload(*case, batch_size=batch_size), BACKENDS
        )
    jax.clear_caches()
    baseline_seconds = seconds.pop("baseline")
    cells = [f"{baseline_seconds / x:.1f} ({1e3 * x:.2f} ms)" for x in seconds.values()]
    return f"| {title} | {batch_size:,} | {' | '.join(cells)} |"


if __name__ == "__main__":
    print(f"Ratio to the fastest peer on {jax.devices()[0].device_kind}, jax {jax.__version__}:\n")
    print(f"| Workload | Problems | {' | '.join(BACKENDS)} |\n|---|---|---|---|")
    for title, row in WORKLOADS.items():
        for batch_size in 1000, None:
            print(benchmark_table_row(title, *row, batch_size=batch_size), flush=True)
