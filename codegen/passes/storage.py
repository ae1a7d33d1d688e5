"""Decides where each temporary lives, and shrinks it to the region in use there."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tir.analysis.dataflow import is_private
from tir.analysis.regions import footprint
from tir.analysis.sites import Access, element_vars, sites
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
        shape = self._aligned(self.extents, self.extents)[1]
        return Buffer(
            self.name, self.buffer.dtype, shape, self.buffer.scope, swizzle=self.buffer.swizzle
        )

    def _aligned(
        self, indices: tuple[Expr, ...], shape: tuple[Expr, ...]
    ) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
        """The dimensions inside an aligned axis become one, with a gap at its end."""
        for axis, factor, offset in sorted(self.buffer.align, reverse=True):
            length = simplify(
                ceil_div(product(shape[axis + 1 :]) - offset, factor) * factor + offset
            )
            indices = (*indices[: axis + 1], row_major(indices[axis + 1 :], shape[axis + 1 :]))
            shape = (*shape[: axis + 1], length)
        return indices, shape

    def at(self, place: Sequence[Expr]) -> Load:
        # A guard may be all that keeps an index at 0, and storage of one element becomes a
        # variable, which takes no offset.
        windows = zip(place, self.origin, self.extents, strict=True)
        indices = tuple(
            0 if extent == 1 else simplify(index - start) for index, start, extent in windows
        )
        return self.stored[self._aligned(indices, self.extents)[0]]

    def box(self, extents: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """The extents in `stored` of a box with these extents."""
        return tuple(
            simplify(last + 1)
            for last in self._aligned(tuple(extent - 1 for extent in extents), self.extents)[0]
        )

    def element(self, indices: Sequence[Expr]) -> Load:
        return self.at(laid_out(self.buffer, indices))


def laid_out(buffer: Buffer, indices: Sequence[Expr]) -> tuple[Expr, ...]:
    if buffer.layout is None:
        return tuple(indices)
    return substitute(buffer.layout.indices, dict(zip(buffer.layout.vars, indices, strict=True)))


def stored_windows(
    buffer: Buffer, accesses: Sequence[Access], outer: Sequence[str]
) -> list[tuple[Expr, Expr]]:
    """A start and an extent in each dimension of the storage, around what one iteration of the
    outer loops touches.
    """
    mapped = (
        laid_out(buffer, list(map(Var, element_vars(len(buffer.shape))))) if buffer.layout else None
    )
    region = footprint(accesses, outer, mapped)
    return list(map(region.window, region.names))


def whole(buffer: Buffer) -> Storage:
    shape = stored_shape(buffer)
    return Storage(buffer, buffer.name, (0,) * len(shape), shape)


def plan_storage(program: Program) -> dict[int | None, list[Storage]]:
    """The storage that each iteration of a loop gets, by the loop's id; None stands for the whole
    call.

    An access uses the copy of the innermost loop to whose iterations its temporary is private.
    """
    plan: dict[int | None, list[Storage]] = {}
    taken = all_names(program)
    tensorized = {
        inner.id for loop in find(program.body, For) if loop.intrinsic for inner in find(loop, For)
    }
    for buffer in program.temporaries:
        users = [site for site in sites(program, buffer.name) if site.accesses(buffer.name)]
        private = {
            loop_id
            for loop_id in {loop.id for site in users for loop in site.loops} - tensorized
            if is_private(program, buffer.name, loop_id)
        }
        groups: dict[int | None, tuple[list[str], list[Access]]] = {}
        for site in users:
            # A negative id marks an outer loop of an Unravel, which has no body of its own.
            depth = max(
                (
                    at + 1
                    for at, loop in enumerate(site.loops)
                    if loop.id in private and loop.id >= 0
                ),
                default=0,
            )
            _, accesses = groups.setdefault(
                site.loops[depth - 1].id if depth else None, (site.model.vars[:depth], [])
            )
            accesses += [
                access
                for access in site.accesses(buffer.name)
                if access.kind != "read" or not access.exact
            ]
        for number, (loop_id, (outer, accesses)) in enumerate(groups.items()):
            windows = stored_windows(
                buffer,
                accesses or [one for site in users for one in site.accesses(buffer.name)],
                outer,
            )
            windows = [
                window if of_sizes(window[1]) else (0, extent)
                for window, extent in zip(windows, stored_shape(buffer), strict=True)
            ]
            name = claim(buffer.name, taken) if number else buffer.name
            plan.setdefault(loop_id, []).append(
                Storage(buffer, name, *(tuple(window[at] for window in windows) for at in (0, 1)))
            )
    return plan
