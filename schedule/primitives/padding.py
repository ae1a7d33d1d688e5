"""Primitives that pad one block, and that take the border out of a block that pads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tir.analysis.bounds import unproved_accesses
from tir.analysis.facts import Facts
from tir.analysis.origins import Origin
from tir.analysis.padding import Growth, choose_fills
from tir.analysis.sites import element_values, element_vars, site_of
from tir.errors import ScheduleError
from tir.ir.arith import ceil_div, is_affine, simplify
from tir.ir.expr import Expr, Load, Op, Var, all_of, cast, const, is_const, negate, op, select
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block, Body, For
from tir.ir.traversal import rewrite, variables
from tir.ir.tree import (
    Path,
    all_names,
    axis_loops,
    block_named,
    claim,
    fresh,
    hull,
    path_to,
    reads,
    substitute,
    swap,
)
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.counts import factor_list
from tir.schedule.primitives.nests import clamped, extreme_of, hoisted, isolated, require_around
from tir.schedule.primitives.reductions import with_masked_term
from tir.schedule.primitives.stages import (
    FreshStart,
    Indices,
    PadStages,
    Staging,
    fresh_start,
    redirected,
)
from tir.schedule.proposals import Copied, Reordered
from tir.text.draft import of_sizes

Span: TypeAlias = list[tuple[Expr, Expr]]  # the least and the greatest of each index of an access


@primitive(Reordered, Copied)
def pad_einsum(
    program: Program, block: Block, factors: Sequence[int]
) -> Proposing[PadStages[Block]]:
    """Rounds each extent of a block up to a multiple of its factor, and returns the copies.

    There is one factor for each axis, in the order of the original loops. An axis that grows must
    still be one loop. A buffer that the extra iterations would overrun gets a copy, `<buffer>_pad`,
    with a block of that name; an output is cropped back. The fills are chosen so that every extra
    term is the reducer's identity for all data, inf and NaN included. Where no fills do that, the
    term is replaced by the identity on the padded range.

        S[()] = tir.sum(A[k] for k in range(7))
            =>  for k in range(8): A_pad[k] = A[k] if k < 7 else 0
                S[()] = tir.sum(A_pad[k] for k in range(8))
    """
    stops = _new_stops(program, block, factors)
    if not stops:
        return PadStages([], None)
    outermost = next(loop for loop in path_to(program, block) if loop.id in stops)
    program = yield Reordered(isolated(program, block, outermost))

    padding = _Padding(program, block_named(program, block.name), stops)
    program = yield padding.proposal()
    copies_in = [block_named(program, name) for name in padding.copies_in]
    copy_out = block_named(program, padding.copy_out) if padding.copy_out else None
    return PadStages(copies_in, copy_out)


def _new_stops(program: Program, block: Block, factors: Sequence[int]) -> dict[int, Expr]:
    """By id, where each loop that grows is to stop."""
    factors = factor_list(factors, inferred=False)
    if len(factors) != len(block.axes):
        raise ScheduleError(
            f"block {block.name} takes a factor for each of its axes ({', '.join(block.bindings)}),"
            f" not {len(factors)} factors"
        )
    path = path_to(program, block)
    loops = axis_loops(block, path)
    stops = {}
    for axis, factor in zip(block.axes, factors, strict=True):
        if factor == 1:
            continue
        loop = loops.get(axis.name)
        if loop is None or sum(loop.var in variables(other) for other in block.axes) > 1:
            raise ScheduleError(
                f"axis {axis.name} is no longer one loop, but `{axis.value}`; pad before splitting,"
                " fusing or moving the block"
            )
        is_exact = site_of(program, block.name).model.exact
        if not is_exact or not of_sizes(loop.extent, *variables(loop.extent)):
            raise ScheduleError(
                f"the loops of block {block.name} depend on data or are not affine, so a padded"
                " buffer would have no shape"
            )
        if not Facts.of(program, path).proves(op("==", loop.extent % factor, 0)):
            stops[loop.id] = simplify(loop.start + ceil_div(loop.extent, factor) * factor)
    return stops


@dataclass(frozen=True)
class _PaddedCopy:
    """A copy of a buffer with room for the extra iterations."""

    original: Buffer
    buffer: Buffer
    shifts: Indices  # added to the original's indices, so that none is negative

    def at(self, indices: Indices) -> Load:
        """The element that holds the original's at these indices."""
        pairs = zip(indices, self.shifts, strict=True)
        shifted = [index if shift == 0 else simplify(index + shift) for index, shift in pairs]
        return self.buffer[tuple(shifted)]

    def meaning(self) -> Load:
        """What the element at `element_vars` stands for."""
        pairs = zip(element_vars(len(self.shifts)), self.shifts, strict=True)
        return self.original[tuple(simplify(Var(name) - shift) for name, shift in pairs)]


