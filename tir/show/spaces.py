"""An iteration space: the order of a block's instances, its tiles, padding and dependences."""

from collections.abc import Collection, Mapping, Sequence

from tir.errors import ProgramError, ScheduleError, unknown
from tir.ir.inits import expand
from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.ir.traversal import find, size_names
from tir.ir.tree import paths
from tir.running.executions import Execution, TooManyTurns, executions
from tir.schedule import Schedule
from tir.schedule.handles import BlockHandle
from tir.show.dataflow import dependences, elements_of, is_known, padding_executions
from tir.show.diagrams import Arrow, Place
from tir.show.pictures import Picture
from tir.show.projections import USE_SMALLER_SIZES, Projection
from tir.show.refusals import Counterexample, Instance, read_counterexample

MOST_TURNS = 50_000
MOST_GRIDS = 4


def space(
    what: Program | Schedule,
    /,
    *blocks: BlockHandle | str,
    axes: Sequence[str] | None = None,
    refusal: ScheduleError | None = None,
    **sizes: int,
) -> Picture:
    """A grid for each block, with a cell for each value of two `axes`, by default its first two.

    Cells are numbered in the order in which they first run, one iteration after another. A
    `refusal` marks its counterexample, and supplies the blocks and sizes that are not given.
    """
    program = what.program if isinstance(what, Schedule) else what
    if not isinstance(program, Program):
        raise ProgramError(f"space takes a program or a schedule, not a {type(what).__name__}")
    with_inits = paths(expand(program.body))
    known = {stmt.name: (stmt, path) for stmt, path in with_inits if isinstance(stmt, Block)}
    fault = None if refusal is None else read_counterexample(refusal, known)
    names = _blocks_to_show(program, blocks, known, fault)

    run = _executions(program, fault.sizes | sizes if fault else sizes)
    marked = [_find(run, fault, instance, sizes) for instance in fault.instances] if fault else []
    shown = {}
    for number, name in enumerate(names):
        block, path = known[name]
        shown[name] = Projection(number, block, path, axes, run, marked)
    places = {
        time: shown[execution.block.name].place(execution)
        for time, execution in enumerate(run)
        if execution.block.name in shown
    }

    first_runs = dict.fromkeys(place for time, place in places.items() if run[time].runs)
    order = {place: step for step, place in enumerate(first_runs)}
    padding = padding_executions(program, run)
    tiles: dict[object, int] = {}
    grids = []
    for projection in shown.values():
        tile_loops = projection.tile_loops(shown.values())
        grids.append(projection.grid(order, padding, tile_loops, tiles))

    caption = fault.words if fault else _caption([run[time] for time in places], len(tiles))
    broken = [shown[execution.block.name].place(execution) for execution in marked]
    return Picture(grids, caption, _arrows(run, places), broken)


def _blocks_to_show(
    program: Program,
    asked_for: Sequence[BlockHandle | str],
    known: Collection[str],
    fault: Counterexample | None,
) -> list[str]:
    names = [block.name if isinstance(block, BlockHandle) else block for block in asked_for]
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise ProgramError(unknown("block", name, known))
    if fault:
        names += [instance.block for instance in fault.instances]
    names = list(dict.fromkeys(names)) or [block.name for block in find(program.body, Block)]
    if len(names) > MOST_GRIDS:
        raise ProgramError(
            f"pass up to {MOST_GRIDS} of the blocks {', '.join(names)}, as in space(sch,"
            f" {names[0]!r})"
        )
    return names


def _executions(program: Program, sizes: Mapping[str, int]) -> list[Execution]:
    fixed = program.specialize(**sizes)
    if missing := size_names(fixed):
        example = ", ".join(f"{name}=6" for name in missing)
        raise ProgramError(f"{program.name} has symbolic sizes; pass small ones, as in {example}")
    try:
        return executions(fixed, MOST_TURNS)
    except TooManyTurns as error:
        raise ProgramError(f"{error}; {USE_SMALLER_SIZES}") from None


def _find(
    run: Sequence[Execution], fault: Counterexample, instance: Instance, sizes: Mapping[str, int]
) -> Execution:
    """At other sizes than its own, a counterexample must still touch the element that it names."""
    is_resized = any(fault.sizes.get(name, value) != value for name, value in sizes.items())
    for execution in run:
        if execution.runs and (execution.block.name, execution.instance) == instance:
            if not is_resized or fault.element is None or fault.element in elements_of(execution):
                return execution
    if is_resized:
        advice = "leave the sizes out to get its own"
    else:
        advice = (
            "either only the step would add it, or this is not the schedule as it was when it"
            " refused"
        )
    raise ProgramError(
        f"the counterexample is not in this iteration space; {advice}. It reads: {fault.words}"
    )


def _arrows(run: Sequence[Execution], places: Mapping[int, Place]) -> list[Arrow]:
    """The dependences between two cells of one grid. One that carries a value hides any other."""
    arrows: dict[Arrow, None] = {}
    for earlier, later, carries_value in dependences(run):
        is_in_one_grid = earlier in places and run[earlier].block is run[later].block
        if is_in_one_grid and places[earlier] != places[later]:
            arrows[Arrow(places[earlier], places[later], carries_value)] = None
    return [
        arrow
        for arrow in arrows
        if arrow.carries_value or arrow._replace(carries_value=True) not in arrows
    ]


def _caption(shown: Sequence[Execution], tile_count: int) -> str:
    caption = "Numbers give the order."
    if tile_count > 1:
        caption = "Numbers give the order, and colours the tiles."
    if not all(is_known(element) for execution in shown for element in elements_of(execution)):
        caption += " Dependences through indices from data are left out."
    return caption
