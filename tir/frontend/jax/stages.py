"""Decides which values of a JAX graph are stored, and writes a loop nest for each."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tir.errors import ProgramError
from tir.frontend.jax.elements import ELEMENTWISE, element, fitted, literal
from tir.frontend.jax.graph import Node, Shape, in_order
from tir.frontend.jax.indexing import (
    SELECTIONS,
    VIEWS,
    Formula,
    Indices,
    broadcast,
    generic,
    is_invertible,
    ranges_of,
    source_indices,
    view_indices,
)
from tir.frontend.jax.sums import most_plain_terms
from tir.frontend.operators.sums import Sum, loops, write_long_sum
from tir.ir.arith import simplify
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Load, Op, Var, as_stored, cast, dtype_of, is_const, op
from tir.ir.layouts import BufferType
from tir.ir.limits import MOST_BLOCKS
from tir.ir.nodes import per_node
from tir.ir.operators import identity
from tir.ir.program import Buffer
from tir.ir.stack import recursive
from tir.ir.tiling import Layout
from tir.ir.traversal import find
from tir.ir.tree import claim, substitute, touched
from tir.text import reductions
from tir.text.draft import Draft

REDUCERS = {
    "reduce_sum": "sum", "reduce_prod": "prod", "reduce_max": "max", "reduce_min": "min", "reduce_or": "any", "reduce_and": "all",
    "argmax": "argmax", "argmin": "argmin",
}  # fmt: skip
SUPPORTED = {
    "argument",
    "constant",
    "iota",
    "dot_general",
    "layout_constraint",
    *VIEWS,
    *ELEMENTWISE,
    *SELECTIONS,
    *REDUCERS,
}
# Of temporaries, where the primitive's own name is long or means something else in a program.
NAMES = {
    "dot_general": "dot", "convert_element_type": "cast", "select_n": "select", "layout_constraint": "laid_out",
    "and": "both", "or": "either", "not": "negation", "abs": "magnitude",
}  # fmt: skip
MOST_NODES = 250  # a longer formula is stored, since inlining can double it at each step
# and so is a deeper one, so that one formula in another's index is still within the limit on
# brackets
MOST_LEVELS = 48
MOST_DIVISIONS = 3  # in one another, in the indices of a view; isl's time grows steeply with them


@dataclass(frozen=True)
class Stage:
    """A loop nest. Its expressions use the generic indices of `shape`, and those of `over` with the
    stem k.
    """

    target: Load
    shape: Shape
    value: Expr
    reducer: str | None = None
    over: Shape = ()
    most_plain_terms: float = math.inf  # a sum of more is a long sum


def write_stages(draft: Draft, outputs: Sequence[tuple[Node, Buffer]], taken: set[str]) -> None:
    """Adds to a draft the statements that compute these outputs.

    `taken` has the names of its arguments.
    """
    plan = _Plan(outputs, taken, recomputes=False)
    if len(plan.stages) > MOST_BLOCKS:
        plan = _Plan(outputs, taken, recomputes=True)
    needed, stages = {buffer.name for _, buffer in outputs}, []
    for stage in reversed(plan.stages):  # folding can leave a stage with no reader
        if stage.target.buffer in needed:
            needed |= touched(stage.value)
            stages.append(stage)
    for name, array in plan.constants.items():
        if name in needed:
            draft.constant(name, array)
    for name, of in plan.temporaries.items():
        if name in needed:
            draft.alloc(name, of)
    for stage in reversed(stages):
        _write(draft, stage)


class _Plan:
    def __init__(
        self, outputs: Sequence[tuple[Node, Buffer]], taken: set[str], recomputes: bool
    ) -> None:
        """With `recomputes`, a value is not stored merely because it has several readers, which
        takes fewer stages.
        """
        self.stages: list[Stage] = []
        self.temporaries: dict[str, BufferType] = {}
        self.constants: dict[str, Any] = {}
        self._taken, self._recomputes = set(taken), recomputes
        self._formulas: dict[Node, Formula] = {}
        nodes = in_order([node for node, _ in outputs])
        if unknown := sorted({node.primitive for node in nodes} - SUPPORTED):
            raise ProgramError(
                f"from_jax does not support the JAX primitive{'s' * (len(unknown) > 1)}"
                f" {', '.join(unknown)}"
            )
        self._most_plain_terms = most_plain_terms(nodes)
        # Who reads each value that is no view, and through which view. None stands for the caller.
        self._readers: dict[Node, set[tuple[Node | None, Node]]] = defaultdict(set)
        reads = [
            (node, one) for node in nodes if node.primitive not in VIEWS for one in node.inputs
        ]
        for reader, read in [*reads, *((None, node) for node, _ in outputs)]:
            source = read
            while source.primitive in VIEWS:
                source = source.inputs[0]
            self._readers[source].add((reader, read))
        # For a value that an output holds whole: that output, and the views between them, from the
        # output inwards.
        self._homes: dict[Node, tuple[Buffer, list[Node]]] = {}
        for node, buffer in outputs:
            views = []
            while is_invertible(node):
                views.append(node)
                node = node.inputs[0]
            self._homes.setdefault(node, (buffer, views))
        for node in nodes:
            self._formulas[node] = Formula(
                self._element(node) if math.prod(node.shape) else literal(0, node.dtype)
            )
        written = {stage.target.buffer for stage in self.stages}
        for node, buffer in outputs:
            if buffer.name not in written:
                self.stages.append(
                    Stage(
                        buffer[tuple(generic(node.shape))], node.shape, self._formulas[node].element
                    )
                )

    def _element(self, node: Node) -> Expr:
        name, at, ranges = node.primitive, generic(node.shape), ranges_of(node.shape)
        inputs = [self._formulas[one] for one in node.inputs]
        match name:
            case "argument":
                param = node.params["param"]
                return param[tuple(at)] if isinstance(param, Buffer) else param
            case "constant":
                return self._constant(node)
            case "iota":
                position = at[node.params["dimension"]]
                return (
                    fitted(position, node.dtype, ranges)
                    if node.dtype.is_integer
                    else cast(position, node.dtype)
                )
            case "dot_general":
                return self._reduce(
                    node, "any" if node.dtype.kind == "b" else "sum", *_product(node, inputs)
                )
            case "layout_constraint":
                return self._store(node, inputs[0].element)
            case _ if name in REDUCERS:
                return self._reduce(node, REDUCERS[name], *_term(node, inputs[0]))
            case _ if name in VIEWS:
                value = simplify(inputs[0][source_indices(node, at)], ranges)
                return (
                    self._store(node, value)
                    if _is_large(value) or _measure(value).divisions > MOST_DIVISIONS
                    else value
                )
            case _ if name in SELECTIONS:
                value = SELECTIONS[name](node, inputs, at)
                value = fitted(value, node.dtype, ranges) if node.dtype.is_integer else value
            case _:
                value = _elementwise(
                    node, [self._formulas[one][broadcast(at, one.shape)] for one in node.inputs]
                )
        value = simplify(value, ranges)
        if self._is_worth_storing(node, value):
            return self._store(node, value)
        return as_stored(value, dtype_of(value)) if len(self._readers[node]) > 1 else value

    def _is_worth_storing(self, node: Node, value: Expr) -> bool:
        if _is_large(value):
            return True
        if is_const(value) or (isinstance(value, Load) and not touched(value.indices)):
            return False
        readers = [reader for reader, _ in self._readers[node]]
        is_factor = any(reader and reader.primitive == "dot_general" for reader in readers)
        return is_factor or (len(readers) > 1 and bool(touched(value)) and not self._recomputes)

    def _constant(self, node: Node) -> Expr:
        """A formula if its elements are all equal or are a progression of integers, and else a
        buffer.
        """
        array, at = np.asarray(node.params["value"], node.dtype.dtype), generic(node.shape)
        first = array.flat[0]
        if array.tobytes() == first.tobytes() * array.size:
            return literal(first, node.dtype)
        if node.dtype.is_integer and max(-int(array.min()), int(array.max())) < 2**31:
            steps = [
                int(array.take(min(1, n - 1), axis).flat[0]) - int(first)
                for axis, n in enumerate(node.shape)
            ]

            def progression(indices: Sequence[Any]) -> Any:
                return sum(one * step for one, step in zip(indices, steps, strict=True)) + int(
                    first
                )

            if (array == progression(np.indices(node.shape, sparse=True))).all():
                return fitted(progression(at), node.dtype, ranges_of(node.shape))
        self.constants[name := claim("constant", self._taken)] = array
        return Load(name, tuple(at), node.dtype)

    def _reduce(self, node: Node, reducer: str, term: Expr, over: Shape) -> Expr:
        if 0 in over:
            return literal(identity(reducer, node.dtype), node.dtype)
        return (
            0
            if reducer.startswith("arg") and over == (1,)
            else self._store(node, term, reducer, over)
        )

    def _store(self, node: Node, value: Expr, reducer: str | None = None, over: Shape = ()) -> Expr:
        """Adds a stage, and gives the element that it stores."""
        of, at = node.dtype[node.shape], generic(node.shape)
        most = self._most_plain_terms.get(node, math.inf)
        if node.primitive == "layout_constraint":
            of = of.with_layout(_layout(node.params["layout"]))
        elif node in self._homes:
            buffer, views = self._homes[node]
            shape = views[0].shape if views else node.shape
            inward: Indices = generic(shape)
            outward: Indices = at
            for outer, inner in zip(views, views[::-1], strict=True):
                inward, outward = source_indices(outer, inward), view_indices(inner, outward)
            inward = simplify(tuple(inward), ranges_of(shape))
            # Merged dimensions are left to a copy: the rules know a product only if loops index its
            # target.
            if not any(one.name in ("//", "%") for one in find(inward, Op)):
                self.stages.append(
                    Stage(
                        buffer[tuple(generic(shape))],
                        shape,
                        Formula(value)[inward],
                        reducer,
                        over,
                        most,
                    )
                )
                return simplify(buffer[tuple(outward)], ranges_of(node.shape))
        self.temporaries[name := claim(NAMES.get(node.primitive, node.primitive), self._taken)] = of
        self.stages.append(
            Stage(
                target := Load(name, tuple(at), node.dtype), node.shape, value, reducer, over, most
            )
        )
        return target


class _Measure(NamedTuple):
    nodes: int = 1
    levels: int = 1
    divisions: int = 0  # of indices, in one another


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
    return _measure(value).nodes > MOST_NODES or _measure(value).levels > MOST_LEVELS


def _elementwise(node: Node, args: list[Expr]) -> Expr:
    """An operand that the formula has several times gets one rounding, as if it had been stored."""
    ranges = ranges_of(node.shape)
    value = element(node, args, ranges)
    parts = list(find(value, Op))
    kept = [as_stored(arg, dtype_of(arg)) if parts.count(arg) > 1 else arg for arg in args]  # type: ignore[arg-type]
    return value if kept == args else element(node, kept, ranges)


def _layout(layout: Any) -> Layout:
    if getattr(layout, "sub_byte_element_size_in_bits", 0):
        raise ProgramError(
            "the JAX primitive layout_constraint is not supported with an element size"
        )
    return Layout(layout.major_to_minor, layout.tiling)


def _indices(rank: int, fixed: Mapping[int, Expr], free: Iterator[Expr]) -> Indices:
    return [fixed[axis] if axis in fixed else next(free) for axis in range(rank)]


def _term(node: Node, operand: Formula) -> tuple[Expr, Shape]:
    """A reduction's term, and the extents that it runs over."""
    source, axes = node.inputs[0], sorted(node.params["axes"])
    if node.primitive in ("reduce_and", "reduce_or") and node.dtype.kind != "b":
        raise ProgramError(f"the JAX primitive {node.primitive} is not supported on {node.dtype}")
    over = tuple(source.shape[axis] for axis in axes)
    at = _indices(
        len(source.shape),
        dict(zip(axes, generic(over, "k"), strict=True)),
        iter(generic(node.shape)),
    )
    return cast(operand[at], source.dtype), over


