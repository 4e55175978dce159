"""Loops and branches, whose state is in registers or in buffers that are updated in place."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from newtonjax.codegen.arrays import (
    Array,
    copy_array,
    create_zeros,
    fill_array,
    get_elements,
    read_buffer,
    read_registers,
)
from newtonjax.codegen.graph import INT32, Node, create_node, current_graph, merge_scopes
from newtonjax.codegen.indices import Index, compute_offset, declare_index
from newtonjax.codegen.loops import Shape, plan_writes, select_loop_axes, select_strides

type Arrays = list[Array]


@dataclass(eq=False)
class Variable:
    """The storage size and assigned values of a loop or branch variable (a "state" node)."""

    size: int | None  # The length of the buffer, or None for a scalar.
    # The values assigned to the state: the initial and next value in a loop, or one value per case
    # in a branch. Each value is one node for a scalar, or a sequence of stores for a buffer.
    assignments: list[tuple[Node, ...]] = field(default_factory=list)


@dataclass(eq=False)
class Region:
    """The scope and state variables of a loop ("while" node) or a branch ("cond" node)."""

    # The bit that is set in `Node.scopes` of each node that depends on the loop's state.
    scope: int
    # The serial number of the region's first node. Nodes with `serial >= first_serial` are computed
    # inside the branch.
    first_serial: int
    states: list[Node]


class _ArrayState:
    """The "state" nodes that store one array variable of a loop or a branch."""

    def __init__(self, like: Array, scope: int):
        self.shape: Shape = like.shape
        self.dtype, self.size = like.dtype, math.prod(like.shape)
        self.strides = select_strides(like.shape) if select_loop_axes(like.shape) else None
        sizes = [None] * self.size if self.strides is None else [self.size]
        self.nodes = [create_node("state", (), like.dtype, Variable(size)) for size in sizes]
        for node in self.nodes:
            node.scopes = scope

    def read_array(self, nodes: Sequence[Node]) -> Array:
        if self.strides is None:
            return read_registers(self.shape, self.dtype, nodes)
        return read_buffer(nodes[0], self.shape, self.strides)

    def read_result(self, region: Node) -> Array:
        return self.read_array([create_node("result", (region,), x.dtype, x) for x in self.nodes])

    def assign_array(self, array: Array, previous: Array | None = None) -> None:
        """Append `array` to the `assignments` of the state nodes.

        In a loop, `previous` is the state at the start of the iteration, which `array` may read.
        """
        if self.strides is None:
            for node, value in zip(self.nodes, get_elements(array), strict=True):
                node.attribute.assignments.append((value,))
            return
        start: Index = 0
        if array.update is not None and array.update[0] is previous:
            start, array = compute_offset(array.update[1], self.strides), array.update[2]
        effects: tuple[Node, ...] = ()
        if array is not previous:
            # In a loop, copy `array`: even if it is stored, it may alias the loop's state buffers.
            if previous is not None:
                array = copy_array(array)
            writes = plan_writes(array.shape, array.__getitem__, self.strides, start)
            effects = writes.create_store_nodes(self.nodes[0], self.size)
        self.nodes[0].attribute.assignments.append(effects)


def _create_region_results(
    op: str, predicate: Node, states: list[_ArrayState], scope: int, first_serial: int
) -> Arrays:
    nodes = [node for state in states for node in state.nodes]
    region = create_node(op, (predicate,), INT32, Region(scope, first_serial, nodes))
    assigned = (x for node in nodes for values in node.attribute.assignments for x in values)
    region.scopes = (predicate.scopes | merge_scopes(assigned)) & ~scope
    return [state.read_result(region) for state in states]


def build_while_loop(
    condition: Callable[[Arrays], Node], body: Callable[[Arrays], Arrays], initial: Arrays
) -> Arrays:
    graph = current_graph.get()
    scope, outer_scope = graph.create_scope(), graph.while_scope
    states = [_ArrayState(array, scope) for array in initial]
    for state, array in zip(states, initial, strict=True):
        state.assign_array(array)
    graph.while_scope = scope
    current = [state.read_array(state.nodes) for state in states]
    predicate = condition(current)
    for state, new, old in zip(states, body(current), current, strict=True):
        state.assign_array(new, old)
    graph.while_scope = outer_scope
    return _create_region_results("while", predicate, states, scope, 0)


def build_for_loop(
    count: int, body: Callable[[Index, Arrays], Arrays], initial: Arrays, unroll: bool = False
) -> Arrays:
    if unroll or count <= 1:
        for index in range(count):
            initial = body(index, initial)
        return initial

    def run_iteration(state: Arrays) -> Arrays:
        counter = state[0][()]
        return [fill_array((), counter + 1), *body(declare_index(counter, 0, count - 1), state[1:])]

    zero = create_zeros((), INT32)
    return build_while_loop(lambda state: state[0][()] < count, run_iteration, [zero, *initial])[1:]


def build_switch(index: Node, branches: Sequence[Callable[[], Arrays]]) -> Arrays:
    """Build a switch that runs `branches[index]`. The int32 `index` must be in bounds."""
    if index.value is not None:
        return branches[index.value]()
    first_serial = len(current_graph.get().nodes)
    outputs = [branch() for branch in branches]
    states = [_ArrayState(array, 0) for array in outputs[0]]
    for arrays in outputs:
        for state, array in zip(states, arrays, strict=True):
            state.assign_array(array)
    return _create_region_results("cond", index, states, 0, first_serial)
