"""Fit a custom likelihood for censored Weibull lifetimes, with named parameters and intervals."""

import jax.numpy as jnp
import numpy as np

import newtonjax as nj

rng = np.random.default_rng(0)
stress = rng.standard_normal((500, 2))
lifetime = np.exp(1.0 + stress @ [-0.5, 0.25]) * rng.weibull(1.5, 500)
time, failed = np.minimum(lifetime, 5.0), lifetime < 5.0  # Right-censored at time 5.


def compute_log_likelihood(params, stress, time, failed):
    log_scale = params["intercept"] + stress @ params["effects"]
    log_cumulative_hazard = jnp.exp(params["log_shape"]) * (jnp.log(time) - log_scale)
    log_hazard = params["log_shape"] + log_cumulative_hazard - jnp.log(time)
    return jnp.sum(failed * log_hazard - jnp.exp(log_cumulative_hazard))


w0 = {"intercept": 0.0, "effects": jnp.zeros(2), "log_shape": 0.0}
args = (stress, time, failed)
fit = nj.newton_solve(compute_log_likelihood, w0, args, maximize=True)
posterior = nj.laplace(compute_log_likelihood, fit.w, args, maximize=True)

print(fit.message)
with np.printoptions(precision=3):
    for name, estimate in posterior.mean.items():
        margin = 1.96 * posterior.std_errors[name]
        print(name, np.atleast_1d(estimate), "±", np.atleast_1d(margin))
