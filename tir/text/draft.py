"""Assembles a program statement by statement, for the parser and for `Builder`."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from tir.analysis.dataflow import is_private, may_read_unwritten
from tir.analysis.limits import proof_budget
from tir.analysis.promises import MOST_LOOPS, verify
from tir.errors import ProgramError
from tir.ir.arith import Interval, Ranges, is_affine
from tir.ir.dtypes import DType, from_numpy, index
from tir.ir.expr import (
    Expr,
    Load,
    Operand,
    Scalar,
    Var,
    all_of,
    as_expr,
    cast,
    condition,
    conjuncts,
    const,
    dtype_of,
    is_const,
    number,
    select,
)
from tir.ir.layouts import BufferType
from tir.ir.limits import MOST_BLOCKS, MOST_REDUCTIONS, check_size
from tir.ir.magnitudes import MOST_SIZE, loop_range
from tir.ir.nodes import Stmt
from tir.ir.program import SCOPES, Buffer, Program
from tir.ir.stmt import Block, Body, For, LoopKind, Unravel, plain_axes
from tir.ir.traversal import find, size_names, variables
from tir.ir.tree import bound_by, claim, fresh, nest, touched, written
from tir.text.language import identifier


def of_sizes(root: object, *allowed: str) -> bool:
    """Whether expressions use nothing but numbers, sizes and the variables named."""
    return variables(root) <= set(allowed) and not touched(root) and not list(find(root, Scalar))


class Draft:
    """A program in the making."""

    def __init__(self, name: str) -> None:
        self._name = identifier(name)
        self._params: list[Buffer | Scalar] = []
        self._temporaries: list[Buffer] = []
        self._assumptions: list[Expr] = []
        self._constants: list[Buffer] = []
        self._finite: list[str] = []
        self.body: list[Stmt] = []  # of the innermost open loop
        self.loops: list[For | Unravel] = []
        self.guards: list[Expr] = []
        self._globals: set[str] = set()
        self._vars: set[str] = set()
        self._blocks: set[str] = set()
        self._trials = 0  # that it stands in
        self._confined: list[tuple[str, For | Unravel]] = []  # temporaries allocated in a loop

    def arg(self, name: str, of: BufferType | DType) -> Buffer | Scalar:
        """Adds an argument."""
        if (
            not isinstance(of, BufferType | DType)
            or (of if isinstance(of, DType) else of.dtype) is index
        ):
            raise ProgramError(f"argument {name} needs a type such as f32[M, N] or i32, not {of!r}")
        name = identifier(name)
        param = Scalar(name, of) if isinstance(of, DType) else self._buffer(name, of)
        sizes = size_names(param)
        if name in (*self._globals, *self._vars, *sizes) or set(sizes) & {
            one.name for one in self._params
        }:
            raise ProgramError(
                f"the name {name}, or that of one of its sizes, is used for two things"
            )
        if not isinstance(param, Buffer) and param.dtype.weak:
            raise ProgramError(
                f"argument {name} needs a type of fixed width, such as f32 or i32, not {of}"
            )
        self._globals |= {name, *sizes}
        self._params.append(param)
        return param

    def alloc(self, name: str, of: BufferType, scope: str = "global", **storage: Any) -> Buffer:
        """Adds a temporary."""
        if not isinstance(of, BufferType) or scope not in SCOPES:
            raise ProgramError(
                f"a temporary needs a type such as f32[M, N], and a scope among {', '.join(SCOPES)}"
            )
        buffer = replace(
            self._buffer(fresh(identifier(name), self._globals | self._vars), of),
            scope=scope,
            **storage,
        )
        self._globals.add(buffer.name)
        self._temporaries.append(buffer)
        self._confined += [(buffer.name, loop) for loop in self.loops[-1:]]
        return buffer

    def constant(self, name: str, array: np.ndarray[Any, Any]) -> Buffer:
        """Adds a buffer that is only read, and whose elements are part of the program."""
        if (dtype := from_numpy(array.dtype)) is None:
            raise ProgramError(f"a constant cannot hold {array.dtype}")
        buffer = self._buffer(
            fresh(identifier(name), self._globals | self._vars), dtype[array.shape]
        )
        self._globals.add(buffer.name)
        self._constants.append(replace(buffer, data=array.astype(dtype.dtype).tobytes()))
        return self._constants[-1]

    def assume_finite(self, *arguments: object) -> None:
        if not all(one in self._params for one in arguments) or self.loops or self.guards:
            raise ProgramError(
                "tir.assume_finite takes arguments of the program, and stands outside every loop"
                " and `if`"
            )
        self._finite += [one.name for one in self._params if one in arguments]

    def _buffer(self, name: str, of: BufferType) -> Buffer:
        check_size(*of.shape)
        if of.dtype.weak:
            raise ProgramError(
                f"{name} needs a type of fixed width, such as f32 or i32, not {of.dtype}"
            )
        if not of_sizes(
            (of.shape, of.layout.indices if of.layout else ()),
            *(of.layout.vars if of.layout else ()),
        ):
            raise ProgramError(f"the shape of {name} may only use numbers and sizes")
        return Buffer(name, of.dtype, of.shape, layout=of.layout)

    def assume(self, test: Operand) -> None:
        """Adds an `assert` on the sizes."""
        check_size(test := condition(as_expr(test)))
        if not of_sizes(test) or self.loops or self.guards:
            raise ProgramError(
                "an assert stands outside every loop and `if`, and speaks of sizes alone"
            )
        if is_const(test) and not number(test):
            raise ProgramError("this assert is always false")
        self._assumptions.append(test)

    @contextmanager
    def loop(
        self, name: str, start: Operand, stop: Operand, kind: LoopKind = "serial"
    ) -> Iterator[Var]:
        """Opens a loop from `start` to `stop`."""
        bounds = [as_expr(start), as_expr(stop)]
        check_size(*bounds)
        if not all(dtype_of(bound).is_integer for bound in bounds):
            raise ProgramError(f"the bounds of loop {name} must be integers")
        if any(isinstance(bound, int) and abs(bound) >= 2**62 for bound in bounds):
            raise ProgramError(f"the bounds of loop {name} must be under 2**62")
        first, last = (cast(bound, index) for bound in bounds)
        if (
            touched(bounds) and self.data_guards()
        ):  # the bounds may only be read where the guards hold
            first, last = (select(all_of(self.data_guards()), bound, 0) for bound in (first, last))
        with self.open(For(var := self.var(name), first, last, (), kind)):
            yield Var(var)

    def let(self, name: str, value: Operand) -> Load:
        """Evaluates an expression here, into a temporary of rank 0."""
        return self.define(name, dtype_of(as_expr(value)), as_expr(value))[()]

    def finish(self) -> Program:
        """Checks and returns the program."""
        if self.loops or self.guards:
            raise ProgramError("finish() was called inside a loop or an `if`")
        program = Program(
            self._name,
            tuple(self._params),
            tuple(self._temporaries),
            conjuncts(*self._assumptions),
            tuple(self.body),
        )
        program = replace(
            program, constants=tuple(self._constants), finite=tuple(sorted(set(self._finite)))
        )
        if changed := written(program.body) & {one.name for one in self._constants}:
            raise ProgramError(f"{min(changed)} is a constant, so nothing can be stored to it")
        if stray := [
            name for name in size_names(program) if name not in size_names(program.params)
        ]:
            raise ProgramError(
                f"size {stray[0]} is in no argument's shape; pass it as a scalar argument, such as"
                f" {stray[0]}: i64"
            )
        for load in find(program.body, Load):
            if load.buffer not in program.buffers:
                raise ProgramError(f"{load.buffer} is a buffer of another program")
        with proof_budget(ProgramError, len(list(find(program.body, For))), program.body):
            verify(program)
            for name, loop in self._confined:
                if not is_private(program, name, loop.id):
                    raise ProgramError(
                        f"{name} is allocated inside a loop, but an iteration reads an element that"
                        " it has not written"
                    )
            doubtful = [
                one
                for one in self._temporaries
                if one.name not in dict(self._confined) and may_read_unwritten(program, one.name)
            ]
        return (
            replace(
                program,
                body=(
                    *(stmt for buffer in doubtful for stmt in self._cleared(buffer)),
                    *program.body,
                ),
            )
            if doubtful
            else program
        )

    def _cleared(self, buffer: Buffer) -> Body:
        """Where only data decides whether a read comes before its write, zeros give that read one
        meaning in every schedule.
        """
        loops = [
            For(fresh(f"i{axis}", self._globals), 0, extent, ())
            for axis, extent in enumerate(buffer.shape)
        ]
        target = buffer[tuple(Var(loop.var) for loop in loops)]
        name = claim(f"{buffer.name}_clear", self._blocks)
        return nest(
            loops,
            (
                Block(
                    name, plain_axes([loop.var for loop in loops]), target, const(0, buffer.dtype)
                ),
            ),
        )

    def trial(self) -> Draft:
        """A copy to try statements on."""
        if self._trials >= MOST_REDUCTIONS:
            raise ProgramError(
                f"reductions are nested more than {MOST_REDUCTIONS} deep, which is the limit; use"
                " temporaries"
            )
        other = copy.copy(self)
        vars(other).update(
            {key: copy.copy(value) for key, value in vars(self).items()},
            body=[],
            _trials=self._trials + 1,
        )
        return other

    def var(self, name: str) -> str:
        self._vars.add(
            var := fresh(identifier(name), {*self._globals, *bound_by(tuple(self.loops))})
        )
        return var

    def add_axes(self, names: list[str]) -> bool:
        """Notes a block's own variables, and says whether they hide nothing."""
        self._vars.update(map(identifier, names))
        return len(set(names) - self._globals) == len(names)

    def ranges(self, most_size: int = MOST_SIZE) -> Ranges:
        """Those of the open loops' variables."""
        ranges: dict[str, Interval] = {}
        for loop in self.loops:
            if isinstance(loop, For):
                ranges[loop.var] = loop_range(loop.start, loop.stop, ranges, most_size)
            else:
                ranges |= {
                    var: loop_range(0, n, ranges, most_size)
                    for var, n in zip(loop.vars, loop.extents, strict=True)
                }
        return ranges

    def data_guards(self) -> list[Expr]:
        return [test for test in self.guards if not is_affine(test)]

    @contextmanager
    def open(self, loop: For | Unravel) -> Iterator[None]:
        if len(self.loops) >= MOST_LOOPS:
            raise ProgramError(f"loops are nested more than {MOST_LOOPS} deep, which is the limit")
        outer, self.body = self.body, []
        self.loops.append(loop)
        yield
        outer += [replace(self.loops.pop(), body=tuple(self.body))][: len(self.body)]
        self.body = outer

    @contextmanager
    def guarded(self, test: Expr) -> Iterator[None]:
        """Each block inside evaluates the test anew, so they must not change what it reads."""
        check_size(test)
        outer, self.guards = self.guards, [*self.guards, *conjuncts(test)]
        yield
        self.guards = outer

    def define(self, name: str, dtype: DType, value: Expr) -> Buffer:
        """A temporary of rank 0. It is written whatever the data, so that proofs see no value from
        an earlier iteration.
        """
        buffer = self.scratch(name, dtype.strong[()])
        with self.whatever_the_data() as test:
            self.add(
                None,
                buffer[()],
                (
                    value
                    if is_const(test)
                    else select(test, cast(value, buffer.dtype), const(0, buffer.dtype))
                ),
            )
        return buffer

    @contextmanager
    def whatever_the_data(self) -> Iterator[Expr]:
        """Lifts the guards on data, and gives them as one test."""
        outer, test = self.guards, all_of(self.data_guards())
        self.guards = list(filter(is_affine, outer))
        yield test
        self.guards = outer

    def scratch(self, name: str, of: BufferType) -> Buffer:
        """A temporary that the user did not ask for."""
        confined = list(self._confined)
        buffer, self._confined = self.alloc(name, of), confined
        return buffer

    def block_name(self, name: str | None, target: Load) -> str:
        if name is not None and (
            not isinstance(name, str) or not name.isprintable() or not name or "(" in name
        ):
            raise ProgramError(
                f"a block's name is printable text without parentheses, not {name!r}"
            )
        if len(self._blocks) >= MOST_BLOCKS:
            raise ProgramError(
                f"the program has more than {MOST_BLOCKS} blocks, which is the limit; use loops, or"
                " several programs"
            )
        return claim(name or target.buffer, self._blocks)

    def add(
        self,
        name: str | None,
        target: Load,
        value: Expr,
        reducer: str | None = None,
        over: Sequence[str] = (),
        outer: int | None = None,
    ) -> None:
        """The guards after the first `outer` are those of a reduction's terms."""
        if not isinstance(target, Load):
            raise ProgramError(f"only an element of a buffer can be stored to, not {target!r}")
        check_size(target, value)
        names = [name for name in bound_by(tuple(self.loops)) if name not in self.pieces()]
        where = [test for test in self.guards[:outer] if is_affine(test)]
        when = [test for test in self.guards if test not in where]
        if stray := variables((target, value, self.guards)) - set(names):
            raise ProgramError(f"{min(stray)} is used outside its loop")
        self.body.append(
            Block(
                self.block_name(name, target),
                plain_axes(names),
                target,
                value,
                reducer,
                tuple(over),
                tuple(where),
                tuple(when),
            )
        )

    def pieces(self) -> set[str]:
        return {name for loop in self.loops if isinstance(loop, Unravel) for name in loop.pieces}
