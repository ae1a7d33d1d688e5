"""Repeats a call on a card without its checks, for arguments like some that have passed them.

It takes arrays of one library with streams, which kernels can use in place, and Python's numbers.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from tir.codegen.cuda.arrays import ALIGNMENT, Allocator, Glance, StreamLibrary
from tir.codegen.cuda.loaded import Loaded
from tir.codegen.runner import MOST_SHAPES_KEPT, UNUSUAL
from tir.ir.dtypes import f32, f64, i32, i64

# By a parameter's type and the type of the number that is passed for it.
NUMBERS: dict[tuple[object, type], Any] = {
    (f32, float): ctypes.c_float,
    (f64, float): ctypes.c_double,
    (i32, int): ctypes.c_int32,
    (i64, int): ctypes.c_int64,
}


class Plan(NamedTuple):
    """What the checks have found out. Arguments are given by their positions."""

    loaded: Loaded
    library: StreamLibrary
    sizes: Sequence[int]
    numbers: Sequence[tuple[int, Any]]  # each with its type in C
    written: Sequence[int]
    # An array that is written and its bytes, and then another array and its bytes.
    must_not_overlap: Sequence[tuple[int, int, int, int]]
    outputs: Sequence[Allocator]  # allocate those that are left out
    scratch: Allocator | None


class Shortcut:
    """A `Runner.shortcut`."""

    def __init__(self) -> None:
        self._plans: dict[tuple[object, ...], Plan] = {}
        self._glances: dict[type, Glance] = dict.fromkeys((int, float), _glance_at_number)

    def remember(self, args: Sequence[Any], plan: Plan) -> None:
        self._glances.update(dict.fromkeys(plan.library.plain_types(), plan.library.glance))
        if seen := self._glance(args):
            if len(self._plans) >= MOST_SHAPES_KEPT:
                self._plans.clear()
            self._plans[seen[1]] = plan

    def __call__(self, *args: Any) -> Any:
        seen = self._glance(args)
        plan = seen and self._plans.get(seen[1])
        if not seen or not plan:
            return UNUSUAL
        addresses, library = seen[0], plan.library
        for one, size, other, other_size in plan.must_not_overlap:
            if -size < addresses[one] - addresses[other] < other_size:
                return UNUSUAL
        numbers = []  # which must live until the launch
        for at, c_type in plan.numbers:
            numbers.append(c_type(args[at]))
            if type(args[at]) is int and numbers[-1].value != args[at]:
                return UNUSUAL
            addresses[at] = ctypes.addressof(numbers[-1])
        try:
            outputs = [allocate() for allocate in plan.outputs]
            scratch = plan.scratch() if plan.scratch else None
        except (RuntimeError, MemoryError):
            return UNUSUAL  # the checked call says what there is no room for
        addresses += map(library.address, outputs)
        if plan.written:
            library.mark_written([args[at] for at in plan.written])
        stream = library.stream(plan.loaded.device)
        room = 0 if scratch is None else library.address(scratch)
        return plan.loaded.run(stream, addresses, plan.sizes, room) or outputs or 0

    def _glance(self, args: Sequence[Any]) -> tuple[list[int], tuple[object, ...]] | None:
        """The arguments' addresses, and a key of their forms. None if they must be checked."""
        addresses, forms = [], []
        for arg in args:
            glance = self._glances.get(type(arg))
            seen = glance(arg) if glance else None
            if seen is None or seen[0] % ALIGNMENT:
                return None
            addresses.append(seen[0])
            forms.append(seen[1])
        return addresses, tuple(forms)


def _glance_at_number(number: float) -> tuple[int, object]:
    return 0, type(number)
