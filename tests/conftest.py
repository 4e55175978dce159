import gc
import os

os.environ.setdefault("MPLBACKEND", "Agg")
# Use one OpenBLAS thread, since extra threads busy-wait on the cores of other test workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Lower the XLA optimization level: most test time is spent compiling programs that run only once.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0"
    " --xla_disable_hlo_passes=simplify-while-loops,while-loop-invariant-code-motion",
)

import jax
import numpy as np
import pytest

from newtonjax.runtime import driver

# Collect garbage less often, since tracing allocates many objects but few reference cycles.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--xla", action="store_true", help='resolve backend="auto" to XLA')
    parser.addoption("--ptx", action="store_true", help="run the tests that need the ptx extra")


@pytest.fixture(autouse=True)
def default_backend(request, monkeypatch):
    """Set the backend that "auto" selects. The marker `both_backends` runs a test per backend."""
    if (
        name := getattr(request, "param", "xla" if request.config.getoption("xla") else "native")
    ) == "xla":
        monkeypatch.setattr(driver, "_AUTO_NATIVE_PLATFORMS", ())
    return name


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_backends") and not metafunc.config.getoption(
        "xla"
    ):
        metafunc.parametrize("default_backend", ["native", "xla"], indirect=True)


@pytest.fixture(autouse=True, scope="session")
def compilation_cache(tmp_path_factory):
    """Enable JAX's persistent cache, so that tests reuse each other's compiled programs."""
    worker_directory = tmp_path_factory.getbasetemp()
    shared_directory = (
        worker_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else worker_directory
    )
    jax.config.update("jax_compilation_cache_dir", str(shared_directory / "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(autouse=True)
def x64():
    """Enable float64, unless the test requests the `dtype` or `x64_off` fixture."""
    jax.config.update("jax_enable_x64", True)


@pytest.fixture
def x64_off(x64):
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request, x64):
    jax.config.update("jax_enable_x64", request.param is np.float64)
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def compilations():
    """Return a list that gains an entry whenever either backend compiles a program."""
    events = []

    def record_event(event, *_, **__):
        if event.endswith(("backend_compile_duration", "native_compile")):
            events.append(event)

    jax.monitoring.register_event_listener(record_event)
    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_listener(record_event)
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture(autouse=True, scope="module")
def free_machine_code():
    """Release compiled programs, since the OS limits the memory mappings of a process."""
    yield
    jax.clear_caches()
