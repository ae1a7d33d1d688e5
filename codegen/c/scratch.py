"""Lays out a function's temporaries in the scratch memory that its caller provides.

The memory is cut into slots, and temporaries whose lives do not overlap share one. Sizes and
offsets are C expressions, as they may depend on the sizes of the call. They are doubles, which
cannot overflow.
"""

import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tir.codegen.nodes import Alloc, Raw
from tir.ir.dtypes import DType
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer
from tir.ir.stmt import Body
from tir.ir.traversal import find
from tir.ir.tree import touched

ALWAYS = range(2**62)  # the life of what is in use through the whole call
MOST_SPARE = 4  # a temporary does not occupy a slot of more than this many times its size


@dataclass(frozen=True)
class Request:
    """Memory for one temporary. The C variable `offset` will say where it starts."""

    offset: str
    size: str  # in bytes
    life: range = ALWAYS
    dtype: DType | None = None  # only equal types share memory: C takes others not to overlap
    likely_size: int = 0
    is_constant: bool = False  # then the likely size is the size


@dataclass
class _Slot:
    users: list[Request] = field(default_factory=list)
    likely_size: int = 0

    def size(self) -> str:
        constant = [user for user in self.users if user.is_constant]
        sizes = [user.size for user in self.users if not user.is_constant]
        if constant:
            sizes.append(max(constant, key=lambda user: user.likely_size).size)
        return greatest(list(dict.fromkeys(sizes)))


def greatest(sizes: Sequence[str]) -> str:
    """The calls form a balanced tree, as compilers limit how deep brackets nest."""
    if len(sizes) == 1:
        return sizes[0]
    half = len(sizes) // 2
    return f"__builtin_fmax({greatest(sizes[:half])}, {greatest(sizes[half:])})"


class Scratch:
    """The memory that all threads share comes first, and then a part for each thread."""

    def __init__(self) -> None:
        self._shared: dict[str, Request] = {}
        self._own: dict[str, Request] = {}

    def reserve(self, request: Request, for_each_thread: bool = False) -> str:
        """The address of the memory, as a `char*`."""
        if for_each_thread:
            self._own[request.offset] = request
            return f"tir_scratch + (i64)({request.offset} + omp_get_thread_num() * tir_own)"
        self._shared[request.offset] = request
        return f"tir_scratch + (i64){request.offset}"

    def layout(self) -> tuple[list[str], list[str], str]:
        """Declarations of where the slots start, those of their later users, and the whole size."""
        shared, own = _slots(self._shared.values()), _slots(self._own.values())
        starts, aliases, end = [], [], "0"
        for slot in (*shared, *own):
            first, *later = slot.users
            starts.append(f"const f64 {first.offset} = {end};")
            aliases += [f"const f64 {user.offset} = {first.offset};" for user in later]
            end = f"{first.offset} + {slot.size()}"
        if not own:
            return starts, aliases, end
        own_start = own[0].users[0].offset
        starts.append(f"const f64 tir_own = {end} - {own_start};")
        return starts, aliases, f"{own_start} + omp_get_max_threads() * tir_own"


def _slots(requests: Iterable[Request]) -> list[_Slot]:
    """Each temporary, as its life starts, takes the free slot that is nearest to it in size."""
    slots: list[_Slot] = []
    in_use: list[tuple[int, int, _Slot]] = []  # a heap, by when each becomes free
    free: dict[DType | None, dict[int, list[_Slot]]] = {}  # by type, and then by likely size
    for number, request in enumerate(sorted(requests, key=lambda one: one.life.start)):
        while in_use and in_use[0][0] <= request.life.start:
            _, _, slot = heapq.heappop(in_use)
            by_size = free.setdefault(slot.users[0].dtype, {})
            by_size.setdefault(slot.likely_size, []).append(slot)

        taken = _take_nearest(free.get(request.dtype, {}), request.likely_size)
        if taken is None:
            taken = _Slot()
            slots.append(taken)
        taken.users.append(request)
        taken.likely_size = max(taken.likely_size, request.likely_size)
        heapq.heappush(in_use, (request.life.stop, number, taken))
    return slots


def _take_nearest(free: dict[int, list[_Slot]], wanted: int) -> _Slot | None:
    sizes = [size for size in free if size <= MOST_SPARE * wanted]
    if not sizes:
        return None
    # One that is large enough costs nothing. Of the others, the largest has to grow least.
    size = min(sizes, key=lambda size: (size < wanted, abs(size - wanted)))
    slot = free[size].pop()
    if not free[size]:
        del free[size]
    return slot


def lives(body: Body) -> dict[str, range]:
    """For each buffer, the outermost statements from its first use to its last."""
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for at, stmt in enumerate(_outermost(body)):
        declared = (buffer.name for buffer in find(stmt, Buffer))  # by an Alloc or a tensor map
        written = (name for raw in find(stmt, Raw) for name in raw.writes)
        for name in itertools.chain(touched(stmt), declared, written):
            first.setdefault(name, at)
            last[name] = at
    return {name: range(first[name], last[name] + 1) for name in first}


def _outermost(body: Body) -> Iterator[Stmt]:
    for stmt in body:
        if isinstance(stmt, Alloc):
            yield from _outermost(stmt.body)
        else:
            yield stmt
