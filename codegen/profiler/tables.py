"""Writes a profile as text, and as HTML with a bar for each statement."""

import html
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tir.codegen.profiler.counts import Statement

COLUMNS = ("line", "loaded", "used", "stored", "used", "shared", "passes", "atomics", "µs")
TEXT_WIDTH, HTML_WIDTH = 44, 72  # of a statement; a row of text has up to about 120 characters
BAR_PIXELS = 160
NEEDED_COLOUR, WASTED_COLOUR = "#1f80e0", "#e0562a"  # these read on white and on black
LEFT = ' style="text-align:left;white-space:nowrap"'
TOLERABLE = 0.9  # an efficiency that is not worth a remark


@dataclass(frozen=True)
class Row:
    statement: Statement
    seconds: float  # that the statement needs, on the unit where it needs most


@dataclass(frozen=True)
class Table:
    heading: str
    rows: list[Row]
    bound: str

    @property
    def footer(self) -> list[str]:
        if not self.rows:
            return [self.bound]
        worst = max(self.rows, key=lambda row: row.seconds * (1 + row.statement.wasted)).statement
        return [f"worst: line {worst.line}{_faults(worst)}", self.bound]


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.2f}"


def as_text(tables: Sequence[Table]) -> str:
    return "\n\n".join(map(_text, tables)) or "no launches"


def as_html(tables: Sequence[Table]) -> str:
    """Bars have one scale in all tables. Styles are inline, as some viewers strip others."""
    longest = max((row.seconds for table in tables for row in table.rows), default=0)
    return "".join(_html(table, longest) for table in tables) or "no launches"


def _faults(statement: Statement) -> str:
    faults = []
    if statement.load_efficiency < TOLERABLE:
        faults.append(f"loads use {statement.load_efficiency:.0%} of a sector")
    if statement.store_efficiency < TOLERABLE:
        faults.append(f"stores fill {statement.store_efficiency:.0%} of a sector")
    if 1 / statement.shared_passes < TOLERABLE:
        faults.append(f"bank conflicts take {statement.shared_passes:.3g} times the passes")
    return f", whose {' and '.join(faults)}" if faults else ""


def _cells(row: Row) -> list[str]:
    """What a statement does not do is left blank."""
    counts, cells = row.statement, [str(row.statement.line)]
    for amount, ratio in (
        (counts.loaded_bytes, f"{counts.load_efficiency:.0%}"),
        (counts.stored_bytes, f"{counts.store_efficiency:.0%}"),
        (counts.shared_requests, f"{counts.shared_passes:.2f}"),
    ):
        cells += [f"{amount:,}", ratio] if amount else ["", ""]
    atomics = counts.global_atomics + counts.shared_atomics
    return [*cells, f"{atomics:,}" if atomics else "", microseconds(row.seconds)]


def _filled_columns(table: Table) -> list[list[str]]:
    """The heads and the rows, without the columns that are blank throughout."""
    columns = zip(COLUMNS, *map(_cells, table.rows), strict=True)
    filled = [column for column in columns if any(column[1:])]
    return [list(cells) for cells in zip(*filled, strict=True)] or [[]]


def _shortened(text: str, width: int) -> str:
    """A long statement loses its guard first."""
    if len(text) > width and text.startswith("if (") and text.endswith(";"):
        depths = itertools.accumulate((letter == "(") - (letter == ")") for letter in text[3:])
        end = 3 + next((at for at, depth in enumerate(depths) if not depth), 0)
        text = "if …" + text[end + 1 :]
    return text if len(text) <= width else text[: width - 1] + "…"


def _text(table: Table) -> str:
    grid = _filled_columns(table)
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    texts = ["statement", *(_shortened(row.statement.text, TEXT_WIDTH) for row in table.rows)]
    lines = [
        "  ".join([*map(str.rjust, cells, widths), text])
        for cells, text in zip(grid, texts, strict=True)
    ]
    return "\n  ".join([table.heading, *lines, *table.footer])


def _html(table: Table, longest: float) -> str:
    heads, *grid = _filled_columns(table)
    key = f'<span style="color:{WASTED_COLOUR}">wasted</span>'
    rows = [_tags("th", heads) + _tags("th", [f"time, {key}", "statement"], LEFT)]
    for cells, row in zip(grid, table.rows, strict=True):
        text = row.statement.text
        shown = html.escape(_shortened(text, HTML_WIDTH))
        code = f'<code title="{html.escape(text)}">{shown}</code>'
        rows.append(_tags("td", cells) + _tags("td", [_bar(row, longest), code], LEFT))
    footer = "<br>".join(map(html.escape, table.footer))
    heading = f"<p><b>{html.escape(table.heading)}</b></p>"
    return f"{heading}<table>{_tags('tr', rows)}</table><p>{footer}</p>"


def _tags(name: str, contents: Sequence[str], attributes: str = "") -> str:
    return "".join(f"<{name}{attributes}>{content}</{name}>" for content in contents)


def _bar(row: Row, longest: float) -> str:
    pixels, wasted = BAR_PIXELS * row.seconds / (longest or 1), row.statement.wasted
    return "".join(
        f'<span style="display:inline-block;height:10px;width:{width:.0f}px;background:{colour}">'
        "</span>"
        for width, colour in (
            (pixels * (1 - wasted), NEEDED_COLOUR),
            (pixels * wasted, WASTED_COLOUR),
        )
    )
