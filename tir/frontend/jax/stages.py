"""Decides which values of a JAX graph are stored. All others are inlined into their readers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tir.errors import ProgramError
from tir.frontend.jax.elements import ELEMENTWISE, element, fitted, literal
from tir.frontend.jax.graph import Node, Shape, in_order
from tir.frontend.jax.indexing import (
    SELECTIONS,
    VIEWS,
    Indices,
    LazyArray,
    broadcast,
    generic,
    is_invertible,
    ranges_of,
    source_indices,
    view_indices,
)
from tir.frontend.jax.reductions import REDUCTIONS, reduction_of
from tir.frontend.jax.sums import most_plain_terms
from tir.ir.arith import simplify
from tir.ir.dtypes import DType, index
from tir.ir.expr import Expr, Load, Op, as_stored, cast, dtype_of, is_const
from tir.ir.layouts import BufferType
from tir.ir.nodes import per_node
from tir.ir.operators import identity
from tir.ir.program import Buffer
from tir.ir.stack import recursive
from tir.ir.tiling import Layout
from tir.ir.traversal import find
from tir.ir.tree import touched
from tir.text.names import Names

Array = np.ndarray[Any, Any]

SUPPORTED = {
    *("argument", "constant", "iota", "layout_constraint"),
    *VIEWS,
    *ELEMENTWISE,
    *SELECTIONS,
    *REDUCTIONS,
}
# A temporary is named after its primitive, unless that name is long or is a word of the language.
TEMPORARY_NAMES = {
    "dot_general": "dot",
    "convert_element_type": "cast",
    "select_n": "select",
    "layout_constraint": "laid_out",
    "and": "both",
    "or": "either",
    "not": "negation",
    "abs": "magnitude",
}
# A longer expression is stored, since inlining can double it at each step.
MOST_NODES = 250
# So is a deeper one. This leaves room under the limit on brackets for an expression that a gather
# puts in another's index.
MOST_LEVELS = 48
# So is a view whose indices nest more divisions, as isl's time grows steeply with them.
MOST_DIVISIONS = 3


class Output(NamedTuple):
    node: Node
    buffer: Buffer


@dataclass(frozen=True)
class Stage:
    """A loop nest, in the generic indices of `shape`, and those of `over` with the stem k."""

    target: Load
    shape: Shape
    value: Expr
    reducer: str | None = None
    over: Shape = ()
    most_plain_terms: float = math.inf  # a sum of more is written as a long sum


class _Use(NamedTuple):
    reader: Node | None  # None stands for the caller
    view: Node  # what it reads: the value itself, or a view of it


class _Home(NamedTuple):
    """An output that holds each element of a value once, so that the value needs no temporary."""

    buffer: Buffer
    views: list[Node]  # those between the two, from the output inwards


class Plan:
    """The stages that compute some outputs, in order, and the buffers that they use."""

    def __init__(self, outputs: Sequence[Output], taken: Iterable[str], recomputes: bool) -> None:
        """With `recomputes`, no value is stored just because it has several readers."""
        self.stages: list[Stage] = []
        self.temporaries: dict[str, BufferType] = {}
        self.constants: dict[str, Array] = {}

        nodes = in_order([output.node for output in outputs])
        _check_supported(nodes)
        self._names = Names(taken)
        self._recomputes = recomputes
        self._most_plain_terms = most_plain_terms(nodes)
        self._uses = _uses(nodes, outputs)
        self._homes = _homes(outputs)
        self._constant_names: dict[tuple[DType, Shape, bytes], str] = {}
        self._arrays: dict[Node, LazyArray] = {}

        for node in nodes:
            value = self._element(node) if node.size else literal(0, node.dtype)
            self._arrays[node] = LazyArray(value)
        written = {stage.target.buffer for stage in self.stages}
        for node, buffer in outputs:
            if buffer.name not in written:
                target = buffer[tuple(generic(node.shape))]
                self.stages.append(Stage(target, node.shape, self._arrays[node].element))

    def _element(self, node: Node) -> Expr:
        """A node's element at the generic indices. Adds a stage if the node is to be stored."""
        at, ranges = generic(node.shape), ranges_of(node.shape)
        inputs = [self._arrays[source] for source in node.inputs]
        match node.primitive:
            case "argument":
                param = node.params["param"]
                return param[tuple(at)] if isinstance(param, Buffer) else param
            case "constant":
                return self._constant(node)
            case "iota":
                position = at[node.params["dimension"]]
                if node.dtype.is_integer:
                    return fitted(position, node.dtype, ranges)
                return cast(position, node.dtype)
            case "layout_constraint":
                return self._store(node, inputs[0].element)
            case name if name in REDUCTIONS:
                return self._reduction(node, inputs)
            case name if name in VIEWS:
                value = simplify(inputs[0][source_indices(node, at)], ranges)
                is_too_hard = _is_large(value) or _measure(value).divisions > MOST_DIVISIONS
                return self._store(node, value) if is_too_hard else value
            case name if name in SELECTIONS:
                value = SELECTIONS[name](node, inputs, at)
                if node.dtype.is_integer:
                    value = fitted(value, node.dtype, ranges)
            case _:
                args = [self._arrays[source][broadcast(at, source.shape)] for source in node.inputs]
                value = _elementwise(node, args)
        return self._stored_or_inlined(node, simplify(value, ranges))

    def _stored_or_inlined(self, node: Node, value: Expr) -> Expr:
        if self._is_worth_storing(node, value):
            return self._store(node, value)
        if len(self._uses[node]) > 1:  # all readers must see one rounding
            return as_stored(value, dtype_of(value))
        return value

    def _is_worth_storing(self, node: Node, value: Expr) -> bool:
        if _is_large(value):
            return True
        if is_const(value) or (isinstance(value, Load) and not touched(value.indices)):
            return False
        readers = [use.reader for use in self._uses[node]]
        if any(reader and reader.primitive == "dot_general" for reader in readers):
            return True  # a product reads each element many times
        return len(readers) > 1 and bool(touched(value)) and not self._recomputes

    def _constant(self, node: Node) -> Expr:
        """A constant needs no buffer if its elements are all equal, or are a progression."""
        array = np.asarray(node.params["value"], node.dtype.dtype)
        at = generic(node.shape)
        first, data = array.flat[0], array.tobytes()
        if data == first.tobytes() * array.size:
            return literal(first, node.dtype)
        if node.dtype.is_integer and (progression := _as_progression(array, at)) is not None:
            return fitted(progression, node.dtype, ranges_of(node.shape))
        # Each call of a jitted function brings its constants anew. They share one buffer.
        key = (node.dtype, node.shape, data)
        if key not in self._constant_names:
            name = self._constant_names[key] = self._names.claim("constant")
            self.constants[name] = array
        return Load(self._constant_names[key], tuple(at), node.dtype)

    def _reduction(self, node: Node, inputs: Sequence[LazyArray]) -> Expr:
        reducer, term, over = reduction_of(node, inputs)
        if 0 in over:
            return literal(identity(reducer, node.dtype), node.dtype)
        if reducer in ("argmax", "argmin") and over == (1,):
            return 0
        return self._store(node, term, reducer, over)

    def _store(self, node: Node, value: Expr, reducer: str | None = None, over: Shape = ()) -> Expr:
        """Adds a stage for a node, and gives the element that it stores."""
        of = node.dtype[node.shape]
        most_terms = self._most_plain_terms.get(node, math.inf)
        if node.primitive == "layout_constraint":
            of = of.with_layout(_layout(node.params["layout"]))
        elif node in self._homes:
            home = self._homes[node]
            shape = home.views[0].shape if home.views else node.shape
            inward = _indices_in_value(home, shape)
            # If the views merge dimensions, the output is a copy: the rules know a product only if
            # loops index its target.
            if not any(part.name in ("//", "%") for part in find(inward, Op)):
                target = home.buffer[tuple(generic(shape))]
                moved = LazyArray(value)[inward]
                self.stages.append(Stage(target, shape, moved, reducer, over, most_terms))
                return _element_in_output(home, node.shape)
        name = self._names.claim(TEMPORARY_NAMES.get(node.primitive, node.primitive))
        self.temporaries[name] = of
        target = Load(name, tuple(generic(node.shape)), node.dtype)
        self.stages.append(Stage(target, node.shape, value, reducer, over, most_terms))
        return target


