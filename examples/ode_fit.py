"""Fit the rates of a predator-prey model, which diffrax integrates, to noisy population counts."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import newtonjax as nj

jax.config.update("jax_enable_x64", True)
times = np.linspace(0, 10, 40)


def compute_rates(t, populations, p):
    prey, predators = populations
    return jnp.array([prey * (p["prey_growth"] - predators), predators * (prey - p["mortality"])])


def simulate_populations(p):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(compute_rates),
        diffrax.Tsit5(),
        t0=0,
        t1=10,
        dt0=0.1,
        y0=np.ones(2),
        args=p,
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=1e-8),
        adjoint=diffrax.ForwardMode(),
        throw=False,
    )
    return solution.ys


noise = 0.1 * np.random.default_rng(0).standard_normal((40, 2))
observed = simulate_populations({"prey_growth": 1.5, "mortality": 3.0}) + noise
residuals = nj.LeastSquares(lambda p: simulate_populations(p) - observed)
fit = nj.newton_solve(residuals, {"prey_growth": 1.3, "mortality": 3.2}, verbose=True)
print(fit.message)
print({name: round(float(rate), 3) for name, rate in fit.w.items()})
