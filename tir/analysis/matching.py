"""Whether a loop nest computes what an intrinsic does."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tir.analysis.facts import Facts
from tir.analysis.order import race
from tir.errors import ProgramError
from tir.ir.arith import in_range, is_affine, simplify
from tir.ir.dtypes import index as index_type
from tir.ir.expr import Expr, Load, Op, Var, all_of, const, dtype_of, negate, op
from tir.ir.inits import init_of
from tir.ir.program import Program
from tir.ir.rounding import unrounded
from tir.ir.stmt import Block, Body, For
from tir.ir.traversal import find, variables
from tir.ir.tree import Path, bound_by, paths, substitute, touched
from tir.targets.intrinsic import Intrinsic
from tir.targets.registry import intrinsic_named

COMMUTATIVE = ("+", "*", "&", "|", "^", "==", "!=")
# Accesses and loop variables of the intrinsic, each with what the block has in its place.
Pairs: TypeAlias = list[tuple[Expr, Expr]]


@dataclass(frozen=True)
class Match:
    """A nest in an intrinsic's terms. Its loops are the variables `<name> (tile)`, from 0."""

    intrinsic: Intrinsic
    block: Block
    tile: dict[str, int]  # each variable, and its extent
    operands: dict[str, Load]  # by the intrinsic's names for them, the target first
    guards: tuple[Expr, ...]  # each holds for the whole tile or for none of it


def tile_var(name: str) -> str:
    return f"{name} (tile)"


def matches(program: Program, among: Body | None = None) -> dict[int, Match]:
    """The match of each tensorized loop, by its id. A ProgramError says where a nest differs."""
    return {
        loop.id: _match(program, loop, path)
        for loop, path in paths(program.body if among is None else among)
        if isinstance(loop, For) and loop.intrinsic
    }


def _match(program: Program, loop: For, around: Path) -> Match:
    intrinsic = intrinsic_named(loop.intrinsic or "")
    try:
        return _matched(program, loop, around, intrinsic)
    except ProgramError as error:
        raise ProgramError(
            f"loop {loop.var} does not compute {intrinsic.name}: {error}.\n\nThe intrinsic"
            f" is:\n{intrinsic.program}"
        ) from None


def _matched(program: Program, top: For, around: Path, intrinsic: Intrinsic) -> Match:
    block, *others = find(top, Block)
    if others:
        raise ProgramError(f"it holds both block {block.name} and block {others[0].name}")
    loops = _box(top)
    _require_same_kind(block, intrinsic.block, around, loops)
    facts = Facts.of(program, (*around, *loops))
    unclipped: list[Expr] = []
    if intrinsic.operand(intrinsic.block.target.buffer).clipped:
        indices = substitute(block.target.indices, block.bindings)
        shape = program.buffers[block.target.buffer].shape
        unclipped = [op("<", index, extent) for index, extent in zip(indices, shape, strict=True)]
    guards = _tile_guards(block, loops, facts, unclipped)
    for loop in loops:
        if fault := race(program, loop, updates_commute=True):
            raise ProgramError(f"its iterations depend on each other: {fault.rstrip('.')}")

    described_loops = find(intrinsic.program.body, For)
    extents = {loop.var: int(loop.stop) for loop in described_loops if loop.stop != 1}
    own_extents = [int(loop.extent) for loop in loops if loop.extent != 1]
    if sorted(own_extents) != sorted(extents.values()):
        raise ProgramError(f"its extents are {own_extents}, not {list(extents.values())}")

    described = intrinsic.block
    described_axes = {
        axis: var if str(var) in extents else 0 for axis, var in described.bindings.items()
    }
    wanted_target, wanted_value = substitute((described.target, described.value), described_axes)
    target, value = substitute((block.target, block.value), block.bindings)
    unifier = _Unifier(intrinsic, program, facts.given(guards))
    fault = f"its term is `{block.value}`, not `{described.value}`"
    for pairs in unifier.ways(unrounded(wanted_value), unrounded(value)):
        for in_tile in _tile_substitutions(loops, extents):
            try:
                operands = _operands([(wanted_target, target), *pairs], in_tile)
            except ProgramError as difference:
                fault = str(difference)
            else:
                tile = {tile_var(var): extent for var, extent in extents.items()}
                return Match(intrinsic, block, tile, operands, guards)
    raise ProgramError(fault)


def _box(top: For) -> tuple[For, ...]:
    """The loops from `top` to its block, which must be serial and have constant extents."""
    path = next(path for stmt, path in paths((top,)) if isinstance(stmt, Block))
    loops = []
    for loop in path:
        if not isinstance(loop, For) or not _is_side_of_box(loop, path):
            raise ProgramError("the extents of its loops are not all constant")
        if loop.kind != "serial":
            raise ProgramError(f"loop {loop.var} is {loop.kind}")
        if loop is not top and loop.intrinsic:
            raise ProgramError(f"loop {loop.var} is tensorized")
        loops.append(loop)
    return tuple(loops)


def _is_side_of_box(loop: For, nest: Path) -> bool:
    """Whether a loop has a constant extent, and starts at one place all through its nest."""
    return isinstance(loop.extent, int) and not variables(loop.start) & set(bound_by(nest))


def _require_same_kind(block: Block, described: Block, around: Path, loops: Path) -> None:
    """The block must store or reduce as the description does, wherever its loops say."""
    if block.reducer != described.reducer or block.target.dtype is not described.target.dtype:
        raise ProgramError(
            f"block {block.name} {_verb(block)}, and the intrinsic {_verb(described)}"
        )
    if described.over:
        holds_init = block.over and init_of(block, (*around, *loops))[0] >= len(around)
        if not holds_init:
            raise ProgramError(
                "the intrinsic is a whole reduction, and this nest holds just a part of one"
            )
    indexing_buffers = touched([load.indices for load in find(block, Load)])
    if block.when or not all(map(is_affine, block.where)) or indexing_buffers:
        raise ProgramError(
            f"block {block.name} has a guard on its terms, or a guard or an index that depends on"
            " data"
        )


