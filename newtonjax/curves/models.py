"""Inspection of a user's model: its parameter names, and whether it is pointwise."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from newtonjax.runtime.fingerprint import compute_fingerprint
from newtonjax.runtime.interpreter import JaxprBody

_ELEMENTWISE_PRIMITIVES = set(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp complex conj convert_element_type copy cos cosh cospi
    digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac imag integer_pow
    is_finite le lgamma log log1p log2 logistic lt max min mul ne neg nextafter not
    one_minus_square or polygamma polynomial pow real regularized_incomplete_beta rem round
    rsqrt select_n sign sin sinh sinpi sqrt square stop_gradient sub tan tanh xor zeta""".split()  # noqa: SIM905
)
# Primitives that are pointwise if each output retains the full point axis.
_SHAPE_PRIMITIVES = {"broadcast_in_dim", "concatenate", "dot_general", "dynamic_slice"}
_SHAPE_PRIMITIVES |= {"reduce_sum", "slice", "split", "squeeze", "stack", "transpose", "unstack"}
_SHAPE_PARAMETERS = {"limit_indices", "shape", "slice_sizes"}  # Params holding the point count.
_CALL_BODIES = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class CurveModel(NamedTuple):
    function: Callable[..., Any]  # function(x, *params)
    parameter_count: int


class _NamedColumns(dict[Any, Array]):
    def __getattr__(self, name: str) -> Array:
        if name not in self:
            raise AttributeError(f"x has the numeric columns {list(self)}, but not {name!r}.")
        return self[name]


def evaluate_model(model: CurveModel, x: Any, w: Array) -> Array:
    """Evaluate one curve. As in SciPy, the model receives a tuple of coordinates as one array."""
    if isinstance(x, tuple) and len({coordinate.shape for coordinate in x}) == 1:
        x = jnp.stack(x)
    return jnp.asarray(model.function(_NamedColumns(x) if isinstance(x, dict) else x, *w))


def get_parameter_names(function: Callable[..., Any], count: int | None) -> list[str]:
    """Return the parameter names of `function` after `x`. `count` is `len(p0)`, or None."""
    arguments = list(inspect.signature(function).parameters.values())[1:]
    names = [p.name for p in arguments if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    variadic = next((p.name for p in arguments if p.kind == p.VAR_POSITIONAL), None)
    if count is None and (variadic or not names):
        raise ValueError("p0 is required, since the model's signature has no parameter count.")
    count = len(names) if count is None else count
    required_count = sum(p.name in names and p.default is p.empty for p in arguments)
    if count < max(required_count, 1) or (count > len(names) and not variadic):
        raise ValueError(f"The model takes the parameters {names}, but p0 has length {count}.")
    return names[:count] + [f"{variadic}[{i}]" for i in range(count - len(names))]


def trace_model(model: CurveModel, x: Any, batch_ndim: int = 0) -> Any:
    """Return the jaxpr of one curve. The first `batch_ndim` axes of `x` index the curves."""
    x = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[batch_ndim:], float), x)
    try:
        return jax.make_jaxpr(partial(evaluate_model, model))(x, np.ones(model.parameter_count))
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "The model must be written with jax.numpy: use jnp.exp instead of np.exp or "
            "math.exp, and jnp.where instead of an if statement."
        ) from error


def find_used_inputs(jaxpr: Any) -> list[bool]:
    """Return, for each leaf of `x`, whether the `jaxpr` from `trace_model` uses that leaf."""
    operands = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    return [any(atom is variable for atom in operands) for variable in jaxpr.invars[:-1]]


def is_pointwise(
    function: Callable[..., Any], x: Any, parameter_count: int, other_length: int | None = None
) -> bool:
    """Return whether output i depends only on point i, at `x`'s length and at `other_length`."""
    length = max((leaf.shape[-1] for leaf in jax.tree.leaves(x) if leaf.ndim), default=0)
    # Point axes are found by comparing traces at two different lengths.
    if other_length is None or other_length == length:
        other_length = length + 1
    model = CurveModel(function, parameter_count)
    return bool(find_paddable_lengths(model, x, [length], other_length))


