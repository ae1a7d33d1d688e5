"""Draws a picture with matplotlib.

It uses no pyplot, so it opens no window and keeps no figure alive.
"""

import textwrap
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import ConnectionPatch, Patch, Rectangle

from tir.show.pictures import Grid, Picture, Place

TILES = ("#cfe3f7", "#fde3b8", "#d3edcf", "#e6d9f2", "#fbf5bd", "#c9ecea", "#f0dfd3")
INK, GREY, RED = "#22262b", "#69727c", "#d81e1e"
PADDING: dict[str, Any] = {"hatch": "////", "edgecolor": "#b4bac1", "linewidth": 0}
GAP = 0.75  # inches between grids, for the labels of rows


# Users' names are neither mathtext nor TeX, whatever their settings say.
@matplotlib.rc_context(
    {"text.parse_math": False, "text.usetex": False, "font.size": 9, "text.color": INK}
)
def draw(picture: Picture) -> Figure:
    digits = max(len(cell.label) for grid in picture.grids for cell in grid.cells.values())
    is_roomy = (
        picture.arrows
        or picture.broken
        or any(cell.repeats > 1 for grid in picture.grids for cell in grid.cells.values())
    )
    side = max(0.1 + 0.075 * digits, 0.3) + 0.2 * bool(is_roomy)
    widths = [max(side * len(grid.columns), 0.08 * len(grid.title)) + GAP for grid in picture.grids]
    top, bottom = 0.7, 0.1
    width, height = sum(widths), top + bottom + side * max(len(grid.rows) for grid in picture.grids)
    figure, panels = Figure((width, height), facecolor="white"), []
    for at, grid in enumerate(picture.grids):
        left, wide, high = sum(widths[:at]) + GAP, side * len(grid.columns), side * len(grid.rows)
        panels.append(
            figure.add_axes((left / width, 1 - (top + high) / height, wide / width, high / height))
        )
        _grid(panels[-1], grid)

    def arrow(source: Place, target: Place, **style: Any) -> None:
        # One that passes over other cells bends around their labels.
        is_far = (
            source.grid != target.grid
            or max(abs(source.row - target.row), abs(source.column - target.column)) > 1
        )
        (start, first), (end, second) = (
            ((one.column, one.row), panels[one.grid].transData) for one in (source, target)
        )
        style |= {
            "arrowstyle": "-|>",
            "shrinkA": 9,
            "shrinkB": 9,
            "connectionstyle": f"arc3,rad={-0.3 * is_far}",
        }
        figure.add_artist(ConnectionPatch(start, end, first, second, **style))

    for one in picture.arrows:
        arrow(
            one.source,
            one.target,
            color=GREY,
            linewidth=0.8,
            mutation_scale=8,
            linestyle="-" if one.carries_value else ":",
        )
    for place in picture.broken:
        corner = place.column - 0.5, place.row - 0.5
        panels[place.grid].add_patch(
            Rectangle(corner, 1, 1, fill=False, edgecolor=RED, linewidth=2, zorder=4, clip_on=False)
        )
    if len(set(picture.broken)) == 2:
        arrow(*picture.broken, color=RED, linewidth=2, mutation_scale=13)

    caption = textwrap.fill(picture.caption, max(int((width - GAP) * 14), 60))
    figure.text(GAP / width, 0, caption, va="top")
    if key := _key(picture):
        below = -(0.16 * caption.count("\n") + 0.2) / height
        figure.legend(
            handles=key,
            loc="upper left",
            bbox_to_anchor=(GAP / width, below),
            ncols=2,
            frameon=False,
            borderpad=0,
        )
    return figure


def _grid(panel: Axes, grid: Grid) -> None:
    shades, walls = matplotlib.colormaps["YlGnBu"], []
    squares: dict[str, list[Rectangle]] = {"plain": [], "padding": [], "skipped": []}
    for (row, column), cell in grid.cells.items():
        colour = (
            TILES[cell.tile % len(TILES)]
            if cell.shade is None
            else shades(0.03 + 0.47 * cell.shade)
        )
        squares[cell.kind].append(
            Rectangle(
                (column - 0.5, row - 0.5),
                1,
                1,
                facecolor="#f3f4f5" if cell.kind == "skipped" else colour,
            )
        )
        panel.text(
            column,
            row,
            "×" if cell.kind == "skipped" else cell.label,
            ha="center",
            va="center_baseline",
            fontsize=8,
        )
        if cell.repeats > 1:
            panel.text(
                column + 0.45,
                row - 0.42,
                f"×{cell.repeats}",
                ha="right",
                va="top",
                fontsize=7,
                fontweight="bold",
            )
        for down, right in ((0, 1), (1, 0), (0, -1), (-1, 0)):
            if (
                other := grid.cells.get((row + down, column + right))
            ) is None or other.tile != cell.tile:
                walls.append(
                    [
                        (column + (right + end * down) / 2, row + (down + end * right) / 2)
                        for end in (-1, 1)
                    ]
                )
    for kind, found in squares.items():
        style = PADDING if kind == "padding" else {"edgecolor": "white", "linewidth": 0.6}
        panel.add_collection(
            PatchCollection(found, facecolor=[one.get_facecolor() for one in found], **style)
        )
    panel.add_collection(LineCollection(walls, colors=GREY, linewidths=1, clip_on=False))
    panel.set(
        xlim=(-0.5, len(grid.columns) - 0.5), ylim=(len(grid.rows) - 0.5, -0.5), frame_on=False
    )
    panel.set_xticks(range(len(grid.columns)), grid.columns)
    panel.set_yticks(range(len(grid.rows)), grid.rows)
    panel.tick_params(
        length=0, labelsize=8, labelcolor=GREY, labeltop=True, labelbottom=False, grid_alpha=0
    )
    panel.xaxis.set_label_position("top")
    panel.set_xlabel(grid.axes[1], color=INK)
    panel.set_ylabel(
        grid.axes[0],
        color=INK,
        rotation=0 if len(grid.axes[0]) < 4 else 90,
        va="center",
        labelpad=9,
    )
    panel.annotate(
        grid.title,
        (0, 1),
        (0, 32),
        xycoords="axes fraction",
        textcoords="offset points",
        fontweight="bold",
    )


def _key(picture: Picture) -> list[Patch | Line2D]:
    cells = [cell for grid in picture.grids for cell in grid.cells.values()]

    def line(label: str, **style: Any) -> Line2D:
        return Line2D([], [], label=label, **{"color": GREY, "linewidth": 1, **style})

    entries: list[tuple[Patch | Line2D, bool]] = [
        (
            Patch(facecolor="white", label="padding", **PADDING),
            any(cell.kind == "padding" for cell in cells),
        ),
        (
            line("skipped by a guard", marker="x", linestyle="", markersize=5),
            any(cell.kind == "skipped" for cell in cells),
        ),
        (line("×n  computed n times", linestyle=""), any(cell.repeats > 1 for cell in cells)),
        (line("a value flows"), any(one.carries_value for one in picture.arrows)),
        (
            line("storage is reused", linestyle=":"),
            any(not one.carries_value for one in picture.arrows),
        ),
        (line("the counterexample", color=RED, linewidth=2), bool(picture.broken)),
    ]
    return [entry for entry, is_used in entries if is_used]
