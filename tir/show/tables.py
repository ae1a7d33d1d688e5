"""Writes a diagram as text: a table for each grid. Arrows are left out."""

from pygments.console import ansiformat

from tir.show.diagrams import Cell, Diagram, Grid

TILE_INKS = ("blue", "green", "magenta", "cyan", "yellow")
BROKEN_INK = "*red*"


def as_text(diagram: Diagram, colour: bool) -> str:
    lines = []
    for number, grid in enumerate(diagram.grids):
        broken = {(place.row, place.column) for place in diagram.broken if place.grid == number}
        lines += _table(grid, broken, colour)
    lines += [diagram.caption, _key(diagram)]
    return "\n".join(filter(None, lines))


def _table(grid: Grid, broken: set[tuple[int, int]], colour: bool) -> list[str]:
    labels = {at: _label(cell, is_broken=at in broken) for at, cell in grid.cells.items()}
    width = max(map(len, (*labels.values(), *grid.columns)))
    corner = " \\ ".join(filter(None, grid.axes))
    margin = max(map(len, (corner, *grid.rows)))

    def entry(at: tuple[int, int]) -> str:
        text = labels.get(at, "").rjust(width)
        if not colour or at not in labels:
            return text
        tile_ink = TILE_INKS[grid.cells[at].tile % len(TILE_INKS)]
        return ansiformat(BROKEN_INK if at in broken else tile_ink, text)

    heading = " ".join(name.rjust(width) for name in grid.columns)
    lines = [grid.title, f"{corner:>{margin}} | {heading}"]
    for row, name in enumerate(grid.rows):
        entries = " ".join(entry((row, column)) for column in range(len(grid.columns)))
        lines.append(f"{name:>{margin}} | {entries}".rstrip())
    return lines


def _label(cell: Cell, is_broken: bool) -> str:
    label = {"plain": cell.label, "padding": f"({cell.label})", "skipped": "."}[cell.kind]
    if is_broken:
        label = f"!{label}"
    if cell.repeats > 1:
        label = f"{label}*{cell.repeats}"
    return label


def _key(diagram: Diagram) -> str:
    entries = []
    if diagram.has("padding"):
        entries.append("(n) padding")
    if diagram.has("skipped"):
        entries.append(". skipped by a guard")
    if diagram.has_repeats:
        entries.append("n*r computed r times")
    if diagram.broken:
        entries.append("!n the counterexample")
    return "; ".join(entries)
