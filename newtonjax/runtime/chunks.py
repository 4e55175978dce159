"""`vmap` over host arrays of any size, in chunks, on all local devices."""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from newtonjax.runtime.host import on_progress, prefetch_items
from newtonjax.runtime.tracing import is_numeric_array
from newtonjax.util.arrays import as_arrays, is_number_list
from newtonjax.util.environment import get_local_devices, get_memory_limit, is_cpu_target_assumed
from newtonjax.util.padding import pad_indices, scatter_results

_CPU_CHUNK_BYTES = 256 << 20  # The maximum bytes per chunk on a CPU, to bound memory use.
_DEVICE_MEMORY_FRACTION = 1 / 16  # The fraction of device memory for each of two concurrent chunks.
# Caps a chunk's bytes per device, since devices are idle while the first chunk is transferred.
_MAX_TRANSFER_BYTES = 256 << 20
_PROGRESS_DELAY_SECONDS = 3  # Calls that finish sooner show no progress bar by default.


class BatchedInputs:
    """Named inputs, partitioned into batched leaves and leaves broadcast across the batch."""

    def __init__(self, inputs: dict[str, Any], axes: dict[str, Any]):
        def is_leaf(node: Any) -> bool:
            return node is None or is_number_list(node)

        def broadcast_axis(axis: Any, subtree: Any) -> Any:
            return jax.tree.map(lambda _: axis, subtree, is_leaf=is_leaf)

        try:
            leaf_axes = jax.tree.map(broadcast_axis, axes, inputs, is_leaf=lambda x: x is None)
        except ValueError:
            raise ValueError(f"in_axes={axes} does not match the inputs' structure.") from None
        flat_axes = jax.tree.leaves(leaf_axes, lambda axis: axis is None)
        named_leaves, self.structure = jax.tree.flatten_with_path(inputs, is_leaf)
        self.shared_leaves: dict[int, Any] = {}
        self.batched_leaves: dict[int, Any] = {}
        lengths = {}
        for i, ((path, leaf), axis) in enumerate(zip(named_leaves, flat_axes, strict=True)):
            if axis is None or not (isinstance(leaf, list) or hasattr(leaf, "shape")):
                self.shared_leaves[i] = leaf
                continue
            name = path[0].key + jax.tree_util.keystr(path[1:])
            array = as_arrays(leaf, name)
            if not -array.ndim <= axis < array.ndim:
                raise ValueError(f"{name} has no axis {axis} to split. Give it None in in_axes.")
            self.batched_leaves[i], lengths[name] = np.moveaxis(array, axis, 0), array.shape[axis]
        if len(set(lengths.values())) > 1:
            raise ValueError(
                f"The arguments have different batch sizes: {lengths}. "
                "Give a shared argument None in in_axes."
            )
        self.batch_size = max(lengths.values(), default=0)
        if not self.batch_size:
            raise ValueError(f"The batch is empty: in_axes={axes} selects no nonempty axis.")

    @property
    def element_bytes(self) -> int:
        return sum(array.nbytes for array in self.batched_leaves.values()) // self.batch_size

    def load_chunk(self, start: int, size: int) -> dict[int, Any]:
        """Return the batched leaves of `size` elements from `start`, padded at the end."""
        index: Any = slice(start, start + size)
        if start + size > self.batch_size:
            index = pad_indices(np.arange(start, self.batch_size), size)
        return {i: array[index] for i, array in self.batched_leaves.items()}

    def unflatten_inputs(self, leaves: dict[int, Any]) -> dict[str, Any]:
        return jax.tree.unflatten(self.structure, [leaves[i] for i in sorted(leaves)])


def compute_chunk_size(inputs: BatchedInputs, work_bytes: int) -> int:
    """Return the problem count of equal chunks that fit in memory, at `work_bytes` per problem."""
    device_count, limit = len(get_local_devices()), get_memory_limit()
    budget = device_count * limit * _DEVICE_MEMORY_FRACTION if limit else _CPU_CHUNK_BYTES
    transfer_count = inputs.batch_size * inputs.element_bytes / (device_count * _MAX_TRANSFER_BYTES)
    total = inputs.batch_size * (work_bytes + inputs.element_bytes)
    chunk_count = math.ceil(max(total / budget, transfer_count if limit else 0))
    return math.ceil(inputs.batch_size / chunk_count)


def map_chunks(
    fn: Callable[..., Any], inputs: BatchedInputs, size: int, progress: bool | None = None
) -> Any:
    """Return `fn(**element)` for all batch elements as NumPy arrays, computed `size` at a time."""
    mesh = Mesh(get_local_devices(), ("batch",))
    size = math.ceil(min(size, inputs.batch_size) / mesh.size) * mesh.size

    is_zero_copy = mesh.size == 1 and is_cpu_target_assumed()  # A CPU reads NumPy arrays in place.

    def transfer_arrays(arrays: Any, *axes: str) -> Any:
        if mesh.size > 1:
            return jax.device_put(arrays, NamedSharding(mesh, PartitionSpec(*axes)))
        return arrays if is_zero_copy else jax.device_put(arrays, mesh.devices.item())

    def load_chunk(start: int) -> Any:
        return transfer_arrays(inputs.load_chunk(start, size), "batch")

    leaves = inputs.shared_leaves
    shared = {i: transfer_arrays(x) if is_numeric_array(x) else x for i, x in leaves.items()}
    batched_fn = jax.vmap(lambda element: fn(**inputs.unflatten_inputs(shared | element)))
    starts, output = range(0, inputs.batch_size, size), None
    chunks = map(load_chunk, starts) if is_zero_copy else prefetch_items(load_chunk, starts)
    chunk_results = _prefetch_results(jax.copy_to_host_async(batched_fn(chunk)) for chunk in chunks)
    with _open_progress_bar(inputs.batch_size, progress) as set_progress:
        for start, chunk_result in zip(starts, chunk_results, strict=True):
            if output is None:
                output = jax.tree.map(
                    lambda x: np.empty((inputs.batch_size, *x.shape[1:]), x.dtype), chunk_result
                )
            count = min(size, inputs.batch_size - start)
            unpadded = jax.tree.map(lambda x, count=count: np.asarray(x)[:count], chunk_result)
            scatter_results(output, slice(start, start + count), unpadded)
            set_progress(start + count)
    return output


@contextmanager
def _open_progress_bar(total: int, is_shown: bool | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that sets the progress bar to the number of solved problems."""
    from tqdm.auto import tqdm

    lock, stack, delay = threading.Lock(), ExitStack(), 0 if is_shown else _PROGRESS_DELAY_SECONDS

    @functools.cache
    def get_progress_bar() -> Any:  # Lazy, so that the displayed rate excludes compilation.
        bar = tqdm(total=total, unit="problem", disable=is_shown is False, delay=delay)
        return stack.enter_context(bar)

    def advance_progress_bar(count: int) -> None:
        with lock:
            get_progress_bar().update(int(np.clip(count, 0, total - get_progress_bar().n)))

    with stack:
        stack.callback(on_progress.reset, on_progress.set(advance_progress_bar))
        yield lambda solved_count: advance_progress_bar(solved_count - get_progress_bar().n)


def _prefetch_results(chunk_results: Iterator[Any]) -> Iterator[Any]:
    """Dispatch one chunk ahead, so that the host stores a result while the next is computed."""
    previous = next(chunk_results)
    for chunk_result in chunk_results:
        yield previous
        previous = chunk_result
    yield previous
