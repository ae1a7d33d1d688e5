"""Cuts a program along one dimension into shards that all run the same kernel.

The number of shards need not divide the dimension.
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
from tir.ir.operators import REDUCERS, combiner, identity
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
from tir.running.arguments import Signature, evaluate
from tir.running.arrays import Array
from tir.schedule.primitives.counts import whole_number
from tir.schedule.rules import auto_schedule


@dataclass(frozen=True)
class Sharded:
    """A program in shards. Each runs `program` on its slice, padded with zeros to a common length.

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
        own_sizes = {one: solved[one] for one in size_names(self.program.params) if one in solved}
        futures = []
        for number in range(self.count):
            part = range(total)[number * length : (number + 1) * length]
            arguments = self._arguments(named, part, length, is_first=number == 0)
            futures.append(executor.submit(_run_shard, self.kernel, arguments, own_sizes))
        results = [future.result() for future in futures]
        with np.errstate(all="ignore"):
            for name in self.combine:
                named[name][...] = self._combined(name, [one[name] for one in results], total)
        return signature.results(args, arrays)

    def _arguments(
        self, named: dict[str, Array], part: range, length: int, is_first: bool
    ) -> list[Any]:
        """Those of the shard that has these positions of the dimension."""
        takes_length = len(self.program.params) > len(self.whole.params)
        arguments: list[Any] = [len(part)] if takes_length else []
        for param, array in zip(self.whole.params, named.values(), strict=True):
            axis, how = self.axes.get(param.name), self.combine.get(param.name, "")
            if axis is not None:
                padding = [(0, 0) for _ in range(array.ndim)]
                padding[axis] = (0, length - len(part))
                array = np.pad(array.take(part, axis), padding)
            elif how in REDUCERS and not is_first:  # the output's old value must count only once
                array = np.full_like(array, identity(how, param.dtype))
            arguments.append(array)
        return arguments

    def _combined(self, name: str, results: list[Array], total: int) -> Array:
        """An output, from what each shard left in it."""
        how = self.combine[name]
        if how == "same":
            return results[0]
        if how == "join":
            return np.concatenate(results, self.axes[name]).take(range(total), self.axes[name])
        return np.asarray(functools.reduce(combiner(how), results))


def _run_shard(kernel: Kernel, arguments: list[Any], sizes: dict[str, int]) -> dict[str, Array]:
    named = dict(zip((param.name for param in kernel.program.params), arguments, strict=True))
    # The arrays that Ray passes are read-only.
    outputs = {name: named[name].copy() for name in written(kernel.program.body) if name in named}
    kernel(*(named | outputs).values(), **sizes)
    return outputs


def shard(program: Program, dimension: Any, count: int) -> Sharded:
    """Cuts a program in `count` shards. `dimension` is a size, or a buffer's name and an axis.

    Refused if a shard would need another's values before the end.
    """
    try:
        count = whole_number(count, "the count")
        try:
            return _sharded(program, dimension_of(program, dimension), count)
        except ProgramError:
            # A front end may have taken a sum along the dimension apart. It is put together again,
            # and each shard's schedule takes its own part apart.
            plain = with_plain_sums(program)
            return _sharded(plain, dimension_of(plain, dimension), count)
    except ProgramError as error:
        raise ScheduleError(
            f"{program.name} cannot be sharded along {dimension!r}: {error}"
        ) from None


def _sharded(program: Program, dimension: Dimension, count: int) -> Sharded:
    cut_axes = _cut_axes(program, dimension)
    reducing_axes = _reducing_axes(program, dimension)
    taken = all_names(program)
    length: Expr
    if isinstance(dimension.extent, int):
        length = ceil_div(dimension.extent, count)
    else:
        length = Size(claim("shard", taken))

    part = program
    if reducing_axes:
        valid = Scalar(claim("valid", taken), i64)
        for name, axis in reducing_axes.items():
            block = block_named(part, name)
            part = swap(part, block, _without_padding(block, axis, valid))
        part = replace(part, params=(valid, *part.params))
    part = _with_length(part, dimension, length)
    known = set(size_names(part.params))
    assumptions = tuple(test for test in part.assumptions if set(size_names(test)) <= known)
    part = replace(part, name=f"{program.name}_shard", assumptions=assumptions)
    if unknown := set(size_names(part)) - known:
        raise ProgramError(
            f"a shard would not know {min(unknown)}, which the program uses as a number"
        )

    reducing = [block for block in find(program.body, Block) if block.name in reducing_axes]
    reducers = {block.target.buffer: block.reducer or "" for block in reducing}
    outputs = [param.name for param in program.params if param.name in written(program.body)]
    combine = {name: "join" if name in cut_axes else reducers.get(name, "same") for name in outputs}
    return Sharded(verify(part), count, cut_axes, combine, program)


