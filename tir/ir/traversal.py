"""The one traversal and the one rewriter, which serve every analysis and pass."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from tir.ir.expr import Expr, Op, Size, Value, Var, cast, op
from tir.ir.nodes import Node, Stmt, memoized, remembered_hash
from tir.ir.stack import recursive

T = TypeVar("T")
N = TypeVar("N", bound=Node)


def find(root: object, kind: type[N]) -> Iterator[N]:
    """Every node of one kind in a node or a tuple of nodes, parents first and in the order
    written.
    """
    if issubclass(kind, Stmt):
        return (stmt for stmt in _statements([root]) if isinstance(stmt, kind))
    return iter(_found_in([root], kind))


def _statements(pending: list[Any]) -> Iterator[Stmt]:
    while pending:
        if isinstance(node := pending.pop(), Stmt):
            yield node
        pending += reversed(
            node
            if isinstance(node, tuple | list)
            else getattr(node, "body", ()) + getattr(node, "otherwise", ())
        )


def _found_in(items: Iterable[Any], kind: type[N]) -> list[N]:
    found: list[N] = []
    for item in items:
        if type(item).__hash__ is remembered_hash:  # so it is cheap to look up
            found += _found_once(item, kind)  # type: ignore[arg-type]
        elif isinstance(item, (tuple, list)):
            found += _found_in(item, kind)
        elif isinstance(item, Node):
            found += _found_under(item, kind)
    return found


@recursive
def _found_under(node: Any, kind: type[N]) -> list[N]:
    return [node] * isinstance(node, kind) + _found_in(
        [getattr(node, name) for name in node.__match_args__], kind
    )


_found_once = memoized(_found_under)


def rebuild(node: T, change: Callable[[Any], Any]) -> T:
    """The node with `change` applied to each child.

    In a body, a statement may become a tuple of statements.
    """
    result: Any = node
    if isinstance(node, tuple):
        result = _rebuilt_items(node, change) if node else node
    elif isinstance(node, Op):
        if (args := _rebuilt_items(node.args, change)) is not node.args:
            result = remake(node, args)
    elif isinstance(node, Node):
        changed = {}
        for name in result.__match_args__:
            old = getattr(node, name)
            new = (
                rebuild(old, change)
                if isinstance(old, tuple)
                else change(old)
                if isinstance(old, Node)
                else old
            )
            if new is not old:
                changed[name] = new
        result = replace(result, **changed) if changed else node
    return result  # type: ignore[no-any-return]


@recursive
def _rebuilt_items(items: tuple[Any, ...], change: Callable[[Any], Any]) -> tuple[Any, ...]:
    parts: list[Any] = []
    for item in items:
        new = change(item) if isinstance(item, Node) else item
        parts += new if isinstance(item, Stmt) and isinstance(new, tuple) else [new]
    is_same = len(parts) == len(items) and all(map(operator.is_, parts, items))
    return items if is_same else tuple(parts)


def remake(node: Op, args: tuple[Expr, ...]) -> Expr:
    """The same operator on other operands."""
    if node.name == "cast":
        return cast(args[0], node.dtype)
    return replace(node, args=args) if node.name == "check" else op(node.name, *args)


def rewrite(root: T, rule: Callable[[Any], Any], kind: type[Node] = Node) -> T:
    """Applies `rule` to every node of one kind, children first.

    Where it returns None, the node stays.
    """
    skip = Value if issubclass(kind, Stmt) else ()

    def visit(node: Any) -> Any:
        if isinstance(node, skip):
            return node
        node = rebuild(node, visit)
        new = rule(node) if isinstance(node, kind) else None
        return node if new is None else new

    return visit(root) if isinstance(root, Node) else rebuild(root, visit)


def variables(root: object) -> set[str]:
    return {var.name for var in find(root, Var)}


def size_names(root: object) -> list[str]:
    return list(dict.fromkeys(size.name for size in find(root, Size)))
