"""The steps that fuse attention into tiles, on any target. docs/attention.md describes them."""

import math
from functools import partial
from typing import NamedTuple

from tir.analysis.contraction import contraction_of
from tir.analysis.definitions import definition, downstream, opened, upstream
from tir.errors import ScheduleError
from tir.ir.expr import Load, Var, all_of
from tir.ir.stmt import Block
from tir.ir.traversal import find, variables
from tir.ir.tree import block_named, places, reads, touched, written
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.attention_search import Attention
from tir.schedule.rules.steps import (
    blocks_in,
    isolate,
    likely,
    likely_extent,
    loops_by_axis,
    succeeds,
    untouched_nests,
)
from tir.schedule.schedule import Schedule


class Axes(NamedTuple):
    """The names of one block's axes, by the parts that they play."""

    batch: list[str]
    query: str | None
    key: str
    own: list[str]  # a head's dimensions


class Chain:
    """The blocks of one attention, each in a nest of its own.

    `axes` has those of its reductions.
    """

    def __init__(self, sch: Schedule, found: Attention) -> None:
        self.sch, self.scores, self.output, self.normalisers = (
            sch,
            found.scores,
            found.output,
            list(found.normalisers),
        )
        if not self.normalisers:
            raise ScheduleError("no reduction normalises the scores")
        self.normalisers.sort(
            key=lambda name: block_named(sch.program, name).reducer not in ("max", "min")
        )
        self.leader = self.normalisers[0]
        names = [self.scores, *self.normalisers, self.output]
        if not set(names) <= set(blocks_in(untouched_nests(sch))):
            raise ScheduleError("its loops have been scheduled before")
        for name in names:
            if (
                not len(loops_by_axis(sch, name))
                == len(sch.get(name).axes)
                == len(sch.get_loops(name))
            ):
                raise ScheduleError(f"the axes of block {name} are not plain loops")
        scores = sch.get(self.scores)
        for name in sorted(
            self._weights() & upstream(sch.program, touched(reads(sch.get(self.output))))
        ):
            if not sch.program.is_temporary(name):
                raise ScheduleError(f"{name} is an output, so it must be stored whole")
        along = {name: self._along(name, self.scores) for name in names[1:]}
        keys = {
            axis
            for name, own in along.items()
            for axis in own
            if (own[axis],) == sch.get(name).over
        }
        if len(keys) != 1 or any(
            (own[min(keys)],) != sch.get(name).over for name, own in along.items()
        ):
            raise ScheduleError(
                f"blocks {', '.join(names[1:])} do not all reduce along one axis of the scores"
            )
        (key,), roles, loops = keys, contraction_of(scores), loops_by_axis(sch, self.scores)
        assert roles is not None
        roles = roles.mirrored() if key in roles.left else roles
        query = max(roles.left, key=lambda axis: likely_extent(sch, loops[axis]), default=None)
        self.axes = {}
        for name, own in {
            self.scores: {axis: axis for axis in variables(scores.target)},
            **along,
        }.items():
            batch = [
                own[axis] for axis in scores.bindings if axis in own and axis not in (query, key)
            ]
            rest = [axis for axis in sch.get(name).bindings if axis not in own.values()]
            self.axes[name] = Axes(batch, query and own[query], own[key], rest)
        self.products = [self.scores]  # the scores may add several
        for name in blocks_in(untouched_nests(sch)):
            if name not in self.axes and sch.get(name).over and contraction_of(sch.get(name)):
                with sch.attempt():
                    self._add_product(name)
        self.pairs = self.extent(self.scores, query) * self.extent(self.scores, key)
        operands = (
            load
            for load in reads(sch.get(self.output))
            if variables(load) & set(self.axes[self.output].own)
        )
        self.values = [load.buffer for load in operands if load.buffer not in self._weights()]
        for name in [
            name
            for name in blocks_in(untouched_nests(sch))
            if sch.get(name).target.buffer in self._weights()
        ]:
            isolate(sch, name)
            if name == self.output:
                break

    def _add_product(self, name: str) -> None:
        theirs, axes = (
            {mine: own for own, mine in self._along(self.leader, name).items()},
            self.axes[self.leader],
        )
        if theirs.keys() >= {axes.query, axes.key} and len(loops_by_axis(self.sch, name)) == len(
            self.sch.get(name).axes
        ):
            isolate(self.sch, name)
            self.axes[name] = Axes(
                [], theirs[axes.query or ""], theirs[axes.key], list(self.sch.get(name).over)
            )
            self.products.append(name)

    def _weights(self) -> set[str]:
        return downstream(self.sch.program, {self.sch.get(self.scores).target.buffer})

    def _along(self, name: str, product: str) -> dict[str, str]:
        """For each axis of the scores, that of a later block."""
        block, scores = self.sch.get(name), self.sch.get(product).target
        found = {
            load
            for load in find(opened(self.sch.program, all_of(block.when) * block.value), Load)
            if load.buffer == scores.buffer
        }
        pairs = [
            pair
            for load in found
            for pair in zip(scores.indices, load.indices, strict=True)
            if variables(pair)
        ]
        if len(found) != 1 or not all(isinstance(index, Var) for pair in pairs for index in pair):
            raise ScheduleError(f"a term of block {name} is not a function of just one score")
        return {str(theirs): str(mine) for theirs, mine in pairs}

    def extent(self, block: str, axis: str | None) -> int:
        return likely_extent(self.sch, loops_by_axis(self.sch, block)[axis]) if axis else 1

    def pad(self, queries: int, keys: int = 1, depth: int = 1) -> None:
        """Rounds the queries, the keys and the last of a head's dimensions up.

        Padded scores are -inf.
        """
        for name, axes in self.axes.items():
            factors = {axes.query: queries, axes.key: keys} | dict.fromkeys(axes.own[-1:], depth)
            self.sch.pad_einsum(
                name, [factors.get(axis, 1) for axis in self.sch.get(name).bindings]
            )

    def tiled(self, queries: int, keys: int) -> tuple[list[LoopHandle], ...]:
        """Cuts the first normaliser's loops.

        Gives those over the batch, over the tiles, and inside one.
        """
        sch, axes, loops = self.sch, self.axes[self.leader], loops_by_axis(self.sch, self.leader)
        rows = loops[axes.query] if axes.query else sch.add_unit_loop(loops[axes.key])
        (io, ii), (ko, ki) = (
            sch.split(rows, [None, queries]),
            sch.split(loops[axes.key], [None, keys]),
        )
        batch = [loops[axis] for axis in (*axes.batch, *axes.own)]
        sch.reorder(*batch, io, ko, ii, ki)
        return batch, [io, ko], [ii, ki]

    def fuse(self, keys: LoopHandle, **options: bool) -> str:
        """Brings the other reductions into the loop over the tiles of keys.

        Gives the block that the leader reads.
        """
        sch = self.sch
        for name in (*self.normalisers[1:], self.output):
            sch.fuse_reductions(name, keys, **options)
        producers = [
            one.name
            for one in sch.get_producers(self.leader)
            if sch.get(one).target.buffer in self._weights()
        ]
        masked = next((name for name in producers if name not in self.products), self.scores)
        while large := self._large_inputs([masked, *blocks_in(sch.get(keys))]):
            sch.compute_inline(large[0])
        for name in (*self.products, masked):
            if others := [
                one.name
                for one in sch.get_consumers(name)
                if one.name not in (masked, *blocks_in(sch.get(keys)))
            ]:
                raise ScheduleError(
                    f"block {others[0]} needs the whole of {sch.get(name).target.buffer}"
                )
        return masked

    def _large_inputs(self, names: list[str]) -> list[str]:
        """The other elementwise blocks that store as many values as there are scores, for these
        blocks to read.
        """
        program, wanted = (
            self.sch.program,
            touched([self.sch.get(name) for name in names if name not in self.products]),
        )
        wanted -= (
            downstream(program, set(self.values)) - self._weights()
        )  # the keys may be the values
        return [
            block.name
            for block in find(program.body, Block)
            if block.target.buffer in wanted
            and block.name not in names
            and definition(program, block.target) is not None
            if math.prod(map(likely, program.buffers[block.target.buffer].shape)) >= self.pairs
        ]

    def finish(self, queries: LoopHandle) -> list[str]:
        """Moves the elementwise blocks that follow into each tile of queries, and gives those that
        are left of them.
        """
        sch, results = self.sch, written(self.sch.get(queries))
        following: list[str] = []

        def runs(name: str) -> int:
            return likely_extent(sch, *sch.get_loops(name))

        for block in find(sch.program.body[places(sch.program, queries.id)[0] + 1 :], Block):
            if not block.reducer and touched(reads(block)) & results:
                results, following = results | {block.target.buffer}, [*following, block.name]
        for name in reversed(following[:]):
            consumers = [sch.get(one) for one in sch.get_consumers(name)]
            if (
                len(consumers) == 1
                and consumers[0].name in following
                and runs(consumers[0].name) <= runs(name)
            ):
                if succeeds(sch, partial(sch.compute_inline, name)):
                    following.remove(name)

        def move(name: str) -> None:
            isolate(sch, name)
            sch.reverse_compute_at(name, queries, preserve_unit_loops=True)

        moved = []
        for name in following:
            if succeeds(sch, partial(move, name)):
                moved.append(name)
            elif all(
                one.name in following for one in sch.get_consumers(name)
            ):  # with no keys, a divisor waits for no tile
                succeeds(sch, partial(sch.compute_inline, name))
        return moved
