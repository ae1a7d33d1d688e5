"""Primitives that change where a buffer is kept."""

from dataclasses import replace

from tir.analysis.widening import stored_as
from tir.errors import ScheduleError, suggestion, unknown
from tir.ir.arith import simplify
from tir.ir.dtypes import STRONG
from tir.ir.expr import Expr
from tir.ir.layouts import index_map as make_index_map
from tir.ir.layouts import stored_shape
from tir.ir.printer import layout_text
from tir.ir.program import SCOPES, Buffer, IndexMap, Program
from tir.ir.stmt import Block
from tir.ir.traversal import size_names
from tir.ir.tree import substitute
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.counts import whole_number
from tir.schedule.proposals import Annotated, Widened


def checked_scope(scope: str) -> str:
    if scope not in SCOPES:
        raise ScheduleError(unknown("scope", scope, SCOPES))
    return scope


def picked_buffer(
    program: Program, block: Block, buffer: str | int, names: list[str], verb: str
) -> Buffer:
    """The buffer that a user gave by name, or by its position among those that a block `verb`."""
    names = list(dict.fromkeys(names))
    if buffer in names:
        return program.buffers[str(buffer)]
    if isinstance(buffer, int) and 0 <= buffer < len(names):
        return program.buffers[names[buffer]]
    raise ScheduleError(
        f"block {block.name} {verb} {', '.join(names) or 'nothing'}; {buffer!r} is not one of them,"
        f" by name or by position{suggestion(buffer, names)}"
    )


def _require_temporary(program: Program, buffer: Buffer) -> None:
    if not program.is_temporary(buffer.name):
        raise ScheduleError(
            f"{buffer.name} is an argument or a constant, so its place is fixed; make a copy with"
            " cache_read or cache_write"
        )


def _with_buffer(program: Program, new: Buffer) -> Program:
    """The program with a new declaration for an argument or a temporary."""
    if any(constant.name == new.name for constant in program.constants):
        raise ScheduleError(
            f"{new.name} is a constant, which is stored row by row; make a copy with cache_read"
        )
    params = tuple(new if old.name == new.name else old for old in program.params)
    temporaries = tuple(new if old.name == new.name else old for old in program.temporaries)
    return replace(program, params=params, temporaries=temporaries)


@primitive(Annotated)
def transform_layout(
    program: Program, buffer: Buffer, index_map: IndexMap, pad_value: float | None = None
) -> Proposing[None]:
    """Stores the element at `indices` at `index_map(*indices)`. Blocks keep their indices.

    The map must be injective and never negative. It may also be a `tir.Layout`, or its text. A
    second map applies to the result of the first. An argument is then passed in its stored shape;
    if the program writes it, `pad_value` goes into the places where no element falls.

        B: f32[4, 32]    =>    B: f32[4, 32].with_layout(lambda k, j: (j // 16, k, j % 16))
    """
    names, indices = index_map.vars, index_map.indices
    fill: Expr | float | None = pad_value
    if old := buffer.layout:
        if old.xla or index_map.xla:
            raise ScheduleError(
                f"{buffer.name} has the layout {layout_text(old)}, and one of XLA's neither takes"
                " nor joins a second"
            )
        composed = substitute(indices, dict(zip(names, old.indices, strict=True)))
        names, indices = old.vars, simplify(composed)
        if fill is None:
            fill = old.pad_value
    if stray := set(size_names(indices)) - set(size_names(program.params)):
        raise ScheduleError(f"the layout uses {min(stray)}, which is not a size of this program")
    layout = replace(make_index_map(list(names), indices, buffer, fill), xla=index_map.xla)
    yield Annotated(_with_buffer(program, replace(buffer, layout=layout)))


@primitive(Annotated)
def set_scope(program: Program, buffer: Buffer, scope: str) -> Proposing[None]:
    """Sets a temporary's scope: "global", "local" or "shared".

    In C, its size and its use decide where it goes.

        T = tir.alloc(f32[8])    =>    T = tir.alloc(f32[8], "local")
    """
    _require_temporary(program, buffer)
    yield Annotated(_with_buffer(program, replace(buffer, scope=checked_scope(scope))))


@primitive(Widened)
def set_dtype(program: Program, buffer: Buffer, dtype: str) -> Proposing[None]:
    """Stores a temporary of integers in a wider type, such as `tir.i16` or "i16".

    T = tir.alloc(u8[8])    =>    T = tir.alloc(i16[8])
    """
    by_name = {one.name: one for one in STRONG}
    if dtype not in by_name:
        raise ScheduleError(unknown("type", dtype, by_name))
    yield Widened(stored_as(program, buffer.name, by_name[dtype]), buffer.name)


@primitive(Annotated)
def storage_align(
    program: Program, block: Block, buffer: str | int, axis: int, factor: int, offset: int = 0
) -> Proposing[None]:
    """Leaves gaps in the temporary that a block writes.

    The stride of `axis`, which may not be the last, becomes `offset` modulo `factor`.

        T = tir.alloc(f32[8, 4])    =>    T = tir.alloc(f32[8, 4], align=((axis, factor, offset),))
    """
    old = picked_buffer(program, block, buffer, [block.target.buffer], "writes")
    _require_temporary(program, old)
    rank = len(stored_shape(old))
    axis = whole_number(axis, "the axis", -rank)
    if axis < 0:
        axis += rank
    wanted = (axis, whole_number(factor, "the factor"), whole_number(offset, "the offset", 0))
    other_axes = [entry for entry in old.align if entry[0] != axis]
    align = tuple(sorted([wanted, *other_axes]))
    yield Annotated(_with_buffer(program, replace(old, align=align)))


@primitive(Annotated)
def swizzle(program: Program, buffer: Buffer, span: int = 128) -> Proposing[None]:
    """Spreads the rows of a temporary in shared memory over all banks, as TMA and wgmma do.

    Within each `span` bytes (32, 64 or 128), the number of a 16-byte chunk is XORed with that of
    its 128-byte row. This comes after any layout.

        T = tir.alloc(f16[8, 64], "shared")    =>    T = tir.alloc(..., swizzle=128)
    """
    _require_temporary(program, buffer)
    span = whole_number(span, "the span", 0)
    yield Annotated(_with_buffer(program, replace(buffer, swizzle=span)))
