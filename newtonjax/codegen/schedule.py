"""Node scheduling: dead code elimination, invariant hoisting, loop fusion and SIMD uniformity."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable

from newtonjax.codegen.graph import Node
from newtonjax.codegen.loops import get_loop_scope

RANGE_LOOPS = ("reduce", "each")
# The minimum dependency chain length, in nodes, at which two loop iterations are interleaved. An
# exponential followed by a division has about that length. The CPU's out-of-order execution already
# hides the latency of a shorter chain.
_MIN_CHAIN_LENGTH = 24
# The maximum number of scheduled nodes in a loop body whose iterations are interleaved. A larger
# body already has enough instruction-level parallelism.
_MAX_PAIRED_STEPS = 300


class Schedule:
    """The liveness and uniformity analysis of the nodes that `roots` depend on.

    A node is *varying* if its value differs among the lanes of a SIMD vector. The lanes are batch
    elements if `batch_inputs` is not empty, and otherwise consecutive iterations of a range loop.
    """

    def __init__(self, roots: Iterable[Node], batch_inputs: Iterable[Node]):
        self.live_states: defaultdict[Node, list[Node]] = defaultdict(list)
        self.varying: set[Node] = set()
        self._captures: dict[Node, list[Node]] = {}
        self._users: defaultdict[Node, list[Node]] = defaultdict(list)
        pending = list(batch_inputs)
        is_across_batch = bool(pending)
        self.live = self._find_live_nodes(roots)
        pending += [node for node in self.live if _has_vector_index(node)]
        while pending:
            node = pending.pop()
            if node in self.varying or node.op in ("vector_reduction", "batch_sum"):
                continue
            if is_across_batch or not is_buffer(node):
                self.varying.add(node)
                pending += self._users[node]

    def _find_live_nodes(self, roots: Iterable[Node]) -> set[Node]:
        live, regions, pending = set(), {}, list(roots)
        while pending:
            if (node := pending.pop()) in live:
                continue
            live.add(node)
            sources = node.args
            if node.op in ("while", "cond"):
                regions.update(dict.fromkeys(node.attribute.states, node))
            elif node.op == "result":
                sources = (node.attribute,)
                # Visit the loop or branch node before its state node.
                pending += [node.attribute, node.args[0]]
            elif node.op == "state":
                self.live_states[regions[node]].append(node)
                assigned = (x for values in node.attribute.assignments for x in values)
                sources = (regions[node].args[0], *assigned)
            elif node.op == "store":
                self._users[node].append(node.args[0])
            for source in sources:
                self._users[source].append(node)
            if node.op != "result":
                pending += sources
        return live

    def get_dependencies(self, node: Node) -> Iterable[Node]:
        """Return the nodes that must be computed before `node`, in its scope or an outer scope."""
        if node.op not in ("reduce", "each", "while", "cond"):
            return node.args
        if node not in self._captures:
            assignments = (x.attribute.assignments for x in self.live_states[node])
            roots = [*node.args, *(x for cases in assignments for case in cases for x in case)]
            if node.op == "cond":
                first_serial = node.attribute.first_serial
                self._captures[node] = self.find_captured_nodes(
                    roots, lambda x: x.serial >= first_serial
                )
            else:
                is_while = node.op == "while"
                scope = node.attribute.scope if is_while else get_loop_scope(node.args[0])
                self._captures[node] = self.find_captured_nodes(roots, lambda x: x.scopes & scope)
        return self._captures[node]

    def find_captured_nodes(
        self, roots: list[Node], is_inside: Callable[[Node], object]
    ) -> list[Node]:
        """Return the nearest dependencies of `roots` for which `is_inside(node)` is false."""
        captures, visited, pending = [], set(), roots[::-1]
        while pending:
            if (node := pending.pop()) not in visited and node.value is None:
                visited.add(node)
                if is_inside(node):
                    pending += self.get_dependencies(node)
                else:
                    captures.append(node)
        return captures

    def order_nodes(self, roots: Iterable[Node], available: Container[Node]) -> list[list[Node]]:
        """Return the steps that compute `roots`: single nodes, and groups of fused range loops.

        Nodes in `available` are skipped. A node's level is the maximum number of range loops on a
        dependency path to the node. Loops of the same level are independent, so they are fused if
        they have the same index node.
        """
        levels: dict[Node, int] = {}
        loops: defaultdict[int, dict[Node, list[Node]]] = defaultdict(dict)
        others: defaultdict[int, list[list[Node]]] = defaultdict(list)
        pending = [(root, False) for root in roots][::-1]
        while pending:
            node, is_expanded = pending.pop()
            if node in levels or node in available or node.value is not None:
                continue
            dependencies = list(self.get_dependencies(node))
            if not is_expanded:
                pending += [(node, True), *[(x, False) for x in reversed(dependencies)]]
                continue
            level = levels[node] = max([levels.get(x, 0) for x in dependencies], default=0)
            if node.op in RANGE_LOOPS:
                levels[node] += 1
                loops[level].setdefault(node.args[0], []).append(node)
            else:
                others[level].append([node])
        level_count = max(levels.values(), default=-1) + 1
        return [step for k in range(level_count) for step in (*others[k], *loops[k].values())]


def has_long_dependency_chain(steps: list[list[Node]]) -> bool:
    """Return whether `steps` have a dependency chain of at least `_MIN_CHAIN_LENGTH` nodes.

    Return False for more than `_MAX_PAIRED_STEPS` steps, or for a loop, branch or buffer step.
    """
    depths: dict[Node, int] = {}
    for node, *_ in steps:
        if node.op in (*RANGE_LOOPS, "while", "cond", "buffer"):
            return False
        depths[node] = 1 + max([depths.get(arg, 0) for arg in node.args], default=0)
    return len(steps) <= _MAX_PAIRED_STEPS and max(depths.values(), default=0) >= _MIN_CHAIN_LENGTH


def is_buffer(node: Node) -> bool:
    state = node.attribute if node.op == "result" else node
    is_buffer_state = state.op == "state" and state.attribute.size is not None
    return is_buffer_state or node.op in ("input", "table", "buffer", "filled_buffer")


def _has_vector_index(node: Node) -> bool:
    return node.op == "vector_index" or (node.op in ("load", "store") and node.attribute[1])
