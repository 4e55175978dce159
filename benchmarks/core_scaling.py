"""Speedup of each batch workload from one core to two. Requires Linux's `taskset`."""

import json
import os
import subprocess
import sys
from functools import partial

import jax
import numpy as np

import newtonjax as nj
from benchmarks import batches, single_solves
from benchmarks.timing import measure_min_time

CASES = [
    (batches.build_logistic_workload, 200, 10),
    (batches.build_shared_design_workload, 500, 12, "outcomes"),
    (batches.build_custom_loss_workload, 200, 10),
    (batches.build_root_workload, 5, "lambert"),
    (batches.build_curve_workload, 50_000, 20, "decay"),
]
BASELINE_TOLERANCE = 1e-3
REPEATS = 8


def measure_core_speedup():
    def measure_workload_times(core_count):
        cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:core_count]))
        command = ["taskset", "-c", cpus, sys.executable, "-m", "benchmarks.core_scaling"]
        return json.loads(subprocess.check_output(command))

    one_core_times, two_core_times = measure_workload_times(1), measure_workload_times(2)
    print("\nfrom one core to two:")
    for name, seconds in two_core_times.items():
        print(f"  {name:70}{1e3 * seconds:9.1f} ms {one_core_times[name] / seconds:6.2f}x")


def _generate_timed_calls():
    for workload, *case in CASES:
        batch = workload(*case).cast_to_device(np.float32)
        baseline = batch.baselines[0]
        yield f"{batch.title}: vmap", partial(batch.build_batched_solver(), *batch.args)
        yield f"{batch.title}: jit", partial(jax.jit(batch.build_batched_solver()), *batch.args)
        solve_baseline = batch.build_baseline_solver(baseline)
        yield f"{batch.title}: {baseline.__name__}", partial(solve_baseline, BASELINE_TOLERANCE)
    model, data = nj.Logistic(1.0), batches.make_logistic_data(30_000, 200, 10)
    yield "batch_solve, 200 x 10", partial(nj.batch_solve, model, np.zeros(10, np.float32), data)
    X, y = (array.astype(float) for array in batches.make_logistic_data(1500, 300, 6))
    yield "fit_many, 300 x 6", partial(nj.glm.fit_many, np.ascontiguousarray(X[..., 1:]), y)
    data = single_solves.make_sorted_data_with_rare_column(700_000, 70)
    with jax.enable_x64():
        yield "one fit, 700,000 x 70", partial(nj.newton_solve, model, np.zeros(70), data)


if __name__ == "__main__":
    print(
        json.dumps({name: measure_min_time(run, REPEATS) for name, run in _generate_timed_calls()})
    )
