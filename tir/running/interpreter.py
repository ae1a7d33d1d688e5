"""The reference semantics, in NumPy.

A loop whose iterations are independent runs many at once, as one more leading axis of every value;
the others run one by one.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tir.analysis.limits import program_budget, proof_budget
from tir.analysis.order import race
from tir.analysis.unravel import original_loops
from tir.errors import CallError, ProgramError
from tir.ir import integers, operators
from tir.ir.dtypes import DType, index
from tir.ir.expr import Const, Expr, Load, Op, Scalar, Size, Var, dtype_of, to_numpy
from tir.ir.inits import expand
from tir.ir.layouts import stored_shape
from tir.ir.operators import Array
from tir.ir.program import Buffer, Program
from tir.ir.stack import recursive
from tir.ir.stmt import Block, Body, For
from tir.ir.traversal import find
from tir.ir.tree import entry_guards, written
from tir.running.arguments import Signature, evaluate

LANES = 2**20  # iterations at once: enough to hide Python's cost, few enough to stay in the cache
SMALL = 64  # the most elements of a temporary that each of those iterations may get a copy of


def interpret(program: Program, /, *args: Any, **sizes: int) -> Any:
    """Runs a program without compiling it. It is called as a kernel is."""
    if not isinstance(program, Program):
        raise ProgramError(f"interpret takes a program, not a {type(program).__name__}")
    with program_budget(ProgramError, program.body):
        signature = Signature(program)
        arrays, solved = signature.bind(args, sizes)
    signature.tell_autograd(args)
    names = [param.name for param in program.params]
    Interpreter(program).run(dict(zip(names, arrays, strict=True)), solved)
    return signature.results(args, arrays)


def placement(buffer: Buffer, sizes: Mapping[str, int]) -> tuple[Array, ...]:
    """Indices that pick, from a buffer's storage, the array that the program sees."""
    assert buffer.layout is not None
    shape = [evaluate(extent, sizes) for extent in buffer.shape]
    axes = dict(zip(buffer.layout.vars, np.indices(shape, sparse=True), strict=True))
    state = _State({}, sizes, axes)
    return tuple(np.broadcast_to(state.value(one), shape) for one in buffer.layout.indices)


def _zeros(buffer: Buffer, sizes: Mapping[str, int]) -> Array:
    try:
        shape = [max(evaluate(extent, sizes), 0) for extent in buffer.shape]
        return np.zeros(shape, buffer.dtype.dtype)
    except (ValueError, MemoryError) as error:
        raise CallError(f"temporary {buffer.name} cannot be allocated: {error}") from None


