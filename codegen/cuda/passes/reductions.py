"""Updates that several threads make to one element become a tree over those threads, or else
atomic.
"""

from dataclasses import replace

from tir.codegen.cuda.nodes import Across, Atomic, derived_from
from tir.codegen.cuda.passes.hazards import Access, Hazards, accesses
from tir.codegen.nodes import Alloc, Call, Store, bound_inside
from tir.errors import TargetLimit
from tir.ir.arith import is_affine
from tir.ir.expr import Load, Var, const, op
from tir.ir.nodes import Stmt
from tir.ir.operators import identity
from tir.ir.program import Buffer
from tir.ir.stmt import BLOCK_AXES, THREAD_AXES, Body, For
from tir.ir.traversal import find, variables
from tir.ir.tree import claim, touched


def combine_across_threads(kernel: Body, hazards: Hazards, taken: set[str]) -> Body:
    for access in accesses(kernel):
        store = access.stmt
        if (
            not access.is_write
            or not isinstance(store, Store)
            or not store.reducer
            or isinstance(store, Across | Atomic)
        ):
            continue
        if hazards.exists(access, access, None, THREAD_AXES, BLOCK_AXES):
            if isinstance(store, Call):
                raise TargetLimit(
                    f"several threads would update {store.target.buffer} with {store.intrinsic} at"
                    " once; use rfactor"
                )
            return combine_across_threads(
                _combined(kernel, access, store, hazards, taken), hazards, taken
            )
    return kernel


def _combined(
    kernel: Body, access: Access, store: Store, hazards: Hazards, taken: set[str]
) -> Body:
    assert store.reducer is not None
    target, path = store.target, access.path
    axes = tuple(
        axis
        for axis in THREAD_AXES
        if hazards.extents[axis] != 1 and not derived_from(path, {axis}) & variables(target)
    )
    if (
        not axes
        or touched(target.indices)
        or hazards.exists(access, access, None, set(THREAD_AXES) - set(axes), BLOCK_AXES)
    ):
        return _replaced(
            kernel, access.position, Atomic(target, store.value, store.reducer, store.guards)
        )
    # Each thread first reduces by itself, through all the loops in which nothing else uses the
    # buffer.
    depth = len(path)
    while (
        depth
        and getattr(path[depth - 1], "var", None) not in variables(target)
        and _uses(path[depth - 1], target.buffer) == 1
    ):
        depth -= 1
    partial = Buffer(claim(f"{target.buffer}_partial", taken), target.dtype, (), "local")
    anchor = (*path, store)[depth]
    inner = _replaced(
        (anchor,), (0, *access.position[depth + 1 :]), replace(store, target=partial[()])
    )
    varying = derived_from(path, set(axes)) | bound_inside(anchor)
    writers = (
        *(op("==", Var(axis), 0) for axis in axes),
        *(test for test in store.guards if is_affine(test) and not variables(test) & varying),
    )
    start = Store(partial[()], const(identity(store.reducer, target.dtype), target.dtype))
    total = Across(target, partial[()], store.reducer, axes=axes, writers=writers)
    return _replaced(
        kernel, access.position[: depth + 1], Alloc((partial,), (start, *inner, total))
    )


def _uses(stmt: Stmt, buffer: str) -> int:
    return sum(load.buffer == buffer for load in find(stmt, Load))


def _replaced(body: Body, position: tuple[int, ...], new: Stmt) -> Body:
    at, *rest = position
    old: For = body[at]  # type: ignore[assignment]
    return (
        *body[:at],
        replace(old, body=_replaced(old.body, tuple(rest), new)) if rest else new,
        *body[at + 1 :],
    )
