"""Plain-text tables."""

from collections.abc import Iterable
from typing import Any

import numpy as np


class Verbatim(str):
    __repr__ = str.__str__


def align_columns(rows: list[list[str]]) -> list[str]:
    """Return one line per row, with the first column left-aligned and the others right-aligned."""
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([row[0].ljust(first_width), *map(str.rjust, row[1:], widths, strict=True)])
        for row in rows
    ]


def format_estimates_table(
    names: list[str], columns: Iterable[Any], statistic: str | None, level: float
) -> list[str]:
    """Format estimates, standard errors, optional statistics and p-values, and interval limits."""
    test_formats = {statistic: ".2f", "p": "#.2g"} if statistic else {}
    interval_formats = {f"{50 + sign * 50 * level:g}%": "#.4g" for sign in (-1, 1)}
    formats = {"estimate": "#.5g", "std. error": "#.4g", **test_formats, **interval_formats}
    rows = [["", *formats]]
    for name, *values in zip(names, *map(np.ravel, columns), strict=True):
        cells = zip(values, formats.values(), strict=True)
        rows.append([name, *("-" if np.isnan(x) else format(x, spec) for x, spec in cells)])
    return align_columns(rows)
