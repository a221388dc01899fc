"""Nodes as XLA's first passes leave them: equal ones merged, constants folded, and mere views gone."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from graphopt.ir import ops
from graphopt.ir.facts import Facts
from graphopt.ir.graph import Node, Value

# Each result is an operand under another name.
RENAMING = frozenset({"device_put", "layout_constraint", "pvary", "sharding_constraint", "reshard"})
_KEYS = frozenset({"random_unwrap", "random_wrap"})
_RESHAPING = frozenset({"broadcast_in_dim", "copy", "reshape", "slice", "squeeze"})
_FOLDABLE = (ops.FUSIBLE | ops.REDUCTIONS | ops.SCATTERS | {"cumsum", "dot_general", "gather"}) - {"iota"}
# XLA leaves larger constants to be computed at run time.
_MAX_FOLDED = 45_000_000
# Slices of a longer concatenation are not looked into, which keeps this linear.
_MAX_PARTS = 64
# Updates this many times smaller than their table cost nothing to make, beside it.
_SPARSE = 64


def size(value: Value) -> int:
    """Nothing, for a token or an array whose shape is symbolic."""
    if value.is_plain_array:
        return value.size
    shape: Any = getattr(value.aval, "shape", None)
    return value.size if shape is not None and all(isinstance(each, int) for each in shape) else 0


def nbytes(*values: Value) -> int:
    total = 0
    for value in values:  # mostly one, for which a generator would cost more than the sum
        if count := size(value):
            total += count * value.aval.dtype.itemsize
    return total


def identity(node: Node, operands: Sequence[Value]) -> Hashable:
    """Equal for two nodes that apply the same operation to the same values."""
    # A float goes by its spelling, so that a `fill_value` of 0.0 is not one of -0.0.
    params: Hashable = tuple(
        (name, repr(held) if isinstance(held, float | complex) else held)
        for name, held in sorted(node.params.items())
    )
    try:
        hash(params)
    except TypeError:
        return node
    return node.primitive, tuple(operands), params, node.context


class Program:
    """`nodes`, in an order in which they can run, of which `results` are needed. No node is changed.

    `substitutes` reads one value in place of another, so a replacement can be priced before it is made.
    `is_free` names further nodes that move no data on the target.
    """

    def __init__(
        self,
        nodes: Iterable[Node],
        results: Iterable[Value],
        facts: Facts,
        substitutes: Mapping[Value, Value] | None = None,
        is_free: Callable[[Node], bool] = lambda node: False,
    ) -> None:
        self._facts, self._same = facts, dict(substitutes or {})
        self.operands: dict[Node, list[Value]] = {}
        # What XLA computes while it compiles.
        self.folded: dict[Node, None] = {}
        # What a barrier, or a scatter into it, keeps out of any fusion.
        self.fenced: set[Value] = set()
        # Scatters that XLA applies to the array that their result is added to, so that no table is made.
        self.absorbed: list[Node] = []
        seen: dict[Hashable, Node] = {}
        for node in nodes:
            operands = [self._resolved(value) for value in node.inputs]
            if node.op == "optimization_barrier":
                self.fenced.update(operands)
            if _is_view(node, operands) or is_free(node):
                self._same.update(zip(node.outputs, operands, strict=False))
            elif (scatter := self._absorbed_by(node, operands)) is not None:
                self.absorbed.append(scatter)
                self._same[node.output] = operands[operands[0] is scatter.output]
                self.fenced.add(self._same[node.output])
            elif (parts := self._joined_parts(node, operands)) is not None:
                self._same.update(zip(node.outputs, parts, strict=True))
            elif (
                node.op in ops.MERGEABLE
                and (twin := seen.setdefault(identity(node, operands), node)) is not node
            ):
                self._same.update(zip(node.outputs, twin.outputs, strict=True))
            elif self._folds(node, operands):
                self.folded[node] = None
            else:
                self.operands[node] = operands
        self.results = dict.fromkeys(map(self._resolved, results))

    def _resolved(self, value: Value) -> Value:
        while value in self._same:
            value = self._same[value]
        return value

    def _absorbed_by(self, node: Node, operands: Sequence[Value]) -> Node | None:
        """A scatter of a few updates into a fill, of which `node` is the only use, and an addition."""
        if node.op not in ("add", "add_any") or size(operands[0]) != size(operands[1]):
            return None
        for value in operands:
            scatter = value.made_by("scatter-add")
            if scatter is None or scatter not in self.operands or operands[0] is operands[1]:
                continue
            table, _, updates = scatter.inputs
            is_sparse = 0 < _SPARSE * size(updates) < size(table) and table.made_by("broadcast_in_dim")
            if is_sparse and len(value.users) == 1 and node in value.users and not value.output_slots:
                return scatter
        return None

    def _joined_parts(self, node: Node, operands: Sequence[Value]) -> list[Value] | None:
        """What was concatenated, if `node` only takes that apart again."""
        if node.op not in ("slice", "split", "unstack") or not node.inputs[0].is_plain_array:
            return None
        join = operands[0].made_by("concatenate", "stack")
        if join is None or join not in self.operands or join.output.shape != node.inputs[0].shape:
            return None
        parts, axis = self.operands[join], join.params.get("dimension", join.params.get("axis"))
        if node.op == "slice":
            whole, start = join.output, node.params["start_indices"][axis]
            number, rest = divmod(start * len(parts), max(1, whole.shape[axis]))
            is_even = len(parts) <= _MAX_PARTS and len(set(map(size, parts))) == 1
            is_part = node.output.shape[axis] * len(parts) == whole.shape[axis] and not rest
            parts = parts[number : number + 1] if is_even and is_part else []
        elif node.params["axis"] != axis:
            return None
        return parts if list(map(size, parts)) == list(map(size, node.outputs)) else None

    def _folds(self, node: Node, operands: Sequence[Value]) -> bool:
        """XLA folds what follows from stored constants, but would not store a broadcast or an iota."""
        if node.op not in _FOLDABLE or node.op == "broadcast_in_dim" or size(node.outputs[0]) > _MAX_FOLDED:
            return False
        if not all(self._facts.is_constant(value) for value in node.inputs):
            return False
        spread = [value for value in operands if value.producer in self.operands]
        if len(spread) == len(operands) or not all(value.made_by("broadcast_in_dim") for value in spread):
            return False
        return size(node.outputs[0]) == 1 or any(size(each) > 1 for each in operands if each not in spread)


def _is_view(node: Node, operands: Sequence[Value]) -> bool:
    """Whether its results are its operands' bytes, as they lie or as a library can read them."""
    if node.op in RENAMING or node.op in _KEYS or node.op == "optimization_barrier":
        return True
    if node.op == "transpose":
        (operand,) = node.inputs
        moved = [axis for axis in node.params["permutation"] if operand.shape[axis] != 1]
        return moved == sorted(moved) or _is_folded_into_product(node, operands[0])
    if node.op == "pad":
        return not any(map(any, node.params["padding_config"]))
    if node.op == "convert_element_type":
        return node.inputs[0].dtype == node.output.dtype
    if node.op not in _RESHAPING or (node.params.get("dimensions") and node.op == "reshape"):
        return False
    return size(node.inputs[0]) == size(node.output)


def _is_folded_into_product(transpose: Node, source: Value) -> bool:
    """A matrix product takes its operands either way round, and swaps them to transpose its result."""
    (operand,), result, order = transpose.inputs, transpose.output, list(transpose.params["permutation"])
    moved = [axis for position, axis in enumerate(order) if axis != position]
    lowest = len(order) - len(moved)
    is_swap = moved == [*range(moved[0], len(order)), *range(lowest, moved[0])]
    feeds = not result.output_slots and all(user.op == "dot_general" for user in result.users)
    is_product = source.made_by("dot_general") is not None and source.shape == operand.shape
    return is_swap and (feeds or (is_product and len(operand.users) == 1))
