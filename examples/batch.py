"""Solve thousands of fits in one batch on the default device, and retry the failed fits."""

import jax
import jax.numpy as jnp
import numpy as np

import newtonjax as nj

rng = np.random.default_rng(0)
X = rng.standard_normal((2000, 100, 4), np.float32)
y = X @ [1.0, -1.0, 0.5, 0.0] + rng.logistic(size=(2000, 100)) > 0
X[3, 0, 0] = np.nan  # Give problem 3 a missing value.
y[7] = X[7, :, 0] > 0  # Make problem 7 separable: its first column predicts the outcome perfectly.
w0 = jnp.zeros(4)

# vmap suffices while the data fits in device memory.
fits = jax.vmap(lambda X, y: nj.newton_solve("logistic", w0, args=(X, y)))(X, y)
print(f"On {jax.default_backend()}: {fits.message}")

# A failed fit does not affect the other fits. Exclude failed fits with the `converged` mask.
print("\nMean of the converged fits:", fits.w[fits.converged].mean(axis=0).round(2))

# Retry the failed fits. A weight of 0 drops an incomplete row, and an L2 penalty gives separated
# data a finite estimate.
failed = np.flatnonzero(~fits.converged)
is_complete = np.isfinite(X[failed]).all(axis=2)
# batch_solve is equivalent to vmap, and also accepts arrays larger than memory (np.memmap).
retried = nj.batch_solve(nj.Logistic(l2=1.0), w0, (X[failed], y[failed], is_complete))
print(f"Retry of {failed}: {retried.message}")
