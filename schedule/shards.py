"""Cuts a program along one dimension into shards that all run the same kernel, also where their
number does not divide it.
"""

import functools
from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tir.analysis.dataflow import is_private
from tir.analysis.dimensions import Dimension, dimension_of
from tir.analysis.promises import verify
from tir.codegen import Kernel, build
from tir.errors import ProgramError, ScheduleError
from tir.frontend.operators.plain_sums import with_plain_sums
from tir.ir.arith import ceil_div
from tir.ir.dtypes import i64, index
from tir.ir.expr import Expr, Load, Op, Scalar, Size, Var, cast, const, op, select
from tir.ir.inits import reduction_vars
from tir.ir.operators import FUNCTIONS, REDUCERS, identity
from tir.ir.program import Buffer, Program
from tir.ir.stack import recursive
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, rewrite, size_names
from tir.ir.tree import (
    all_names,
    block_named,
    claim,
    paths,
    reads,
    substitute,
    swap,
    touched,
    written,
)
from tir.running.arguments import Array, Signature, evaluate
from tir.schedule.primitives.counts import whole_number
from tir.schedule.rules import auto_schedule


@dataclass(frozen=True)
class Sharded:
    """`program` is what each shard runs on its slice, which is padded with zeros to a common
    length.

    `combine` says for each output how the shards' results make it: "join", a reducer, or "same" if
    each computes all of it. If anything is reduced, `program` takes the length of its slice before
    padding as its first argument.
    """

    program: Program
    count: int
    axes: dict[str, int]  # along which each argument is cut
    combine: dict[str, str]
    whole: Program

    @functools.cached_property
    def kernel(self) -> Kernel:
        return build(auto_schedule(self.program).program)

    def run(self, executor: Executor, /, *args: Any, **sizes: int) -> Any:
        """Calls it as a kernel of the whole program is called.

        Nothing is written unless every shard succeeds.
        """
        signature = Signature(self.whole)
        arrays, solved = signature.bind(args, sizes)
        signature.tell_autograd(args)
        named = dict(zip((param.name for param in self.whole.params), arrays, strict=True))
        name, axis = next(iter(self.axes.items()))
        total = evaluate(self.whole.buffers[name].shape[axis], solved)
        length = -(-total // self.count)
        parts = [
            (min(at * length, total), min((at + 1) * length, total)) for at in range(self.count)
        ]
        own = {size: solved[size] for size in size_names(self.program.params) if size in solved}
        futures = [
            executor.submit(
                _run_shard, self.kernel, self._arguments(named, *part, length, not at), own
            )
            for at, part in enumerate(parts)
        ]
        results = [future.result() for future in futures]
        for name, how in self.combine.items():
            found = [result[name] for result in results]
            with np.errstate(all="ignore"):
                if how == "join":
                    named[name][...] = np.concatenate(found, self.axes[name]).take(
                        range(total), self.axes[name]
                    )
                else:
                    named[name][...] = (
                        found[0]
                        if how == "same"
                        else functools.reduce(FUNCTIONS[REDUCERS[how]], found)
                    )
        return signature.results(args, arrays)

    def _arguments(
        self, named: dict[str, Array], start: int, stop: int, length: int, is_first: bool
    ) -> list[Any]:
        arguments: list[Any] = [stop - start] * (len(self.program.params) > len(named))
        for param, array in zip(self.whole.params, named.values(), strict=True):
            if (axis := self.axes.get(param.name)) is not None:
                gaps = [(0, (length - (stop - start)) * (at == axis)) for at in range(array.ndim)]
                array = np.pad(array.take(range(start, stop), axis), gaps)
            elif (
                how := self.combine.get(param.name)
            ) in REDUCERS and not is_first:  # the old value counts once
                array = np.full_like(array, identity(how or "", param.dtype))
            arguments.append(array)
        return arguments


def _run_shard(kernel: Kernel, arguments: list[Any], sizes: dict[str, int]) -> dict[str, Array]:
    named = dict(zip((param.name for param in kernel.program.params), arguments, strict=True))
    outputs = {
        name: named[name].copy() for name in written(kernel.program.body) if name in named
    }  # Ray's are read-only
    kernel(*{**named, **outputs}.values(), **sizes)
    return outputs


def shard(program: Program, dimension: Any, count: int) -> Sharded:
    """`dimension` is a size, or a buffer's name and an axis.

    Refused if a shard would need another's values before the end.
    """
    try:
        count = whole_number(count, "the count")
        try:
            return _sharded(program, dimension_of(program, dimension), count)
        # a front end may have taken a sum along the dimension apart; each shard's schedule does so
        # again
        except ProgramError:
            plain = with_plain_sums(program)
            return _sharded(plain, dimension_of(plain, dimension), count)
    except ProgramError as error:
        raise ScheduleError(
            f"{program.name} cannot be sharded along {dimension!r}: {error}"
        ) from None


def _sharded(program: Program, dimension: Dimension, count: int) -> Sharded:
    axes = {name: dimension.axes_of(name) for name in program.buffers if dimension.axes_of(name)}
    if twice := [
        name for name, own in axes.items() if len(own) > 1 or program.buffers[name].layout
    ]:
        raise ProgramError(f"{twice[0]} has a layout, or has the dimension twice")
    if fixed := [one.name for one in program.constants if one.name in axes]:
        raise ProgramError(f"the constant {fixed[0]} has that dimension; pass it as an argument")
    if not (cut := {name: own[0] for name, own in axes.items() if not program.is_temporary(name)}):
        raise ProgramError("no argument has that dimension")
    taken, reduced = all_names(program), _reduced(program, dimension)
    length: Expr = (
        ceil_div(dimension.extent, count)
        if isinstance(dimension.extent, int)
        else Size(claim("shard", taken))
    )
    valid, part = Scalar(claim("valid", taken), i64), program
    for name, axis in reduced.items():
        block, dtype = block_named(part, name), block_named(part, name).target.dtype
        neutral = const(identity(block.reducer or "", dtype), dtype)
        part = swap(
            part,
            block,
            replace(
                block,
                value=select(
                    op("<", Var(axis), cast(valid, index)), cast(block.value, dtype), neutral
                ),
            ),
        )

    def rule(node: object) -> For | Buffer | None:
        if isinstance(node, Buffer):
            return replace(
                node,
                shape=tuple(
                    length if (node.name, at) in dimension.axes else one
                    for at, one in enumerate(node.shape)
                ),
            )
        return (
            replace(node, stop=length)
            if isinstance(node, For) and node.id in dimension.loops
            else None
        )

    part = rewrite(part, rule)
    part = replace(
        part, name=f"{program.name}_shard", params=(*[valid] * bool(reduced), *part.params)
    )
    part = replace(
        part,
        assumptions=tuple(
            test
            for test in part.assumptions
            if set(size_names(test)) <= set(size_names(part.params))
        ),
    )
    if stray := set(size_names(part)) - set(size_names(part.params)):
        raise ProgramError(
            f"a shard would not know {min(stray)}, which the program uses as a number"
        )
    reducers = {
        block.target.buffer: block.reducer or ""
        for block in find(program.body, Block)
        if block.name in reduced
    }
    outputs = [param.name for param in program.params if param.name in written(program.body)]
    return Sharded(
        verify(part),
        count,
        cut,
        {name: "join" if name in cut else reducers.get(name, "same") for name in outputs},
        program,
    )


@recursive
def _bare_variables(exprs: Iterable[Any]) -> set[str]:
    """Those that are not part of an index."""
    return {
        name
        for expr in exprs
        for name in (
            _bare_variables(expr.args)
            if isinstance(expr, Op)
            else [expr.name]
            if isinstance(expr, Var)
            else []
        )
    }


def _reduced(program: Program, dimension: Dimension) -> dict[str, str]:
    """The blocks that reduce along the dimension, and their axes that do."""
    found, blocks = {}, list(find(program.body, Block))
    for block, path in paths(program.body):
        if not isinstance(block, Block):
            continue
        loops = [loop for loop in path if isinstance(loop, For) and loop.id in dimension.loops]
        parts = *substitute((block.target, block.value, *block.when), block.bindings), *block.where
        for load in find(
            (parts, [(loop.start, loop.stop) for loop in path if isinstance(loop, For)]), Load
        ):
            if any(
                load.indices[axis] not in [Var(loop.var) for loop in loops]
                for axis in dimension.axes_of(load.buffer)
            ):
                raise ProgramError(
                    f"block {block.name} uses {load}, which may lie in another shard"
                )
        if len(loops) > 1 or _bare_variables(parts) & {loop.var for loop in loops}:
            raise ProgramError(
                f"block {block.name} runs along the dimension twice, or uses a position in it as a"
                " number"
            )
        name = block.target.buffer
        if loops and not dimension.axes_of(name) and not is_private(program, name, loops[0].id):
            axis = next((axis.name for axis in block.axes if axis.value == Var(loops[0].var)), None)
            is_alone = name not in touched(
                [reads(block), *(other for other in blocks if other is not block)]
            )
            is_reduced = block.reducer and (
                not block.over or loops[0].var in reduction_vars(block, path)
            )
            if axis is None or not is_reduced or not is_alone or program.is_temporary(name):
                raise ProgramError(
                    f"block {block.name} gathers values from all shards in {name}, so that must be"
                    " an output of it alone"
                )
            found[block.name] = axis
    return found
