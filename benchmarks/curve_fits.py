"""`curve_fit` with standard errors on large batches, against a SciPy loop on a subset."""

import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
from scipy import optimize

import newtonjax as nj
from benchmarks.timing import measure_min_time, time_call

BATCH_SIZE, SAMPLE_SIZE = 100_000, 300


def compute_biexponential(b, signal, fast_fraction, fast_rate, slow_rate, xp=jnp):
    return signal * (
        fast_fraction * xp.exp(-b * fast_rate) + (1 - fast_fraction) * xp.exp(-b * slow_rate)
    )


def compute_gaussian_spot(xy, photons, x0, y0, width, background, xp=jnp):
    exponent = ((xy[0] - x0) ** 2 + (xy[1] - y0) ** 2) / (2 * width**2)
    return photons * xp.exp(-exponent) / (2 * np.pi * width**2) + background


def build_voxel_workload(rng):
    """Simulate diffusion MRI with perfusion, at a signal-to-noise ratio of 100."""
    b = np.array([0, 10, 20, 40, 80, 110, 140, 170, 200, 300, 400, 600, 800, 1000.0])
    true_params = rng.uniform([800, 0.1, 0.01, 5e-4], [1200, 0.3, 0.05, 1.5e-3], (BATCH_SIZE, 4))
    noise = rng.normal(0, 10, (BATCH_SIZE, len(b)))
    y = compute_biexponential(b, *true_params.T[..., None], np) + noise
    p0, bounds = [1000, 0.15, 0.02, 0.001], ([0, 0, 0.004, 0], [3000, 1, 0.5, 0.004])

    def fit_curve_with_scipy(y):
        return optimize.curve_fit(
            lambda b, *p: compute_biexponential(b, *p, np), b, y, p0, bounds=bounds
        )[0]

    options = {"bounds": bounds, "progress": False}
    return (
        partial(nj.curve_fit, compute_biexponential, b, y, p0, **options),
        fit_curve_with_scipy,
        y,
    )


def build_spot_workload(rng):
    """Simulate 7 x 7 pixel images of single molecules. SciPy's fit uses deviance residuals."""
    grid, p0 = np.mgrid[:7, :7].reshape(2, -1) * 1.0, [700, 3, 3, 1.2, 8]
    true_params = rng.uniform([400, 2.5, 2.5, 1, 5], [1200, 3.5, 3.5, 1.4, 15], (BATCH_SIZE, 5))
    counts = rng.poisson(compute_gaussian_spot(grid, *true_params.T[..., None], np))

    def fit_curve_with_scipy(y):
        def compute_residuals(_, *p):
            mean = compute_gaussian_spot(grid, *p, np)
            deviance = 2 * (mean - y + y * np.log(np.maximum(y, 1) / mean))
            return np.sign(mean - y) * np.sqrt(abs(deviance))

        return optimize.curve_fit(compute_residuals, grid, 0 * y, p0, absolute_sigma=True)[0]

    fit = partial(nj.curve_fit, compute_gaussian_spot, grid, counts, p0, loss="poisson")
    return partial(fit, progress=False), fit_curve_with_scipy, counts


# Each builder returns a function that fits the batch with newtonjax, a function that fits one curve
# with SciPy, and the data.
WORKLOADS = {"voxels": build_voxel_workload, "spots": build_spot_workload}


def time_curve_fits(name):
    fit_newtonjax, fit_curve_with_scipy, y = WORKLOADS[name](np.random.default_rng(0))
    with warnings.catch_warnings(action="ignore"):
        first_call_seconds, fit = time_call(fit_newtonjax)
        seconds = measure_min_time(fit_newtonjax, 2)
        baseline_seconds, expected = time_call(
            lambda: np.array(list(map(fit_curve_with_scipy, y[:SAMPLE_SIZE])))
        )
    matches_baseline = np.all(
        abs(fit.params[:SAMPLE_SIZE] - expected) <= fit.std_errors[:SAMPLE_SIZE] / 100, axis=1
    )
    print(f"\n{BATCH_SIZE:,} {name}: {fit.converged.mean():.2%} converged", end="")
    print(f", {matches_baseline.mean():.1%} match SciPy")
    ratio = baseline_seconds / SAMPLE_SIZE * BATCH_SIZE / seconds
    print(
        f"  {seconds:.2f} s, first {first_call_seconds:.1f} s => {ratio:.0f}x a SciPy loop",
        flush=True,
    )