class _Padding:
    """Grows the loops of a block that is alone in them, and makes the copies around it."""

    def __init__(self, program: Program, block: Block, stops: Mapping[int, Expr]) -> None:
        self.program, self.block, self.stops = program, block, stops
        self.result = block.target.buffer
        path = path_to(program, block)
        self.grown = [loop for loop in path if isinstance(loop, For) and loop.id in stops]
        padded = swap(program, path[0], self._with_new_stops(path[:1]))

        accesses = (*reads(block), block.target)
        padded_path = path_to(padded, block)
        unproved = unproved_accesses(program, block.name)[block.name]
        self.spans = {}
        for load in accesses:
            span = _span(load, block, padded_path)
            if span is not None and load not in unproved:
                self.spans[load] = span
        # A buffer with an access that cannot be bounded gets no copy, and the extra iterations
        # skip it instead. That goes for all its accesses, or a store and a load of one element
        # could go to different buffers.
        self.skipped = {load.buffer for load in accesses if load not in self.spans}
        tracked = {load for load in accesses if load.buffer not in self.skipped}

        growth = Growth(program, padded, block.name, [], tracked)
        self.copied = list(filter(growth.grows, dict.fromkeys(load.buffer for load in accesses)))
        stores, limit = self.result in self.copied, path.index(self.grown[0])
        self.staging = Staging(program, block, self.copied, stores, own=False, limit=limit)
        self.growth = replace(growth, outer=self.staging.outer)

        # The names of the new blocks, once `proposal` has made them.
        self.copies_in: list[str] = []
        self.copy_out: str | None = None

    def proposal(self) -> Copied:
        real_tests = self._real_tests()
        self._require_safe_init(list(real_tests))
        start = FreshStart(self.block, None, needs_old_values=False)
        if self.result in self.copied:
            start = fresh_start(self.program, self.block, self.staging.depth)
        block, fills = self._neutralized(start.block, real_tests)

        copies = {}
        for name in self.copied:
            copy = copies[name] = self._new_copy(self.program.buffers[name])
            if name != self.result:
                self._copy_in(copy.buffer.name, copy, fills)
            elif start.needs_old_values:
                self._copy_in(claim(f"{copy.buffer.name}_in", self.staging.taken), copy, fills)
        target = block.target
        if self.result in copies:
            self._copy_out(copies[self.result], start.reducer)
            target = copies[self.result].at(target.indices)

        def reroute(load: Load) -> Expr | None:
            if load.buffer in self.skipped:
                return select(all_of(real_tests.values()), load, const(0, load.dtype))
            return copies[load.buffer].at(load.indices) if load.buffer in copies else None

        program = self.staging.finish(redirected(block, reroute, target), self._with_new_stops)
        return Copied(program, {copy.buffer.name: copy.meaning() for copy in copies.values()})

    def _with_new_stops(self, body: Body) -> Body:
        def rule(loop: For) -> For | None:
            return replace(loop, stop=self.stops[loop.id]) if loop.id in self.stops else None

        return rewrite(body, rule, For)

    def _real_tests(self) -> dict[Expr, Expr]:
        """For each loop that grew, the test that an iteration is real.

        It maps that test in the loops' variables to the same in the block's axes.
        """
        axes = self.block.axes
        axis_of = {axis.value.name: Var(axis.name) for axis in axes if isinstance(axis.value, Var)}
        tests = [op("<", Var(loop.var), loop.stop) for loop in self.grown]
        if variables(tests) - set(axis_of):
            raise ScheduleError(
                f"an extent of block {self.block.name} varies with a loop that is not one of its"
                " axes; pad it before moving it"
            )
        return {test: substitute(test, axis_of) for test in tests}

    def _require_safe_init(self, real_tests: Sequence[Expr]) -> None:
        """No guard on the term holds back an init, so its extra runs must miss real elements."""
        block = self.block
        if not block.over:
            return
        reducing = variables([block.bindings[axis] for axis in block.over])
        extra_rows = [negate(test) for test in real_tests if not variables(test) & reducing]
        if self.result in self.skipped or any(map(self.growth.spoils_init, extra_rows)):
            raise ScheduleError(
                f"the extra iterations of block {block.name} would clear real elements of"
                f" {self.result}; decompose_reduction first"
            )

    def _neutralized(
        self, block: Block, real_tests: Mapping[Expr, Expr]
    ) -> tuple[Block, dict[str, Expr]]:
        """The block, changed so that no extra iteration alters a real element, and its fills."""
        if self.result in self.skipped:
            return replace(block, when=(*real_tests.values(), *block.when)), {}
        fillable = set(self.copied) - {self.result}
        # For each loop whose extra iterations write real elements, the loads that then see a fill.
        filled = {}
        for in_loops, in_axes in real_tests.items():
            loads = self.growth.filled_loads(negate(in_loops))
            if loads is not None:
                filled[in_axes] = {load for load in loads if load.buffer in fillable}
        if not block.reducer:
            return replace(block, when=(*filled, *block.when)), {}
        if not filled and block.reducer in ("max", "min"):
            # Any fill would do. A neutral one makes the extra rows look like masked ones, which
            # fuse_reductions understands.
            loads = {load for load in reads(block) if load.buffer in fillable}
            fills, _ = choose_fills(block, [loads])
            return block, fills
        fills, verdicts = choose_fills(block, list(filled.values()))
        unmet = [test for test, is_neutral in zip(filled, verdicts, strict=True) if not is_neutral]
        return with_masked_term(block, all_of(unmet)) if unmet else block, fills

    def _new_copy(self, original: Buffer) -> _PaddedCopy:
        facts = Facts.of(self.program)
        spans = [span for load, span in self.spans.items() if load.buffer == original.name]
        shifts, shape = [], []
        for axis in range(len(original.shape)):
            least = extreme_of("minimum", [span[axis][0] for span in spans])
            greatest = extreme_of("maximum", [span[axis][1] for span in spans])
            shift: Expr = 0
            if self.growth.goes_negative(original.name, axis):
                shift = facts.decide(op("maximum", -least, 0))
            shifts.append(shift)
            shape.append(clamped(facts.decide(greatest + shift + 1)))
        buffer = self.staging.buffer(f"{original.name}_pad", original, shape=tuple(shape))
        return _PaddedCopy(original, buffer, tuple(shifts))

    def _copy_in(self, name: str, copy: _PaddedCopy, fills: Mapping[str, Expr]) -> None:
        original = copy.original
        is_real = all_of(self.growth.real_tests(original.name))
        fill = fills.get(original.name, const(0, original.dtype))

        def statement(at: Indices) -> tuple[Load, Expr]:
            return copy.at(at), select(substitute(is_real, element_values(at)), original[at], fill)

        region = self.growth.elements(original.name, padded=True)
        self.staging.before += self.staging.copy(name, original, region, statement)
        self.copies_in.append(name)

    def _copy_out(self, copy: _PaddedCopy, reducer: str | None) -> None:
        original, name = copy.original, copy.buffer.name
        region = self.growth.elements(original.name, padded=False, kinds=("write", "update"))
        self.staging.after = self.staging.copy(
            name, original, region, lambda at: (original[at], copy.at(at)), reducer
        )
        self.copy_out = name


