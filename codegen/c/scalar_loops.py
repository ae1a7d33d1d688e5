"""Which loops the C compiler must not vectorize on its own.

`tir_stay_scalar`, `tir_stay_inside` and `tir_keep_order` in vector_masks.h say why.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from tir.codegen.nodes import If, Let, Prefetch, Store, head_of
from tir.ir.arith import stride
from tir.ir.expr import Expr, Load, Op, Var
from tir.ir.nodes import Stmt
from tir.ir.stack import recursive
from tir.ir.stmt import For
from tir.ir.traversal import find, statements_in, variables
from tir.ir.tree import touched

MOST_UNROLLED = 300  # iterations; Clang unrolls no loop that costs more than this
EVEN = ("+", "-", "*", "neg")


def must_stay_scalar(loop: For, local: Collection[str]) -> bool:
    """Whether the loop's variable decides if an access happens: in the other iterations, it may lie
    outside its buffer.

    `local` are the buffers in registers or on the stack.
    """
    if _has_vectors(loop, local):
        return False  # no compiler vectorizes such a loop again
    moving = {loop.var}
    for let in find(loop.body, Let):
        if variables(let.value) & moving:
            moving.add(let.var)
    return any(_indices_in(test) & moving for test in _tests(loop))


def must_stay_inside(loop: For, local: Collection[str]) -> bool:
    """Whether an access goes by uneven steps, or backwards by more than one element."""
    if _has_vectors(loop, local):
        return False
    steps: dict[str, int | None] = {loop.var: 1}
    for stmt in find(loop.body, Stmt):
        if isinstance(stmt, Prefetch):  # it reads nothing
            continue
        own = head_of(stmt) if statements_in(stmt) else stmt
        for load in find(own, Load):
            if any((step := _step(one, steps)) is None or step < -1 for one in load.indices):
                return True
        if isinstance(stmt, Let | For):  # an inner loop may be unrolled
            first = stmt.value if isinstance(stmt, Let) else stmt.start
            if variables(first) & steps.keys():
                steps[stmt.var] = _step(first, steps)
    return False


def _step(index: Expr, steps: Mapping[str, int | None]) -> int | None:
    """By how much an index grows if the variables do by their `steps`. None if that is uneven.

    A step by a size counts as none.
    """
    parts = (*find(index, Load), *(one for one in find(index, Op) if one.name not in EVEN))
    if variables(parts) & steps.keys():
        return None
    total = 0
    for var in variables(index) & steps.keys():
        if (step := steps[var]) is None:
            return None
        total += step * (stride(index, var) or 0)
    return total


def must_keep_order(loop: For, local: Collection[str], scalars: Collection[str]) -> bool:
    """Whether one iteration may go back to an array that it has stored to.

    A loop around a long one is never vectorized. `scalars` are the buffers that are no arrays.
    """
    inner = list(find(loop.body, For))
    is_long = any(isinstance(one.extent, int) and one.extent > MOST_UNROLLED for one in inner)
    if is_long or _has_vectors(loop, local):
        return False
    stores = list(find(loop.body, Store))
    users = Counter(name for store in stores for name in touched(store))
    for store in stores:
        array = store.target.buffer
        is_update = store.reducer or array in touched((store.value, store.guards))
        if array not in scalars and (users[array] > 1 or (inner and is_update)):
            return True
    return False


def access_tests(root: object) -> list[Expr]:
    """The tests inside expressions that decide whether a buffer is read."""
    return [
        node.args[0]
        for node in find(root, Op)
        if node.name in ("select", "and", "or") and touched(node.args[1:])
    ]


def _has_vectors(loop: For, local: Collection[str]) -> bool:
    """Whether it stores whole vectors to memory, or accumulates them.

    Compilers may make scalars of all other vectors.
    """
    for vector in find(loop.body, For):
        for store in find(vector, Store) if vector.kind == "vectorized" else ():
            is_whole = stride(
                store.target.indices[0], vector.var
            ) == 1 and vector.var not in variables(store.guards)
            if is_whole and (store.reducer or store.target.buffer not in local):
                return True
    return False


def _tests(loop: For) -> Iterator[Expr]:
    """All that an access in the loop may depend on.

    The bounds of a short inner loop become tests when it is unrolled.
    """
    for inner in find(loop.body, For):
        yield from (inner.start, inner.stop)
    for branch in find(loop.body, If):
        yield branch.test
    for store in find(loop.body, Store):
        yield from store.guards
    yield from access_tests(loop.body)


@recursive
def _indices_in(test: Expr) -> set[str]:
    """The variables of a test, but for those that only say which data it reads."""
    if isinstance(test, Op):
        return set() if test.name == "check" else set().union(*map(_indices_in, test.args))
    return {test.name} if isinstance(test, Var) else set()
