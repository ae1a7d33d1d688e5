"""An iteration space: the order of a block's instances, its tiles, its padding and its
dependences.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tir.errors import ProgramError, ScheduleError, unknown
from tir.ir.expr import is_const
from tir.ir.inits import expand
from tir.ir.program import Program
from tir.ir.stmt import Block, Unravel
from tir.ir.traversal import find, size_names, variables
from tir.ir.tree import Path, bound_by, paths, reads
from tir.running.executions import Element, Execution, TooManyTurns, executions
from tir.schedule import Schedule
from tir.schedule.handles import BlockHandle
from tir.show.pictures import MOST_CELLS, Arrow, Cell, Grid, Picture, Place
from tir.show.refusals import Refusal, read_refusal

MOST_TURNS = 50_000
MOST_BLOCKS = 4
SMALLER = (
    "schedule a program with symbolic or smaller sizes in the same way, and pass small ones, such"
    " as N=8"
)


def space(
    what: Program | Schedule,
    /,
    *blocks: BlockHandle | str,
    axes: Sequence[str] | None = None,
    refusal: ScheduleError | None = None,
    **sizes: int,
) -> Picture:
    """A grid for each block, with a cell for each value of two of its `axes`, by default the first
    two.

    Cells are numbered in the order in which they first run, one iteration after another. A
    `refusal` marks its counterexample, and supplies the blocks and sizes that are not given.
    """
    program = what.program if isinstance(what, Schedule) else what
    if not isinstance(program, Program):
        raise ProgramError(f"space takes a program or a schedule, not a {type(what).__name__}")
    known = {
        stmt.name: (stmt, path)
        for stmt, path in paths(expand(program.body))
        if isinstance(stmt, Block)
    }
    fault = None if refusal is None else read_refusal(refusal, known)
    names = [block.name if isinstance(block, BlockHandle) else block for block in blocks]
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise ProgramError(unknown("block", name, known))
    names = list(dict.fromkeys(names + [name for name, _ in fault.instances] if fault else names))
    names = names or [block.name for block in find(program.body, Block)]
    if len(names) > MOST_BLOCKS:
        raise ProgramError(
            f"pass up to {MOST_BLOCKS} of the blocks {', '.join(names)}, as in space(sch,"
            f" {names[0]!r})"
        )

    found = _executions(program, {**(fault.sizes if fault else {}), **sizes})
    marked = (
        [_marked(found, fault, instance, sizes) for instance in fault.instances] if fault else []
    )
    views = {name: _View(at, *known[name], axes, found, marked) for at, name in enumerate(names)}
    place_of = {
        at: views[one.block.name].place(one)
        for at, one in enumerate(found)
        if one.block.name in views
    }
    order = {
        place: step
        for step, place in enumerate(
            dict.fromkeys(place_of[at] for at in place_of if found[at].runs)
        )
    }
    padding = _padding(program, found)
    arrows = {
        Arrow(place_of[first], place_of[second], carries_value): None
        for first, second, carries_value in _dependences(found)
        if first in place_of and second in place_of and found[first].block is found[second].block
        if place_of[first] != place_of[second]
    }
    tiles: dict[object, int] = {}
    grids = [
        view.grid(order, padding, view.tile_loops(views.values()), tiles) for view in views.values()
    ]
    caption = (
        "Numbers give the order, and colours the tiles."
        if len(tiles) > 1
        else "Numbers give the order."
    )
    if any(None in element[1] for at in place_of for element in _touched(found[at])):
        caption += " Dependences through indices from data are left out."
    return Picture(
        grids,
        fault.words if fault else caption,
        [
            one
            for one in arrows
            if one.carries_value or one._replace(carries_value=True) not in arrows
        ],
        [views[one.block.name].place(one) for one in marked],
    )


def _executions(program: Program, sizes: dict[str, int]) -> list[Execution]:
    fixed = program.specialize(**sizes)
    if missing := size_names(fixed):
        raise ProgramError(
            f"{program.name} has symbolic sizes; pass small ones, as in"
            f" {', '.join(f'{n}=6' for n in missing)}"
        )
    try:
        return executions(fixed, MOST_TURNS)
    except TooManyTurns as error:
        raise ProgramError(f"{error}; {SMALLER}") from None


def _marked(
    found: list[Execution],
    fault: Refusal,
    instance: tuple[str, tuple[int, ...]],
    sizes: dict[str, int],
) -> Execution:
    """At other sizes than its own, a counterexample must still touch the element that it names."""
    is_resized = any(fault.sizes.get(name, value) != value for name, value in sizes.items())
    for one in found:
        if one.runs and (one.block.name, one.instance) == instance:
            if not is_resized or fault.element is None or fault.element in _touched(one):
                return one
    cause = (
        "either only the step would add it, or this is not the schedule as it was when it refused"
    )
    advice = "leave the sizes out to get its own" if is_resized else cause
    raise ProgramError(
        f"the counterexample is not in this iteration space; {advice}. It reads: {fault.words}"
    )


class _View:
    """One block, seen along two of its axes."""

    def __init__(
        self,
        number: int,
        block: Block,
        path: Path,
        axes: Sequence[str] | None,
        found: list[Execution],
        marked: list[Execution],
    ) -> None:
        self.number, self.block, self.path = number, block, path
        self.mine = {at: one for at, one in enumerate(found) if one.block.name == block.name}
        if not any(one.runs for one in self.mine.values()):
            raise ProgramError(f"block {block.name} never runs at these sizes; pass larger ones")
        own = list(block.bindings)
        if (
            axes is None
        ):  # those in which a counterexample's instances differ come first, so that it can be seen
            pair = [one.instance for one in marked if one.block.name == block.name]
            chosen = sorted(
                sorted(range(len(own)), key=lambda axis: len({one[axis] for one in pair}) < 2)[:2]
            )
        elif (
            isinstance(axes, list | tuple)
            and 0 < len(set(map(str, axes))) == len(axes) < 3
            and all(n in own for n in axes)
        ):
            chosen = [own.index(name) for name in axes]
        else:
            raise ProgramError(
                f"axes is a list of one or two of the axes {own} of block {block.name}, not"
                f" {axes!r}"
            )
        self.chosen, self.names = chosen, ["", "", *(own[axis] for axis in chosen)][-2:]
        if len(chosen) == 2 and set.intersection(
            *(variables(block.axes[axis].value) for axis in chosen)
        ):
            # The guards of a skewed nest only give it its shape, and are not the edge of a tile.
            self.mine = {at: one for at, one in self.mine.items() if one.runs}
        points = [self._point(one) for one in self.mine.values()]
        self.rows, self.columns = (
            range(min(side), max(side) + 1) for side in zip(*points, strict=True)
        )
        if max(len(self.rows), len(self.columns)) > MOST_CELLS:
            raise ProgramError(
                f"block {block.name} makes {len(self.rows)} x {len(self.columns)} cells, and a side"
                f" holds {MOST_CELLS}; {SMALLER}"
            )

    def _point(self, one: Execution) -> list[int]:
        values = [value for axis in self.chosen if (value := one.instance[axis]) is not None]
        if len(values) < len(self.chosen):
            raise ProgramError(
                f"an axis of block {self.block.name} comes from data, so its instances are not"
                " known"
            )
        return [0, 0, *values][-2:]

    def place(self, one: Execution) -> Place:
        row, column = self._point(one)
        return Place(self.number, row - self.rows.start, column - self.columns.start)

    def tile_loops(self, shown: Iterable["_View"]) -> list[str]:
        """A tile is an iteration of the innermost loop that shares an axis with a loop inside it,
        or holds another block too.
        """
        loops = bound_by(self.path)
        others = {id(loop) for view in shown if view is not self for loop in view.path}
        depth = len(bound_by(tuple(loop for loop in self.path if id(loop) in others)))
        for axis in self.chosen:
            used = variables(self.block.axes[axis].value)
            for fused in self.path:
                if isinstance(fused, Unravel) and used & set(fused.vars):
                    used = used - set(fused.vars) | set(fused.pieces)
            depth = max([depth, *[at + 1 for at, var in enumerate(loops) if var in used][:-1]])
        return loops[:depth]

    def grid(
        self, order: dict[Place, int], padding: set[int], loops: list[str], tiles: dict[object, int]
    ) -> Grid:
        """`tiles` numbers the iterations of `loops`, for all the grids of a picture."""
        within = defaultdict(list)
        for at, one in self.mine.items():
            within[self.place(one)].append(at)
        cells = {}
        for place, members in within.items():
            running = [at for at in members if self.mine[at].runs]
            first = self.mine[(running or members)[0]]
            tile = tiles.setdefault(
                tuple((id(self.path[0]), var, first.loops[var]) for var in loops), len(tiles)
            )
            if running:
                repeats = max(Counter(self.mine[at].instance for at in running).values())
                cells[place[1:]] = Cell(
                    str(order[place]),
                    tile,
                    "padding" if padding >= set(running) else "plain",
                    repeats,
                )
            else:
                cells[place[1:]] = Cell("", tile, "skipped")
        rows, columns = (
            [str(at) * bool(name) for at in side]
            for name, side in zip(self.names, (self.rows, self.columns), strict=True)
        )
        return Grid(
            f"block {self.block.name}", (self.names[0], self.names[1]), rows, columns, cells
        )


def _touched(one: Execution) -> tuple[Element, ...]:
    return (*one.reads, one.target) if one.target else one.reads


def _dependences(found: list[Execution]) -> Iterator[tuple[int, int, bool]]:
    """Pairs of executions that must keep their order, and whether a value passes.

    Those that follow from others are left out.

    A run of updates with one reducer has no order within itself, and its last stands for it.
    """
    writer: dict[Element, int] = {}
    readers: dict[Element, list[int]] = defaultdict(list)
    for at, one in enumerate(found):
        for element in one.reads:
            if None not in element[1]:
                readers[element].append(at)
                if element in writer:
                    yield writer[element], at, True
        if one.target and None not in one.target[1]:
            earlier, reducer = readers.pop(one.target, []), one.block.reducer
            yield from ((reader, at, False) for reader in earlier)
            if (
                not earlier
                and one.target in writer
                and not (reducer and found[writer[one.target]].block.reducer == reducer)
            ):
                yield writer[one.target], at, bool(reducer)
            writer[one.target] = at


def _padding(program: Program, found: list[Execution]) -> set[int]:
    """The executions that get only fills in place of data, and those whose results reach no
    argument.
    """
    padding: set[int] = set()
    fills: set[Element] = set()
    for at, one in enumerate(found):
        is_fill = fills.issuperset(one.reads) and (
            is_const(one.block.value) or bool(reads(one.block))
        )
        if is_fill and not is_const(one.block.value):
            padding.add(at)
        if one.target and not is_fill:
            fills = (
                {it for it in fills if it[0] != one.target[0]} if None in one.target[1] else fills
            )
            fills.discard(one.target)
        elif (
            one.target
            and None not in one.target[1]
            and not one.block.reducer
            and program.is_temporary(one.target[0])
        ):
            fills.add(one.target)

    live: set[Element] = set()
    wholly_live = {param.name for param in program.params}
    for at, one in reversed(list(enumerate(found))):
        if one.target and (
            one.target in live or one.target[0] in wholly_live or None in one.target[1]
        ):
            if not one.block.reducer and not one.block.when:
                live.discard(one.target)
            live.update(one.reads)
            wholly_live.update(buffer for buffer, indices in one.reads if None in indices)
        else:
            padding.add(at)
    return padding
