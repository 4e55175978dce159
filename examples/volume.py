"""Fit a decay rate to each pixel of an image stack, with a mask and missing values.

Usage: python examples/volume.py [OUTPUT_DIRECTORY]
"""

import sys
from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import newtonjax as nj
from newtonjax import plot


def compute_decay(t, height, rate):
    return height * jnp.exp(-rate * t)


rng, t = np.random.default_rng(0), np.linspace(0, 3, 16)
radius = np.hypot(*np.mgrid[-1:1:96j, -1:1:96j])
rates = np.where(radius < 0.4, 2, 0.6 + radius / 2)  # The true decay rate of each pixel.
images = 100 * np.exp(-rates[..., None] * t) + rng.normal(0, 3, (96, 96, 16))
images[rng.random(images.shape) < 0.1] = np.nan

fit = nj.curve_fit(compute_decay, t, images, p0=[80, 1], mask=radius < 0.95)
print(fit.summary())

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
plot.parameter_map(fit, "rate", ax=left)
plot.curve(fit.at(48, 48), t, images[48, 48], ax=right).set(xlabel="time", ylabel="signal")
figure.savefig(Path(*sys.argv[1:], "volume.png"), dpi=90)
