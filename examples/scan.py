"""An association scan: one logistic model for each of 2,000 simulated variants.

Usage: python examples/scan.py [OUTPUT_DIRECTORY]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import newtonjax as nj

rng = np.random.default_rng(0)
G = rng.binomial(2, np.geomspace(0.005, 0.5, 2000), (1500, 2000)).astype(np.int8)
age = rng.uniform(30, 70, 1500)
ill = age / 20 + 0.6 * G[:, 1800] - 4.5 + rng.logistic(size=1500) > 0
G[rng.random(G.shape) < 0.02] = -9  # The code -9 marks a missing genotype.

scan = nj.glm.scan(G, ill, covariates=age, missing=-9)
print(scan, scan.to_frame().nsmallest(3, "p_values"), sep="\n")

figure, ax = plt.subplots(figsize=(7, 3), layout="constrained")
for firth, label, marker in (False, "maximum likelihood", "."), (True, "Firth", "x"):
    mask = scan.firth == firth
    ax.plot(scan.names[mask], -np.log10(scan.p_values[mask]), marker, ms=4, label=label)
ax.set(xlabel="variant, from rare to common", ylabel="−log₁₀ p")
ax.legend(loc="upper left", frameon=False)
figure.savefig(Path(*sys.argv[1:], "scan.png"), dpi=90)
