"""Grouping of rows for `by=`, and batching of groups that have similar row counts."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from newtonjax.glm.data import columns
from newtonjax.glm.data.columns import Column, ColumnsByName, normalize_label
from newtonjax.glm.data.model_data import ModelData
from newtonjax.util.padding import bucket_by_length

_MAX_PADDING_SIZE = 1 << 23  # Padding up to this many elements is cheaper than a recompilation.


@dataclass(frozen=True)
class Grouping:
    columns: tuple[str, ...]
    keys: list[Any]  # Each group's key, in batch order; a tuple if there are several columns.

    @cached_property
    def _index_by_key(self) -> dict[Any, int]:
        return {normalize_label(key): index for index, key in enumerate(self.keys)}

    def get_index(self, key: Any) -> int:
        if (index := self._index_by_key.get(normalize_label(key))) is None:
            raise KeyError(
                f"No group has the key {key!r}. With by=, fits[key] takes a key from fits.groups. "
                "To select by position, use fits[fits.groups[i]]."
            )
        return index

    def assign_rows(self, data: ColumnsByName) -> np.ndarray:
        """Return the batch index of each row of new data, or -1 where the key is missing."""
        new, indices = find_groups(data, self.columns)
        if unseen := [key for key in new.keys if normalize_label(key) not in self._index_by_key]:
            raise ValueError(f"The data holds groups that the fit has not seen: {unseen}.")
        return np.array([*map(self.get_index, new.keys), -1])[indices]


def find_groups(data: ColumnsByName, names: tuple[str, ...]) -> tuple[Grouping, np.ndarray]:
    """Group `data` by the columns `names`. Also return each row's group index (-1 if missing)."""
    columns.require_columns(data, names)
    vectors, labels = zip(*(_encode_group_keys(data[name], name) for name in names), strict=True)
    codes = np.column_stack(vectors)
    is_present = np.all(codes >= 0, axis=1)
    combinations, inverse = np.unique(codes[is_present], axis=0, return_inverse=True)
    indices = np.full(len(codes), -1)
    indices[is_present] = inverse.ravel()
    keys = [tuple(x[i] for x, i in zip(labels, row, strict=True)) for row in combinations]
    return Grouping(names, keys if len(names) > 1 else [key for (key,) in keys]), indices


def _encode_group_keys(values: Any, name: str) -> tuple[np.ndarray, list[Any]]:
    column = Column.from_values(values)
    first = next(column.values[~column.missing].flat, None)
    if isinstance(first, (np.datetime64, datetime.date)):  # Time units vary by DataFrame library.
        column = column._replace(values=column.values.astype("datetime64[us]"))
    codes, labels = column.encode_labels()
    if column.levels is None:
        columns.validate_label_case(labels, repr(name))
    return codes, labels


class GroupedData(NamedTuple):
    """The rows of all the groups, in their original order and without a batch axis."""

    rows: ModelData
    group_indices: np.ndarray

    def select_element(self, index: int) -> ModelData:
        return self.rows.map_arrays(lambda array: array[self.group_indices == index])

    def get_row_mask(self, groups: np.ndarray, length: int) -> np.ndarray:
        row_counts = np.bincount(self.group_indices, minlength=groups.max() + 1)
        return np.arange(length) < row_counts[groups, None]

    def iterate_batches(self, count: int) -> Iterator[tuple[np.ndarray, np.ndarray, ModelData]]:
        """Yield group indices, row indices and data padded with weight 0, for `count` groups."""
        sizes = np.bincount(self.group_indices, minlength=count)
        order, starts = np.argsort(self.group_indices, kind="stable"), np.cumsum(sizes) - sizes
        for groups in bucket_by_length(sizes, _MAX_PADDING_SIZE / (self.rows.X.shape[1] + 1)):
            length = max(sizes[groups].max(), 1)
            rows = order.take(starts[groups, None] + np.arange(length), mode="clip")
            data = self.rows.map_arrays(itemgetter(rows))
            data.weights[~self.get_row_mask(groups, length)] = 0
            yield groups, rows, data
