"""The one traversal and the one rewriter, which serve every analysis and pass."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from tir.ir.expr import Const, Expr, Op, Scalar, Size, Value, Var, bitcast, cast, op
from tir.ir.nodes import Node, Stmt, memo_of, per_node
from tir.ir.stack import recursive

T = TypeVar("T")
N = TypeVar("N", bound=Node)
LEAVES = (Var, Size, Const, Scalar)  # most nodes are these, which have nothing to look into


def find(root: object, kind: type[N]) -> Iterator[N]:
    """Every node of one kind in a node or a sequence: parents first, in the order written."""
    roots = root if isinstance(root, (tuple, list)) else (root,)
    return iter(_found_in(roots, kind, Value if issubclass(kind, Stmt) else LEAVES))


def statements_in(node: object) -> tuple[Stmt, ...]:
    """The statements that stand directly in a node: its body, and then its other branch."""
    return getattr(node, "body", ()) + getattr(node, "otherwise", ())


def _found_in(items: Iterable[Any], kind: type[N], closed: Any) -> list[N]:
    """Nothing of the kind is inside the nodes that are `closed`."""
    found: list[N] = []
    for item in items:
        if isinstance(item, Node):
            if isinstance(item, kind):
                found.append(item)
            if hasattr(item, "body") if closed is Value else not isinstance(item, closed):
                memo = memo_of(item)
                if kind not in memo:
                    memo[kind] = _found_under(item, kind, closed)
                found += memo[kind]
        elif isinstance(item, (tuple, list)) and item:
            found += _found_in(item, kind, closed)
    return found


@recursive
def _found_under(node: Any, kind: type[N], closed: Any) -> list[N]:
    if closed is Value:
        return _found_in(statements_in(node), kind, closed)
    return _found_in([getattr(node, name) for name in node.__match_args__], kind, closed)


def with_fields(node: N, **fields: object) -> N:
    """As `replace`, but if no field changes it is the same node, with all that is known of it."""
    for name, new in fields.items():
        if not _is_same(new, getattr(node, name)):
            return replace(node, **fields)  # type: ignore[type-var]
    return node


def _is_same(new: object, old: object) -> bool:
    if isinstance(new, tuple) and isinstance(old, tuple):
        return len(new) == len(old) and all(map(_is_same, new, old))
    return new is old or (isinstance(new, (int, str)) and new == old)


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
    fields, is_same = [], True
    for name in node.__match_args__:
        new = old = getattr(node, name)
        if isinstance(old, Node):
            new = change(old)
        elif isinstance(old, tuple) and old:
            new = _rebuilt_items(old, change)
        fields.append(new)
        is_same = is_same and new is old
    return node if is_same else type(node)(*fields)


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
    if isinstance(root, Value):
        return set(variables_of(root))
    return {var.name for var in find(root, Var)}


@per_node
def variables_of(expr: Value) -> frozenset[str]:
    return frozenset([var.name for var in find(expr, Var)])


def size_names(root: object) -> list[str]:
    return list(dict.fromkeys(size.name for size in find(root, Size)))
