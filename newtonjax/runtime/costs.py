"""Estimates of the floating-point operations in a jaxpr, for choosing between algorithms."""

import math
from collections.abc import Sequence

from jax.extend.core import JaxprEqn

CALLBACK_PRIMITIVES = frozenset({"pure_callback", "io_callback", "buffer_callback", "ffi_call"})
FACTORIZATIONS = {"cholesky", "lu", "qr", "eigh", "eig", "svd", "schur"}
_ASSUMED_TRIP_COUNT = 100  # The trip count of a `while_loop` is unknown until it runs.
_ASSUMED_CALLBACK_FLOPS = 10**6  # A call into Python takes at least as long as this many FLOPs.


def estimate_flop_count(eqn: JaxprEqn, nested_counts: Sequence[int]) -> int:
    """Return the cost of `eqn`, given the cost of each jaxpr among its parameters."""
    name, params = eqn.primitive.name, eqn.params
    if name == "cond":  # The costlier branch usually handles a rare case, such as an error.
        return min(nested_counts)
    if nested_counts:
        trip_count = _ASSUMED_TRIP_COUNT if name == "while" else params.get("length", 1)
        return trip_count * sum(nested_counts)
    if name in CALLBACK_PRIMITIVES:
        return _ASSUMED_CALLBACK_FLOPS
    shapes: list[tuple[int, ...]] = [
        getattr(atom.aval, "shape", ()) for atom in (*eqn.invars, *eqn.outvars)
    ]
    output_size = math.prod(shapes[-1]) if eqn.outvars else 0
    if name == "dot_general":
        return output_size * math.prod(shapes[0][i] for i in params["dimension_numbers"][0][0])
    if name in FACTORIZATIONS:
        return math.prod(shapes[0]) * min(shapes[0][-2:]) // 3
    if name == "triangular_solve":
        return output_size * shapes[0][-1] // 2
    return math.prod(shapes[0]) if name.startswith("reduce") else output_size
