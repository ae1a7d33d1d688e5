"""What is checked of a program once all its statements are known."""

from collections.abc import Mapping

from tir.analysis.dataflow import is_private
from tir.analysis.initial_values import may_read_unwritten
from tir.analysis.promises import verify
from tir.errors import ProgramError
from tir.ir.expr import Load
from tir.ir.program import Buffer, Program
from tir.ir.traversal import find, size_names
from tir.ir.tree import written


def check_program(program: Program, confining_loops: Mapping[str, int]) -> None:
    """`confining_loops` has, for each temporary that is allocated in a loop, that loop's id."""
    _check_constants_are_not_written(program)
    _check_sizes_are_given(program)
    _check_buffers_are_declared(program)
    verify(program)
    for name, loop_id in confining_loops.items():
        if not is_private(program, name, loop_id):
            raise ProgramError(
                f"{name} is allocated inside a loop, but an iteration reads an element that it has"
                " not written"
            )


def temporaries_to_clear(program: Program, confining_loops: Mapping[str, int]) -> list[Buffer]:
    """Those where only data decides whether a read comes before its write.

    Starting from zeros gives such a read one meaning in every schedule.
    """
    return [
        buffer
        for buffer in program.temporaries
        if buffer.name not in confining_loops and may_read_unwritten(program, buffer.name)
    ]


def _check_constants_are_not_written(program: Program) -> None:
    changed = written(program.body) & {buffer.name for buffer in program.constants}
    if changed:
        raise ProgramError(f"{min(changed)} is a constant, so nothing can be stored to it")


def _check_sizes_are_given(program: Program) -> None:
    given = set(size_names(program.params))
    for name in size_names(program):
        if name not in given:
            raise ProgramError(
                f"size {name} is in no argument's shape; pass it as a scalar argument, such as"
                f" {name}: i64"
            )


def _check_buffers_are_declared(program: Program) -> None:
    declared = program.buffers
    for load in find(program.body, Load):
        if load.buffer not in declared:
            raise ProgramError(f"{load.buffer} is a buffer of another program")
