"""Lowers a large program to functions, one for each distinct group of nests, and calls of them.

The layers of a network then share their code, and the C compiler gets small functions, on which it
is far quicker than on one of their total size.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace

from tir.analysis.facts import context
from tir.analysis.groups import Group, Windows, equal_groups, group_at, possible_cuts
from tir.analysis.initial_values import initial_elements
from tir.analysis.limits import if_affordable
from tir.analysis.promises import is_valid_alone
from tir.codegen.nodes import Function, Invoke, allocating, stored_to
from tir.codegen.passes.flatten import flatten_indices
from tir.codegen.passes.integers import make_integers_exact, split_off_size_test
from tir.codegen.passes.storage import stored_constants, whole
from tir.ir.expr import Load, Op
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block, For
from tir.ir.traversal import find
from tir.ir.tree import written

MOST_IN_ONE_FUNCTION = 32  # blocks; a program up to this size reads better in one piece


def lower_to_functions(program: Program, lower: Callable[[Program], Program]) -> Program:
    """`lower` makes the body of one function. A small program is just that."""
    kinds = _kinds_of_groups(program)
    if not kinds:
        return lower(program)

    numbers = {name: number for number, name in enumerate(program.buffers, 1)}
    size_tests: list[Stmt] = []
    calls: dict[int, Invoke] = {}
    shared: dict[str, Buffer] = {}
    for groups in kinds:
        # Sizes that are too large are refused before anything is written, so the caller tests them.
        tests, lowered = split_off_size_test(lower(groups[0].program))
        size_tests += tests
        callee = _Callee(Function(lowered))
        for group in groups:
            calls[group.span.start] = callee.invoked_for(group, numbers)
            for argument in group.arguments:
                if program.is_temporary(argument.name):
                    shared[argument.name] = program.buffers[argument.name]

    body = allocating(shared.values(), tuple(calls[start] for start in sorted(calls)))
    params = tuple(whole(one).stored if isinstance(one, Buffer) else one for one in program.params)
    caller = Program(program.name, params, (), context(program), body, stored_constants(program))
    caller = make_integers_exact(flatten_indices(caller))
    return replace(caller, body=(*dict.fromkeys(size_tests), *caller.body))


def _kinds_of_groups(program: Program) -> list[list[Group]]:
    """The program cut wherever it can be, sorted by form. It is empty if it is to stay whole."""
    if sum(1 for _ in find(program.body, Block)) <= MOST_IN_ONE_FUNCTION:
        return []
    spans = list(itertools.starmap(range, itertools.pairwise(possible_cuts(program))))
    if len(spans) == 1:
        return []
    kinds = _grouped(program, spans, own=())
    if scratch := _scratch_buffers(program, kinds):
        kinds = _grouped(program, spans, own=scratch)
    # A parallel loop may rely on each iteration's having its own copy of a temporary. If another
    # group uses that too, it is an argument here, and the iterations would race.
    return kinds if all(is_valid_alone(groups[0].program) for groups in kinds) else []


def _grouped(program: Program, spans: list[range], own: Collection[str]) -> list[list[Group]]:
    def group_of(span: range) -> Group:
        # An intrinsic may rely on where its operands' buffers start and end.
        is_tensorized = any(loop.intrinsic for at in span for loop in find(program.body[at], For))
        return group_at(program, span, None if is_tensorized else _from_corner, own)

    return equal_groups(map(group_of, spans))


def _from_corner(buffer: Buffer, windows: Windows) -> Buffer:
    """What a pointer to the windows' corner points at: its rows are as long as the buffer's."""
    rows = len(windows[0]) if windows[0] else buffer.shape[0]
    return replace(buffer, shape=(rows, *buffer.shape[1:]))


def _scratch_buffers(program: Program, kinds: list[list[Group]]) -> set[str]:
    """The temporaries that several groups use, but that pass no value from one to another."""
    writers = Counter(name for groups in kinds for group in groups for name in written(group.body))
    scratch = {name for name, count in writers.items() if count > 1 and program.is_temporary(name)}
    for groups in kinds:
        for at, argument in enumerate(groups[0].arguments):
            names = scratch.intersection(group.arguments[at].name for group in groups)
            if names and not _ignores_old_values(groups[0].program, argument.name):
                scratch -= names
    return scratch


def _ignores_old_values(program: Program, buffer: str) -> bool:
    """It is False too if that is too hard to find, which only costs memory."""
    return bool(if_affordable(lambda: not initial_elements(program, buffer)))


class _Callee:
    """What all calls of one function have in common."""

    def __init__(self, function: Function) -> None:
        self.function = function
        params, body = function.program.params, function.program.body
        stored = stored_to(body)
        self.written = [at for at, param in enumerate(params) if param.name in stored]
        self.statuses = sorted({int(one.args[2]) for one in find(body, Op) if one.name == "check"})

    def invoked_for(self, group: Group, numbers: dict[str, int]) -> Invoke:
        """`numbers` are those of the caller's buffers."""
        arguments = tuple(
            _address(group, one.name) if isinstance(one, Buffer) else one for one in group.arguments
        )
        writes = tuple(group.arguments[at].name for at in self.written)
        buffers = [name for name in group.names if name in numbers]
        # A check of an index fails with the number of its buffer. Other statuses are negative.
        statuses = tuple(
            (own, numbers[buffers[own - 1]] if own > 0 else own) for own in self.statuses
        )
        return Invoke(self.function, arguments, writes, statuses)


def _address(group: Group, name: str) -> Load:
    stored = whole(group.whole.buffers[name]).stored
    corner = group.corners.get(name, (0,) * len(stored.shape))
    return stored[tuple(start or 0 for start in corner)]
