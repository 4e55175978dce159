"""Newton-Raphson in six plots. Usage: python examples/classroom.py [OUTPUT_DIRECTORY]"""

import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_moons
from sklearn.preprocessing import PolynomialFeatures

import newtonjax as nj
from newtonjax import plot

jax.config.update("jax_enable_x64", True)
output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "figures")
output_directory.mkdir(parents=True, exist_ok=True)


def create_axes(count):
    return plt.subplots(1, count, figsize=(5.6 * count, 4), layout="constrained")[1]


def save_figure(name):
    plt.savefig(output_directory / f"{name}.png", dpi=90)
    print(f"Wrote {output_directory / name}.png")


# 1. The logit maps a probability to log odds. The logistic function is its inverse.
left, right = create_axes(2)
p, z = np.linspace(0.005, 0.995, 200), np.linspace(-6, 6, 200)
left.plot(p, nj.logit(p))
left.set(xlabel="probability p", ylabel="logit(p)")
right.plot(z, nj.expit(z))
right.set(xlabel="log odds z", ylabel="expit(z)")
save_figure("curves")


# 2. Newton-Raphson for a root: step to the x-intercept of the tangent line, and repeat.
def evaluate_cubic(x):
    return x**3 - 2 * x - 5


print(nj.newton_solve(nj.Root(evaluate_cubic), 4.0, method="pure"))
plot.tangents(evaluate_cubic, 4.0, ax=create_axes(1))
save_figure("tangents")

# 3. Maximum likelihood finds the root of the log-likelihood's gradient.
rng = np.random.default_rng(0)
hours = rng.uniform(0, 6, 200)
passed = rng.random(200) < nj.expit(1.2 * hours - 3)


def compute_log_likelihood(w):
    z = w[0] + w[1] * hours
    return (passed * z - jax.nn.softplus(z)).sum()


fit = nj.newton_solve(compute_log_likelihood, [0.0, 0.0], maximize=True)
print(fit)
ax, grid = create_axes(1), np.linspace(0, 6, 100)
ax.plot(hours, passed, "|", color="0.3")
ax.plot(grid, nj.expit(fit.w[0] + fit.w[1] * grid))
ax.set(xlabel="hours of study (simulated)", ylabel="probability of passing")
save_figure("likelihood")

# 4. The Hessian is ill-conditioned, which slows gradient ascent but not Newton's method.
comparison = nj.compare(compute_log_likelihood, [0.0, 0.0], maximize=True)
print(comparison)
left, right = create_axes(2)
plot.paths(comparison, ax=left)
plot.convergence(comparison, ax=right)
save_figure("paths")

# 5. and 6. Fit a linear classifier, then add polynomial features for a nonlinear decision boundary.
# A band shows the boundary's uncertainty under the Laplace posterior.
points, labels = make_moons(200, noise=0.25, random_state=0)
for name, degree in ("linear", 1), ("nonlinear", 3):
    features = PolynomialFeatures(degree).fit_transform
    model, args = nj.Logistic(l2=0.1), (features(points), labels)
    fit = nj.newton_solve(model, np.zeros(args[0].shape[1]), args)
    print(f"Degree {degree}: accuracy {np.mean((args[0] @ fit.w > 0) == labels):.0%}")
    plot.classifier(nj.laplace(model, fit.w, args), points, labels, features, ax=create_axes(1))
    save_figure(name)
