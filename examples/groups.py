"""Fit one model for each of 20 simulated sites of very unequal size, from one DataFrame.

Usage: python examples/groups.py [OUTPUT_DIRECTORY]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import newtonjax as nj

rng = np.random.default_rng(0)
site = np.repeat(np.arange(1, 21), np.geomspace(60, 5000, 20).astype(int))
data = pd.DataFrame({"site": site, "arm": rng.choice(["control", "drug"], len(site))})
data["age"] = rng.uniform(20, 80, len(data))
data["cured"] = 0.5 * (data.arm == "drug") - data.age / 50 + rng.logistic(1, size=len(data)) > 0

fits = nj.glm.fit_formula("cured ~ arm + age", data, by="site")
effects = fits.to_frame().query("term == 'arm[T.drug]'")
print(fits, effects.tail(3), sep="\n")

figure, ax = plt.subplots(figsize=(7, 3), layout="constrained")
ax.axhline(0, color="0.5", linewidth=0.8)
ax.errorbar(effects.site, effects.coef, effects.upper - effects.coef, fmt="o", capsize=3)
ax.set(xlabel="site, from small to large", ylabel="log odds ratio of the drug", xticks=fits.groups)
figure.savefig(Path(*sys.argv[1:], "groups.png"), dpi=90)
