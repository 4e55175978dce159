"""Estimate a robot's 1,000 poses from noisy relative measurements, by sparse least squares."""

import jax
import jax.numpy as jnp
import numpy as np

import newtonjax as nj

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)

# The robot drives ten laps of a spiral. Each pose is (x, y, heading).
angles, radii = np.arange(1000) * 2 * np.pi / 100, np.linspace(10, 20, 1000)
truth = np.column_stack([radii * np.cos(angles), radii * np.sin(angles), angles])
# Each pose is measured from the previous pose, and from the adjacent pose of the previous lap.
sources = np.concatenate([np.arange(999), np.arange(900)])
targets = np.concatenate([np.arange(1, 1000), np.arange(100, 1000)])


def compute_relative_poses(poses):
    dx, dy, turn = (poses[targets] - poses[sources]).T
    cos, sin = jnp.cos(poses[sources, 2]), jnp.sin(poses[sources, 2])
    return jnp.stack([cos * dx + sin * dy, cos * dy - sin * dx, turn], axis=1)


def compute_residuals(poses, measured):
    return compute_relative_poses(poses) - measured, poses[0] - truth[0]  # Anchors the first pose.


measured = compute_relative_poses(truth) + 0.005 * rng.standard_normal((len(sources), 3))
start = truth + np.cumsum([0.1, 0.1, 0.01] * rng.standard_normal(truth.shape), axis=0)
fit = nj.newton_solve(nj.LeastSquares(compute_residuals), start, (measured,))
before, after = (np.mean(np.linalg.norm((x - truth)[:, :2], axis=1)) for x in (start, fit.w))
print(
    f"{fit.message} Mean position error: {before:.2f} before, {after:.2f} after {fit.steps} steps"
)
