"""The registry of lowering rules, by primitive name."""

from collections.abc import Callable
from typing import Any

import numpy as np

# Maps a primitive name to `rule(equation, *operands)`, which returns an array, or a list of arrays
# if the primitive has multiple results.
RULES: dict[str, Callable[..., Any]] = {}


def register_rule[T: Callable[..., Any]](*primitive_names: str) -> Callable[[T], T]:
    def add_rule(rule: T) -> T:
        RULES.update(dict.fromkeys(primitive_names, rule))
        return rule

    return add_rule


def get_dtype(equation: Any) -> np.dtype:
    return equation.outvars[0].aval.dtype


def get_shape(equation: Any, output_index: int = 0) -> tuple[int, ...]:
    return equation.outvars[output_index].aval.shape
