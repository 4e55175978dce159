"""Multi-device tests. Each runs in a subprocess, since JAX sets its device count at startup."""

import re
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import newtonjax as nj
from newtonjax.runtime.chunks import BatchedInputs, map_chunks
from tests.support import ROOT, assert_solved, fit_logistic_irls, make_logistic_data, run_python


def test_two_processes_agree_with_one_device():
    output = run_python(ROOT / "examples" / "two_processes.py")
    assert "64 of 64" in output and "rows: Converged" in output
    assert max(map(float, re.findall(r"device: (\S+)", output))) < 1e-5


@pytest.mark.parametrize(
    "check",
    [
        "check_sharded_batch",
        "check_sharded_rows",
        "check_chunked_batch",
        "check_shard_map",
        "check_committed_device",
    ],
)
def test_solve_on_four_devices(check):
    run_python("-m", __name__, check, JAX_NUM_CPU_DEVICES="4", JAX_ENABLE_X64="1")


def fit_ridge(X, y, weights=None):
    return nj.newton_solve(nj.Logistic(l2=1.0), np.zeros(3), args=(X, y, weights))


def compute_loss(w, X, y):
    return jnp.sum(jnp.logaddexp(0, X @ w) - y * (X @ w)) + w @ w / 2


def solve_with_args(X, y):
    return nj.newton_solve(compute_loss, np.zeros(3), (X, y))


def solve_with_closure(X, y):
    return nj.newton_solve(lambda w: compute_loss(w, X, y), np.zeros(3))


def generate_shardings():
    for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
        yield NamedSharding(jax.make_mesh((4,), ("all",), (kind,)), PartitionSpec("all"))


def measure_largest_collective(solve, args, expected):
    """Assert that `solve(*args)` matches `expected`, and return the largest collective's size.

    The size is the element count of the largest array that a collective operation returns.
    """
    compiled = jax.jit(solve).lower(*args).compile()
    assert_solved(compiled(*args), expected)
    program = compiled.as_text()
    results = re.findall(r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-\w+)", program)
    shapes = re.findall(r"\w\[([\d,]*)\]", " ".join(results))
    return max((np.prod([int(n) for n in s.split(",") if n]) for s in shapes), default=0)


def check_sharded_batch(rng):
    Xs, ys = make_logistic_data(rng, 40, 3, (200,))
    expected = np.array([fit_logistic_irls(X, y, 1.0) for X, y in zip(Xs, ys, strict=True)])
    for split in generate_shardings():
        data = jax.device_put((Xs, ys), split)
        for solve in fit_ridge, solve_with_args:
            assert measure_largest_collective(jax.vmap(solve), data, expected) == 0
        mapped = jax.shard_map(
            jax.vmap(fit_ridge),
            mesh=split.mesh,
            in_specs=split.spec,
            out_specs=split.spec,
            check_vma=False,
        )
        for solve in jax.vmap(fit_ridge), mapped:
            assert "newtonjax_kernel" in jax.jit(solve).lower(*data).as_text()
            assert_solved(result := solve(*data), expected)
            assert result.w.sharding.is_equivalent_to(split, 2)
        if split.mesh.explicit_axes:
            with pytest.raises(ValueError, match="Pass them in args"):
                jax.vmap(solve_with_closure)(*data)
        else:
            assert measure_largest_collective(jax.vmap(solve_with_closure), data, expected) == 1


def check_sharded_rows(rng):
    X, y = make_logistic_data(rng, 4000, 3)
    weights = rng.poisson(1, 4000)
    for split in generate_shardings():
        data = jax.device_put((X, y, weights), split)
        assert (
            0
            < measure_largest_collective(fit_ridge, data, fit_logistic_irls(X, y, 1.0, weights))
            < 100
        )
        with jax.set_mesh(split.mesh):
            assert (
                0
                < measure_largest_collective(
                    solve_with_args, data[:2], fit_logistic_irls(X, y, 1.0)
                )
                < 100
            )


def check_chunked_batch(rng):
    Xs, ys = make_logistic_data(rng, 40, 3, (103,))
    result = nj.batch_solve(compute_loss, np.zeros(3), (Xs, ys), chunk_size=30)
    assert_solved(
        result, np.array([fit_logistic_irls(X, y, 1.0) for X, y in zip(Xs, ys, strict=True)])
    )
    fits = nj.glm.fit_many(Xs, ys, intercept=False, l2=1.0)
    np.testing.assert_allclose(fits.coef, result.w, atol=1e-10)
    with jax.default_device(jax.devices()[2]):
        inputs = BatchedInputs({"c": np.arange(8.0)}, {"c": 0})
        results = map_chunks(lambda c: (jax.typeof(c).sharding.mesh.size > 1) + c, inputs, 4)
    np.testing.assert_array_equal(results, np.arange(8))


def check_shard_map(rng):
    mesh, split = jax.make_mesh((4,), ("all",), (jax.sharding.AxisType.Auto,)), PartitionSpec("all")
    targets = np.append(rng.uniform(1, 3, 7), -1)

    def sum_logarithms(scale, options):
        def solve_element(a):
            result = nj.newton_solve(lambda w: jnp.exp(w) - scale * a * w, 0.0, **options)
            return jnp.where(result.converged, result.w, 0)

        solve_batch = jax.shard_map(
            jax.vmap(solve_element), mesh=mesh, in_specs=split, out_specs=split
        )
        return jnp.sum(solve_batch(targets))

    for options in {}, {"backend": "xla", "method": "cg"}:
        value, slope = jax.jit(jax.value_and_grad(partial(sum_logarithms, options=options)))(2.0)
        np.testing.assert_allclose([value, slope], [np.log(2 * targets[:7]).sum(), 7 / 2])
    errors = jax.vmap(lambda a: nj.laplace(lambda w: a * w**2 / 2, 0.0).std_errors)
    errors = jax.shard_map(errors, mesh=mesh, in_specs=split, out_specs=split)
    np.testing.assert_allclose(jax.jit(errors)(abs(targets)), abs(targets) ** -0.5)


def check_committed_device(rng):
    device, (Xs, ys) = jax.devices()[3], make_logistic_data(rng, 40, 3, (5,))
    # Simulate a host with one GPU, where the CPU is not the default device.
    jax.device_count = lambda backend=None: 1
    start = jax.device_put(np.zeros(3), device)
    for backend in "native", "xla":
        solve_problem = partial(nj.newton_solve, compute_loss, start, backend=backend)
        result = jax.vmap(solve_problem)((Xs, ys))
        assert result.w.devices() == {device}
        assert_solved(
            result, np.array([fit_logistic_irls(X, y, 1.0) for X, y in zip(Xs, ys, strict=True)])
        )


if __name__ == "__main__":
    assert jax.device_count() == 4
    globals()[sys.argv[1]](np.random.default_rng(0))