def _span(load: Load, block: Block, path: Path) -> Span | None:
    """Bounds on each index of an access over all the loops, if the sizes alone give them."""
    span = []
    for index in substitute(load.indices, block.bindings):
        least, greatest = hull(index, path, greatest=False), hull(index, path, greatest=True)
        if least is None or greatest is None:
            return None
        if not is_affine(index) or not of_sizes((least, greatest)):
            return None
        span.append((least, greatest))
    return span


@primitive(Reordered)
def decompose_padding(program: Program, block: Block, loop: For) -> Proposing[Block]:
    """Takes the constant out of a block that selects a value or a constant by its indices.

    A new block, `<block>_pad_const`, stores the constant on the border alone, in its own loops just
    before `loop`. It is returned. Refused if that changes what the block reads.

        for i in range(8):                        for i in range(8):
            B[i] = A[i] if i < 6 else 0     =>        if i >= 6: B[i] = 0
                                                  for i in range(8):
                                                      if i < 6: B[i] = A[i]
    """
    require_around(program, loop, block)
    test, value, fill = _as_padding(block)
    is_inside = simplify(substitute(test, block.bindings))
    name = fresh(f"{block.name}_pad_const", all_names(program))
    border = replace(block, name=name, value=fill, where=(*block.where, negate(is_inside)))
    interior = replace(block, value=value, where=(*block.where, is_inside))
    program = yield Reordered(swap(program, block, (border, interior)), {name: Origin(block.name)})
    program = yield Reordered(hoisted(program, name, loop.id))
    return block_named(program, name)


def _as_padding(block: Block) -> tuple[Expr, Expr, Expr]:
    """The test, the value and the fill of a block that stores `value if test else fill`."""
    match block.value:
        case Op("select", (test, then, otherwise), dtype) if is_affine(test) and not block.reducer:
            if is_const(otherwise):
                return test, cast(then, dtype), cast(otherwise, dtype)
            if is_const(then):
                return negate(test), cast(otherwise, dtype), cast(then, dtype)
    raise ScheduleError(
        f"block {block.name} does not store a value or a constant according to its indices"
    )
