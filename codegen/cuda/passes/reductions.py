"""Combines the updates that several threads make to one element: by a tree, or else atomically."""

from dataclasses import replace

from tir.codegen.cuda.nodes import Across, Atomic, Position
from tir.codegen.cuda.passes.hazards import Access, Hazards, accesses
from tir.codegen.nodes import Alloc, Call, Let, Store, bound_inside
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
        if not access.is_write or not isinstance(store, Store):
            continue
        if not store.reducer or isinstance(store, Across | Atomic):
            continue
        if hazards.exists(access, access, None, THREAD_AXES, BLOCK_AXES):
            if isinstance(store, Call):
                raise TargetLimit(
                    f"several threads would update {store.target.buffer} with {store.intrinsic} at"
                    " once; use rfactor"
                )
            # Positions have changed, so the search starts again.
            combined = _combined(kernel, access, store, hazards, taken)
            return combine_across_threads(combined, hazards, taken)
    return kernel


def _combined(
    kernel: Body, access: Access, store: Store, hazards: Hazards, taken: set[str]
) -> Body:
    assert store.reducer is not None
    target, path = store.target, access.path
    # The threads along these axes all update the same element.
    axes = tuple(
        axis
        for axis in THREAD_AXES
        if hazards.extents[axis] != 1 and not _derived_along(path, {axis}) & variables(target)
    )
    other_axes = set(THREAD_AXES) - set(axes)
    is_regular = axes and not touched(target.indices)
    if not is_regular or hazards.exists(access, access, None, other_axes, BLOCK_AXES):
        atomic = Atomic(target, store.value, store.reducer, store.guards)
        return _replaced(kernel, access.position, atomic)

    # Each thread first reduces by itself, through as many of the statements around it as it can.
    depth = len(path)
    while depth and _only_accumulates(path[depth - 1], target):
        depth -= 1
    outermost = (*path, store)[depth]
    partial = Buffer(claim(f"{target.buffer}_partial", taken), target.dtype, (), "local")
    start = Store(partial[()], const(identity(store.reducer, target.dtype), target.dtype))
    update = replace(store, target=partial[()])
    terms = _replaced((outermost,), (0, *access.position[depth + 1 :]), update)

    varying = _derived_along(path, set(axes)) | bound_inside(outermost)
    writers = [op("==", Var(axis), 0) for axis in axes]
    writers += [test for test in store.guards if is_affine(test) and not variables(test) & varying]
    total = Across(target, partial[()], store.reducer, axes=axes, writers=tuple(writers))
    reduction = Alloc((partial,), (start, *terms, total))
    return _replaced(kernel, access.position[: depth + 1], reduction)


def _derived_along(path: Body, names: set[str]) -> set[str]:
    """These variables, and those that the statements of a path compute from them.

    The nests beside the path do not count: they may give the same names other meanings.
    """
    found = set(names)
    for stmt in path:
        if isinstance(stmt, Let) and variables(stmt.value) & found:
            found.add(stmt.var)
    return found


def _only_accumulates(stmt: Stmt, target: Load) -> bool:
    """Whether the target is one element all through a statement, and its buffer's only use."""
    if getattr(stmt, "var", None) in variables(target):
        return False
    return sum(load.buffer == target.buffer for load in find(stmt, Load)) == 1


def _replaced(body: Body, position: Position, new: Stmt) -> Body:
    at, *deeper = position
    if deeper:
        around: For = body[at]  # type: ignore[assignment]
        new = replace(around, body=_replaced(around.body, tuple(deeper), new))
    return *body[:at], new, *body[at + 1 :]