def _product(node: Node, operands: Sequence[Formula]) -> tuple[Expr, Shape]:
    """The same for dot_general, whose result has the batch dimensions, then the left operand's
    others, then the right's.
    """
    (contracted, batches), precision = node.params["dimension_numbers"], node.params["precision"]
    # An algorithm such as F16_F16_F32 may only repeat the types, as that of
    # jax.nn.dot_product_attention does.
    is_as_typed = (
        getattr(precision, "name", "")
        == "_".join(one.dtype.name for one in (*node.inputs, node)).upper()
    )
    if not (
        precision is None
        or is_as_typed
        or isinstance(precision, tuple)
        and all(hasattr(one, "name") for one in precision)
    ):
        raise ProgramError(
            f"the JAX primitive dot_general is not supported with the algorithm {precision}"
        )
    if not node.dtype.is_float and any(one.dtype.is_float for one in node.inputs):
        raise ProgramError(
            f"the JAX primitive dot_general is not supported from floats to {node.dtype}"
        )
    over, at = tuple(node.inputs[0].shape[axis] for axis in contracted[0]), generic(node.shape)
    free, factors = iter(at[len(batches[0]) :]), []
    for source, operand, summed, batch in zip(
        node.inputs, operands, contracted, batches, strict=True
    ):
        fixed = dict(zip(summed, generic(over, "k"), strict=True)) | dict(
            zip(batch, at, strict=False)
        )
        factors.append(cast(operand[_indices(len(source.shape), fixed, free)], node.dtype))
    return op("*", *factors), over


