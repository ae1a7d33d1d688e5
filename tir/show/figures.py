"""Draws a diagram with matplotlib.

It uses no pyplot, so it opens no window and keeps no figure alive. Lengths are in inches. In a
panel, the cell in row r and column c is the unit square around the point (c, r).
"""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import ConnectionPatch, Patch, Rectangle

from tir.show.diagrams import Cell, Diagram, Grid, Place

TILES = ("#cfe3f7", "#fde3b8", "#d3edcf", "#e6d9f2", "#fbf5bd", "#c9ecea", "#f0dfd3")
INK, GREY, PALE, RED = "#22262b", "#69727c", "#f3f4f5", "#d81e1e"
PLAIN_EDGES: dict[str, Any] = {"edgecolor": "white", "linewidth": 0.6}
PADDING_EDGES: dict[str, Any] = {"hatch": "////", "edgecolor": "#b4bac1", "linewidth": 0}

LEFT_MARGIN = 0.75  # of each grid, for the labels of its rows
TOP_MARGIN, BOTTOM_MARGIN = 0.7, 0.1
TITLE_LETTER_WIDTH, DIGIT_WIDTH = 0.08, 0.075
CAPTION_LETTERS_PER_INCH, CAPTION_LINE_HEIGHT = 14, 0.16


# Users' names are neither mathtext nor TeX, whatever their settings say.
@matplotlib.rc_context(
    {"text.parse_math": False, "text.usetex": False, "font.size": 9, "text.color": INK}
)
def draw(diagram: Diagram) -> Figure:
    figure, panels = _figure_with_panels(diagram)
    for panel, grid in zip(panels, diagram.grids, strict=True):
        _draw_cells(panel, grid)
        _draw_labels(panel, grid)

    for source, target, carries_value in diagram.arrows:
        style = {"color": GREY, "linewidth": 0.8, "linestyle": "-" if carries_value else ":"}
        figure.add_artist(_arrow(panels, source, target, mutation_scale=8, **style))

    for place in diagram.broken:
        frame = _square(place.row, place.column, fill=False, edgecolor=RED, linewidth=2)
        frame.set(zorder=4, clip_on=False)
        panels[place.grid].add_patch(frame)
    if len(set(diagram.broken)) == 2:
        source, target = diagram.broken
        figure.add_artist(_arrow(panels, source, target, mutation_scale=13, color=RED, linewidth=2))

    _draw_caption_and_key(figure, diagram)
    return figure


def _figure_with_panels(diagram: Diagram) -> tuple[Figure, list[Axes]]:
    """The panels stand side by side, and their tops are level."""
    side = _cell_side(diagram)
    slots = [
        LEFT_MARGIN + max(side * len(grid.columns), TITLE_LETTER_WIDTH * len(grid.title))
        for grid in diagram.grids
    ]
    most_rows = max(len(grid.rows) for grid in diagram.grids)
    width = sum(slots)
    height = TOP_MARGIN + BOTTOM_MARGIN + side * most_rows
    figure = Figure((width, height), facecolor="white")
    panels = []
    for number, grid in enumerate(diagram.grids):
        left = sum(slots[:number]) + LEFT_MARGIN
        own_width, own_height = side * len(grid.columns), side * len(grid.rows)
        bottom = 1 - (TOP_MARGIN + own_height) / height
        panels.append(
            figure.add_axes((left / width, bottom, own_width / width, own_height / height))
        )
    return figure, panels


def _cell_side(diagram: Diagram) -> float:
    digits = max(len(cell.label) for cell in diagram.cells)
    for_label = max(0.1 + DIGIT_WIDTH * digits, 0.3)
    has_marks = diagram.arrows or diagram.broken or diagram.has_repeats
    return for_label + 0.2 if has_marks else for_label


def _square(row: int, column: int, **style: Any) -> Rectangle:
    return Rectangle((column - 0.5, row - 0.5), 1, 1, **style)


def _colour(cell: Cell) -> Any:
    if cell.kind == "skipped":
        return PALE
    if cell.shade is None:
        return TILES[cell.tile % len(TILES)]
    # Only the light half of the map lets dark labels be read.
    return matplotlib.colormaps["YlGnBu"](0.03 + 0.47 * cell.shade)


