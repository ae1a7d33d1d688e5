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

from tir.analysis.limits import proof_budget
from tir.analysis.order import race
from tir.analysis.unravel import original_loops
from tir.errors import CallError, ProgramError
from tir.ir import integers, operators
from tir.ir.expr import Const, Expr, Load, Op, Scalar, Size, Var, dtype_of, to_numpy
from tir.ir.inits import expand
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
    with proof_budget(ProgramError, len(list(find(program.body, For)))):
        signature = Signature(program)
        arrays, solved = signature.bind(args, sizes)
    signature.tell_autograd(args)
    Interpreter(program).run(
        dict(zip((param.name for param in program.params), arrays, strict=True)), solved
    )
    return signature.results(args, arrays)


def placement(buffer: Buffer, sizes: Mapping[str, int]) -> tuple[Array, ...]:
    """Indices that pick, from a buffer's storage, the array that the program sees."""
    assert buffer.layout is not None
    shape = [evaluate(extent, sizes) for extent in buffer.shape]
    state = _State(
        {}, sizes, dict(zip(buffer.layout.vars, np.indices(shape, sparse=True), strict=True))
    )
    return tuple(np.broadcast_to(state.value(index), shape) for index in buffer.layout.indices)


class Interpreter:
    def __init__(self, program: Program) -> None:
        self.program = replace(program, body=original_loops(expand(program.body)))
        self.entries: dict[int, tuple[Expr, ...]] = {}  # by loop, as is the next
        self.reused: dict[int, list[str] | None] = {}

    def run(self, args: Mapping[str, Array], sizes: Mapping[str, int]) -> None:
        arrays = dict(args)
        for buffer in self.program.constants:
            arrays[buffer.name] = np.frombuffer(buffer.data, buffer.dtype.dtype).reshape(
                list(map(int, buffer.shape))
            )
        for buffer in self.program.temporaries:
            try:
                arrays[buffer.name] = np.zeros(
                    [max(evaluate(extent, sizes), 0) for extent in buffer.shape], buffer.dtype.dtype
                )
            except (ValueError, MemoryError) as error:
                raise CallError(f"temporary {buffer.name} cannot be allocated: {error}") from None
        packed = [
            (param, placement(param, sizes))
            for param in self.program.params
            if isinstance(param, Buffer) and param.layout
        ]
        arrays.update({param.name: np.array(args[param.name][places]) for param, places in packed})
        with np.errstate(all="ignore"):
            self.body(self.program.body, _State(arrays, sizes))
        for param, places in packed:
            if param.name in written(self.program.body):
                if param.layout and param.layout.pad_value is not None:
                    args[param.name][...] = to_numpy(param.layout.pad_value)
                args[param.name][places] = arrays[param.name]

    def body(self, body: Body, state: _State) -> None:
        for stmt in body:
            if isinstance(stmt, For):
                self.loop(stmt, state)
            elif isinstance(stmt, Block) and (active := state.given(stmt.where)):
                inside = replace(
                    active, vars={axis.name: active.value(axis.value) for axis in stmt.axes}
                )
                if storing := inside.given(stmt.when):
                    storing.store(stmt)

    def loop(self, loop: For, outer: _State) -> None:
        if not (state := outer.given(self.guards(loop))):
            return
        start, stop = state.bounds(loop)
        # Each iteration around it counts from its own start, since starts from data may lie any
        # distance apart.
        extent = np.maximum(start, stop).astype(np.uint64) - start.astype(np.uint64)
        longest = int(state.active(extent).max())
        private = self.independence(loop, state) if longest > 1 else None
        step = (
            1
            if private is None
            else max(LANES // (state.count * max([1, *(state.size(name) for name in private)])), 1)
        )
        for at in range(0, longest, step):
            inner, offset = (
                (state, np.int64(0))
                if step == 1
                else state.widened(min(step, longest - at), private or [])
            )
            inner = replace(inner, vars={**inner.vars, loop.var: start + at + offset})
            self.body(loop.body, inner.masked(at + offset < extent) if extent.ndim else inner)

    def guards(self, loop: For) -> tuple[Expr, ...]:
        if loop.id not in self.entries:
            self.entries[loop.id] = entry_guards(loop)
        return self.entries[loop.id]

    def independence(self, loop: For, state: _State) -> list[str] | None:
        """If a loop's iterations can run at once, the temporaries that each needs a copy of."""
        if loop.id not in self.reused:
            reused: set[str] = set()
            try:
                with proof_budget(ProgramError):
                    races = bool(race(self.program, loop, updates_commute=True, private=reused))
            except ProgramError:  # one by one is always right
                races = True
            self.reused[loop.id] = None if races else sorted(reused)
        private = self.reused[loop.id]
        return (
            None
            if private is None or any(state.size(name) > SMALL for name in private)
            else private
        )


@dataclass(frozen=True)
class _State:
    """The iterations that run at once.

    Values broadcast against `shape`; it is true if any of them is active.
    """

    arrays: Mapping[str, Array]
    sizes: Mapping[str, int]
    vars: Mapping[str, Array] = field(default_factory=dict)
    shape: tuple[int, ...] = ()
    mask: Array = np.True_
    copies: Mapping[str, tuple[Array, ...]] = field(
        default_factory=dict
    )  # leading indices that pick an iteration's own copy

    def __bool__(self) -> bool:
        return bool(self.mask.any())

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def size(self, name: str) -> int:
        return math.prod(self.arrays[name].shape[len(self.copies.get(name, ())) :])

    def active(self, value: Array) -> Array:
        if not value.ndim or not self.mask.ndim:
            return value
        value, mask = np.broadcast_arrays(value, self.mask)
        return value[mask]

    def masked(self, test: Array) -> _State:
        return self if test.all() else replace(self, mask=self.mask & test)

    def given(self, tests: tuple[Expr, ...]) -> _State:
        state = self
        for test in tests:
            state = state and state.masked(state.value(test))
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
        offset, shape = np.arange(count).reshape(-1, *[1] * len(self.shape)), (count, *self.shape)
        arrays = {
            name: np.zeros((count, *self.arrays[name].shape), self.arrays[name].dtype)
            for name in private
        }
        copies = {name: (offset, *self.copies.get(name, ())) for name in private}
        return (
            replace(
                self,
                arrays={**self.arrays, **arrays},
                shape=shape,
                copies={**self.copies, **copies},
            ),
            offset,
        )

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
            case Op("select" | "and" | "or" as name, (first, *rest), dtype):
                test = self.value(first)
                arms = {"select": rest, "and": [*rest, 0], "or": [1, *rest]}[name]
                states = self.masked(test), self.masked(~test)
                return np.where(
                    test,
                    *(
                        operators.convert(state.value(arm) if state else 0, dtype)
                        for state, arm in zip(states, arms, strict=True)
                    ),
                )
            case Op("**" | "<<" as name, (base, amount), dtype) if dtype.weak and dtype.is_integer:
                values = (
                    self.value(base),
                    np.where(self.mask, self.value(amount), 0),
                )  # an idle iteration's may be any size
                try:
                    return operators.apply(name, values, (dtype_of(base), dtype_of(amount)))
                except OverflowError:
                    raise CallError(f"`{expr}` is too large to compute") from None
            case Op(name, args):
                return operators.apply(
                    name, [self.value(arg) for arg in args], tuple(map(dtype_of, args))
                )
        raise AssertionError(expr)

    def indices(self, load: Load) -> tuple[Array, ...]:
        found = list(self.copies.get(load.buffer, ()))
        for expr, extent in zip(
            load.indices, self.arrays[load.buffer].shape[len(found) :], strict=True
        ):
            index = self.value(expr)
            if (outside := np.asarray((index < 0) | (index >= extent))).any():
                if (outside & self.mask).any():
                    bad = np.broadcast_arrays(index, self.mask)[0][
                        np.broadcast_to(outside & self.mask, np.broadcast(index, self.mask).shape)
                    ]
                    raise CallError(
                        f"an index of {load.buffer} is out of bounds: `{expr}` is {bad.flat[0]},"
                        f" and the extent is {extent}"
                    )
                index = np.where(outside, 0, index)
            found.append(index.astype(np.int64, copy=False))
        return tuple(found)

    def store(self, block: Block) -> None:
        array, dtype = self.arrays[block.target.buffer], block.target.dtype
        value, indices, mask = (
            operators.convert(self.value(block.value), dtype),
            self.indices(block.target),
            self.mask,
        )
        if not self.shape:
            array[indices] = (
                operators.FUNCTIONS[operators.REDUCERS[block.reducer]](array[indices], value)
                if block.reducer
                else value
            )
            return
        combine: Any = block.reducer and operators.FUNCTIONS[operators.REDUCERS[block.reducer]]
        if combine:  # first along the axes on which the target stays put
            moving = np.broadcast_shapes(
                (1,) * len(self.shape), *(index.shape for index in indices)
            )
            axes = tuple(axis for axis, extent in enumerate(moving) if extent == 1)
            terms = (
                np.where(
                    mask, value, dtype.dtype.type(operators.identity(block.reducer or "", dtype))
                )
                if mask.ndim
                else value
            )
            value = combine.reduce(
                np.broadcast_to(terms, self.shape), axes, dtype.dtype, keepdims=True
            )
            mask = np.broadcast_to(mask, self.shape).any(axes, keepdims=True) if mask.ndim else mask
        value, chosen, *places = np.broadcast_arrays(value, mask, *(indices or (0,)))
        if mask.ndim:
            value, places = value[chosen], [place[chosen] for place in places]
        array = array if indices else array[None]
        if combine:
            combine.at(array, tuple(places), value)
        else:
            array[tuple(places)] = value