def _check_supported(nodes: Iterable[Node]) -> None:
    unknown = sorted({node.primitive for node in nodes} - SUPPORTED)
    if unknown:
        noun = "primitive" if len(unknown) == 1 else "primitives"
        raise ProgramError(f"from_jax does not support the JAX {noun} {', '.join(unknown)}")


def _uses(nodes: Iterable[Node], outputs: Iterable[Output]) -> dict[Node, set[_Use]]:
    """The uses of each value that is no view."""
    readers = (node for node in nodes if node.primitive not in VIEWS)
    all_uses = [_Use(reader, source) for reader in readers for source in reader.inputs]
    all_uses += [_Use(None, output.node) for output in outputs]
    by_value = defaultdict(set)
    for use in all_uses:
        value = use.view
        while value.primitive in VIEWS:
            value = value.inputs[0]
        by_value[value].add(use)
    return by_value


def _homes(outputs: Iterable[Output]) -> dict[Node, _Home]:
    homes: dict[Node, _Home] = {}
    for node, buffer in outputs:
        views = []
        while is_invertible(node):
            views.append(node)
            node = node.inputs[0]
        homes.setdefault(node, _Home(buffer, views))
    return homes


def _indices_in_value(home: _Home, output_shape: Shape) -> Indices:
    """Which element of the value the output has at its generic indices."""
    at: Indices = generic(output_shape)
    for view in home.views:
        at = source_indices(view, at)
    return simplify(tuple(at), ranges_of(output_shape))