def _verb(block: Block) -> str:
    if block.reducer:
        return f"takes a {block.reducer} in {block.target.dtype}"
    return f"stores {block.target.dtype}"


def _tile_guards(
    block: Block, loops: Sequence[For], facts: Facts, unclipped: Sequence[Expr]
) -> tuple[Expr, ...]:
    """A block's guards at the tile's first element, which must decide for all its elements.

    `unclipped` are the tests that the instruction itself makes of each element.
    """
    starts = {loop.var: loop.start for loop in loops}
    guards = simplify(substitute(block.where, starts))
    for premise, conclusion in (((*guards, *unclipped), block.where), (block.where, guards)):
        if not facts.given(premise).proves(all_of(conclusion)):
            raise ProgramError(
                f"the guard `{all_of(block.where)}` cuts through the tile; use pad_einsum first"
            )
    return guards


def _tile_substitutions(loops: Sequence[For], extents: dict[str, int]) -> Iterator[dict[str, Expr]]:
    """The loops' variables in terms of the tile's, for each way of pairing equal extents."""
    for order in itertools.permutations(loop for loop in loops if loop.extent != 1):
        if [loop.extent for loop in order] == list(extents.values()):
            values = {loop.var: loop.start for loop in loops}
            for loop, var in zip(order, extents, strict=True):
                values[loop.var] = loop.start + Var(tile_var(var))
            yield values


def _operands(pairs: Pairs, in_tile: dict[str, Expr]) -> dict[str, Load]:
    """The block's access for each operand. Raises ProgramError unless all pairs agree."""
    accesses = [
        (wanted, own) for wanted, own in pairs if isinstance(wanted, Load) and isinstance(own, Load)
    ]
    operands: dict[str, Load] = {}
    for wanted, own in dict.fromkeys(accesses):
        tiled = simplify(substitute(own, in_tile))
        if wanted.buffer in operands or not _lies_alike(wanted, tiled):
            listed = ", ".join(str(load) for _, load in accesses)
            raise ProgramError(f"its loops index {listed}, which is another pattern")
        operands[wanted.buffer] = tiled
    for counter, index in pairs:
        if isinstance(counter, Load):
            continue
        if simplify(substitute(index, in_tile)) != _in_tile_vars(counter):
            raise ProgramError(
                f"where the intrinsic's term has `{counter}`, its own has `{index}`, which takes"
                " other values"
            )
    return operands


@dataclass(frozen=True)
class _Unifier:
    """Lines up the intrinsic's term with a block's."""

    intrinsic: Intrinsic
    program: Program
    facts: Facts

    def ways(self, wanted: Expr, own: Expr) -> Iterator[Pairs]:
        """Each way in which two expressions are the same but for their loads and loop variables."""
        match wanted, own:
            case Load(), Load() if wanted.dtype is own.dtype:
                yield [(wanted, own)]
            case Load(operand, _, dtype), Op("select", (test, Load() as load, fill)):
                has_type = load.dtype is own.dtype is dtype
                is_filled = self.intrinsic.operand(operand).zero_filled
                if is_filled and has_type and fill in (0, const(0, dtype)):
                    if self._is_bounds_test(test, load):
                        yield [(wanted, load)]
            case Var() | int(), _ if _is_loop_index(wanted, own):
                yield [(wanted, own)]
            case Op(), Op() if _is_same_operator(wanted, own):
                orders = [own.args, own.args[::-1]] if wanted.name in COMMUTATIVE else [own.args]
                for args in orders:
                    operands = zip(wanted.args, args, strict=True)
                    by_operand = [list(self.ways(*two)) for two in operands]
                    for choice in itertools.product(*by_operand):
                        yield [pair for pairs in choice for pair in pairs]
            case _ if wanted == own and not variables(own) and not touched(own):
                yield []

    def _is_bounds_test(self, test: Expr, load: Load) -> bool:
        """Whether a test holds just where a load is inside its buffer."""
        shape = self.program.buffers[load.buffer].shape
        bounds = [in_range(index, 0, n) for index, n in zip(load.indices, shape, strict=True)]
        inside = all_of(itertools.chain(*bounds))
        both, neither = op("and", test, inside), negate(op("or", test, inside))
        return is_affine(test) and self.facts.proves(op("or", both, neither))


def _is_loop_index(wanted: Expr, own: Expr) -> bool:
    """Whether both are indices, and the block's is computed from loop variables and no data."""
    are_indices = dtype_of(wanted) is dtype_of(own) is index_type
    return are_indices and bool(variables(own)) and not touched(own)


def _is_same_operator(first: Op, second: Op) -> bool:
    has_same_arity = len(first.args) == len(second.args)
    return first.name == second.name and first.dtype == second.dtype and has_same_arity


def _in_tile_vars(described: Expr) -> Expr:
    return substitute(described, {name: Var(tile_var(name)) for name in variables(described)})


def _lies_alike(wanted: Load, own: Load) -> bool:
    """Whether an access is the intrinsic's, moved to some origin.

    Its buffer may have more dimensions, along which the tile does not extend.
    """
    first_element = {name: 0 for name in variables(own) if name.endswith(tile_var(""))}
    origin = substitute(own.indices, first_element)
    offsets = [simplify(index - start) for index, start in zip(own.indices, origin, strict=True)]
    wanted_offsets = [simplify(_in_tile_vars(index)) for index in wanted.indices]
    return [one for one in offsets if one != 0] == [one for one in wanted_offsets if one != 0]
