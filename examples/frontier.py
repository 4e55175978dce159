"""Compute an efficient frontier as one batch of constrained solves, and differentiate its risk.

Usage: python examples/frontier.py [OUTPUT_DIRECTORY]
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import newtonjax as nj

# Invented annual returns and volatilities, in percent.
names = ["Bills", "Bonds", "Property", "Stocks", "Small stocks"]
returns, volatilities = np.array([2.0, 4.0, 6.0, 8.0, 10.0]), np.array([1.0, 6.0, 14.0, 17.0, 26.0])
covariance = np.outer(volatilities, volatilities) * (0.3 + 0.7 * np.eye(5))


def solve_portfolio(target):
    """Minimize the variance of a portfolio with the `target` return and at most 60% per asset."""
    constraints = [nj.Constraint(jnp.sum, 1, 1), nj.Constraint(lambda w: returns @ w, lower=target)]
    return nj.newton_solve(
        lambda w: w @ covariance @ w, jnp.zeros(5), bounds=(0, 0.6), constraints=constraints
    )


targets = np.linspace(3, 9.15, 200)
frontier = jax.vmap(solve_portfolio)(targets)
risk, slope = jax.value_and_grad(lambda target: jnp.sqrt(solve_portfolio(target).value))(7.0)
print(frontier.message)
print(f"At a return of 7%, one more point of return adds {slope:.2f} points of volatility.")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
left.plot(targets, np.sqrt(frontier.value), label="Least volatility")
left.axline((7, float(risk)), slope=float(slope), ls="--", c="gray", label="Tangent, by jax.grad")
left.set(xlabel="Target return (%)", ylabel="Volatility (%)", ylim=(0, None))
left.legend()
right.stackplot(targets, 100 * frontier.w.T, labels=names)
right.set(xlabel="Target return (%)", ylabel="Weight (%)", xlim=targets[[0, -1]], ylim=(0, 100))
right.legend(loc="center left", bbox_to_anchor=(1, 0.5), reverse=True)
output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
figure.savefig(output_directory / "frontier.png", dpi=100)
