"""The steps that fuse attention into tiles, on any target. docs/attention.md describes them."""

import math
from typing import NamedTuple

from tir.analysis.contraction import contraction_of
from tir.analysis.definitions import definition, downstream, opened, upstream
from tir.errors import ScheduleError
from tir.ir.expr import Load, Var, all_of
from tir.ir.stmt import Block
from tir.ir.traversal import find, variables
from tir.ir.tree import holding, places, reads, touched, written
from tir.schedule.estimates import likely
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.attention_search import AttentionBlocks
from tir.schedule.rules.nests import (
    blocks_in,
    is_unscheduled,
    isolate,
    likely_extent,
    loops_by_axis,
    require_plain_loops,
)
from tir.schedule.schedule import Schedule


class Axes(NamedTuple):
    """The names of one block's axes, by the parts that they play."""

    batch: list[str]
    query: str | None  # a single query may have no axis
    key: str
    head: list[str]  # a head's dimensions


class Tiling(NamedTuple):
    """The loops of the leader, outermost first."""

    batch: list[LoopHandle]
    query_tiles: LoopHandle
    key_tiles: LoopHandle
    queries: LoopHandle  # in one tile
    keys: LoopHandle


class Chain:
    """The blocks of one attention, each in a nest of its own."""

    scores: str  # the first product
    products: list[str]  # that one, and any others that are added to it
    normalisers: list[str]  # the reductions along the keys, a maximum first
    leader: str  # the first of those; all the other blocks move into its loops
    output: str  # the second product
    axes: dict[str, Axes]  # of each of these blocks
    values: list[str]  # the buffers that the output multiplies the weights by
    query_count: int
    key_count: int

    def __init__(self, sch: Schedule, blocks: AttentionBlocks) -> None:
        scores, *normalisers, output = blocks
        if not normalisers:
            raise ScheduleError("no reduction normalises the scores")
        normalisers.sort(key=lambda block: block.reducer not in ("max", "min"))
        self.sch, self.scores, self.output = sch, scores.name, output.name
        self.normalisers = blocks_in(normalisers)
        self.leader = self.normalisers[0]

        names = [self.scores, *self.normalisers, self.output]
        if not all(is_unscheduled(sch, name) for name in names):
            raise ScheduleError("its loops have been scheduled before")
        for name in names:
            require_plain_loops(sch, name)
        weights = self._weights()
        for buffer in sorted(weights & upstream(sch.program, touched(reads(sch.get(self.output))))):
            if not sch.program.is_temporary(buffer):
                raise ScheduleError(f"{buffer} is an output, so it must be stored whole")

        self.axes = self._axes_by_block()
        self.products = [self.scores]
        for name in self._other_products():
            with sch.attempt("another product"):
                self._add_product(name)
        self.query_count = self.extent(self.leader, self.axes[self.leader].query)
        self.key_count = self.extent(self.leader, self.axes[self.leader].key)
        head = set(self.axes[self.output].head)
        operands = [load for load in reads(sch.get(self.output)) if variables(load) & head]
        self.values = [load.buffer for load in operands if load.buffer not in weights]

        for name in self._unscheduled_writers(weights):
            isolate(sch, name)
            if name == self.output:
                break

    def _weights(self) -> set[str]:
        """The buffer of the scores, and all that are computed from it."""
        return downstream(self.sch.program, {self.sch.get(self.scores).target.buffer})

    def _unscheduled_writers(self, buffers: set[str]) -> list[str]:
        users = find(holding(self.sch.program, *buffers), Block)
        writers = [block.name for block in users if block.target.buffer in buffers]
        return [name for name in writers if is_unscheduled(self.sch, name)]

    def _axes_by_block(self) -> dict[str, Axes]:
        sch, scores = self.sch, self.sch.get(self.scores)
        reductions = [*self.normalisers, self.output]
        renamings = {name: self._renaming(name, self.scores) for name in reductions}
        key = self._key_axis(renamings)
        roles = contraction_of(scores)
        assert roles is not None
        free_axes = roles.right if key in roles.left else roles.left
        query = max(free_axes, key=lambda axis: self.extent(self.scores, axis), default=None)
        batch = [axis for axis in scores.bindings if axis not in (query, key)]

        unchanged = {axis: axis for axis in variables(scores.target)}
        return {
            name: Axes(
                batch=[renaming[axis] for axis in batch if axis in renaming],
                query=query and renaming[query],
                key=renaming[key],
                head=[axis for axis in sch.get(name).bindings if axis not in renaming.values()],
            )
            for name, renaming in {self.scores: unchanged, **renamings}.items()
        }

    def _key_axis(self, renamings: dict[str, dict[str, str]]) -> str:
        """The axis of the scores that each of these blocks reduces along, and along no other."""
        reduced = [
            {axis for axis, own in renaming.items() if (own,) == self.sch.get(name).over}
            for name, renaming in renamings.items()
        ]
        if len(reduced[0]) != 1 or any(axes != reduced[0] for axes in reduced):
            raise ScheduleError(
                f"blocks {', '.join(renamings)} do not all reduce along one axis of the scores"
            )
        return reduced[0].pop()

    def _term_loads(self, name: str) -> set[Load]:
        """What a reduction's term reads, seen through the elementwise temporaries."""
        block = self.sch.get(name)
        return set(find(opened(self.sch.program, all_of(block.when) * block.value), Load))

    def _renaming(self, name: str, product: str) -> dict[str, str]:
        """For each axis of a product's result, the axis of a later block that runs along it."""
        result = self.sch.get(product).target
        loads = [load for load in self._term_loads(name) if load.buffer == result.buffer]
        pairs = [
            pair
            for load in loads
            for pair in zip(result.indices, load.indices, strict=True)
            if variables(pair)
        ]
        if len(loads) != 1 or not all(isinstance(index, Var) for pair in pairs for index in pair):
            raise ScheduleError(f"a term of block {name} is not a function of just one score")
        return {str(of_product): str(of_block) for of_product, of_block in pairs}

    def _other_products(self) -> list[str]:
        """The contractions that the leader's term reads besides the scores."""
        names = self._unscheduled_writers(touched(list(self._term_loads(self.leader))))
        blocks = [self.sch.get(name) for name in names if name not in self.axes]
        return [block.name for block in blocks if block.over and contraction_of(block)]

    def _add_product(self, name: str) -> None:
        """Takes a product into the chain if it has a value for each query and key."""
        sch, leader = self.sch, self.axes[self.leader]
        own = {of_leader: axis for axis, of_leader in self._renaming(self.leader, name).items()}
        has_plain_axes = len(loops_by_axis(sch, name)) == len(sch.get(name).axes)
        if leader.query in own and leader.key in own and has_plain_axes:
            isolate(sch, name)
            self.axes[name] = Axes([], own[leader.query], own[leader.key], list(sch.get(name).over))
            self.products.append(name)

    def extent(self, block: str, axis: str | None) -> int:
        return likely_extent(self.sch, loops_by_axis(self.sch, block)[axis]) if axis else 1

    def pad(self, queries: int, keys: int = 1, depth: int = 1) -> None:
        """Rounds the queries, the keys and the last of a head's dimensions up.

        Padded scores are -inf.
        """
        for name, axes in self.axes.items():
            multiples = {axes.query: queries, axes.key: keys}
            if axes.head:
                multiples[axes.head[-1]] = depth
            factors = [multiples.get(axis, 1) for axis in self.sch.get(name).bindings]
            self.sch.pad_einsum(name, factors)

    def tile(self, queries: int, keys: int) -> Tiling:
        """Cuts the leader's loops into tiles of so many queries and keys."""
        sch, axes = self.sch, self.axes[self.leader]
        loops = loops_by_axis(sch, self.leader)
        rows = loops[axes.query] if axes.query else sch.add_unit_loop(loops[axes.key])
        io, ii = sch.split(rows, [None, queries])
        ko, ki = sch.split(loops[axes.key], [None, keys])
        batch = [loops[axis] for axis in (*axes.batch, *axes.head)]
        sch.reorder(*batch, io, ko, ii, ki)
        return Tiling(batch, io, ko, ii, ki)

    def fuse(self, key_tiles: LoopHandle, **options: bool) -> list[str]:
        """Brings the other reductions into the loop over the tiles of keys.

        Gives the blocks that make the scores, which are still outside: first the one that the
        leader reads, such as a mask, and then the products.
        """
        sch = self.sch
        for name in (*self.normalisers[1:], self.output):
            sch.fuse_reductions(name, key_tiles, **options)
        weights = self._weights()
        producers = [sch.get(producer) for producer in sch.get_producers(self.leader)]
        sources = [block.name for block in producers if block.target.buffer in weights]
        masked = next((name for name in sources if name not in self.products), self.scores)
        while large := self._large_inputs([masked, *blocks_in(sch.get(key_tiles))]):
            sch.compute_inline(large[0])

        inside = {masked, *blocks_in(sch.get(key_tiles))}
        for name in (*self.products, masked):
            for consumer in sch.get_consumers(name):
                if consumer.name not in inside:
                    buffer = sch.get(name).target.buffer
                    raise ScheduleError(f"block {consumer.name} needs the whole of {buffer}")
        return list(dict.fromkeys((masked, *self.products)))

    def _large_inputs(self, names: list[str]) -> list[str]:
        """The elementwise blocks that store a value for each score, which these blocks read."""
        program = self.sch.program
        inputs = touched([self.sch.get(name) for name in names if name not in self.products])
        # The values stay where they are. The scores come from them too if the keys are the values.
        inputs -= downstream(program, set(self.values)) - self._weights()

        def is_large(block: Block) -> bool:
            shape = program.buffers[block.target.buffer].shape
            return math.prod(map(likely, shape)) >= self.query_count * self.key_count

        return [
            block.name
            for block in find(holding(program, *inputs), Block)
            if block.target.buffer in inputs and block.name not in names
            if is_large(block) and definition(program, block.target) is not None
        ]

    def finish(self, query_tiles: LoopHandle) -> list[str]:
        """Moves the elementwise blocks that follow into each tile of queries, and gives them."""
        sch = self.sch
        following = _inline_chains(sch, _elementwise_after(sch, query_tiles))
        moved = []
        for name in following:
            with sch.attempt("epilogue") as moving:
                isolate(sch, name)
                sch.reverse_compute_at(name, query_tiles, preserve_unit_loops=True)
            if moving.refusal is None:
                moved.append(name)
            elif all(consumer.name in following for consumer in sch.get_consumers(name)):
                # If there may be no keys, a divisor does not depend on any tile, and cannot move.
                with sch.attempt("inlined epilogue"):
                    sch.compute_inline(name)
        return moved


def _elementwise_after(sch: Schedule, loop: LoopHandle) -> list[str]:
    """The later blocks that depend on a loop's results with no reduction in between."""
    results = written(sch.get(loop))
    later_nests = sch.program.body[places(sch.program, loop.id)[0] + 1 :]
    found = []
    for block in find(later_nests, Block):
        if not block.reducer and touched(reads(block)) & results:
            results.add(block.target.buffer)
            found.append(block.name)
    return found


def _inline_chains(sch: Schedule, names: list[str]) -> list[str]:
    """Inlines each of these blocks that only another of them reads, and gives the rest."""

    def runs(name: str) -> int:
        return likely_extent(sch, *sch.get_loops(name))

    left = list(names)
    for name in reversed(names):
        consumers = [consumer.name for consumer in sch.get_consumers(name)]
        if len(consumers) == 1 and consumers[0] in left and runs(consumers[0]) <= runs(name):
            with sch.attempt("inlined epilogue"):
                sch.compute_inline(name)
                left.remove(name)
    return left
