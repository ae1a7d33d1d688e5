"""Decides which tensors of a graph are stored. All others are inlined into their readers."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tir.frontend.operators.elements import Scope, applied, fitted, literal
from tir.frontend.operators.graph import (
    Carried,
    Constant,
    Counter,
    Elementwise,
    Final,
    Formula,
    LaidOut,
    Loop,
    Reduction,
    Selection,
    Tensor,
    Update,
    View,
    in_order,
)
from tir.frontend.operators.indices import (
    Indices,
    LazyArray,
    Shape,
    at_indices,
    broadcast,
    extents_of,
    generic,
    tidied,
)
from tir.frontend.operators.measures import has_deep_divisions, is_large, is_slow, is_tangled
from tir.frontend.operators.stages import Around, Stage
from tir.frontend.operators.sum_lengths import most_plain_terms
from tir.ir.arith import is_affine, simplify
from tir.ir.dtypes import DType, index
from tir.ir.expr import Expr, Load, Op, Var, cast, dtype_of, is_const
from tir.ir.layouts import BufferType
from tir.ir.magnitudes import loop_range
from tir.ir.operators import identity
from tir.ir.program import Buffer
from tir.ir.rounding import as_stored
from tir.ir.traversal import find
from tir.ir.tree import touched
from tir.text.names import Names

Array = np.ndarray[Any, Any]
LEAST_REUSE = 8  # of each element, for a broadcast to be worth a temporary
MOST_REPEATED = 32  # operators for each element, which cost more than storing it does


class Output(NamedTuple):
    tensor: Tensor
    buffer: Buffer  # it may be one that the graph reads


class _Use(NamedTuple):
    reader: Tensor | None  # None stands for the caller
    view: Tensor  # what it reads: the tensor itself, or a view of it


class _Home(NamedTuple):
    """An output that holds each element of a tensor once, so that it needs no temporary."""

    buffer: Buffer
    views: list[View]  # those between the two, from the output inwards


class Plan:
    """The stages that compute some outputs, in order, and the buffers that they use."""

    def __init__(
        self,
        outputs: Sequence[Output],
        taken: Iterable[str],
        most_size: int,
        hoists: bool,
        recomputes: bool,
    ) -> None:
        """With `hoists`, more is stored for speed: a tensor that is dear to compute before it is
        broadcast, and a tangled view before a product reads it.

        With `recomputes`, no tensor is stored just because it has several readers.
        """
        self.temporaries: dict[str, BufferType] = {}
        self.laid_out: set[str] = set()  # the temporaries whose shapes must stay as they are
        self.constants: dict[str, Array] = {}

        tensors = in_order([output.tensor for output in outputs])
        self.needs = [test for tensor in tensors for test in tensor.needs]
        read = touched([x.element for x in tensors if isinstance(x, Formula)])
        updates = [output for output in outputs if output.buffer.name in read]
        results = [output for output in outputs if output.buffer.name not in read]
        self.names = Names(taken)
        self._most_size, self._hoists, self._recomputes = most_size, hoists, recomputes
        self._most_plain_terms = most_plain_terms(tensors)
        self._uses = _uses(tensors, outputs)
        self._homes = _homes(results)
        self._in_place = _in_place(tensors, updates)
        self._constant_names: dict[tuple[str, DType, Shape, bytes], str] = {}
        self._stored: dict[object, Load] = {}
        self._arrays: dict[Tensor, LazyArray] = {}
        self._around: dict[Counter, Around] = {}
        self._bodies: dict[tuple[Counter, ...], list[Stage]] = defaultdict(list)  # by their loops

        for x in tensors:
            self._arrays[x] = LazyArray(literal(0, x.dtype) if 0 in x.shape else self._element(x))
        self.stages = self._bodies[()]
        written = {stage.target.buffer for stage in self.stages}
        for x, buffer in results:
            if buffer.name not in written:
                self._add((), Stage(_element_of(buffer), x.shape, self._arrays[x].element))
        self._replace((), [(_element_of(buffer), x) for x, buffer in updates])

    def _element(self, x: Tensor) -> Expr:
        """A tensor's element at the generic indices. Adds stages if the tensor is to be stored."""
        at, scope = generic(x.shape), self._scope(x)
        inputs = [self._arrays[source] for source in x.inputs]
        match x:
            case Formula():
                return fitted(x.element, x.dtype, scope) if x.dtype.is_integer else x.element
            case Constant():
                return self._constant(x)
            case LaidOut():
                of = x.dtype[x.shape].with_layout(x.layout) if x.layout else None
                element = self._temporary(x, inputs[0].element, of)
                self.laid_out.add(element.buffer)
                return element
            case Reduction():
                return self._reduction(x, inputs)
            case View():
                value = tidied(inputs[0][x.indices], x.shape)
                is_too_hard = is_large(value) or has_deep_divisions(value)
                return self._store(x, value) if is_too_hard else value
            case Elementwise():
                pairs = zip(inputs, x.inputs, strict=True)
                args = [array[broadcast(at, source.shape)] for array, source in pairs]
                return self._stored_or_inlined(x, _elementwise(x, args, scope))
            case Update() if x.choice is None or x in self._in_place:
                return self._update(x, inputs)
            case Selection(choice=choice) | Update(choice=choice) if choice:
                value = choice(inputs, at)
                if x.dtype.is_integer:
                    value = fitted(value, x.dtype, scope)
                return self._stored_or_inlined(x, value)
        return self._part_of_loop(x, inputs)

    def _scope(self, x: Tensor, shape: Shape | None = None) -> Scope:
        loops = dict(self._around[counter] for counter in x.loops if counter in self._around)
        extents = (extents_of(x.shape if shape is None else shape) | loops).items()
        ranges = {var: loop_range(0, extent, {}, self._most_size) for var, extent in extents}
        return Scope(ranges, self._most_size)

    def _stored_or_inlined(self, x: Tensor, value: Expr) -> Expr:
        value = simplify(tidied(value, x.shape), self._scope(x).ranges)
        if self._is_worth_storing(x, value):
            return self._store(x, value)
        if len(self._uses[x]) > 1:  # all readers must see one rounding
            return as_stored(value, dtype_of(value))
        return value

    def _is_worth_storing(self, x: Tensor, value: Expr) -> bool:
        if is_large(value):
            return True
        if is_const(value) or (isinstance(value, Load) and not touched(value.indices)):
            return False
        readers = [use.reader for use in self._uses[x]]
        if any(isinstance(reader, Reduction) and reader.is_product for reader in readers):
            return True  # a product reads each element many times
        if not touched(value):
            return False
        if isinstance(x, Selection) and x.is_dear:
            return True
        if any(reader and len(reader.loops) > len(x.loops) for reader in readers):
            return True  # every iteration of a loop reads it
        is_broadcast = any(reader and reader.size >= LEAST_REUSE * x.size for reader in readers)
        if self._hoists and is_broadcast and is_slow(value):
            return True
        if self._hoists and self._is_dear_in_windows(x, value):
            return True
        return len(readers) > 1 and not self._recomputes

    def _is_dear_in_windows(self, x: Tensor, value: Expr) -> bool:
        """Whether pooling would repeat much arithmetic, as its windows overlap."""
        views = [use.view for use in self._uses[x] if isinstance(use.reader, Reduction)]
        repeats = max((view.size / x.size for view in views), default=0) - 1
        operators = sum(node.dtype.is_float for node in find(value, Op))
        return repeats * operators > MOST_REPEATED

    def _constant(self, x: Constant) -> Expr:
        """A constant needs no buffer if its elements are all equal, or are a progression."""
        array, at = x.array, generic(x.shape)
        first, data = array.flat[0], array.tobytes()
        if not x.is_table:
            if data == first.tobytes() * array.size:
                return literal(first, x.dtype)
            if x.dtype.is_integer and (progression := _as_progression(array, at)) is not None:
                return fitted(progression, x.dtype, self._scope(x))
        # Each call of a jitted function brings its constants anew. They share one buffer.
        key = (x.name, x.dtype, x.shape, data)
        if key not in self._constant_names:
            name = self._constant_names[key] = self.names.claim(x.name)
            self.constants[name] = array
        return Load(self._constant_names[key], tuple(at), x.dtype)

    def _reduction(self, x: Reduction, inputs: Sequence[LazyArray]) -> Expr:
        is_position = x.reducer in ("argmax", "argmin")
        if is_position and all(extent == 1 for extent in x.over):
            return 0
        if 0 in x.over:
            return literal(identity(x.reducer, x.dtype), x.dtype)
        dtype = x.dtype if x.is_product else x.inputs[0].dtype
        if self._hoists and x.is_product:
            inputs = list(map(self._untangled, x.inputs))
        factors = [cast(array[at], dtype) for array, at in zip(inputs, x.accesses, strict=True)]
        return self._store(x, functools.reduce(operator.mul, factors))

    def _untangled(self, x: Tensor) -> LazyArray:
        """A product's operand, copied if its indices would make proofs about tiles too hard."""
        array = self._arrays[x]
        if not is_tangled(array.element):
            return array
        element = self._store_once(x, array.element)
        self.laid_out.add(element.buffer)
        return LazyArray(element)

    def _update(self, x: Update, inputs: Sequence[LazyArray]) -> Expr:
        """A copy, and then the writes. `copies` removes the copy if the original is dead."""
        original, *others = inputs
        if x in self._in_place:  # what the writes need of the original is read before they start
            for at, source in enumerate(x.inputs[1:]):
                if touched(others[at].element) & touched(original.element):
                    others[at] = LazyArray(
                        self._temporary(source, others[at].element, loops=x.loops)
                    )
        element = self._temporary(x, original.element)
        if 0 not in x.over:
            array = LazyArray(element)
            indices, value, guard = x.write([array, *others], generic(x.over))
            target = array[indices]
            assert isinstance(target, Load)
            target, value, guard = simplify((target, value, guard), self._scope(x, x.over).ranges)
            self._add(x.loops, Stage(target, x.over, value, is_whole=False, guard=guard))
        return element

    def _part_of_loop(self, x: Tensor, inputs: Sequence[LazyArray]) -> Expr:
        match x:
            case Counter():
                count = inputs[0].element
                if not is_affine(count):  # the body may change what it is computed from
                    count = self._temporary(x, count, loops=x.loops[:-1])
                self._around[x] = Around(f"t.{len(self._around)}", cast(count, index))
                return Var(self._around[x].var)
            case Carried():
                return self._temporary(x, inputs[1].element, loops=x.loops[:-1])
            case Final():
                return inputs[1].element
        assert isinstance(x, Loop)
        counter, *values = x.inputs
        count = len(values) // 2
        targets = [self._arrays[carried].element for carried in values[:count]]
        pairs = zip(targets, values[count:], strict=True)
        self._replace(counter.loops, [(one, new) for one, new in pairs if isinstance(one, Load)])
        self._bodies[x.loops] += self._bodies.pop(counter.loops, [])
        return 0

    def _replace(self, loops: tuple[Counter, ...], updates: Sequence[tuple[Load, Tensor]]) -> None:
        """Gives buffers new values, all at once: each may be computed from the old ones."""
        changing = {target.buffer for target, _ in updates}
        copies = []
        for target, x in updates:
            value = self._arrays[x].element
            if value != target and touched(value) & changing:
                value = self._temporary(x, value, loops=loops)
            copies.append(Stage(target, x.shape, value))
        for copy in copies:
            self._add(loops, copy)

    def _store(self, x: Tensor, value: Expr) -> Expr:
        """Adds a stage for a tensor, and gives the element that it stores."""
        if x in self._homes:
            home = self._homes[x]
            shape = home.views[0].shape if home.views else x.shape
            inward = _indices_in_tensor(home, shape)
            # If the views merge dimensions, the output is a copy: the rules know a product only if
            # loops index its target.
            if not any(part.name in ("//", "%") for part in find(inward, Op)):
                stage = self._stage(x, _element_of(home.buffer), at_indices(value, inward))
                self._add((), replace(stage, shape=shape))
                return _element_in_output(home, x.shape)
        return self._store_once(x, value)

    def _store_once(self, x: Tensor, value: Expr) -> Load:
        """With `hoists`, tensors that come to the same stage share it."""
        key = x.loops, self._stage(x, Load("", (), x.dtype), value)
        if not self._hoists or key not in self._stored:
            self._stored[key] = self._claim(x, x.dtype[x.shape])
            self._add(x.loops, self._stage(x, self._stored[key], value))
        return self._stored[key]

    def _stage(self, x: Tensor, target: Load, value: Expr) -> Stage:
        if not isinstance(x, Reduction):
            return Stage(target, x.shape, value)
        most_terms = self._most_plain_terms.get(x, math.inf)
        return Stage(target, x.shape, value, x.reducer, x.over, most_terms, x.is_product)

    def _temporary(
        self,
        x: Tensor,
        value: Expr,
        of: BufferType | None = None,
        loops: tuple[Counter, ...] | None = None,
    ) -> Load:
        """Stores a value of a tensor's shape in a new buffer, by default in the same loops."""
        target = self._claim(x, of or x.dtype[x.shape])
        self._add(x.loops if loops is None else loops, Stage(target, x.shape, value))
        return target

    def _claim(self, x: Tensor, of: BufferType) -> Load:
        name = self.names.claim(x.name or "value")
        self.temporaries[name] = of
        return Load(name, tuple(generic(x.shape)), x.dtype)

    def _add(self, loops: tuple[Counter, ...], stage: Stage) -> None:
        around = tuple(self._around[counter] for counter in loops)
        self._bodies[loops].append(replace(stage.tidied(), around=around))


