"""Follows values through a list of executions, which it refers to by their positions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tir.ir.expr import is_const
from tir.ir.program import Program
from tir.ir.tree import reads
from tir.running.executions import Element, Execution


class Dependence(NamedTuple):
    earlier: int
    later: int
    carries_value: bool


def is_known(element: Element) -> bool:
    """Whether none of its indices comes from data."""
    _, indices = element
    return None not in indices


def elements_of(execution: Execution) -> tuple[Element, ...]:
    return (*execution.reads, execution.target) if execution.target else execution.reads


def dependences(executions: Sequence[Execution]) -> Iterator[Dependence]:
    """The pairs of executions that must keep their order, less those that follow from others.

    A run of updates with one reducer has no order within itself, and its last stands for it.
    """
    last_writer: dict[Element, int] = {}
    readers_since: dict[Element, list[int]] = defaultdict(list)
    for time, execution in enumerate(executions):
        for element in filter(is_known, execution.reads):
            readers_since[element].append(time)
            if element in last_writer:
                yield Dependence(last_writer[element], time, carries_value=True)

        target, reducer = execution.target, execution.block.reducer
        if target is None or not is_known(target):
            continue
        readers = readers_since.pop(target, [])
        for reader in readers:
            yield Dependence(reader, time, carries_value=False)
        if target in last_writer and not readers:
            writer = last_writer[target]
            commutes = reducer is not None and executions[writer].block.reducer == reducer
            if not commutes:
                yield Dependence(writer, time, carries_value=reducer is not None)
        last_writer[target] = time


def padding_executions(program: Program, executions: Sequence[Execution]) -> set[int]:
    """The executions that read only fills in place of data, or whose results reach no argument."""
    return _fed_by_fills(program, executions) | _dead(program, executions)


def _fed_by_fills(program: Program, executions: Sequence[Execution]) -> set[int]:
    """A fill is an element of a temporary that holds a constant, or was computed from fills."""
    found = set()
    fills: set[Element] = set()
    for time, execution in enumerate(executions):
        block, target = execution.block, execution.target
        is_constant = is_const(block.value)
        gives_fill = fills.issuperset(execution.reads) and (is_constant or bool(reads(block)))
        if gives_fill and not is_constant:
            found.add(time)
        if target is None:
            continue
        buffer, _ = target
        if gives_fill:
            if is_known(target) and not block.reducer and program.is_temporary(buffer):
                fills.add(target)
        elif is_known(target):
            fills.discard(target)
        else:  # any element of the buffer may have been overwritten
            fills = {(other, indices) for other, indices in fills if other != buffer}
    return found


def _dead(program: Program, executions: Sequence[Execution]) -> set[int]:
    found = set()
    live_elements: set[Element] = set()
    live_buffers = {param.name for param in program.params}

    def is_live(element: Element) -> bool:
        buffer, _ = element
        return element in live_elements or buffer in live_buffers or not is_known(element)

    for time in reversed(range(len(executions))):
        execution = executions[time]
        if execution.target is None or not is_live(execution.target):
            found.add(time)
            continue
        overwrites = not execution.block.reducer and not execution.block.when
        if overwrites:
            live_elements.discard(execution.target)
        live_elements.update(execution.reads)
        live_buffers.update(buffer for buffer, indices in execution.reads if None in indices)
    return found