def _element_in_output(home: _Home, value_shape: Shape) -> Expr:
    """Where the output has the value's element at its generic indices."""
    at: Indices = generic(value_shape)
    for view in reversed(home.views):
        at = view_indices(view, at)
    return simplify(home.buffer[tuple(at)], ranges_of(value_shape))


def _as_progression(array: Array, at: Indices) -> Expr | None:
    """An array of integers as an affine expression of its indices, if it is one."""
    if max(-int(array.min()), int(array.max())) >= 2**31:
        return None
    first = int(array.flat[0])
    steps = [
        int(array.take(1, axis).flat[0]) - first if extent > 1 else 0
        for axis, extent in enumerate(array.shape)
    ]

    def progression(indices: Sequence[Any]) -> Any:
        return sum(position * step for position, step in zip(indices, steps, strict=True)) + first

    is_progression = (array == progression(np.indices(array.shape, sparse=True))).all()
    return progression(at) if is_progression else None


def _elementwise(node: Node, args: list[Expr]) -> Expr:
    """An operand that the element uses several times gets one rounding, as if it were stored."""
    ranges = ranges_of(node.shape)
    value = element(node, args, ranges)
    parts: list[Expr] = list(find(value, Op))
    kept = [as_stored(arg, dtype_of(arg)) if parts.count(arg) > 1 else arg for arg in args]
    return value if kept == args else element(node, kept, ranges)


def _layout(layout: Any) -> Layout:
    if getattr(layout, "sub_byte_element_size_in_bits", 0):
        raise ProgramError(
            "the JAX primitive layout_constraint is not supported with an element size"
        )
    return Layout(layout.major_to_minor, layout.tiling)


class _Measure(NamedTuple):
    nodes: int = 1
    levels: int = 1
    divisions: int = 0  # how deeply those of indices nest


def _measure(value: Expr) -> _Measure:
    return _measure_of_parts(value) if isinstance(value, Op | Load) else _Measure()


@per_node
@recursive
def _measure_of_parts(value: Op | Load) -> _Measure:
    parts = [_measure(part) for part in (value.args if isinstance(value, Op) else value.indices)]
    divides = isinstance(value, Op) and value.name in ("//", "%") and value.dtype is index
    return _Measure(
        nodes=1 + sum(part.nodes for part in parts),
        levels=1 + max((part.levels for part in parts), default=0),
        divisions=int(divides) + max((part.divisions for part in parts), default=0),
    )


def _is_large(value: Expr) -> bool:
    measure = _measure(value)
    return measure.nodes > MOST_NODES or measure.levels > MOST_LEVELS
