"""The scalar expression graph, with constant folding and common subexpression elimination."""

import functools
import operator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

BOOL, INT32, FLOAT64 = map(np.dtype, ("bool", "int32", "float64"))
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_FOLDING_FUNCTIONS: dict[str, Any] = _COMPARISONS | {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fdiv": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


class UnsupportedError(Exception):
    """The jaxpr has a primitive, a dtype or a size that the compiler does not support."""


class CodeSizeError(UnsupportedError):
    """The graph's node count has reached `max_node_count`."""


@dataclass
class Graph:
    """The state of one compilation."""

    unroll_limit: int  # The maximum length of an unrolled axis. A longer axis becomes a loop.
    row_width: int  # The number of consecutive loop iterations in one SIMD vector.
    # The maximum dimension of a matrix product that is computed in one loop instead of in tiles.
    max_fused_side: int
    # The minimum number of terms per block in blocked summation. A sum is split into blocks only if
    # it is longer than two blocks.
    min_block_length: int
    max_node_count: int
    nodes: dict[Any, Node] = field(default_factory=dict)
    index_bounds: dict[Node, tuple[int, int]] = field(default_factory=dict)
    scope_count: int = 0
    range_depth: int = 0  # The number of range loops that enclose the node being built.
    # The bit in `Node.scopes` of the innermost while loop that encloses the node being built.
    while_scope: int = 0

    def create_scope(self) -> int:
        self.scope_count += 1
        return 1 << self.scope_count


current_graph: ContextVar[Graph] = ContextVar("current_graph")


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """A graph node for a scalar or a buffer. Equal expressions are the same `Node` object."""

    op: str
    args: tuple[Node, ...]
    dtype: np.dtype
    attribute: Any
    scopes: int  # A bit mask with one bit for each loop whose variables the node depends on.
    serial: int
    value: Any = None  # The node's value if it is a constant, otherwise None.

    def __add__(self, other: Operand) -> Node:
        return add_nodes(self, ensure_node(other, self.dtype))

    def __sub__(self, other: Operand) -> Node:
        return subtract_nodes(self, ensure_node(other, self.dtype))

    def __rsub__(self, other: Operand) -> Node:
        return subtract_nodes(ensure_node(other, self.dtype), self)

    def __mul__(self, other: Operand) -> Node:
        return multiply_nodes(self, ensure_node(other, self.dtype))

    def __truediv__(self, other: Operand) -> Node:
        return divide_nodes(self, ensure_node(other, self.dtype))

    def __rtruediv__(self, other: Operand) -> Node:
        return divide_nodes(ensure_node(other, self.dtype), self)

    def __neg__(self) -> Node:
        if self.op == "tangent":
            return create_tangent(-self.args[0], self.args[1])
        return self if self.op == "zero" else apply_op("neg", self)

    def __abs__(self) -> Node:
        return apply_op("abs", self)

    def __lt__(self, other: Operand) -> Node:
        return apply_op("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return apply_op("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return ensure_node(other, self.dtype) < self

    def __ge__(self, other: Operand) -> Node:
        return ensure_node(other, self.dtype) <= self

    def __and__(self, other: Operand) -> Node:
        other = ensure_node(other, self.dtype)
        if _has_boolean_constant(self, other):
            return select_node(self, other, False)
        return apply_op("and", self, other)

    def __or__(self, other: Operand) -> Node:
        other = ensure_node(other, self.dtype)
        if _has_boolean_constant(self, other):
            return select_node(self, True, other)
        return apply_op("or", self, other)

    def __invert__(self) -> Node:
        return apply_op("xor", self, ~self.dtype.type(0))

    __radd__, __rmul__ = __add__, __mul__


type Operand = Any  # A node, or a number that takes the dtype of the other operands.


def create_node(
    op: str, args: tuple[Node, ...], dtype: np.dtype, attribute: Any = None, bound_scope: int = 0
) -> Node:
    """Return the unique node with `op`, `args`, `dtype` and `attribute`, creating it if needed.

    For a loop node, `bound_scope` is the loop's scope bit, which is cleared in the node's `scopes`.
    """
    graph, key = current_graph.get(), (op, args, dtype, attribute)
    if (node := (nodes := graph.nodes).get(key)) is None:
        if len(nodes) >= graph.max_node_count:
            raise CodeSizeError(f"its program exceeds {graph.max_node_count:,} scalar operations")
        scopes = 0
        for arg in args:
            scopes |= arg.scopes
        node = nodes[key] = Node(op, args, dtype, attribute, scopes & ~bound_scope, len(nodes))
    return node


def ensure_node(value: Operand, dtype: np.dtype) -> Node:
    """Return `value` unchanged if it is a node, and otherwise as a constant node of `dtype`."""
    if type(value) is Node:
        return value
    value = dtype.type(value)
    node = create_node("constant", (), dtype, value.tobytes())
    node.value = value
    return node


def create_structural_zero(dtype: np.dtype) -> Node:
    """Return a zero whose product with any value, even NaN or infinity, is zero."""
    node = create_node("zero", (), dtype)
    node.value = dtype.type(0)
    return node


def create_tangent(coefficient: Operand, direction: Node) -> Node:
    """Return a "tangent" node whose value is `coefficient * direction`.

    A linear operation on the node is applied to `coefficient`. The columns of a Jacobian differ
    only in `direction`, so that operation is computed once for all columns.
    """
    if direction.op == "zero":
        return direction
    coefficient = ensure_node(coefficient, direction.dtype)
    return create_node("tangent", (coefficient, direction), direction.dtype)


def apply_op(op: str, first: Node, *rest: Operand) -> Node:
    """Apply `op` to the operands `first` and `rest`, with constant folding.

    `op` names an operation of `instructions.py`. All operands have the dtype of `first`.
    """
    args = (first, *[ensure_node(operand, first.dtype) for operand in rest])
    dtype = BOOL if op in _COMPARISONS else first.dtype
    if first.value is not None and args[-1].value is not None and op in _FOLDING_FUNCTIONS:
        return ensure_node(_FOLDING_FUNCTIONS[op](*[arg.value for arg in args]), dtype)
    if op in ("add", "mul", "and", "or") and args[0].serial > args[1].serial:
        args = args[::-1]
    return create_node(op, args, dtype)


def add_nodes(a: Node, b: Node) -> Node:
    if a.value == 0:
        return a if a.op == "zero" and b.value == 0 else b
    if b.value == 0:
        return a
    if a.op == b.op == "tangent" and a.args[1] is b.args[1]:
        return create_tangent(a.args[0] + b.args[0], a.args[1])
    total = apply_op("add", a, b)
    return create_tangent(1, total) if "tangent" in (a.op, b.op) else total


def subtract_nodes(a: Node, b: Node) -> Node:
    if b.value == 0 or a.op == "zero" or "tangent" in (a.op, b.op):
        return add_nodes(a, -b)
    return apply_op("sub", a, b)


def multiply_nodes(a: Node, b: Node) -> Node:
    if a.op == "zero" or b.value == 1:
        return a
    if b.op == "zero" or a.value == 1:
        return b
    if (a.op == "tangent") != (b.op == "tangent"):
        tangent, factor = (a, b) if a.op == "tangent" else (b, a)
        return create_tangent(tangent.args[0] * factor, tangent.args[1])
    return apply_op("mul", a, b)


def divide_nodes(a: Node, b: Node) -> Node:
    if a.op == "zero" or b.value == 1:
        return a
    if a.op == "tangent":
        return create_tangent(a.args[0] / b, a.args[1])
    return apply_op("fdiv", a, b)


def select_node(condition: Node | bool, if_true: Operand, if_false: Operand) -> Node:
    dtype = next((x.dtype for x in (if_true, if_false) if type(x) is Node), BOOL)
    a, b = ensure_node(if_true, dtype), ensure_node(if_false, dtype)
    condition = ensure_node(condition, BOOL)
    if condition.value is not None or a is b:
        return a if condition.value else b
    if dtype == BOOL and a.value is not None and b.value is not None:
        return condition if a.value else ~condition
    if a.value == b.value == 0 and "zero" in (a.op, b.op):
        return create_structural_zero(dtype)
    if a.op == b.op == "tangent" and a.args[1] is b.args[1]:
        return create_tangent(select_node(condition, a.args[0], b.args[0]), a.args[1])
    node = create_node("select", (condition, a, b), dtype)
    return create_tangent(1, node) if "tangent" in (a.op, b.op) else node


def cast_node(x: Node, dtype: np.dtype) -> Node:
    if x.dtype == dtype:
        return x
    if x.op == "zero":
        return create_structural_zero(dtype)
    if dtype == BOOL:
        return apply_op("ne", x, 0)
    if x.value is not None and (dtype.kind == "f" or x.dtype.kind != "f"):
        return ensure_node(x.value.astype(dtype), dtype)
    return create_node("convert", (x,), dtype)


def cast_bits(x: Node, dtype: np.dtype) -> Node:
    if x.value is not None:
        return ensure_node(x.value.view(dtype), dtype)
    return x if x.dtype == dtype else create_node("bitcast", (x,), dtype)


def is_nan(x: Node) -> Node:
    return apply_op("ne", x, x)


def merge_scopes(nodes: Any) -> int:
    return functools.reduce(operator.or_, (node.scopes for node in nodes), 0)


def _has_boolean_constant(a: Node, b: Node) -> bool:
    return a.dtype == BOOL and (a.value is not None or b.value is not None)
