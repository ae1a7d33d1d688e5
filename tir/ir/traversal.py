"""The one traversal and the one rewriter, which serve every analysis and pass."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from tir.ir.expr import Const, Expr, Op, Scalar, Size, Value, Var, bitcast, cast, op
from tir.ir.nodes import Node, Stmt, memoized, remembered_hash
from tir.ir.stack import recursive

T = TypeVar("T")
N = TypeVar("N", bound=Node)
LEAVES = (Var, Size, Const, Scalar)  # most nodes are these, which have nothing to look into


def find(root: object, kind: type[N]) -> Iterator[N]:
    """Every node of one kind in a node or a sequence: parents first, in the order written."""
    if issubclass(kind, Stmt):
        return _statements([root], kind)
    return iter(_found_in([root], kind))


def _statements(pending: list[Any], kind: type[N]) -> Iterator[N]:
    while pending:
        node = pending.pop()
        if isinstance(node, kind):
            yield node
        pending += (node if isinstance(node, (tuple, list)) else statements_in(node))[::-1]


def statements_in(node: object) -> tuple[Stmt, ...]:
    """The statements that stand directly in a node: its body, and then its other branch."""
    return getattr(node, "body", ()) + getattr(node, "otherwise", ())


def _found_in(items: Iterable[Any], kind: type[N]) -> list[N]:
    found: list[N] = []
    for item in items:
        how_hashed: object = type(item).__hash__
        if how_hashed is remembered_hash:  # so it is cheap to look up
            found += _found_once(item, kind)  # type: ignore[arg-type]
        elif isinstance(item, (tuple, list)):
            found += _found_in(item, kind)
        elif isinstance(item, LEAVES):
            if isinstance(item, kind):
                found.append(item)
        elif isinstance(item, Node):
            found += _found_under(item, kind)
    return found


@recursive
def _found_under(node: Any, kind: type[N]) -> list[N]:
    inside = _found_in([getattr(node, name) for name in node.__match_args__], kind)
    return [node, *inside] if isinstance(node, kind) else inside


_found_once = memoized(_found_under)


def rebuild(node: T, change: Callable[[Any], Any]) -> T:
    """The node with `change` applied to each child. If no child changes, it is the same object.

    In a body, a statement may become a tuple of statements.
    """
    result: Any = node
    if isinstance(node, tuple):
        if node:
            result = _rebuilt_items(node, change)
    elif isinstance(node, Op):
        args = _rebuilt_items(node.args, change)
        if args is not node.args:
            result = remake(node, args)
    elif isinstance(node, Node):
        result = _rebuilt_fields(node, change)
    return result  # type: ignore[no-any-return]


def _rebuilt_fields(node: Any, change: Callable[[Any], Any]) -> Any:
    changed = {}
    for name in node.__match_args__:
        old = getattr(node, name)
        if isinstance(old, Node):
            new = change(old)
        elif isinstance(old, tuple) and old:
            new = _rebuilt_items(old, change)
        else:
            continue
        if new is not old:
            changed[name] = new
    return replace(node, **changed) if changed else node


@recursive
def _rebuilt_items(items: tuple[Any, ...], change: Callable[[Any], Any]) -> tuple[Any, ...]:
    parts: list[Any] = []
    is_same = True
    for item in items:
        if isinstance(item, Node):
            new = change(item)
        else:
            new = _rebuilt_items(item, change) if type(item) is tuple else item
        if new is item:
            parts.append(item)
        elif isinstance(item, Stmt) and isinstance(new, tuple):
            parts += new
            is_same = is_same and len(new) == 1 and new[0] is item
        else:
            parts.append(new)
            is_same = False
    return items if is_same else tuple(parts)


def remake(node: Op, args: tuple[Expr, ...]) -> Expr:
    """The same operator on other operands."""
    if node.name == "cast":
        return cast(args[0], node.dtype)
    if node.name == "bitcast":
        return bitcast(args[0], node.dtype)
    return replace(node, args=args) if node.name == "check" else op(node.name, *args)


def rewrite(root: T, rule: Callable[[Any], Any], kind: type[Node] = Node) -> T:
    """Applies `rule` to every node of one kind, children first.

    Where it returns None, the node stays.
    """
    visit = _Rewriter(rule, kind).visit
    return visit(root) if isinstance(root, Node) else rebuild(root, visit)


class _Rewriter:
    """Not a closure: one that calls itself is a cycle, which only the garbage collector frees."""

    def __init__(self, rule: Callable[[Any], Any], kind: type[Node]) -> None:
        self.rule, self.kind = rule, kind
        self.skip = Value if issubclass(kind, Stmt) else ()

    def visit(self, node: Any) -> Any:
        if isinstance(node, self.skip):
            return node
        if not isinstance(node, LEAVES):
            node = rebuild(node, self.visit)
        new = self.rule(node) if isinstance(node, self.kind) else None
        return node if new is None else new


def variables(root: object) -> set[str]:
    return {var.name for var in find(root, Var)}


def size_names(root: object) -> list[str]:
    return list(dict.fromkeys(size.name for size in find(root, Size)))
