"""End-to-end scripts, each timed in a new process with its imports and compilation.

Each script imports its own dependencies, and returns numbers on which newtonjax and the baseline
library must agree.
"""

import compileall
import importlib.util
import json
import os
import subprocess
import sys
import time

import numpy as np

FORMULAS = [
    "ill ~ age",
    "ill ~ age + sex",
    "ill ~ age + sex + bmi",
    "ill ~ age + sex + bmi + smoker",
    "ill ~ age * sex + bmi",
    "ill ~ age + I(age**2) + sex + bmi + smoker",
    "ill ~ age + sex + region",
    "ill ~ age + sex + region + np.log(income)",
    "ill ~ age + bmi + smoker + pressure + np.log(income)",
    "ill ~ age + sex * smoker + region + pressure",
    "ill ~ (age + bmi) * smoker + region + pressure + np.log(income)",
    "ill ~ age + sex + bmi + smoker * region + pressure + np.log(income)",
]


def simulate_patient_data(row_count=2000):
    import pandas as pd

    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"age": rng.uniform(20, 80, row_count), "bmi": rng.normal(26, 4, row_count)}
    )
    data["income"], data["pressure"] = (
        rng.lognormal(10, 0.6, row_count),
        rng.normal(125, 15, row_count),
    )
    data["sex"], data["smoker"] = (
        rng.choice(["f", "m"], row_count),
        rng.choice(["no", "yes"], row_count),
    )
    data["region"] = rng.choice(["east", "north", "south", "west", "center"], row_count)
    risk = data.age / 25 + data.bmi / 10 + (data.smoker == "yes") - 5.5
    data["ill"] = 1 * (risk + rng.logistic(size=row_count) > 0)
    for name in "bmi", "income", "pressure":
        data.loc[rng.random(row_count) < 0.03, name] = np.nan
    return data


def run_formula_script(use_newtonjax):
    data, deviances = simulate_patient_data(), []
    for formula in FORMULAS:
        if use_newtonjax:
            import newtonjax as nj

            fit = nj.glm.fit_formula(formula, data)
        else:
            import statsmodels.api as sm

            fit = sm.formula.glm(formula, data, family=sm.families.Binomial()).fit()
        str(fit.summary())
        deviances.append(fit.deviance)
    return deviances


def run_grid_search(use_newtonjax):
    from sklearn.datasets import load_wine
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if use_newtonjax:
        from newtonjax.estimators import LogisticRegression
    else:
        from sklearn.linear_model import LogisticRegression

    pipeline = make_pipeline(StandardScaler(), LogisticRegression())
    grid = {"logisticregression__C": [0.01, 0.1, 1.0, 10.0, 100.0]}
    return [GridSearchCV(pipeline, grid).fit(*load_wine(return_X_y=True)).best_score_]


def run_vmap_script(use_newtonjax, batch_size=20_000, row_count=150, column_count=7):
    import jax
    import jax.numpy as jnp

    rng = np.random.default_rng(0)
    X = rng.standard_normal((batch_size, row_count, column_count), np.float32)
    y = np.float32(X.sum(axis=2) / 3 + rng.logistic(size=(batch_size, row_count)) > 0)

    def fit_with_undamped_newton(X, y):
        def compute_loss(w):
            return jnp.sum(jnp.logaddexp(0, X @ w) - y * (X @ w))

        def take_step(state):
            p = jnp.linalg.solve(
                jax.hessian(compute_loss)(state[0]), jax.grad(compute_loss)(state[0])
            )
            return state[0] - p, jnp.max(abs(p)), state[2] + 1

        start = jnp.zeros(column_count), jnp.inf, 0
        return jax.lax.while_loop(lambda s: (s[1] > 1e-2) & (s[2] < 50), take_step, start)[0]

    def solve_with_newtonjax(X, y):
        import newtonjax as nj

        return nj.newton_solve("logistic", np.zeros(column_count), (X, y)).w

    w = jax.vmap(solve_with_newtonjax if use_newtonjax else fit_with_undamped_newton)(X, y)
    return np.asarray(w)[:10].ravel()


def run_ragged_curve_script(use_newtonjax):
    if use_newtonjax:
        import jax.numpy as xp

        import newtonjax as nj
    else:
        import numpy as xp
        from scipy import optimize

    def compute_decay(t, height, rate, baseline):
        return height * xp.exp(-rate * t) + baseline

    rng, ts = np.random.default_rng(0), [np.linspace(0, 5, 20 + 6 * i) for i in range(30)]
    ys = [2 * np.exp(-t * rng.uniform(0.5, 2)) + rng.normal(0.5, 0.05, len(t)) for t in ts]
    if use_newtonjax:
        return nj.curve_fit(compute_decay, ts, ys).params.ravel()
    return np.ravel(
        [optimize.curve_fit(compute_decay, t, y)[0] for t, y in zip(ts, ys, strict=True)]
    )


def run_grouped_fit_script(use_newtonjax, formula="ill ~ age + sex + bmi + region"):
    sizes = np.random.default_rng(0).lognormal(5, 1, 400).astype(int) + 80
    data = simulate_patient_data(sizes.sum()).assign(site=np.repeat(np.arange(400), sizes))
    if use_newtonjax:
        import newtonjax as nj

        return nj.glm.fit_formula(formula, data, by="site").deviance
    import statsmodels.api as sm

    fits = (
        sm.formula.glm(formula, x, family=sm.families.Binomial()) for _, x in data.groupby("site")
    )
    return [model.fit().deviance for model in fits]


# Maps a name to the script and the name of its baseline.
SCRIPTS = {
    "formulas": (run_formula_script, "statsmodels"),
    "grid_search": (run_grid_search, "scikit-learn"),
    "vmap": (run_vmap_script, "a hand-written loop"),
    "ragged_curves": (run_ragged_curve_script, "SciPy"),
    "groups": (run_grouped_fit_script, "statsmodels"),
}


def compile_bytecode():
    """Precompile newtonjax to bytecode, since the installed baseline libraries are precompiled."""
    compileall.compile_dir(os.path.dirname(importlib.util.find_spec("newtonjax").origin), quiet=1)


def time_script(name, repeats=5):
    """Run the script `name` `repeats` times per library, alternately. Print the minimum times."""

    def run_subprocess(library):
        command = [sys.executable, "-W", "ignore", __file__, name, library]
        env = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        start = time.perf_counter()
        output = json.loads(subprocess.check_output(command, env=env))
        return time.perf_counter() - start, output

    compile_bytecode()
    runs = [
        [run_subprocess(library) for library in ("newtonjax", "baseline")] for _ in range(repeats)
    ]
    (seconds, output), (baseline_seconds, expected) = map(min, zip(*runs, strict=True))
    np.testing.assert_allclose(output, expected, rtol=1e-3, atol=1e-4)
    print(f"\nscript, {name}\n  newtonjax {seconds:.2f} s", end="")
    print(
        f", {SCRIPTS[name][1]} {baseline_seconds:.2f} s => {baseline_seconds / seconds:.2f}x",
        flush=True,
    )


if __name__ == "__main__":
    script, _ = SCRIPTS[sys.argv[1]]
    print(json.dumps(list(map(float, script(sys.argv[2] == "newtonjax")))))
