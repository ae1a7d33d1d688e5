"""Parallel loops as one row of numbered tasks, which threads take as threads.h describes."""

import math
from collections.abc import Sequence

from tir.codegen.c.scalars import Scalars
from tir.codegen.c.statements import braced
from tir.ir.expr import Expr
from tir.ir.stmt import For
from tir.ir.traversal import variables


class Tasks:
    """The iterations of loops that stand directly in one another, with bounds from outside."""

    def __init__(self, loops: Sequence[For], scalars: Scalars) -> None:
        self.loops, self.scalars = loops, scalars
        self.constants: list[str] = []  # the declarations of the bounds that are no numbers
        self.starts = [self._constant(loop, "start", loop.start) for loop in loops]
        self.extents = list(map(self._extent, loops, self.starts))

    def region(self, body: list[str]) -> list[str]:
        pragma, count = "#pragma omp parallel", _product(self.extents)
        if not count.isdigit():
            pragma += f" if ({count} > 1)"
        tasks = "for (i64 tir_task = tir_chunk.first; tir_task < tir_chunk.stop; ++tir_task)"
        chunks = (
            f"for (tir_Chunk tir_chunk = {{0, 0, 0}}; tir_take(&tir_runs, {count}, &tir_chunk);)"
        )
        work = braced(chunks, braced(tasks, [*self._variables(), *body]))
        return braced("", [*self.constants, "tir_Runs tir_runs = {{{0}}};", pragma, *work])

    def _constant(self, loop: For, what: str, value: Expr | str) -> int | str:
        """A number as it is, or else the name of a new constant."""
        if isinstance(value, int):
            return value
        name = f"tir_{self.scalars.names[loop.var]}_{what}"
        text = value if isinstance(value, str) else self.scalars.code(value).text
        self.constants.append(f"const i64 {name} = {text};")
        return name

    def _extent(self, loop: For, start: int | str) -> int | str:
        if isinstance(start, int) and isinstance(loop.stop, int):
            return max(loop.stop - start, 0)
        stop = self.scalars.code(loop.stop).text
        extent = f"tir_max({stop}, {start})" + (f" - {start}" if start else "")
        return self._constant(loop, "extent", extent)

    def _variables(self) -> list[str]:
        """The loops' variables, from the number of the task."""
        lines, used = [], variables(self.loops[-1].body)
        for at, (loop, start) in enumerate(zip(self.loops, self.starts, strict=True)):
            inner = _product(self.extents[at + 1 :])
            value = "tir_task" if inner in ("0", "1") else f"tir_task / ({inner})"
            if at and self.extents[at]:
                value += f" % {self.extents[at]}"
            if start:
                value += f" + {start}"
            if loop.var in used:
                lines.append(f"const i64 {self.scalars.names[loop.var]} = {value};")
        return lines


def _product(factors: Sequence[int | str]) -> str:
    number = math.prod(one for one in factors if isinstance(one, int))
    names = [one for one in factors if isinstance(one, str)]
    return " * ".join(names if names and number == 1 else [*names, str(number)])
