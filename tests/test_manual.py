"""Run the doctests, the manual's code samples and the example scripts."""

import ast
import doctest
import importlib
import inspect
import pkgutil
import re
import runpy
import sys
import textwrap

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

import newtonjax as nj
from newtonjax import estimators, plot
from newtonjax.objectives import registry
from newtonjax.runtime import driver
from tests.support import ROOT

MODULES = [
    importlib.import_module(info.name) for info in pkgutil.walk_packages(nj.__path__, "newtonjax.")
]
DOCTESTS = [test for m in MODULES for test in doctest.DocTestFinder().find(m) if test.examples]
PAGES = {
    page.name: code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (code := "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)))
}
EXPECTED_OUTPUTS = {
    "classroom": r"2\.094551.*Degree 3: accuracy 9\d%\nWrote",
    "custom_likelihood": r"Converged\.\neffects \[-0\.[45]",
    "batch": r"1998 of 2000.*NON_FINITE.*SEPARATED.*\[3 7\]: 2 of 2",
    "data_frame": r"178 rows used.*alcohol.*Converged",
    "volume": r"rate .*\n(\d{4}) of \1 problems converged",
    "scan": r"2000 of 2000 columns converged.*\n1800 ",
    "groups": r"20 of 20 fits converged",
    "frontier": r"200 of 200 problems converged",
    "ode_fit": r"Converged\..*prey_growth': 1\.[45]",
    "pose_graph": r"Converged\..*position error: \d\.\d+ before, 0\.[0-2]\d after",
    "tune_penalty": r"Converged\. The best l2 is \d",
}


@pytest.fixture(autouse=True)
def isolate_script(x64_off, tmp_path, monkeypatch):
    """Run each code sample with JAX's default float32 precision, in a temporary directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example"])
    monkeypatch.setattr(registry, "_factories", dict(registry._factories))
    yield
    plt.close("all")


@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name)
def test_doctest_passes(test):
    test.globs = {"nj": nj, "jnp": jnp, "np": np, "optax": optax}
    assert not doctest.DocTestRunner().run(test).failed


def test_public_names_have_docstrings():
    public_objects = [getattr(module, name) for module in (nj, nj.glm) for name in module.__all__]
    plot_functions = [plot.curve, plot.parameter_map]
    plot_functions += [
        plot.paths,
        plot.convergence,
        plot.tangents,
        plot.classifier,
        plot.coefficients,
    ]
    for public_object in [*public_objects, *plot_functions, estimators.LogisticRegression]:
        # A dataclass or a named tuple generates a docstring, so inspect the source, not __doc__.
        source = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(public_object))))
        node = source if inspect.ismodule(public_object) else source.body[0]
        assert ast.get_docstring(node), public_object


@pytest.fixture
def assert_native_solves(default_backend, monkeypatch):
    """Yield `assert_solve_count(min_count)`, which checks the solves of the native backend.

    It asserts that at least `min_count` solves ran, and that none fell back to XLA.
    """
    results, try_native = [], driver._try_native_backend

    def record_kernel_result(*args, **options):
        results.append(try_native(*args, **options))
        return results[-1]

    def assert_solve_count(min_count):
        if default_backend == "native":
            assert len(results) >= min_count and None not in results

    monkeypatch.setattr(driver, "_try_native_backend", record_kernel_result)
    with jax.default_device("cpu"):
        yield assert_solve_count


def run_manual_page(name):
    """Run the code samples of the manual page `name`. A convergence warning is an error."""
    exec(PAGES[name], {"__name__": __name__})


def run_example(name):
    runpy.run_path(f"{ROOT}/examples/{name}.py", run_name="__main__")


def test_readme_runs_on_native_backend(assert_native_solves, capsys):
    run_manual_page("README.md")
    assert_native_solves(3)
    assert capsys.readouterr().out.startswith(re.search("# (10000 of .*)", PAGES["README.md"])[1])


def test_demo_runs_on_native_backend(assert_native_solves, capsys):
    run_example("demo")
    assert_native_solves(3)
    expected = r"1000 of 1000 problems converged.*0\.739085.*Gradient ascent"
    assert re.search(expected, capsys.readouterr().out, re.S)


@pytest.mark.parametrize("name", [name for name in PAGES if name != "README.md"])
def test_manual_page_runs(name):
    run_manual_page(name)


@pytest.mark.parametrize("name", EXPECTED_OUTPUTS)
def test_example_prints_expected_output(name, capsys):
    run_example(name)
    assert re.search(EXPECTED_OUTPUTS[name], capsys.readouterr().out, re.S)
