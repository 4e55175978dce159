"""The registry of objectives by name."""

import inspect
from collections.abc import Callable
from typing import Any

from newtonjax.objectives import families
from newtonjax.objectives.base import Objective
from newtonjax.objectives.extended import NegativeBinomial, Ordinal
from newtonjax.objectives.functions import LeastSquares, Loss, Root
from newtonjax.objectives.linear_model import LinearModel

type ObjectiveLike = Objective | Callable[..., Any] | str

_factories: dict[str, Callable[..., Any]] = {
    "loss": Loss,
    "root": Root,
    "least_squares": LeastSquares,
    "linear_model": LinearModel,
    "logistic": families.Logistic,
    "binomial": families.Logistic,
    "probit": families.Probit,
    "cloglog": families.Cloglog,
    "poisson": families.Poisson,
    "quasipoisson": families.QuasiPoisson,
    "negative_binomial": NegativeBinomial,
    "gamma": families.Gamma,
    "gaussian": families.Gaussian,
    "multinomial": families.Multinomial,
    "ordinal": Ordinal,
}


def register(name: str, factory: Callable[..., Any], *, replace: bool = False) -> None:
    """Register `factory`, which takes options and returns an objective or a loss function.

    `name` is then accepted by `newton_solve`, by `objective` and, for a `Family`, by `glm`.
    Registering a different factory under an existing name is an error unless `replace` is True.

    Examples:
        >>> def huber(delta=1.0):
        ...     return nj.LinearModel(lambda z, y: optax.huber_loss(z, y, delta=delta))
        >>> nj.register("robust", huber, replace=True)
        >>> X, y = jnp.ones((3, 1)), jnp.array([1.0, 2.0, 30.0])
        >>> print(nj.newton_solve("robust", [0.0], args=(X, y)).w.round(4))
        [2.]
    """
    if not isinstance(name, str) or not callable(factory):
        raise TypeError("name must be a string, and factory a callable that returns an objective.")
    if _factories.get(name, factory) is not factory and not replace:
        raise ValueError(f"An objective named {name!r} is registered already. Pass replace=True.")
    _factories[name] = factory


def registered() -> list[str]:
    """Return the sorted names of all registered objectives."""
    return sorted(_factories)


def get_registered_families() -> dict[str, type[families.Family]]:
    classes = {name: cls for name, cls in _factories.items() if isinstance(cls, type)}
    return {name: cls for name, cls in classes.items() if issubclass(cls, families.Family)}


def objective(name: str, *args: Any, **options: Any) -> Objective:
    """Build a registered objective: `objective("logistic", l2=1.0)` is `Logistic(l2=1.0)`."""
    if name not in _factories:
        raise ValueError(f"Unknown objective {name!r}. Known names: {', '.join(registered())}.")
    factory = _factories[name]
    try:
        return as_objective(factory(*args, **options))
    except TypeError as error:
        usage = f"objective({name!r}, ...) takes {inspect.signature(factory)}"
        raise TypeError(f"{usage}: {error}") from error


def as_objective(f: Any) -> Objective:
    if isinstance(f, str):
        return objective(f)
    if isinstance(f, type) and hasattr(f, "bind"):
        raise TypeError(f"f is the class {f.__name__}; pass an instance, {f.__name__}(...).")
    if callable(f):
        return Loss(f)
    if hasattr(f, "bind"):
        return f
    raise TypeError(f"f must be a function, an objective or its name, not {type(f).__name__}.")