def _named(shape: Shape, stem: str) -> tuple[dict[str, Expr], dict[str, Expr]]:
    """The extents of a shape's loops by their variables, and the variable for each generic
    index.
    """
    extents: dict[str, Expr] = {}
    names: dict[str, Expr] = {}
    for axis, one in enumerate(generic(shape, stem)):
        if isinstance(one, Var):
            name = f"{stem}{axis}" if len(shape) > 1 else stem
            extents[name], names[one.name] = shape[axis], Var(name)
    return extents, names


def _write(draft: Draft, stage: Stage) -> None:
    (outer, outer_names), (summed, summed_names) = _named(stage.shape, "i"), _named(stage.over, "k")
    value = simplify(stage.value, {**ranges_of(stage.shape), **ranges_of(stage.over, "k")})
    target, value = substitute((stage.target, value), outer_names | summed_names)
    whole = Sum(target, value, outer, summed)
    if whole.is_long(stage.most_plain_terms):
        write_long_sum(draft, whole)
        return
    with loops(draft, outer) as at:

        @contextmanager
        def terms(inner: Draft) -> reductions.Opened:
            with loops(inner, summed) as own:
                yield substitute(value, at | own), own.get("k", 0)

        if stage.reducer:
            reductions.assign(draft, substitute(target, at), stage.reducer, terms, None)
        else:
            draft.add(None, *substitute((target, value), at))
