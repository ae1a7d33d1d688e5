"""A dynamic program's table, filled along anti-diagonals, of which only the last few are kept."""

from tir.errors import ScheduleError
from tir.ir.arith import simplify
from tir.ir.expr import Expr, Load, Var
from tir.ir.program import IndexMap
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import places, written
from tir.schedule.estimates import likely
from tir.schedule.rules.cpu.bands import reschedule
from tir.schedule.rules.nests import is_innermost, one_proof_budget
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses
from tir.targets.target import Target

LEAST_SIDE = 64


def schedule(sch: Schedule, cpu: Target, nest: For) -> None:
    program = sch.program
    cells = [loop for loop in nest.body if isinstance(loop, For) and is_innermost(loop)]
    if len(cells) != 1 or min(likely(nest.extent), likely(cells[0].extent)) < LEAST_SIDE:
        return
    blocks, both = list(find(cells[0], Block)), {nest.var, cells[0].var}
    stores = [accesses(block)[0] for block in blocks]
    tables = {one.buffer: one for one in stores if len(one.indices) == 2 and variables(one) == both}
    loads = [load for block in blocks for load in accesses(block)]
    offsets = [_offset(tables[load.buffer], load) for load in loads if load.buffer in tables]
    if not tables or None in offsets:
        return
    signs = [_direction([offset[axis] for offset in offsets if offset]) for axis in (0, 1)]
    if not all(signs):
        return
    whole = {load.buffer for load in loads if both <= variables(load)}
    if kept := sorted(
        name for name in whole if name not in tables or not program.is_temporary(name)
    ):
        raise ScheduleError(f"{kept[0]} is stored by rows, so a diagonal of it is no vector")

    def diagonal(row: Expr, column: Expr) -> Expr:
        return simplify(signs[0] * row + signs[1] * column)

    depth = 1 + max(-int(diagonal(*offset)) for offset in offsets if offset)
    writing = [at for at in places(program, *tables) if written(program.body[at]) & set(tables)]
    with one_proof_budget(nest):
        times: dict[str, tuple[Expr, ...]] = {}
        statements = list(find(program.body[writing[0] : writing[-1] + 1], Block))
        for at, block in enumerate(statements):
            cell = _cell_of(sch, statements, block, set(tables))
            if cell is None:  # it stands between the borders, as the start of a best score may
                times[block.name] = (0, at, 0, 0, 0)
                continue
            # The blocks of the cells share one loop along the diagonal, after all the borders.
            stage = len(statements) if block in blocks else at
            times[block.name] = (1, diagonal(*cell.indices), stage, cell.indices[0], at)
        reschedule(sch, times)
        row, column = Var("row"), Var("column")
        for name in tables:
            sch.fold_storage(
                name, IndexMap(("row", "column"), (diagonal(row, column) % depth, row))
            )
        for name in {time[2]: name for name, time in times.items() if _is_cell(time)}.values():
            sch.vectorize(sch.get_loops(name)[-1])


def _is_cell(time: tuple[Expr, ...]) -> bool:
    """Whether a block runs along a whole diagonal, as a border does not."""
    return len(variables(time)) == 2


def _offset(store: Load, load: Load) -> tuple[int, int] | None:
    down, across = (simplify(a - b) for a, b in zip(load.indices, store.indices, strict=True))
    return (down, across) if isinstance(down, int) and isinstance(across, int) else None


def _direction(offsets: list[int]) -> int:
    """1 if a cell needs only lower indices, -1 if only higher ones, and else 0."""
    return (min(offsets) < 0) - (max(offsets) > 0)


def _cell_of(sch: Schedule, statements: list[Block], block: Block, tables: set[str]) -> Load | None:
    """The cell that a block writes, or else the one that a block in the same loops does."""
    loops = sch.get_loops(block.name)
    for other in (block, *statements):
        if other.target.buffer in tables and sch.get_loops(other.name) == loops:
            return accesses(other)[0]
    return None