def _draw_cells(panel: Axes, grid: Grid) -> None:
    for (row, column), cell in grid.cells.items():
        label = "×" if cell.kind == "skipped" else cell.label
        panel.text(column, row, label, ha="center", va="center_baseline", fontsize=8)
        if cell.repeats > 1:
            x, y = column + 0.45, row - 0.42
            count = f"×{cell.repeats}"
            panel.text(x, y, count, ha="right", va="top", fontsize=7, fontweight="bold")
    for kind in ("plain", "padding", "skipped"):
        cells = {at: cell for at, cell in grid.cells.items() if cell.kind == kind}
        squares = [_square(row, column) for row, column in cells]
        colours = [_colour(cell) for cell in cells.values()]
        edges = PADDING_EDGES if kind == "padding" else PLAIN_EDGES
        panel.add_collection(PatchCollection(squares, facecolor=colours, **edges))
    walls = list(_tile_walls(grid))
    panel.add_collection(LineCollection(walls, colors=GREY, linewidths=1, clip_on=False))


def _tile_walls(grid: Grid) -> Iterator[list[tuple[float, float]]]:
    """The two ends of each side of a cell that has no cell of the same tile beyond it."""
    for (row, column), cell in grid.cells.items():
        for down, right in ((0, 1), (1, 0), (0, -1), (-1, 0)):
            neighbour = grid.cells.get((row + down, column + right))
            if neighbour is None or neighbour.tile != cell.tile:
                x, y = column + right / 2, row + down / 2  # the middle of the side
                yield [(x - down / 2, y - right / 2), (x + down / 2, y + right / 2)]


def _draw_labels(panel: Axes, grid: Grid) -> None:
    row_axis, column_axis = grid.axes
    rows, columns = len(grid.rows), len(grid.columns)
    panel.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), frame_on=False)
    panel.set_xticks(range(columns), grid.columns)
    panel.set_yticks(range(rows), grid.rows)
    panel.tick_params(length=0, labelsize=8, labelcolor=GREY, grid_alpha=0)
    panel.tick_params(labeltop=True, labelbottom=False)
    panel.xaxis.set_label_position("top")
    panel.set_xlabel(column_axis, color=INK)
    rotation = 0 if len(row_axis) < 4 else 90
    panel.set_ylabel(row_axis, color=INK, rotation=rotation, va="center", labelpad=9)
    panel.annotate(
        grid.title,
        xy=(0, 1),
        xycoords="axes fraction",
        xytext=(0, 32),
        textcoords="offset points",
        fontweight="bold",
    )


def _arrow(panels: Sequence[Axes], source: Place, target: Place, **style: Any) -> ConnectionPatch:
    """One that passes over other cells bends around their labels."""
    distance = max(abs(source.row - target.row), abs(source.column - target.column))
    is_far = source.grid != target.grid or distance > 1
    return ConnectionPatch(
        (source.column, source.row),
        (target.column, target.row),
        panels[source.grid].transData,
        panels[target.grid].transData,
        arrowstyle="-|>",
        shrinkA=9,
        shrinkB=9,
        connectionstyle="arc3,rad=-0.3" if is_far else "arc3,rad=0",
        **style,
    )


def _draw_caption_and_key(figure: Figure, diagram: Diagram) -> None:
    """They hang below the figure's own area, which grows to hold them when it is saved."""
    width, height = figure.get_figwidth(), figure.get_figheight()
    left = LEFT_MARGIN / width
    letters = max(int((width - LEFT_MARGIN) * CAPTION_LETTERS_PER_INCH), 60)
    caption = textwrap.fill(diagram.caption, letters)
    figure.text(left, 0, caption, va="top")
    key = _key(diagram)
    if key:
        caption_height = CAPTION_LINE_HEIGHT * caption.count("\n") + 0.2
        corner = (left, -caption_height / height)
        figure.legend(
            handles=key,
            loc="upper left",
            bbox_to_anchor=corner,
            ncols=2,
            frameon=False,
            borderpad=0,
        )


def _key(diagram: Diagram) -> list[Patch | Line2D]:
    def line(label: str, color: str = GREY, linewidth: float = 1, **style: Any) -> Line2D:
        return Line2D([], [], label=label, color=color, linewidth=linewidth, **style)

    entries: list[Patch | Line2D] = []
    if diagram.has("padding"):
        entries.append(Patch(facecolor="white", label="padding", **PADDING_EDGES))
    if diagram.has("skipped"):
        entries.append(line("skipped by a guard", marker="x", linestyle="", markersize=5))
    if diagram.has_repeats:
        entries.append(line("×n  computed n times", linestyle=""))
    if any(arrow.carries_value for arrow in diagram.arrows):
        entries.append(line("a value flows"))
    if not all(arrow.carries_value for arrow in diagram.arrows):
        entries.append(line("storage is reused", linestyle=":"))
    if diagram.broken:
        entries.append(line("the counterexample", color=RED, linewidth=2))
    return entries
