"""Accuracy on the nonlinear regression problems of NIST's Statistical Reference Datasets.

Usage: python -m benchmarks.nist DIRECTORY, where DIRECTORY holds NIST's .dat files.
"""

import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import newtonjax as nj

_FUNCTIONS = {name: getattr(jnp, name) for name in ("exp", "sin", "cos", "arctan", "pi")}
_MIN_DIGITS = 6  # A fit with fewer correct significant digits counts as a failure.


class Case(NamedTuple):
    residual: Callable[[jax.Array], jax.Array]
    starts: np.ndarray
    certified: np.ndarray
    deviations: np.ndarray


def load_nist_case(path: Path) -> Case:
    text = path.read_text()
    model = re.search(r"(y|log\[y\])\s+=\s(.*?)\+\s+e\s", text[text.index("Model:") :], re.S)
    formula = " ".join(model[2].replace("[", "(").replace("]", ")").split())
    table = np.array([row.split() for row in re.findall(r"^\s+b\d+ =(.*)$", text, re.M)], float)
    y, *x = np.loadtxt(text[text.rindex("Data:") :].splitlines()[1:], unpack=True)
    y = y if model[1] == "y" else np.log(y)

    def compute_residual(b: jax.Array) -> jax.Array:
        names = {f"b{i + 1}": value for i, value in enumerate(b)}
        names |= {"x": x[0], "x1": x[0], "x2": x[-1], **_FUNCTIONS}
        return eval(formula, {"__builtins__": {}}, names) - y

    return Case(compute_residual, table[:, :2].T, table[:, 2], table[:, 3])


def count_correct_digits(case: Case, start: np.ndarray, scales: np.ndarray) -> float:
    """Return the minimum number of correct digits over the parameters, or 0 if the fit fails.

    The fit begins at `start`, and solves for the parameters divided by `scales`.
    """
    result = nj.newton_solve(nj.LeastSquares(lambda b: case.residual(b * scales)), start / scales)
    error = np.max(abs(result.w * scales / case.certified - 1))
    return float(-np.log10(error + 1e-16)) if result.converged else 0.0


def main(directory: str) -> None:
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", nj.ConvergenceWarning)
    rng = np.random.default_rng(0)
    unscaled, rescaled = {}, {}
    for path in sorted(Path(directory).glob("*.dat")):
        case = load_nist_case(path)
        for number, start in enumerate(case.starts, 1):
            name = f"{path.stem}/{number}"
            unscaled[name] = count_correct_digits(case, start, np.ones_like(start))
            rescaled[name] = count_correct_digits(case, start, 10 ** rng.uniform(-4, 4, len(start)))
    for title, runs in (("as given", unscaled), ("rescaled by up to 1e±4", rescaled)):
        failures = [name for name, digits in runs.items() if digits < _MIN_DIGITS]
        min_digits = min(digits for digits in runs.values() if digits >= _MIN_DIGITS)
        print(
            f"{title}: {len(runs) - len(failures)} of {len(runs)}, minimum digits {min_digits:.1f}",
            *failures,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
