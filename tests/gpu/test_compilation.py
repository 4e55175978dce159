"""Cross-compilation for an H100. `make test-ptx` installs the compilers and runs these tests."""

import re
import subprocess
from functools import partial
from importlib.metadata import files

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from jax.scipy import special
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import newtonjax as nj
from newtonjax.runtime import native_gpu

pytestmark = pytest.mark.skipif("not config.getoption('ptx')", reason="needs --ptx")
BATCH_SIZE = 100_000
# XLA's description of a device, with the specifications of an H100 SXM.
H100 = """
platform_name: "CUDA"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 threads_per_warp: 32
  threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 80000000000 memory_bandwidth: 3350000000000
  driver_version: "13.0.0" runtime_version: "13.0.0"
}
runtime_version { major: 13 }
dnn_version_info { major: 9 }
"""


def compute_peak_residuals(p, y):
    t = np.linspace(-1, 1, len(y))
    return p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2)) + p[3] + t * (p[4] + p[5] * t) - y


def compute_censored_gamma_loss(w, x):
    shape = jnp.exp(w[0])
    return jnp.sum(
        special.gammaln(shape) + x ** w[1] - special.log_ndtr(shape - x) + jnp.fmod(x, w[1])
    )


def compute_recursive_loss(w, x):
    def update_variance(variance, x):
        return w[0] + w[1] * x**2 + w[2] * variance, jnp.log(variance) + x**2 / variance

    return jnp.sum(jax.lax.scan(update_variance, jnp.var(x), x)[1])


# Each entry is an objective, the shape of w0, and the shapes of one problem's arguments.
OBJECTIVES = {
    "logistic": (nj.Logistic(l2=1.0), (8,), [(2000, 8), (2000,)]),
    "curve": (nj.LeastSquares(compute_peak_residuals), (6,), [(48,)]),
    "lasso": (nj.Poisson(l1=1.0), (3,), [(50, 3), (50,)]),
    "special functions": (compute_censored_gamma_loss, (2,), [(30,)]),
    "scan": (compute_recursive_loss, (3,), [(100,)]),
    "scalar root": (nj.Root(lambda x, e, m: x - e * jnp.sin(x) - m), (), [(), ()]),
    "system": (nj.Root(lambda w, c: w**3 + jnp.tanh(w[::-1]) - c), (3,), [(3,)]),
}


@pytest.fixture
def launched_kernels(monkeypatch):
    """Return a list that records each launched kernel."""
    launched, call = [], native_gpu.call_gpu_kernel
    monkeypatch.setattr(
        native_gpu,
        "call_gpu_kernel",
        lambda kernel, *args: launched.append(kernel) or call(kernel, *args),
    )
    return launched


def compile_for_h100(name, dtype, backend="native", device_count=1):
    f, shape, argument_shapes = OBJECTIVES[name]
    layout = f"1x1x{device_count}"
    devices = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100, topology=layout
    ).devices
    sharding = NamedSharding(Mesh(devices, ("batch",)), PartitionSpec("batch"))
    args = [
        jax.ShapeDtypeStruct((BATCH_SIZE, *x), dtype, sharding=sharding) for x in argument_shapes
    ]
    solve_batch = jax.vmap(partial(nj.newton_solve, f, np.ones(shape, dtype), backend=backend))
    return jax.jit(solve_batch).lower(args).compile({"xla_gpu_autotune_level": 0}).as_text()


def count_spilled_bytes(kernel, directory):
    (ptxas,) = (x.locate() for x in files("nvidia-cuda-nvcc") if x.name == "ptxas")
    (directory / "kernel.ptx").write_text(kernel.compilation.result())
    command = [ptxas, "--verbose", "--gpu-name=sm_90", "kernel.ptx"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert not process.returncode, process.stderr
    return max(map(int, re.findall(r"(\d+) bytes spill stores", process.stderr)))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, np.float32) for name in OBJECTIVES),
        ("scalar root", np.float64),
        ("special functions", np.float64),
    ],
    indirect=["dtype"],
)
def test_each_stage_is_one_launch_whose_ptx_assembles(name, dtype, launched_kernels, tmp_path):
    program = compile_for_h100(name, dtype)
    assert program.count('custom_call_target="__gpu$xla.gpu.ptx"') == len(launched_kernels) == 2
    assert " while(" not in program
    first_stage_bytes, _ = (count_spilled_bytes(kernel, tmp_path) for kernel in launched_kernels)
    if dtype is np.float32 and name in ("logistic", "curve", "scalar root"):
        assert first_stage_bytes == 0


def test_sharded_batch_launches_per_device_without_collectives(x64_off, launched_kernels):
    program = compile_for_h100("scalar root", np.float32, device_count=2)
    assert launched_kernels[0].source.block_count == -(-BATCH_SIZE // 2 // 128)
    assert not re.search("all-gather|all-reduce|collective-permute", program)


def test_default_backend_on_a_gpu_is_xla(x64_off, launched_kernels):
    assert " while(" in compile_for_h100("scalar root", np.float32, "auto")
    assert not launched_kernels
