"""Primitives that change where a buffer is kept."""

from dataclasses import replace

from tir.analysis.promises import layout_fault
from tir.arith import simplify
from tir.errors import ScheduleError, unknown
from tir.layout import index_map as make_index_map
from tir.stmt import SCOPES, Buffer, IndexMap, Program
from tir.tree import size_names, substitute


def checked_scope(scope: str) -> str:
    if scope not in SCOPES:
        raise ScheduleError(unknown("scope", scope, SCOPES))
    return scope


def _with_buffer(program: Program, new: Buffer) -> Program:
    params, temporaries = (
        tuple(new if one.name == new.name else one for one in group) for group in (program.params, program.temporaries)
    )
    return replace(program, params=params, temporaries=temporaries)  # type: ignore[arg-type]


def transform_layout(program: Program, buffer: Buffer, index_map: IndexMap, pad_value: float | None = None) -> Program:
    """Stores the element at `indices` at `index_map(*indices)`. Blocks keep their indices. The map must be injective.

    A second layout applies to the result of the first. An argument is then passed in its stored shape; if the
    program writes it, `pad_value` goes into the places where no element falls.

        sch.transform_layout("B_pad", lambda k, j: (j // 16, k, j % 16))
    """
    old, names, indices = buffer.layout, index_map.vars, index_map.indices
    if old is not None:
        names, indices = old.vars, simplify(substitute(indices, dict(zip(names, old.indices, strict=True))))
    if stray := set(size_names(indices)) - set(size_names(program.params)):
        raise ScheduleError(f"the layout uses {min(stray)}, which is not a size of this program")
    fill = old.pad_value if old and pad_value is None else pad_value
    new = replace(buffer, layout=make_index_map(list(names), indices, buffer, fill))
    if fault := layout_fault(program, new):
        raise ScheduleError(fault)
    return _with_buffer(program, new)


def set_scope(program: Program, buffer: Buffer, scope: str) -> Program:
    """Sets a temporary's scope: "global", "local" or "shared". In C, its size and its use decide where it goes."""
    if not program.is_temporary(buffer.name):
        raise ScheduleError(
            f"{buffer.name} is an argument, so the caller decides where it is; make a copy with cache_read or cache_write"
        )
    return _with_buffer(program, replace(buffer, scope=checked_scope(scope)))
