"""Decides where each temporary lives, and shrinks it to the region in use there."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tir.analysis.dataflow import is_private
from tir.analysis.limits import if_affordable
from tir.analysis.order import iterations_meet
from tir.analysis.regions import footprint
from tir.analysis.sites import Access, Site, element_vars, sites
from tir.ir.arith import ceil_div, product, row_major, simplify
from tir.ir.expr import Expr, Load, Var
from tir.ir.layouts import stored_shape
from tir.ir.program import Buffer, Program
from tir.ir.stmt import For
from tir.ir.traversal import find
from tir.ir.tree import all_names, claim, substitute
from tir.text.draft import of_sizes


@dataclass(frozen=True)
class Storage:
    """A box of a buffer's storage, under a name of its own."""

    buffer: Buffer
    name: str
    origin: tuple[Expr, ...]
    extents: tuple[Expr, ...]

    @functools.cached_property
    def stored(self) -> Buffer:
        """The buffer of the lowered program."""
        buffer, (_, shape) = self.buffer, self._aligned(self.extents, self.extents)
        return Buffer(self.name, buffer.dtype, shape, buffer.scope, swizzle=buffer.swizzle)

    @property
    def is_whole_by_rows(self) -> bool:
        """Whether an element has the same indices here as in the buffer."""
        is_moved = self.buffer.layout or any(start != 0 for start in self.origin)
        return not is_moved and len(self.stored.shape) == len(self.buffer.shape)

    def _aligned(
        self, indices: tuple[Expr, ...], shape: tuple[Expr, ...]
    ) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
        """The dimensions inside an aligned axis become one, with a gap at its end."""
        for axis, factor, offset in sorted(self.buffer.align, reverse=True):
            dense = product(shape[axis + 1 :])
            length = simplify(ceil_div(dense - offset, factor) * factor + offset)
            indices = (*indices[: axis + 1], row_major(indices[axis + 1 :], shape[axis + 1 :]))
            shape = (*shape[: axis + 1], length)
        return indices, shape

    def at(self, place: Sequence[Expr]) -> Load:
        """The element at some indices of the whole buffer's storage."""
        indices: list[Expr] = []
        for index, start, extent in zip(place, self.origin, self.extents, strict=True):
            # A guard may be all that keeps an index at 0, and storage of one element becomes a
            # variable, which takes no offset.
            indices.append(0 if extent == 1 else simplify(index - start))
        return self.stored[self._aligned(tuple(indices), self.extents)[0]]

    def box(self, extents: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """The extents in `stored` of a box with these extents."""
        last_indices, _ = self._aligned(tuple(extent - 1 for extent in extents), self.extents)
        return tuple(simplify(last + 1) for last in last_indices)

    def element(self, indices: Sequence[Expr]) -> Load:
        return self.at(laid_out(self.buffer, indices))


def laid_out(buffer: Buffer, indices: Sequence[Expr]) -> tuple[Expr, ...]:
    if buffer.layout is None:
        return tuple(indices)
    return substitute(buffer.layout.indices, dict(zip(buffer.layout.vars, indices, strict=True)))


def stored_windows(
    buffer: Buffer, accesses: Sequence[Access], outer: Sequence[str], roughly: bool = False
) -> list[tuple[Expr, Expr]]:
    """For each axis of the storage, a start and an extent around what one iteration touches."""
    element = list(map(Var, element_vars(len(buffer.shape))))
    # One axis at a time, as a union of strided boxes can take isl many minutes.
    regions = [footprint(accesses, outer, one, roughly) for one in laid_out(buffer, element)]
    return [region.window(*region.names) for region in regions]


def whole(buffer: Buffer) -> Storage:
    shape = stored_shape(buffer)
    return Storage(buffer, buffer.name, (0,) * len(shape), shape)


def stored_constants(program: Program) -> tuple[Buffer, ...]:
    return tuple(replace(whole(one).stored, data=one.data) for one in program.constants)


def plan_storage(program: Program) -> dict[int | None, list[Storage]]:
    """The storage that each iteration of a loop gets, by its id. None stands for the whole call.

    An access uses the copy of the innermost loop to whose iterations its temporary is private.
    """
    plan: dict[int | None, list[Storage]] = {}
    taken = all_names(program)
    tensorized = [loop for loop in find(program.body, For) if loop.intrinsic]
    in_intrinsics = {loop.id for loop in find(tensorized, For)}
    for buffer in program.temporaries:
        users = [site for site in sites(program, buffer.name) if site.accesses(buffer.name)]
        everything = [access for site in users for access in site.accesses(buffer.name)]
        homes = _homes(program, buffer.name, users, in_intrinsics)
        for number, (loop_id, home) in enumerate(homes.items()):
            origin, extents = _box(buffer, home.accesses or everything, home.outer)
            name = claim(buffer.name, taken) if number else buffer.name
            plan.setdefault(loop_id, []).append(Storage(buffer, name, origin, extents))
    return plan


class _Home(NamedTuple):
    """Where one copy of a temporary lives."""

    outer: list[str]  # the variables of the loops around it
    accesses: list[Access]  # those that decide its size


def _homes(
    program: Program, buffer: str, users: list[Site], excluded: set[int]
) -> dict[int | None, _Home]:
    """By the id of the loop. No copy lives in one of the `excluded` loops."""
    # A negative id marks an outer loop of an Unravel, which has no body of its own.
    around = {loop.id: loop for site in users for loop in site.loops if loop.id >= 0}
    private = _private_to(program, buffer, [around[one] for one in around if one not in excluded])
    homes: dict[int | None, _Home] = {}
    for site in users:
        depths = [depth for depth, loop in enumerate(site.loops, 1) if loop.id in private]
        depth = max(depths, default=0)
        loop_id = site.loops[depth - 1].id if depth else None
        home = homes.setdefault(loop_id, _Home(site.model.vars[:depth], []))
        for access in site.accesses(buffer):
            if access.kind != "read" or not access.exact:  # an exact read is of what is written
                home.accesses.append(access)
    return homes


def _private_to(program: Program, buffer: str, loops: list[For]) -> set[int]:
    """The ids of the loops whose iterations each get a copy of a temporary.

    A copy in a serial loop only saves memory. So if the flows are too hard to find, only the loops
    that would race without one are asked about. The gate has paid for that answer before.
    """

    def among(some: Iterable[For]) -> set[int]:
        return {loop.id for loop in some if is_private(program, buffer, loop.id)}

    if program.buffers[buffer].scope != "global":
        return among(loops)
    found = if_affordable(lambda: among(loops), shares=4)
    if found is not None:
        return found
    at_once = [loop for loop in loops if loop.kind not in ("serial", "unrolled")]
    return among(loop for loop in at_once if iterations_meet(program, loop, buffer))


def _box(
    buffer: Buffer, accesses: Sequence[Access], outer: Sequence[str]
) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    """An origin and extents. An axis stays whole if its window's extent varies with the loops.

    If the windows are too hard to find, rough ones serve: a GPU has no room for a whole buffer in
    shared memory. If those are too hard as well, all axes stay whole.
    """
    origin, extents = [], []
    windows = if_affordable(lambda: stored_windows(buffer, accesses, outer))
    if windows is None:
        windows = if_affordable(lambda: stored_windows(buffer, accesses, outer, roughly=True))
    if windows is None:
        return whole(buffer).origin, whole(buffer).extents
    for (start, extent), full in zip(windows, stored_shape(buffer), strict=True):
        origin.append(start if of_sizes(extent) else 0)
        extents.append(extent if of_sizes(extent) else full)
    return tuple(origin), tuple(extents)