def _cut_axes(program: Program, dimension: Dimension) -> dict[str, int]:
    """The arguments that have the dimension, and the axis of each that it is."""
    axes = {name: dimension.axes_of(name) for name in program.buffers if dimension.axes_of(name)}
    for name, own in axes.items():
        if len(own) > 1 or program.buffers[name].layout:
            raise ProgramError(f"{name} has a layout, or has the dimension twice")
    for constant in program.constants:
        if constant.name in axes:
            raise ProgramError(
                f"the constant {constant.name} has that dimension; pass it as an argument"
            )
    cut = {name: own[0] for name, own in axes.items() if not program.is_temporary(name)}
    if not cut:
        raise ProgramError("no argument has that dimension")
    return cut


def _without_padding(block: Block, axis: str, valid: Scalar) -> Block:
    """The reduction, with its neutral element for the terms from `valid` on along an axis."""
    dtype = block.target.dtype
    neutral = const(identity(block.reducer or "", dtype), dtype)
    is_real = op("<", Var(axis), cast(valid, index))
    return replace(block, value=select(is_real, cast(block.value, dtype), neutral))


def _with_length(program: Program, dimension: Dimension, length: Expr) -> Program:
    """The program with this extent for the dimension, in its buffers and its loops."""

    def resized(node: object) -> For | Buffer | None:
        if isinstance(node, Buffer):
            shape = list(node.shape)
            for axis in dimension.axes_of(node.name):
                shape[axis] = length
            return replace(node, shape=tuple(shape))
        if isinstance(node, For) and node.id in dimension.loops:
            return replace(node, stop=length)
        return None

    return rewrite(program, resized)


@recursive
def _variables_as_values(exprs: Iterable[Any]) -> set[str]:
    """The variables that are used other than in an index."""
    names = set()
    for expr in exprs:
        if isinstance(expr, Var):
            names.add(expr.name)
        elif isinstance(expr, Op):
            names |= _variables_as_values(expr.args)
    return names


def _reducing_axes(program: Program, dimension: Dimension) -> dict[str, str]:
    """The blocks that reduce along the dimension, and the axis of each that does.

    Raises ProgramError for a block that cannot run on a shard alone.
    """
    found = {}
    for block, path in paths(program.body):
        if not isinstance(block, Block):
            continue
        around = [loop for loop in path if isinstance(loop, For)]
        loop = _loop_along(dimension, block, around)
        name = block.target.buffer
        if loop is None or dimension.axes_of(name) or is_private(program, name, loop.id):
            continue
        axis = next((axis.name for axis in block.axes if axis.value == Var(loop.var)), None)
        others = [other for other in find(program.body, Block) if other is not block]
        is_own_output = name not in touched([reads(block), *others])
        is_reduced = block.reducer and (not block.over or loop.var in reduction_vars(block, path))
        if axis is None or not is_reduced or not is_own_output or program.is_temporary(name):
            raise ProgramError(
                f"block {block.name} gathers values from all shards in {name},"
                " so that must be an output of it alone"
            )
        found[block.name] = axis
    return found


def _loop_along(dimension: Dimension, block: Block, around: list[For]) -> For | None:
    """The loop around a block that runs along the dimension.

    Its variable must be the block's only index into the dimension, and have no other use.
    """
    along = [loop for loop in around if loop.id in dimension.loops]
    positions = [Var(loop.var) for loop in along]
    parts = *substitute((block.target, block.value, *block.when), block.bindings), *block.where
    bounds = [(loop.start, loop.stop) for loop in around]
    for load in find((parts, bounds), Load):
        if any(load.indices[axis] not in positions for axis in dimension.axes_of(load.buffer)):
            raise ProgramError(f"block {block.name} uses {load}, which may lie in another shard")
    if len(along) > 1 or _variables_as_values(parts) & {loop.var for loop in along}:
        raise ProgramError(
            f"block {block.name} runs along the dimension twice,"
            " or uses a position in it as a number"
        )
    return along[0] if along else None
