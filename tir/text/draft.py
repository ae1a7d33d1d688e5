"""Assembles a program statement by statement, for the parser, `Builder` and the front ends."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, overload

import numpy as np

from tir.analysis.limits import program_budget
from tir.analysis.structure import MOST_LOOPS
from tir.errors import ProgramError
from tir.ir.arith import Ranges, is_affine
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
from tir.ir.intervals import Interval
from tir.ir.layouts import BufferType
from tir.ir.limits import MOST_BLOCKS, MOST_REDUCTIONS, check_size
from tir.ir.magnitudes import MOST_SIZE, loop_range
from tir.ir.nodes import Stmt
from tir.ir.program import SCOPES, Buffer, Program
from tir.ir.stmt import Block, Body, For, LoopKind, Unravel, plain_axes
from tir.ir.traversal import find, size_names, variables
from tir.ir.tree import Path, bound_by, nest, touched
from tir.text.checks import check_program, temporaries_to_clear
from tir.text.journal import Journal
from tir.text.language import identifier
from tir.text.names import Names


def of_sizes(root: object, *allowed: str) -> bool:
    """Whether expressions use nothing but numbers, sizes and the variables named."""
    return variables(root) <= set(allowed) and not touched(root) and not list(find(root, Scalar))


class Checkpoint(NamedTuple):
    """A state of a draft, to which it can go back."""

    changes: int  # the length of the journal
    body: list[Stmt]
    loops: Path
    guards: tuple[Expr, ...]


class Draft:
    """A program in the making.

    Its lists and tables change only through `journal`, so `restore` need not copy them.
    """

    def __init__(self, name: str) -> None:
        self.journal = Journal()
        # The place where the next statement goes.
        self.body: list[Stmt] = []  # that of the innermost open loop
        self.loops: Path = ()
        self.guards: tuple[Expr, ...] = ()

        self._name = identifier(name)
        self._params: dict[str, Buffer | Scalar] = {}
        self._temporaries: list[Buffer] = []
        self._constants: list[Buffer] = []
        self._assumptions: list[Expr] = []
        self._finite: list[str] = []
        self._confining_loops: dict[str, int] = {}  # ids, by the temporaries allocated in them
        self._open_trials = 0

        # Arguments, buffers and sizes are visible everywhere, so a variable may not have their
        # names. Two variables may share one, if their loops do not nest.
        self._global_names = Names(journal=self.journal)
        self._all_names = Names(journal=self.journal)
        self._block_names = Names(journal=self.journal)

    # Declarations

    @overload
    def arg(self, name: str, of: BufferType) -> Buffer: ...
    @overload
    def arg(self, name: str, of: DType) -> Scalar: ...
    def arg(self, name: str, of: BufferType | DType) -> Buffer | Scalar:
        """Adds an argument."""
        dtype = of.dtype if isinstance(of, BufferType) else of
        if not isinstance(dtype, DType) or dtype is index:
            raise ProgramError(f"argument {name} needs a type such as f32[M, N] or i32, not {of!r}")
        name = identifier(name)
        param = Scalar(name, of) if isinstance(of, DType) else _buffer(name, of)
        sizes = size_names(param)
        if name in self._all_names or name in sizes or any(size in self._params for size in sizes):
            raise ProgramError(
                f"the name {name}, or that of one of its sizes, is used for two things"
            )
        if dtype.weak:
            raise ProgramError(
                f"argument {name} needs a type of fixed width, such as f32 or i32, not {of}"
            )
        self._declare(name, *sizes)
        self.journal.set(self._params, name, param)
        return param

    def alloc(self, name: str, of: BufferType, scope: str = "global", **storage: Any) -> Buffer:
        """Adds a temporary. Inside a loop, it may carry no value from one iteration to the next."""
        if not isinstance(of, BufferType) or scope not in SCOPES:
            raise ProgramError(
                f"a temporary needs a type such as f32[M, N], and a scope among {', '.join(SCOPES)}"
            )
        buffer = self.scratch(name, of, scope=scope, **storage)
        if self.loops:
            self.journal.set(self._confining_loops, buffer.name, self.loops[-1].id)
        return buffer

    def scratch(self, name: str, of: BufferType, **storage: Any) -> Buffer:
        """Adds a temporary that belongs to no loop, wherever it is asked for."""
        name = self._all_names.fresh(identifier(name))
        buffer = replace(_buffer(name, of), **storage)
        self._declare(name)
        self.journal.append(self._temporaries, buffer)
        return buffer

    def constant(
        self, name: str, array: np.ndarray[Any, Any], of: BufferType | None = None
    ) -> Buffer:
        """Adds a buffer that is only read, and whose elements are part of the program."""
        dtype = from_numpy(array.dtype)
        if dtype is None:
            raise ProgramError(f"a constant cannot hold {array.dtype}")
        name = self._all_names.fresh(identifier(name))
        data = array.astype(dtype.dtype).tobytes()
        buffer = replace(_buffer(name, of or dtype[array.shape]), data=data)
        self._declare(name)
        self.journal.append(self._constants, buffer)
        return buffer

    def _declare(self, *names: str) -> None:
        for name in names:
            self._global_names.add(name)
            self._all_names.add(name)

    def assume(self, test: Operand) -> None:
        """Adds an `assert` on the sizes."""
        test = condition(as_expr(test))
        check_size(test)
        if not of_sizes(test) or self.loops or self.guards:
            raise ProgramError(
                "an assert stands outside every loop and `if`, and speaks of sizes alone"
            )
        if is_const(test) and not number(test):
            raise ProgramError("this assert is always false")
        self.journal.append(self._assumptions, test)

    def assume_finite(self, *arguments: Any) -> None:
        """Notes that these arguments hold no inf and no NaN."""
        if not all(map(self._is_argument, arguments)) or self.loops or self.guards:
            raise ProgramError(
                "tir.assume_finite takes arguments of the program, and stands outside every loop"
                " and `if`"
            )
        for argument in arguments:
            self.journal.append(self._finite, argument.name)

    def _is_argument(self, thing: object) -> bool:
        return isinstance(thing, Buffer | Scalar) and self._params.get(thing.name) == thing

    # Loops

    @contextmanager
    def loop(
        self, name: str, start: Operand, stop: Operand, kind: LoopKind = "serial"
    ) -> Iterator[Var]:
        """Opens a loop from `start` to `stop`. Its variable is renamed if the name is taken."""
        bounds = [as_expr(start), as_expr(stop)]
        check_size(*bounds)
        if not all(dtype_of(bound).is_integer for bound in bounds):
            raise ProgramError(f"the bounds of loop {name} must be integers")
        if any(isinstance(bound, int) and abs(bound) >= 2**62 for bound in bounds):
            raise ProgramError(f"the bounds of loop {name} must be under 2**62")
        start, stop = (cast(bound, index) for bound in bounds)
        if touched(bounds) and self.data_guards():
            # Guards sit on blocks, but these bounds may be read only where the guards hold.
            is_reached = all_of(self.data_guards())
            start = select(is_reached, start, 0)
            stop = select(is_reached, stop, 0)
        var = self.var(name)
        with self.open(For(var, start, stop, (), kind)):
            yield Var(var)

    @contextmanager
    def grid(self, extents: Mapping[str, Operand]) -> Iterator[dict[str, Var]]:
        """Opens a loop from 0 for each name, and gives the variable that each has got."""
        with ExitStack() as stack:
            yield {
                name: stack.enter_context(self.loop(name, 0, extent))
                for name, extent in extents.items()
            }

    @contextmanager
    def open(self, loop: For | Unravel) -> Iterator[None]:
        """The statements added inside become the loop's body. With none, it is left out."""
        if len(self.loops) >= MOST_LOOPS:
            raise ProgramError(f"loops are nested more than {MOST_LOOPS} deep, which is the limit")
        outer_body, outer_loops = self.body, self.loops
        self.body, self.loops = [], (*outer_loops, loop)
        yield
        closed = replace(self.loops[-1], body=tuple(self.body))
        self.body, self.loops = outer_body, outer_loops
        if closed.body:
            self.append(closed)

    def annotate_loop(self, annotated: For) -> None:
        """Replaces the innermost open loop."""
        self.loops = (*self.loops[:-1], annotated)

    def var(self, name: str) -> str:
        """A name for a loop's variable, which hides nothing here."""
        var = self._global_names.fresh(identifier(name), avoiding=bound_by(self.loops))
        self._all_names.add(var)
        return var

    def add_axes(self, names: list[str]) -> bool:
        """Notes a block's own variables, and says whether they differ and hide nothing."""
        for name in names:
            self._all_names.add(identifier(name))
        are_distinct = len(set(names)) == len(names)
        return are_distinct and not any(name in self._global_names for name in names)

    def pieces(self) -> set[str]:
        """The variables of the open loops that an `Unravel` stands for."""
        return {name for loop in self.loops if isinstance(loop, Unravel) for name in loop.pieces}

    def ranges(self, most_size: int = MOST_SIZE) -> Ranges:
        """The ranges of the open loops' variables, if no size exceeds `most_size`."""
        ranges: dict[str, Interval] = {}
        for loop in self.loops:
            if isinstance(loop, For):
                ranges[loop.var] = loop_range(loop.start, loop.stop, ranges, most_size)
            else:
                own = [loop_range(0, extent, ranges, most_size) for extent in loop.extents]
                ranges.update(zip(loop.vars, own, strict=True))
        return ranges

    # Guards

    @contextmanager
    def guarded(self, test: Expr) -> Iterator[None]:
        """Opens an `if`. Each block in it evaluates the test anew, so none may change its value."""
        check_size(test)
        outer = self.guards
        self.guards = (*outer, *conjuncts(test))
        yield
        self.guards = outer

    def data_guards(self) -> list[Expr]:
        """The open guards that the proofs cannot read."""
        return [test for test in self.guards if not is_affine(test)]

    @contextmanager
    def without_data_guards(self) -> Iterator[Expr]:
        """Lifts the guards on data, and gives them as one test."""
        outer = self.guards
        lifted = all_of(self.data_guards())
        self.guards = tuple(filter(is_affine, outer))
        yield lifted
        self.guards = outer

    def frozen_test(self, test: Expr) -> Expr:
        """Evaluates a test here, so that later stores do not change it.

        Its affine parts stay in it too, where the proofs can see them.
        """
        affine = [part for part in conjuncts(test) if is_affine(part)]
        return all_of([*affine, self.let("test", test)])

    # Blocks

    def add(
        self,
        name: str | None,
        target: Load,
        value: Expr,
        reducer: str | None = None,
        over: Sequence[str] = (),
        outer_guards: int | None = None,
    ) -> None:
        """Adds a block whose axes are the open loops.

        For a reduction, `outer_guards` counts the guards that stand around it. The others select
        its terms, and so do not hold back its init.
        """
        if not isinstance(target, Load):
            raise ProgramError(f"only an element of a buffer can be stored to, not {target!r}")
        check_size(target, value)
        pieces = self.pieces()
        axes = [var for var in bound_by(self.loops) if var not in pieces]
        stray = variables((target, value, self.guards)) - set(axes)
        if stray:
            raise ProgramError(f"{min(stray)} is used outside its loop")
        where = tuple(test for test in self.guards[:outer_guards] if is_affine(test))
        when = tuple(test for test in self.guards if test not in where)
        name = self.block_name(name, target)
        self.append(Block(name, plain_axes(axes), target, value, reducer, tuple(over), where, when))

    def append(self, stmt: Stmt) -> None:
        self.journal.append(self.body, stmt)

    def block_name(self, name: str | None, target: Load) -> str:
        """Claims a name for a block: the one asked for, or else that of its buffer."""
        if name is not None and not _is_block_name(name):
            raise ProgramError(
                f"a block's name is printable text without parentheses, not {name!r}"
            )
        if len(self._block_names) >= MOST_BLOCKS:
            raise ProgramError(
                f"the program has more than {MOST_BLOCKS} blocks, which is the limit; use loops, or"
                " several programs"
            )
        return self._block_names.claim(name or target.buffer)

    def let(self, name: str, value: Operand) -> Load:
        """Evaluates an expression here, into a temporary of rank 0."""
        value = as_expr(value)
        return self.define(name, dtype_of(value), value)

    def define(self, name: str, dtype: DType, value: Expr) -> Load:
        """Stores a value in a new temporary of rank 0, and gives its element.

        Where a guard on data fails it gets 0, so proofs see no value from an earlier iteration.
        """
        element = self.scratch(name, dtype.strong[()])[()]
        with self.without_data_guards() as test:
            if not is_const(test):
                value = select(test, cast(value, element.dtype), const(0, element.dtype))
            self.add(None, element, value)
        return element

    # Going back

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(len(self.journal), self.body, self.loops, self.guards)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Takes back all that was done since the checkpoint."""
        changes, self.body, self.loops, self.guards = checkpoint
        self.journal.truncate(changes)

    @contextmanager
    def trial(self) -> Iterator[list[Stmt]]:
        """Takes back all that is done inside. Until then, the list has the statements added."""
        if self._open_trials >= MOST_REDUCTIONS:
            raise ProgramError(
                f"reductions are nested more than {MOST_REDUCTIONS} deep, which is the limit; use"
                " temporaries"
            )
        checkpoint = self.checkpoint()
        self.body = []
        self._open_trials += 1
        try:
            yield self.body
        finally:
            self._open_trials -= 1
            self.restore(checkpoint)

    # The end

    def finish(self) -> Program:
        """Checks and returns the program."""
        if self.loops or self.guards:
            raise ProgramError("finish() was called inside a loop or an `if`")
        program = Program(
            name=self._name,
            params=tuple(self._params.values()),
            temporaries=tuple(self._temporaries),
            assumptions=conjuncts(*self._assumptions),
            body=tuple(self.body),
            constants=tuple(self._constants),
            finite=tuple(sorted(set(self._finite))),
        )
        with program_budget(ProgramError, program.body):
            check_program(program, self._confining_loops)
            to_clear = temporaries_to_clear(program, self._confining_loops)
        if not to_clear:
            return program
        clearing = [stmt for buffer in to_clear for stmt in self._clearing_nest(buffer)]
        return replace(program, body=(*clearing, *program.body))

    def _clearing_nest(self, buffer: Buffer) -> Body:
        axes = [self._global_names.fresh(f"i{axis}") for axis in range(len(buffer.shape))]
        loops = [For(var, 0, extent, ()) for var, extent in zip(axes, buffer.shape, strict=True)]
        name = self._block_names.claim(f"{buffer.name}_clear")
        target = buffer[tuple(map(Var, axes))]
        return nest(loops, (Block(name, plain_axes(axes), target, const(0, buffer.dtype)),))


def _buffer(name: str, of: BufferType) -> Buffer:
    check_size(*of.shape)
    if of.dtype.weak:
        raise ProgramError(
            f"{name} needs a type of fixed width, such as f32 or i32, not {of.dtype}"
        )
    own_vars, stored_at = (of.layout.vars, of.layout.indices) if of.layout else ((), ())
    if not of_sizes((of.shape, stored_at), *own_vars):
        raise ProgramError(f"the shape of {name} may only use numbers and sizes")
    return Buffer(name, of.dtype, of.shape, layout=of.layout)


def _is_block_name(name: object) -> bool:
    """Parentheses are kept for the names of inits."""
    return isinstance(name, str) and name != "" and name.isprintable() and "(" not in name
