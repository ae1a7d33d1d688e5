"""Whether a loop nest computes what an intrinsic does."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tir.analysis.facts import Facts
from tir.analysis.formula import in_range
from tir.analysis.order import race
from tir.errors import ProgramError
from tir.ir.arith import is_affine, simplify
from tir.ir.dtypes import index as index_type
from tir.ir.expr import Expr, Load, Op, Var, all_of, const, dtype_of, negate, op, unrounded
from tir.ir.inits import init_of
from tir.ir.program import Program
from tir.ir.stmt import Block, Body, For
from tir.ir.traversal import find, variables
from tir.ir.tree import Path, bound_by, paths, substitute, touched
from tir.targets.intrinsic import Intrinsic
from tir.targets.registry import intrinsic_named

COMMUTATIVE = ("+", "*", "&", "|", "^", "==", "!=")
Pairs = list[
    tuple[Expr, Expr]
]  # the intrinsic's access or loop variable, and what the block has in its place


@dataclass(frozen=True)
class Match:
    """The nest in the intrinsic's terms: its loops are the variables `<name> (tile)`, which start
    at 0.
    """

    intrinsic: Intrinsic
    block: Block
    tile: dict[str, int]
    operands: dict[str, Load]  # the target first
    guards: tuple[Expr, ...]


def tile_var(name: str) -> str:
    return f"{name} (tile)"


def matches(program: Program, among: Body | None = None) -> dict[int, Match]:
    """By the ids of the tensorized loops."""
    return {
        loop.id: _match(program, loop, path)
        for loop, path in paths(program.body if among is None else among)
        if isinstance(loop, For) and loop.intrinsic
    }


def _match(program: Program, loop: For, around: Path) -> Match:
    """Raises a ProgramError that says where the nest of a tensorized loop differs from its
    intrinsic.
    """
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
    loops, theirs = _box(top), intrinsic.block
    if block.reducer != theirs.reducer or block.target.dtype is not theirs.target.dtype:
        raise ProgramError(f"block {block.name} {_verb(block)}, and the intrinsic {_verb(theirs)}")
    if theirs.over and not (block.over and init_of(block, (*around, *loops))[0] >= len(around)):
        raise ProgramError(
            "the intrinsic is a whole reduction, and this nest holds just a part of one"
        )
    if (
        block.when
        or not all(map(is_affine, block.where))
        or touched([load.indices for load in find(block, Load)])
    ):
        raise ProgramError(
            f"block {block.name} has a guard on its terms, or a guard or an index that depends on"
            " data"
        )
    facts = Facts.of(program, (*around, *loops))
    starts = {loop.var: loop.start for loop in loops}
    guards = simplify(substitute(block.where, starts))
    if not facts.given(guards).proves(all_of(block.where)) or not facts.given(block.where).proves(
        all_of(guards)
    ):
        raise ProgramError(
            f"the guard `{all_of(block.where)}` cuts through the tile; use pad_einsum first"
        )
    if fault := next(
        filter(None, (race(program, loop, updates_commute=True) for loop in loops)), None
    ):
        raise ProgramError(f"its iterations depend on each other: {fault.rstrip('.')}")

    tile = {
        loop.var: int(loop.stop) for loop in find(intrinsic.program.body, For) if loop.stop != 1
    }
    own = [loop for loop in loops if loop.extent != 1]
    if sorted(int(loop.extent) for loop in own) != sorted(tile.values()):
        raise ProgramError(
            f"its extents are {[loop.extent for loop in own]}, not {list(tile.values())}"
        )
    target, value = substitute((block.target, block.value), block.bindings)
    wanted = substitute(
        (theirs.target, theirs.value),
        {axis: var if str(var) in tile else 0 for axis, var in theirs.bindings.items()},
    )
    assert isinstance(target, Load) and isinstance(wanted[0], Load)
    fault = f"its term is `{block.value}`, not `{theirs.value}`"
    for pairs in _unified(
        unrounded(wanted[1]), unrounded(value), intrinsic, program, facts.given(guards)
    ):
        accesses = [
            (one, mine)
            for one, mine in [(wanted[0], target), *pairs]
            if isinstance(one, Load) and isinstance(mine, Load)
        ]
        numbers = [(one, mine) for one, mine in pairs if not isinstance(one, Load)]
        for order in itertools.permutations(own):
            if [loop.extent for loop in order] == list(tile.values()):
                values = starts | {
                    loop.var: loop.start + Var(tile_var(var))
                    for loop, var in zip(order, tile, strict=True)
                }
                found = [
                    (one, simplify(substitute(mine, values)))
                    for one, mine in dict.fromkeys(accesses)
                ]
                operands = {one.buffer: mine for one, mine in found}
                if len(operands) < len(found) or not all(_lies_alike(*pair) for pair in found):
                    fault = (
                        f"its loops index {', '.join(str(mine) for _, mine in accesses)}, which is"
                        " another pattern"
                    )
                elif odd := [
                    (one, mine)
                    for one, mine in numbers
                    if simplify(substitute(mine, values)) != _in_tile(one)
                ]:
                    fault = (
                        "where the intrinsic's term has `{}`, its own has `{}`, which takes other"
                        " values".format(*odd[0])
                    )
                else:
                    return Match(
                        intrinsic,
                        block,
                        {tile_var(var): extent for var, extent in tile.items()},
                        operands,
                        guards,
                    )
    raise ProgramError(fault)


def _verb(block: Block) -> str:
    return (
        f"takes a {block.reducer} in {block.target.dtype}"
        if block.reducer
        else f"stores {block.target.dtype}"
    )


def _box(top: For) -> tuple[For, ...]:
    loops = next(path for stmt, path in paths((top,)) if isinstance(stmt, Block))
    for loop in loops:
        if (
            not isinstance(loop, For)
            or not isinstance(loop.extent, int)
            or variables(loop.start) & set(bound_by(loops))
        ):
            raise ProgramError("the extents of its loops are not all constant")
        if loop.kind != "serial" or (loop is not top and loop.intrinsic):
            raise ProgramError(
                f"loop {loop.var} is {'tensorized' if loop.kind == 'serial' else loop.kind}"
            )
    return tuple(loop for loop in loops if isinstance(loop, For))


def _unified(
    theirs: Expr, mine: Expr, intrinsic: Intrinsic, program: Program, facts: Facts
) -> Iterator[Pairs]:
    """Each way in which two expressions are the same but for their loads and loop variables."""
    match theirs, mine:
        case Load(), Load() if theirs.dtype is mine.dtype:
            yield [(theirs, mine)]
        case Load(name, _, dtype), Op("select", (test, Load() as load, fill)) if intrinsic.operand(
            name
        ).zero_filled:
            shape = program.buffers[load.buffer].shape
            inside = all_of(
                one
                for index, extent in zip(load.indices, shape, strict=True)
                for one in in_range(index, 0, extent)
            )
            is_exact = is_affine(test) and facts.proves(
                op("or", op("and", test, inside), negate(op("or", test, inside)))
            )
            if is_exact and load.dtype is mine.dtype is dtype and fill in (0, const(0, dtype)):
                yield [(theirs, load)]
        case Var() | int(), _ if (
            dtype_of(theirs) is dtype_of(mine) is index_type
            and variables(mine)
            and not touched(mine)
        ):
            yield [(theirs, mine)]
        case Op(), Op() if (theirs.name, theirs.dtype, len(theirs.args)) == (
            mine.name,
            mine.dtype,
            len(mine.args),
        ):
            for args in (mine.args, mine.args[::-1])[: 1 + (theirs.name in COMMUTATIVE)]:
                ways = [
                    list(_unified(a, b, intrinsic, program, facts))
                    for a, b in zip(theirs.args, args, strict=True)
                ]
                yield from (
                    [pair for part in parts for pair in part] for parts in itertools.product(*ways)
                )
        case _ if theirs == mine and not variables(mine) and not touched(mine):
            yield []


def _in_tile(theirs: Expr) -> Expr:
    return substitute(theirs, {name: Var(tile_var(name)) for name in variables(theirs)})


def _lies_alike(theirs: Load, mine: Load) -> bool:
    """Whether an access is the intrinsic's, moved to some origin, perhaps in a buffer with more
    dimensions.
    """
    wanted = [_in_tile(index) for index in theirs.indices]
    origin = substitute(
        mine.indices, {name: 0 for name in variables(mine) if name.endswith(tile_var(""))}
    )
    steps = [simplify(index - start) for index, start in zip(mine.indices, origin, strict=True)]
    return [step for step in steps if step != 0] == [
        index for index in map(simplify, wanted) if index != 0
    ]
