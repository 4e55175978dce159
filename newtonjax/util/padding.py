"""Padding of batches to a few shapes, so that few programs are compiled."""

from typing import Any

import jax
import numpy as np


def bucket_by_length(lengths: np.ndarray, padding_allowance: float) -> list[np.ndarray]:
    """Return the batch indices of each bucket, whose elements are padded to its maximum length.

    The padding rows of a bucket are at most its data rows plus `padding_allowance`, the number of
    rows whose processing costs as much as compiling a program for another bucket.
    """
    order, buckets = np.argsort(-lengths, kind="stable"), []
    while order.size:
        excess_padding = np.cumsum(lengths[order[0]] - 2 * lengths[order])
        count = np.flatnonzero(excess_padding <= padding_allowance)[-1] + 1
        buckets.append(order[:count])
        order = order[count:]
    return buckets


def round_up(count: int, bits: int) -> int:
    """Round `count` up to a number with at most `bits` significant bits."""
    step = 1 << max(count.bit_length() - bits, 0)
    return -(-count // step) * step


def pad_indices(indices: np.ndarray, size: int) -> np.ndarray:
    """Pad `indices` to length `size` with its last entry, so a compiled program can be reused."""
    return indices.take(np.arange(size), mode="clip")


def scatter_results(output: Any, indices: Any, chunk_result: Any) -> None:
    for target, values in zip(jax.tree.leaves(output), jax.tree.leaves(chunk_result), strict=True):
        target[indices] = values