class Interpreter:
    def __init__(self, program: Program) -> None:
        self.program = replace(program, body=original_loops(expand(program.body)))
        # The results of `guards` and `_private_temporaries`, by the id of a loop.
        self._guards: dict[int, tuple[Expr, ...]] = {}
        self._private: dict[int, list[str] | None] = {}

    def run(self, args: Mapping[str, Array], sizes: Mapping[str, int]) -> None:
        arrays = dict(args)
        for buffer in self.program.constants:
            elements = np.frombuffer(buffer.data, buffer.dtype.dtype)
            stored = elements.reshape(list(map(int, stored_shape(buffer))))
            arrays[buffer.name] = stored[placement(buffer, sizes)] if buffer.layout else stored
        for buffer in self.program.temporaries:
            arrays[buffer.name] = _zeros(buffer, sizes)

        # The program works on a plain copy of each argument that has a layout.
        packed = [one for one in self.program.params if isinstance(one, Buffer) and one.layout]
        places = {param.name: placement(param, sizes) for param in packed}
        for param in packed:
            arrays[param.name] = np.array(args[param.name][places[param.name]])
        with np.errstate(all="ignore"):
            self.body(self.program.body, _State(arrays, sizes))
        for param in packed:
            if param.name in written(self.program.body):
                if param.layout and param.layout.pad_value is not None:
                    args[param.name][...] = to_numpy(param.layout.pad_value)
                args[param.name][places[param.name]] = arrays[param.name]

    def body(self, body: Body, state: _State) -> None:
        for stmt in body:
            if isinstance(stmt, For):
                self.loop(stmt, state)
            elif isinstance(stmt, Block):
                self.block(stmt, state)

    def block(self, block: Block, outer: _State) -> None:
        state = outer.given(block.where)
        if not state.is_active:
            return
        axes = {axis.name: state.value(axis.value) for axis in block.axes}
        state = replace(state, vars=axes).given(block.when)
        if state.is_active:
            state.store(block)

    def loop(self, loop: For, outer: _State) -> None:
        state = outer.given(self.guards(loop))
        if not state.is_active:
            return
        start, stop = state.bounds(loop)
        # Each iteration around it counts from its own start, since starts from data may lie any
        # distance apart.
        extent = np.maximum(start, stop).astype(np.uint64) - start.astype(np.uint64)
        longest = int(state.active(extent).max())

        private = self.independence(loop, state) if longest > 1 else None
        at_once = 1
        if private is not None:
            largest_copy = max([1, *map(state.size, private)])
            at_once = max(LANES // (state.count * largest_copy), 1)

        for first in range(0, longest, at_once):
            if at_once == 1:
                inner, offset = state, np.int64(0)
            else:
                inner, offset = state.widened(min(at_once, longest - first), private or [])
            inner = replace(inner, vars={**inner.vars, loop.var: start + first + offset})
            if extent.ndim:
                inner = inner.masked(first + offset < extent)
            self.body(loop.body, inner)

    def guards(self, loop: For) -> tuple[Expr, ...]:
        if loop.id not in self._guards:
            self._guards[loop.id] = entry_guards(loop)
        return self._guards[loop.id]

    def independence(self, loop: For, state: _State) -> list[str] | None:
        """If a loop's iterations can run at once, the temporaries that each needs a copy of."""
        if loop.id not in self._private:
            self._private[loop.id] = self._private_temporaries(loop)
        private = self._private[loop.id]
        if private is None or any(state.size(name) > SMALL for name in private):
            return None
        return private

    def _private_temporaries(self, loop: For) -> list[str] | None:
        private: set[str] = set()
        # In another order, a product of floats could overflow before it meets its 0.
        commute = not any(
            x.reducer == "prod" and x.target.dtype.is_float for x in find(loop, Block)
        )
        try:
            with proof_budget(ProgramError):
                has_race = bool(race(self.program, loop, updates_commute=commute, private=private))
        except ProgramError:  # the proof is too hard, and one by one is always right
            return None
        return None if has_race else sorted(private)


@dataclass(frozen=True)
class _State:
    """The iterations that run at once. Values broadcast against `shape`."""

    arrays: Mapping[str, Array]
    sizes: Mapping[str, int]
    vars: Mapping[str, Array] = field(default_factory=dict)
    shape: tuple[int, ...] = ()
    mask: Array = np.True_  # the iterations that are active
    # For a private temporary, the leading indices that pick each iteration's own copy.
    copies: Mapping[str, tuple[Array, ...]] = field(default_factory=dict)

    @property
    def is_active(self) -> bool:
        return bool(self.mask.any())

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def size(self, name: str) -> int:
        """The elements of one iteration's copy of a buffer."""
        return math.prod(self.arrays[name].shape[len(self.copies.get(name, ())) :])

    def active(self, value: Array) -> Array:
        """The elements of a value that belong to active iterations."""
        if not value.ndim or not self.mask.ndim:
            return value
        value, mask = np.broadcast_arrays(value, self.mask)
        return value[mask]

    def masked(self, test: Array) -> _State:
        return self if test.all() else replace(self, mask=self.mask & test)

    def given(self, tests: tuple[Expr, ...]) -> _State:
        state = self
        for test in tests:
            if state.is_active:
                state = state.masked(state.value(test))
        return state

    def bounds(self, loop: For) -> tuple[Array, Array]:
        """A loop's start and stop in 64 bits, as its variable has."""
        start, stop = self.value(loop.start), self.value(loop.stop)
        if object not in (start.dtype, stop.dtype):
            return start, stop
        runs = self.mask & (start < stop)
        start, stop = (integers.exactly(np.where(runs, bound, 0)) for bound in (start, stop))
        if object in (start.dtype, stop.dtype):
            raise CallError(f"the variable of loop {loop.var} would need more than 64 bits")
        return start, stop

    def widened(self, count: int, private: list[str]) -> tuple[_State, Array]:
        """The state with one more leading axis, and the positions along it."""
        offset = np.arange(count).reshape(-1, *[1] * len(self.shape))
        arrays, copies = dict(self.arrays), dict(self.copies)
        for name in private:
            arrays[name] = np.zeros((count, *arrays[name].shape), arrays[name].dtype)
            copies[name] = (offset, *copies.get(name, ()))
        return replace(self, arrays=arrays, shape=(count, *self.shape), copies=copies), offset

    @recursive
    def value(self, expr: Expr) -> Array:
        match expr:
            case Var(name):
                return self.vars[name]
            case Load(buffer):
                return np.asarray(self.arrays[buffer][self.indices(expr)])
            case int() | Const():
                return to_numpy(expr)
            case Size(name):
                return np.int64(self.sizes[name])
            case Scalar(name):
                return self.arrays[name]
            case Op("cast" | "rounded", (operand,), dtype):
                return operators.convert(self.value(operand), dtype)
            case Op("bitcast", (operand,), dtype):
                return operators.reinterpret(self.value(operand), dtype)
            case Op("select", (test, then, otherwise), dtype):
                return self._selected(test, then, otherwise, dtype)
            case Op("and", (first, second), dtype):
                return self._selected(first, second, 0, dtype)
            case Op("or", (first, second), dtype):
                return self._selected(first, 1, second, dtype)
            case Op("**" | "<<", _, dtype) if dtype is index:
                return self._unbounded(expr)
            case Op(name, args):
                values = [self.value(arg) for arg in args]
                return operators.apply(name, values, tuple(map(dtype_of, args)))
        raise AssertionError(expr)

    def _selected(self, test: Expr, then: Expr, otherwise: Expr, dtype: DType) -> Array:
        """Each arm is evaluated with only the iterations that choose it active."""
        holds = self.value(test)
        arms = []
        for arm, state in ((then, self.masked(holds)), (otherwise, self.masked(~holds))):
            value = state.value(arm) if state.is_active else 0
            arms.append(operators.convert(value, dtype))
        return np.where(holds, *arms)

    def _unbounded(self, expr: Op) -> Array:
        """A power or a shift of Python's integers, which can outgrow the memory."""
        base, amount = map(self.value, expr.args)
        amount = np.where(self.mask, amount, 0)  # that of an idle iteration may have any size
        try:
            return operators.apply(expr.name, (base, amount), tuple(map(dtype_of, expr.args)))
        except OverflowError:
            raise CallError(f"`{expr}` is too large to compute") from None

    def indices(self, load: Load) -> tuple[Array, ...]:
        """Those of an idle iteration are brought into bounds."""
        found = list(self.copies.get(load.buffer, ()))
        extents = self.arrays[load.buffer].shape[len(found) :]
        for expr, extent in zip(load.indices, extents, strict=True):
            place = self.value(expr)
            is_outside = np.asarray((place < 0) | (place >= extent))
            if is_outside.any():
                places, is_fault = np.broadcast_arrays(place, is_outside & self.mask)
                if is_fault.any():
                    raise CallError(
                        f"an index of {load.buffer} is out of bounds: `{expr}` is"
                        f" {places[is_fault].flat[0]}, and the extent is {extent}"
                    )
                place = np.where(is_outside, 0, place)
            found.append(place.astype(np.int64, copy=False))
        return tuple(found)

    def store(self, block: Block) -> None:
        array, dtype = self.arrays[block.target.buffer], block.target.dtype
        value = operators.convert(self.value(block.value), dtype)
        indices = self.indices(block.target)
        if not self.shape:
            if block.reducer:
                value = operators.combiner(block.reducer)(array[indices], value)
            array[indices] = value
            return

        mask = self.mask
        if block.reducer:
            value, mask = self._reduced(value, indices, block.reducer, dtype)
        if not indices:  # a buffer of rank 0 gets an axis, so that it can be indexed by an array
            array, indices = array[None], (0,)
        value, is_stored, *places = np.broadcast_arrays(value, mask, *indices)
        if mask.ndim:
            value = value[is_stored]
            places = [place[is_stored] for place in places]
        if block.reducer:
            operators.combiner(block.reducer).at(array, tuple(places), value)
        else:
            array[tuple(places)] = value

    def _reduced(
        self, terms: Array, indices: tuple[Array, ...], reducer: str, dtype: DType
    ) -> tuple[Array, Array]:
        """The terms, combined along the axes on which their target stays put, and their mask."""
        moving = np.broadcast_shapes((1,) * len(self.shape), *(one.shape for one in indices))
        axes = tuple(axis for axis, extent in enumerate(moving) if extent == 1)
        mask = self.mask
        if mask.ndim:
            neutral = dtype.dtype.type(operators.identity(reducer, dtype))
            terms = np.where(mask, terms, neutral)
            mask = np.broadcast_to(mask, self.shape).any(axes, keepdims=True)
        terms = np.broadcast_to(terms, self.shape)
        return operators.combiner(reducer).reduce(terms, axes, dtype.dtype, keepdims=True), mask
