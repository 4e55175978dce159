"""Time newtonjax and baseline solvers per workload. Usage: python -m benchmarks [WORKLOAD ...]"""

import sys
from itertools import product

import jax
import numpy as np

from benchmarks import (
    association_scans,
    batches,
    constrained_batches,
    core_scaling,
    curve_fits,
    recurrences,
    regression,
    regularization,
    scaling,
    scripts,
    simulators,
    single_solves,
    sparse_systems,
)

# Maps a workload's name to its function and the argument tuples of its cases.
WORKLOADS = {
    "logistic": (
        batches.build_logistic_workload,
        [
            (64, 4),
            (200, 10),
            (700, 13),
            (2000, 8),
            (150, 21),
            (64, 32),
            (2000, 32),
            (300, 64),
            (450, 17),
            (120, 44),
            (350, 6),
            (260, 19),
            (500, 28),
        ],
    ),
    "optax": (batches.build_optax_workload, [(200, 10)]),
    "shared_design": (
        batches.build_shared_design_workload,
        [
            (500, 12, "outcomes"),
            (200, 5, "weights"),
            (1000, 27, "l2"),
            (3000, 9, "outcomes"),
            (1700, 19, "weights"),
            (800, 15, "outcomes"),
        ],
    ),
    "custom_loss": (
        batches.build_custom_loss_workload,
        [(200, 10), (90, 3), (400, 23), (250, 14), (600, 7)],
    ),
    "roots": (
        batches.build_root_workload,
        [(2, "kepler"), (2, "cubic"), (5, "lambert"), (3, "colebrook"), (4, "wien")],
    ),
    "curves": (
        batches.build_curve_workload,
        [
            (20_000, 50, "peak"),
            (50_000, 20, "decay"),
            (30_000, 75, "sigmoid"),
            (40_000, 35, "saturation"),
            (25_000, 45, "Gompertz"),
        ],
    ),
    "euler": (recurrences.time_implicit_euler, [(name,) for name in recurrences.ODES]),
    "garch": (recurrences.time_garch_fits, [(2000, 500), (1000, 2000), (3000, 800)]),
    "large": (
        single_solves.time_large_fit,
        [(1_000_000, 50), (2_000_000, 20), (700_000, 70), (1_200_000, 35)],
    ),
    "eager": (
        single_solves.time_eager_call,
        [("logistic", 10), ("rosenbrock", 10), ("student", 12)],
    ),
    "first_call": (
        single_solves.time_first_call,
        [("logistic", 10), ("rosenbrock", 2), ("student", 5), ("logistic", 16)],
    ),
    "first_jit_call": (
        single_solves.time_first_jit_call,
        [
            ("logistic", 10, 0),
            ("rosenbrock", 2, 0),
            ("logistic", 10, 2000),
            ("student", 5, 2000),
            ("student", 7, 0),
        ],
    ),
    "scripts": (scripts.time_script, [(name,) for name in scripts.SCRIPTS]),
    "glm": (
        regression.time_glm_fits,
        [
            (1500, 300, 6),
            (2000, 200, 5),
            (2000, 100, 9),
            (1200, 450, 8),
            (1800, 150, 7),
            (1, 200_000, 20),
            (1, 300, 5),
            (1, 500, 8),
        ],
    ),
    "lasso_path": (
        regularization.time_lasso_path,
        [(2000, 100, 0, np.float32), (2000, 100, 0.5, np.float64)],
    ),
    "sparse": (
        regularization.time_sparse_ridge,
        [(30_000, 20_000, 10**6, skew) for skew in (0, 1)],
    ),
    "volumes": (curve_fits.time_curve_fits, [(name,) for name in curve_fits.WORKLOADS]),
    "scan": (
        association_scans.time_scan,
        [(5000, 10, 10_000, 0), (5000, 10, 10_000, 0.2), (3000, 6, 20_000, 0)],
    ),
    "ode": (simulators.time_ode_fit, list(product(simulators.ODES, simulators.ADJOINTS))),
    "gaussian_process": (
        simulators.time_gaussian_process,
        [(300, 6, "Gaussian"), (300, 12, "Gaussian"), (500, 20, "Gaussian"), (400, 9, "Matérn")],
    ),
    "sparse_systems": (
        sparse_systems.time_sparse_problem,
        list(product(sparse_systems.PROBLEMS, (10_000, 100_000))),
    ),
    "constrained": (
        constrained_batches.time_constrained_batch,
        [("portfolio", 10), ("sphere", 6), ("portfolio", 20), ("product", 4)],
    ),
    "slow_problems": (scaling.time_slowly_converging_problems, [()]),
    "failing_problems": (scaling.time_failing_problems, [()]),
    "cores": (core_scaling.measure_core_speedup, [()]),
    "scaling": (scaling.measure_time_and_memory_scaling, [()]),
    "memory": (scaling.measure_peak_memory, [()]),
}

if __name__ == "__main__":
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in sys.argv[1:] or WORKLOADS:
        workload, cases = WORKLOADS[name]
        for case in cases:
            if isinstance(batch := workload(*case), batches.BatchWorkload):
                batches.compare_backends(batch)
            jax.clear_caches()
