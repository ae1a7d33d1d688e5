"""Gives every access one index, and turns the box of a prefetch into cache lines."""

from dataclasses import replace

from tir.codegen.nodes import Prefetch, allocated, lowered_names
from tir.ir.arith import ceil_div, row_major, simplify
from tir.ir.expr import Expr, Load, Var, op
from tir.ir.program import Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import rewrite
from tir.ir.tree import claim, nest

LINE = 64  # bytes


def flatten_indices(program: Program) -> Program:
    temporaries = allocated(program.body)
    shapes = {name: buffer.shape for name, buffer in {**program.buffers, **temporaries}.items()}
    taken = lowered_names(program)

    def flattened(load: Load) -> Load:
        return replace(load, indices=(row_major(load.indices, shapes[load.buffer]),))

    def by_lines(prefetch: Prefetch) -> Body:
        name = prefetch.corner.buffer
        return _by_lines(prefetch, shapes[name], name in temporaries, set(taken))

    return rewrite(rewrite(program, flattened, Load), by_lines, Prefetch)


def _by_lines(
    prefetch: Prefetch, buffer_shape: tuple[Expr, ...], is_aligned: bool, taken: set[str]
) -> Body:
    """Loops over the rows of a box, and over the cache lines of each row."""
    corner, extents, shape = prefetch.corner, list(prefetch.extents), list(buffer_shape)
    if not extents:
        return (prefetch,)
    while len(extents) > 1 and extents[-1] == shape[-1]:  # whole rows are one run
        extents[-2:] = [simplify(extents[-2] * extents[-1])]
        shape[-2:] = [simplify(shape[-2] * shape[-1])]
    *rows, run = extents
    per_line = LINE // corner.dtype.bytes
    # A run that starts in the middle of a line reaches into one more. That needs no prefetch if the
    # box is a single run, as the next iteration's starts in that line.
    reach = run if is_aligned or set(rows) <= {1} else run + per_line - 1
    row_loops = [For(claim("row", taken), 0, extent, ()) for extent in rows]
    line_loop = For(claim("line", taken), 0, ceil_div(reach, per_line), ())
    along: Expr = op("minimum", Var(line_loop.var) * per_line, run - 1)
    offset = row_major([*(Var(loop.var) for loop in row_loops), along], shape)
    element = replace(corner, indices=(simplify(corner.indices[0] + offset),))
    return nest([*row_loops, line_loop], (Prefetch(element),))
