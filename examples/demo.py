"""Fit real data, bootstrap the fit with vmap, find a root, and compare with optax."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer

import newtonjax as nj

data = load_breast_cancer()  # The Wisconsin breast cancer dataset, included in scikit-learn.
features = data.data[:, :10]  # The mean of each measurement over a tumor's cell nuclei.
features = (features - features.mean(axis=0)) / features.std(axis=0)
X, y = np.column_stack([np.ones(len(features)), features]), data.target
model, w0 = nj.Logistic(l2=1.0), jnp.zeros(X.shape[1])

fit = nj.newton_solve(model, w0, args=(X, y))
accuracy = np.mean((X @ fit.w > 0) == y)
print(f"Logistic regression on {len(X)} tumors and {X.shape[1]} columns")
print(f"  {fit.message} {fit.steps} steps, training accuracy {accuracy:.1%}")


@jax.jit
@jax.vmap
def fit_resample(counts):
    return nj.newton_solve(model, w0, args=(X, y, counts))


counts = np.random.default_rng(0).multinomial(len(X), np.full(len(X), 1 / len(X)), size=1000)
jax.block_until_ready(fit_resample(counts))  # Exclude compilation from the timing.
start = time.perf_counter()
samples = jax.block_until_ready(fit_resample(counts))
print(f"\n1,000 bootstrap refits through vmap in {time.perf_counter() - start:.2f} s")
print(f"  {samples.message}")
low, high = np.quantile(samples.w, [0.025, 0.975], axis=0)
for i in 1 + np.argsort(-abs(fit.w[1:]))[:3]:
    print(f"  {data.feature_names[i - 1]:20}{fit.w[i]:6.2f}  [{low[i]:.2f}, {high[i]:.2f}]")

root = nj.newton_solve(nj.Root(lambda x: jnp.cos(x) - x), 1.0)
print(f"\nThe root of cos(x) = x\n  {root}")

print("\nNewton's method and optax on the first fit")
print(nj.compare(model, w0, args=(X, y)))
