"""The model specification: family, options and penalty, independent of the data."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from newtonjax.glm.data.columns import read_floats
from newtonjax.glm.data.model_data import pad_axis
from newtonjax.objectives.extended import ExtendedFamily
from newtonjax.objectives.families import Family


@jax.tree_util.register_static
@dataclass(frozen=True)
class ModelSpec:
    """The model's options. As a static jit argument, each distinct value causes a compilation."""

    family: type[Family]
    intercept: bool = True
    firth: bool = False
    lasso: bool = False
    robust: bool = False
    clustered: bool = False
    correction: int = 0  # The sandwich estimator's variant: 0, 1 or 3 for HC0, HC1 or HC3.

    @property
    def family_only(self) -> ModelSpec:
        """A `ModelSpec` with only `family` set, so that other options cause no recompilation."""
        return ModelSpec(self.family)

    @property
    def extended(self) -> Any:
        return self.family if issubclass(self.family, ExtendedFamily) else None

    @property
    def is_ancillary_fixed(self) -> bool:
        """Whether inference on the coefficients treats the ancillary parameters as known."""
        return self.extended is None or self.extended.orthogonal

    def split_parameters(self, w: Any, term_count: int) -> tuple[Any, tuple[Any, ...]]:
        """Split the flat `w` into the coefficients and the `*ancillary` arguments of the family."""
        if self.extended:
            return w[:term_count], (w[term_count:],)
        return w.reshape(term_count, *[-1] * (self.family.predictor_axes - 1)), ()


class Penalty(NamedTuple):
    l2: np.ndarray
    l1: np.ndarray

    @classmethod
    def from_arguments(cls, l2: Any, l1: Any, count: int, intercept: bool) -> Penalty:
        weights = []
        for name, argument in ("l2", l2), ("l1", l1):
            values = read_floats(argument, name)
            if values.shape not in ((), (count,)) or not np.all((values >= 0) & (values < np.inf)):
                raise ValueError(
                    f"{name} must be a finite number that is not negative, or one for each of the "
                    f"{count} columns other than the intercept."
                )
            weights.append(np.append([0.0] * intercept, np.broadcast_to(values, count)))
        return cls(*weights)

    @property
    def unpenalized_mask(self) -> np.ndarray:
        return (self.l2 == 0) & (self.l1 == 0)

    def pad_terms(self, count: int) -> Penalty:
        """Extend to `count` terms. `l2 = 1` keeps the coefficient of a column of zeros at 0."""
        return Penalty(pad_axis(self.l2, count, 1), pad_axis(self.l1, count))


class EstimationSpec(NamedTuple):
    spec: ModelSpec
    penalty: Penalty
    shape: tuple[int, ...]  # One fit's coefficient shape: (terms,) or (terms, outputs).
    ancillary_count: int
