"""Tune a penalty by differentiating through the solution: one Newton solve inside another."""

import jax
import jax.numpy as jnp
import numpy as np

import newtonjax as nj

jax.config.update("jax_enable_x64", True)

rng = np.random.default_rng(0)
X = rng.standard_normal((600, 20))
y = rng.random(600) < nj.expit(X @ rng.normal(0, 0.3, 20))
train, (X_validation, y_validation) = (X[:100], y[:100]), (X[100:], y[100:])


def compute_validation_loss(log_l2):
    fit = nj.newton_solve(nj.Logistic(l2=jnp.exp(log_l2)), jnp.zeros(20), train)
    z = X_validation @ fit.w
    return jnp.mean(jax.nn.softplus(z) - y_validation * z)


loss, derivative = jax.value_and_grad(compute_validation_loss)(0.0)
print(f"At l2 = 1 the validation loss is {loss:.4f}, with derivative {derivative:.4f} in log l2.")

best = nj.newton_solve(compute_validation_loss, 0.0)
print(f"{best.message} The best l2 is {jnp.exp(best.w):.2f}, with loss {best.value:.4f}.")
