"""The target platform of a trace, the available devices, and optional dependencies."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax

_is_cpu: ContextVar[bool | None] = ContextVar("is_cpu", default=None)
_is_native: ContextVar[bool] = ContextVar("is_native", default=False)


@contextmanager
def set_target_platform(cpu: bool | None = None, native: bool = False) -> Iterator[None]:
    """Trace for a CPU, an accelerator or, if `cpu` is None, either. `native` targets `codegen`.

    Accelerators need the matmul precision "highest", as the default gives 3 significant digits. On
    a CPU, "highest" only costs time. A derivative rule is traced after its function has returned,
    so the rule must call `set_target_platform` again.
    """
    precision = jax.default_matmul_precision(None if cpu else "highest")
    with _is_cpu.set(cpu), _is_native.set(native), precision:
        yield


def is_native_target() -> bool:
    return _is_native.get()


def is_cpu_target_known() -> bool:
    return bool(_is_cpu.get())


def is_cpu_target_assumed() -> bool:
    """Return whether the target is a CPU, guessing from the default device if it is unknown."""
    is_cpu = _is_cpu.get()
    return get_platform(()) == "cpu" if is_cpu is None else is_cpu


def get_local_devices() -> list[Any]:
    default = jax.config.jax_default_device
    return [default] if isinstance(default, jax.Device) else jax.local_devices(backend=default)


def get_memory_limit() -> int | None:
    """Return the bytes that JAX may allocate on one accelerator, or None on a CPU."""
    return (get_local_devices()[0].memory_stats() or {}).get("bytes_limit")


def get_platform(arrays: Sequence[Any]) -> str:
    """Return the platform on which JAX would run a program, given these concrete inputs."""
    for array in arrays:
        if isinstance(array, jax.Array) and array.committed:
            return next(iter(array.devices())).platform
    default = jax.config.jax_default_device or jax.default_backend()
    return getattr(default, "platform", default)


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Add the installation command for `extra` to a `ModuleNotFoundError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        command = f'pip install "newtonjax[{extra}]"'
        message = f"This part of newtonjax needs {error.name}. Install it with: {command}"
        raise ModuleNotFoundError(message, name=error.name) from None