def _element_of(buffer: Buffer) -> Load:
    return buffer[tuple(generic(buffer.shape))]


def _uses(tensors: Iterable[Tensor], outputs: Iterable[Output]) -> dict[Tensor, set[_Use]]:
    """The uses of each tensor that is no view."""
    readers = (x for x in tensors if not isinstance(x, View))
    all_uses = [_Use(reader, source) for reader in readers for source in reader.inputs]
    all_uses += [_Use(None, output.tensor) for output in outputs]
    by_tensor = defaultdict(set)
    for use in all_uses:
        x = use.view
        while isinstance(x, View):
            x = x.inputs[0]
        by_tensor[x].add(use)
    return by_tensor


def _in_place(tensors: Sequence[Tensor], updates: Iterable[Output]) -> set[Tensor]:
    """The updates that lead up to a value which replaces an older one."""
    ends = [x for x, _ in updates]
    for loop in tensors:
        if isinstance(loop, Loop):
            ends += loop.inputs[1 + len(loop.inputs) // 2 :]
    found: set[Tensor] = set()
    for x in ends:
        while isinstance(x, Update):
            found.add(x)
            x = x.inputs[0]
    return found


def _homes(outputs: Iterable[Output]) -> dict[Tensor, _Home]:
    homes: dict[Tensor, _Home] = {}
    for x, buffer in outputs:
        views = []
        while isinstance(x, View) and x.inverse is not None:
            views.append(x)
            x = x.inputs[0]
        homes.setdefault(x, _Home(buffer, views))
    return homes


def _indices_in_tensor(home: _Home, output_shape: Shape) -> Indices:
    """Which element of the tensor the output has at its generic indices."""
    at = tuple(generic(output_shape))
    for view in home.views:
        at = at_indices(view.indices, at)
    return tidied(at, output_shape)


def _element_in_output(home: _Home, tensor_shape: Shape) -> Expr:
    """Where the output has the tensor's element at its generic indices."""
    at = tuple(generic(tensor_shape))
    for view in reversed(home.views):
        at = at_indices(view.inverse or (), at)
    return tidied(home.buffer[at], tensor_shape)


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


def _elementwise(x: Elementwise, args: list[Expr], scope: Scope) -> Expr:
    """An operand that the element uses several times gets one rounding, as if it were stored."""
    value = applied(x.function, args, x.dtype, scope)
    parts: list[Expr] = list(find(value, Op))
    kept = [as_stored(arg, dtype_of(arg)) if parts.count(arg) > 1 else arg for arg in args]
    return value if kept == args else applied(x.function, kept, x.dtype, scope)
