"""A scikit-learn classifier. Requires the `sklearn` extra."""

import numbers
import warnings
from itertools import combinations
from typing import Any, Self

import jax
import numpy as np
from scipy import sparse, special

from newtonjax import result
from newtonjax.glm.data.model_data import ModelData, build_model_data, get_padded_shape, pad_axis
from newtonjax.glm.estimation.specification import Penalty
from newtonjax.migration import FORMAT_VERSION, upgrade_state
from newtonjax.objectives.families import Logistic, Softmax, SymmetricMultinomial
from newtonjax.objectives.linear_problem import mark_data_sanitized
from newtonjax.objectives.preparation import build_problem_instance, build_solver_options
from newtonjax.objectives.sparse import should_densify
from newtonjax.runtime.derivatives import solve_instance
from newtonjax.util.arrays import validate_alignment
from newtonjax.util.environment import require_extra

with require_extra("sklearn"):
    from sklearn import exceptions
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils.class_weight import compute_class_weight
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data

_INPUT_OPTIONS: Any = {"dtype": np.float64, "accept_sparse": "csr"}


class ConvergenceWarning(result.ConvergenceWarning, exceptions.ConvergenceWarning):
    """Matches a warning filter for either newtonjax or scikit-learn."""


class LogisticRegression(ClassifierMixin, BaseEstimator):
    """Binary or multiclass logistic regression, with the same objective as scikit-learn's.

    Args:
        C: The inverse regularization strength, `1 / alpha`. Set either `C` or `alpha`.
        alpha: The regularization strength, or 0 for no penalty. The intercept is unpenalized.
        l1_ratio: The L1 fraction of the penalty: from 0 for ridge to 1 for the lasso.
        fit_intercept: Whether to fit an intercept.
        class_weight: A dictionary from class to weight, or `"balanced"`.

    Attributes:
        classes_: The sorted labels.
        coef_: The coefficients, of shape (1, features) for two classes, else (classes, features).
        intercept_: The intercept of each row of `coef_`.
        n_iter_: The number of solver steps.

    Examples:
        >>> from newtonjax.estimators import LogisticRegression
        >>> model = LogisticRegression().fit([[0], [1], [2], [3]], ["a", "a", "b", "b"])
        >>> print(model.predict([[0.5], [2.5]]))
        ['a' 'b']
    """

    classes_: np.ndarray
    coef_: np.ndarray
    intercept_: np.ndarray

    def __init__(
        self,
        C: float = 1.0,
        *,
        alpha: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
    ):
        self.C = C
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"format_version": FORMAT_VERSION}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        super().__setstate__(upgrade_state("LogisticRegression", stored))

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model in float64. Emit `ConvergenceWarning` if the solver does not converge."""
        l2, l1 = self._compute_penalties()
        _validate_row_order(X=X, y=y, sample_weight=sample_weight)
        X, y = validate_data(self, X, y, **_INPUT_OPTIONS)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        weights = self._compute_row_weights(y, codes, sample_weight)
        totals = np.bincount(codes, weights)
        present = np.flatnonzero(totals)
        if len(present) < 2:
            raise ValueError("The outcome has only one class of positive weight; two are needed.")

        intercept, codes = bool(self.fit_intercept), np.searchsorted(present, codes)
        codes = np.minimum(codes, len(present) - 1).astype(float)
        args, centers = _build_padded_args(X, codes, weights, intercept, len(present) - 1)
        penalty = Penalty.from_arguments(l2, l1, X.shape[1], intercept).pad_terms(args[0].shape[1])
        is_binary = len(self.classes_) == 2
        with jax.enable_x64():
            score_count = 1 if is_binary else len(present)
            w, solution = _solve_coefficients(args, penalty, score_count, intercept)
            if not solution.converged:
                warnings.warn(solution.message, ConvergenceWarning, stacklevel=2)
        rows = np.zeros((1 if is_binary else len(totals), len(centers)))
        rows[0 if is_binary else present] = w[: len(centers)].T
        self.coef_, self.n_iter_ = rows[:, intercept:], np.array([solution.steps])
        self.intercept_ = intercept * rows[:, 0] - rows @ centers
        if not is_binary:
            self.intercept_[present] -= np.mean(self.intercept_[present])
            self.intercept_[totals == 0] = -np.inf
        return self

    def _compute_penalties(self) -> tuple[float, float]:
        if not (isinstance(self.C, numbers.Real) and self.C > 0):
            raise ValueError(f"C must be a positive number, not {self.C!r}.")
        if not (isinstance(self.alpha, numbers.Real) and 0 <= self.alpha < np.inf):
            raise ValueError(f"alpha must be finite and not negative, not {self.alpha!r}.")
        if not (isinstance(self.l1_ratio, numbers.Real) and 0 <= self.l1_ratio <= 1):
            raise ValueError(f"l1_ratio must be a number from 0 to 1, not {self.l1_ratio!r}.")
        if self.C != 1 and self.alpha != 1:
            raise ValueError("Set alpha or its inverse C, but not both.")
        strength = self.alpha / self.C
        return strength * (1 - self.l1_ratio), strength * self.l1_ratio

    def _compute_row_weights(
        self, y: np.ndarray, codes: np.ndarray, sample_weight: Any
    ) -> np.ndarray:
        weights = np.ones(len(y))
        if sample_weight is not None:
            is_scalar = isinstance(sample_weight, numbers.Real)
            weights = weights * sample_weight if is_scalar else sample_weight
            weights = check_array(weights, ensure_2d=False, dtype=float, ensure_non_negative=True)
            if weights.shape != y.shape:
                raise ValueError(f"sample_weight has shape {weights.shape}, not {y.shape}.")
            if not weights.any():
                raise ValueError("Every sample weight is zero.")
        with np.errstate(divide="ignore"):
            class_weights = compute_class_weight(
                self.class_weight, classes=self.classes_, y=y, sample_weight=weights
            )
        return weights * np.nan_to_num(class_weights, posinf=0)[codes]

    def decision_function(self, X: Any) -> np.ndarray:
        """Return each row's log odds of `classes_[1]` or, with 3 or more classes, its logits."""
        check_is_fitted(self)
        scores = validate_data(self, X, reset=False, **_INPUT_OPTIONS) @ self.coef_.T
        return scores[:, 0] + self.intercept_ if len(self.coef_) == 1 else scores + self.intercept_

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the log of `predict_proba`."""
        scores = self.decision_function(X)
        if scores.ndim == 1:
            scores = np.column_stack([np.zeros_like(scores), scores])
        return special.log_softmax(scores, axis=1)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the class probabilities of each row of `X`, in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each row."""
        indices = np.argmax(self.predict_log_proba(X), axis=1)
        return self.classes_[indices]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of `predict(X)` against `y`, weighted by `sample_weight`."""
        _validate_row_order(X=X, y=y, sample_weight=sample_weight)
        return super().score(X, y, sample_weight)


def _validate_row_order(**inputs: Any) -> None:
    """Raise `ValueError` if two pandas indexes have the same labels in different orders.

    Unrelated indexes are paired by position, because a pipeline may reset the index of `X`.
    """
    indexed = [(name, value) for name, value in inputs.items() if hasattr(value, "iloc")]
    for pair in combinations(indexed, 2):
        first, second = (value.index for _, value in pair)
        if not first.equals(second) and set(first) == set(second):
            validate_alignment(dict(pair))


def _build_padded_args(
    X: Any, y: np.ndarray, weights: np.ndarray, intercept: bool, outputs: int
) -> tuple[tuple[Any, ...], np.ndarray]:
    """Return the padded `(X, y, weights)`, and the means subtracted from the columns of `X`."""
    if sparse.issparse(X) and not should_densify(X):
        constant = [sparse.csr_array(np.ones((len(y), 1)))] * intercept
        X = sparse.hstack([*constant, sparse.csr_array(X)], "csr")
        X.resize(rows := get_padded_shape(len(y), outputs)[0], X.shape[1])
        return (X, pad_axis(y, rows), pad_axis(weights, rows)), np.zeros(X.shape[1])
    X = X.toarray() if sparse.issparse(X) else X
    raw = ModelData(X[None], y[None], weights[None], np.zeros((1, len(y))))
    _, padded, centers = build_model_data(raw, intercept, outputs)
    return padded.select_element(0)[:3], centers[0]


def _solve_coefficients(
    args: tuple[Any, ...], penalty: Penalty, score_count: int, intercept: bool
) -> tuple[np.ndarray, result.Result]:
    """Return the coefficients, with a column for each of the `score_count` class scores."""
    columns, basis = len(penalty.l2), np.eye(score_count)
    family: Any = Logistic(*penalty)
    if score_count > 1 and penalty.l1.any():
        l2 = penalty.l2[:, None].repeat(score_count, axis=1)
        l2[0, 0] += intercept  # Removes the invariance to a common shift of the intercepts.
        family = Softmax(l2, penalty.l1)
    elif score_count > 1:
        family = SymmetricMultinomial(penalty.l2)
        basis = SymmetricMultinomial.build_basis(score_count)
    w0 = np.zeros(columns if score_count == 1 else (columns, len(basis)))
    instance = build_problem_instance(family, w0, args)
    instance = instance._replace(problem=mark_data_sanitized(instance.problem))
    solution = solve_instance(instance, build_solver_options(instance))
    return np.asarray(solution.w).reshape(columns, -1) @ basis, solution
