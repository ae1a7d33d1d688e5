"""Gives every access one index, and turns the box of a prefetch into cache lines."""

from tir.codegen.nodes import Prefetch, allocated, bound_inside
from tir.ir.arith import ceil_div, row_major, simplify
from tir.ir.expr import Expr, Load, Var, op
from tir.ir.program import Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import rewrite
from tir.ir.tree import claim, global_names, nest

LINE = 64  # bytes


def flatten_indices(program: Program) -> Program:
    temporaries = allocated(program.body)
    shapes = {name: buffer.shape for name, buffer in {**program.buffers, **temporaries}.items()}
    taken = global_names(program) | bound_inside(program.body) | set(shapes)

    def lines(prefetch: Prefetch) -> Body:
        corner, extents, shape = (
            prefetch.corner,
            list(prefetch.extents),
            list(shapes[prefetch.corner.buffer]),
        )
        while len(extents) > 1 and extents[-1] == shape[-1]:  # whole rows are one run
            extents[-2:], shape[-2:] = (
                [simplify(extents[-2] * extents[-1])],
                [simplify(shape[-2] * shape[-1])],
            )
        *rows, run = extents or [1]
        step, names = LINE // corner.dtype.bytes, set(taken)
        # A run may start anywhere in a line and so reach into one more; a temporary's start at one,
        # and a lone run's last line is the next iteration's first.
        count = ceil_div(run if corner.buffer in temporaries or not rows else run + step - 1, step)
        loops = [For(claim("row", names), 0, extent, ()) for extent in rows] + [
            For(claim("line", names), 0, count, ())
        ]
        along: Expr = op("minimum", Var(loops[-1].var) * step, run - 1)
        offset = row_major([*(Var(loop.var) for loop in loops[:-1]), along], shape or [1])
        return nest(
            loops,
            (Prefetch(Load(corner.buffer, (simplify(corner.indices[0] + offset),), corner.dtype)),),
        )

    program = rewrite(
        program,
        lambda load: Load(load.buffer, (row_major(load.indices, shapes[load.buffer]),), load.dtype),
        Load,
    )
    return rewrite(program, lines, Prefetch)