def find_paddable_lengths(
    model: CurveModel, x: Any, lengths: Iterable[int], padded_length: int
) -> list[int]:
    """Return the `lengths` at which padding `x` to `padded_length` changes no model output."""
    dtype = jax.dtypes.canonicalize_dtype(float)

    def compute_tangents(x: Any, w: Array) -> tuple[Array, Array]:
        return jax.jvp(partial(evaluate_model, model, x), (w,), (w,))

    def trace_at_length(function: Callable[..., Any], length: int) -> Any:
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*x.shape[:-1], length)[: x.ndim], dtype), x
        )
        try:
            return jax.make_jaxpr(function)(shapes, np.ones(model.parameter_count))
        except Exception:  # The model does not accept `length` points.
            return None

    function: Callable[..., Any] = partial(evaluate_model, model)
    padded = trace_at_length(function, padded_length)
    if padded is not None and _has_custom_derivative(padded):  # A custom JVP can couple points.
        padded = trace_at_length(function := compute_tangents, padded_length)

    def is_paddable(length: int) -> bool:  # Trace each length: the model may branch on len(x).
        jaxpr = None if padded is None else trace_at_length(function, length)
        return jaxpr is not None and _is_pointwise_jaxpr(jaxpr, padded, (length, padded_length))

    return [length for length in lengths if length == padded_length or is_paddable(length)]


def _has_custom_derivative(jaxpr: Any) -> bool:
    bodies = (eqn.params["jaxpr"] for eqn in jaxpr.eqns if eqn.primitive.name == "jit")
    has_rule = any(eqn.primitive.name == "custom_jvp_call" for eqn in jaxpr.eqns)
    return has_rule or any(map(_has_custom_derivative, bodies))


def _is_pointwise_jaxpr(first: Any, second: Any, lengths: tuple[int, int]) -> bool:
    """Return whether two jaxprs are the same pointwise program, traced at the two `lengths`."""
    return _build_data_flow_key(first) == _build_data_flow_key(second) and all(
        _is_pointwise_equation(*pair, lengths) for pair in zip(first.eqns, second.eqns, strict=True)
    )


def _build_data_flow_key(jaxpr: Any) -> list[Any]:
    """Return the constants, primitives and operands of `jaxpr`, without shapes or parameters."""
    body = JaxprBody.from_jaxpr(jaxpr)
    variables: list[Any] = [*body.inputs, *(var for eqn in body.eqns for var in eqn.outvars)]
    indices = {variable: index for index, variable in enumerate(variables)}

    def serialize_constant(value: Any) -> Any:
        if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        return np.shape(value), np.asarray(value).tobytes()

    def encode_atoms(atoms: Iterable[Any]) -> list[Any]:
        return [serialize_constant(x.val) if isinstance(x, Literal) else indices[x] for x in atoms]

    return [
        list(map(serialize_constant, getattr(jaxpr, "consts", ()))),
        [(eqn.primitive, encode_atoms([*eqn.invars, *eqn.outvars])) for eqn in body.eqns],
        encode_atoms(body.outputs),
        [variable.aval.ndim for variable in variables],
    ]


def _is_pointwise_equation(first: JaxprEqn, second: JaxprEqn, lengths: tuple[int, int]) -> bool:
    def find_differing_axis_sizes(a: Any, b: Any) -> list[tuple[int, int]]:
        return [(m, n) for m, n in zip(a.aval.shape, b.aval.shape, strict=True) if m != n]

    def compute_equation_key(eqn: JaxprEqn) -> Any:
        inputs = [atom for atom in eqn.invars if not isinstance(atom, Literal)]
        return compute_fingerprint(JaxprBody(inputs, [eqn], eqn.outvars)).key

    name = first.primitive.name
    if body_key := _CALL_BODIES.get(name):
        return _is_pointwise_jaxpr(first.params[body_key], second.params[body_key], lengths)
    output_sizes = list(map(find_differing_axis_sizes, first.outvars, second.outvars, strict=True))
    input_sizes = map(find_differing_axis_sizes, first.invars, second.invars, strict=True)
    if not any([*output_sizes, *input_sizes]):
        return compute_equation_key(first) == compute_equation_key(second)
    keys = first.params.keys() - _SHAPE_PARAMETERS
    return (
        (name in _ELEMENTWISE_PRIMITIVES or name in _SHAPE_PRIMITIVES)
        and all(sizes == [lengths] for sizes in output_sizes)
        and all(first.params[key] == second.params[key] for key in keys)
    )
