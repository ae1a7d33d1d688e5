"""The statements that only lowered programs have.

They speak of the loops' variables, and `For` stays as it is.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from tir.analysis.facts import Facts
from tir.ir.arith import is_affine, simplify
from tir.ir.dtypes import DType, index
from tir.ir.expr import (
    FALSE,
    Expr,
    Load,
    Op,
    Scalar,
    Value,
    all_of,
    conjuncts,
    is_const,
    negate,
    number,
)
from tir.ir.nodes import Node, Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, rebuild, with_fields
from tir.ir.tree import global_names

# What a kernel returns if an integer would outgrow what it computes with: at these sizes, or as it
# turns out on the way.
BAD_SIZES, TOO_LARGE = -1, -5


@dataclass(frozen=True, slots=True)
class Inline(Value):
    """An expression as text, with a `{}` for each operand. No algebra looks into it."""

    template: str
    args: tuple[Expr, ...]
    dtype: DType = index


@dataclass(frozen=True, slots=True)
class Store(Stmt):
    """A block without axes.

    The guards are evaluated in order, each only if those before it hold.
    """

    target: Load
    value: Expr
    reducer: str | None = None
    guards: tuple[Expr, ...] = ()
    # The thread loops around it whose iterations all store the same.
    same_along: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Call(Store):
    """A tensorized nest.

    The indices of the target and of the sources use the variables of `tile` as well.
    """

    intrinsic: str = ""
    roles: tuple[str, ...] = ()  # the intrinsic's names for the target and the sources
    sources: tuple[Load, ...] = ()
    tile: tuple[tuple[str, int], ...] = ()  # each variable, and its extent
    limits: tuple[Expr, ...] = ()  # the shape outside which a zero-filled source reads as 0
    ring: str = ""  # the pipeline's ring of slots that a TMA load fills, or that a wgmma reads

    @property
    def operands(self) -> dict[str, Load]:
        """The target and the sources, by their roles."""
        return dict(zip(self.roles, (self.target, *self.sources), strict=True))


@dataclass(frozen=True, slots=True)
class Check(Stmt):
    """Checks an index, if the guards hold. What follows runs only if the index is in bounds."""

    test: Op
    guards: tuple[Expr, ...] = ()  # all affine
    protects: str | None = None  # the buffer, if the index is that of a store


@dataclass(frozen=True, slots=True)
class Transpose(Stmt):
    """In a vectorized loop, loads or stores several registers.

    In each lane, the elements are neighbours in memory, in this order.
    """

    elements: tuple[Load, ...]
    registers: tuple[Load, ...]
    is_store: bool = False

    @property
    def targets(self) -> tuple[Load, ...]:
        return self.elements if self.is_store else self.registers


@dataclass(frozen=True, slots=True)
class TensorMap(Node):
    """What TMA knows of a buffer."""

    buffer: Buffer
    extents: tuple[Expr, ...]
    box: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Raw(Stmt):
    """Code as text. A load among its parts stands for its address."""

    parts: tuple[str | Expr | TensorMap, ...]
    writes: tuple[str, ...] = ()
    support: str = ""  # for the top of the file
    # Whether its addresses have the swizzle applied. Instructions that swizzle want them without.
    swizzles: bool = False


@dataclass(frozen=True, slots=True)
class Prefetch(Stmt):
    """Asks for the box of elements that starts at `corner`."""

    corner: Load
    extents: tuple[Expr, ...] = ()


@dataclass(frozen=True, slots=True)
class If(Stmt):
    test: Expr
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True, slots=True)
class Let(Stmt):
    """Names an index. If that is not affine, the passes treat it as one more variable."""

    var: str
    value: Expr
    body: Body


@dataclass(frozen=True, slots=True)
class Alloc(Stmt):
    """Storage for its body. A buffer of scope "register" is one vector."""

    buffers: tuple[Buffer, ...]
    body: Body


@dataclass(frozen=True, eq=False)
class Function:
    """A lowered group of nests. It is no node, so no pass over its caller looks into it."""

    program: Program


@dataclass(frozen=True, slots=True)
class Invoke(Stmt):
    """Calls a function. A load among the arguments stands for its address."""

    function: Function
    arguments: tuple[Load | Scalar, ...]
    writes: tuple[str, ...]
    # For each check in the function: the status that it fails with there, and the caller's for it.
    statuses: tuple[tuple[int, int], ...]


def allocating(buffers: Iterable[Buffer], body: Body) -> Body:
    """The body inside one `Alloc`, unless there are no buffers."""
    listed = tuple(buffers)
    return (Alloc(listed, body),) if listed else body


def allocated(root: object) -> dict[str, Buffer]:
    """The buffers of every `Alloc` in a statement or a body, by name."""
    return {buffer.name: buffer for alloc in find(root, Alloc) for buffer in alloc.buffers}


def under(tests: Iterable[Expr], body: Body) -> Body:
    """The body, to run only if all the tests hold."""
    test = all_of(tests)
    if is_const(test):
        return body if number(test) else ()
    return (If(test, body),) if body else ()


def with_children(stmt: Stmt, visit: Callable[[Stmt], Stmt | Body]) -> Stmt:
    """A statement with `visit` applied to the statements directly in it."""
    return rebuild(stmt, lambda child: visit(child) if isinstance(child, Stmt) else child)


def descend(stmt: Stmt, facts: Facts, visit: Callable[[Stmt, Facts], Stmt | Body]) -> Body:
    """Applies `visit` to the statements directly in one, with what is known there.

    A statement left empty is dropped.
    """

    def each(body: Body, known: Facts) -> Body:
        return rebuild(body, lambda child: visit(child, known))

    match stmt:
        case If(test, body, otherwise):
            body = each(body, facts.knowing([test]))
            otherwise = each(otherwise, facts.knowing([negate(test)]))
            if not body:
                return under([negate(test)], otherwise)
            return (with_fields(stmt, test=test, body=body, otherwise=otherwise),)
        case For() | Let() | Alloc():
            body = each(stmt.body, _known_inside(stmt, facts))
            return (with_fields(stmt, body=body),) if body else ()
    return (stmt,)


def _known_inside(stmt: For | Let | Alloc, facts: Facts) -> Facts:
    if isinstance(stmt, For):
        return facts.inside(stmt)
    if isinstance(stmt, Let) and is_affine(stmt.value):
        return facts.naming(stmt.var, stmt.value)
    return facts


def transform(program: Program, visit: Callable[[Stmt, Facts], Stmt | Body]) -> Program:
    """Applies `visit` to the outermost statements. It goes further in by calling `descend`."""
    facts = Facts.of(program)
    return replace(program, body=rebuild(program.body, lambda stmt: visit(stmt, facts)))


def head_of(stmt: Stmt) -> tuple[Expr, ...]:
    """What a statement computes before its body runs."""
    match stmt:
        case For(start=start, stop=stop):
            return start, stop
        case If(test=head) | Let(value=head) | Check(test=head):
            return (head,)
    return ()


def has_check(root: object) -> bool:
    return any(node.name == "check" for node in find(root, Op))


def bound_inside(root: object) -> set[str]:
    return {loop.var for loop in find(root, For)} | {let.var for let in find(root, Let)}


def lowered_names(program: Program) -> set[str]:
    return global_names(program) | bound_inside(program.body) | set(allocated(program.body))


def stored_to(root: object) -> set[str]:
    names = {store.target.buffer for store in find(root, Store)}
    names.update(one.buffer for moved in find(root, Transpose) for one in moved.targets)
    names.update(name for raw in find(root, Raw) for name in raw.writes)
    names.update(name for call in find(root, Invoke) for name in call.writes)
    return names


def settle(stmt: Stmt, facts: Facts) -> Body:
    """Removes every test that the facts decide."""
    match stmt:
        case Store() | Check():
            guards: list[Expr] = []
            for guard in stmt.guards:
                guards += conjuncts(facts.decide(guard))
                facts = facts.knowing([guard])
            if FALSE in guards:
                return ()
            store = facts.decide(with_fields(stmt, guards=()))
            return (with_fields(store, guards=tuple(guards)),)
        case If(_, body, otherwise):
            test = facts.decide(stmt.test)
            if is_const(test):
                taken = body if number(test) else otherwise
                return rebuild(taken, lambda child: settle(child, facts))
            stmt = with_fields(stmt, test=test)
        case For(_, start, stop):
            stmt = with_fields(stmt, start=facts.decide(start), stop=facts.decide(stop))
        case Prefetch():
            stmt = simplify(stmt, facts.ranges)
    return descend(stmt, facts, settle)
