"""Questions about Python's syntax trees, which need no name's value."""

import ast
from collections.abc import Iterable, Sequence, Set


def items_of(node: ast.expr) -> list[ast.expr]:
    """The items of a tuple or a list. Any other expression counts as one item."""
    return node.elts if isinstance(node, ast.Tuple | ast.List) else [node]


def plain_names(nodes: Sequence[ast.expr]) -> list[str] | None:
    """The names, unless some node is anything else."""
    names = [node.id for node in nodes if isinstance(node, ast.Name)]
    return names if len(names) == len(nodes) else None


def holds(node: ast.AST, kind: type[ast.AST]) -> bool:
    return any(isinstance(part, kind) for part in ast.walk(node))


def names_in(node: ast.AST) -> list[str]:
    """Every use of a name, repeats included."""
    return [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]


def mentions(node: ast.AST, names: Set[str]) -> bool:
    return not names.isdisjoint(names_in(node))


def stored_name(target: ast.AST) -> str | None:
    """The variable or the buffer that the target of an assignment changes."""
    match target:
        case ast.Name(name) | ast.Subscript(ast.Name(name)):
            return name
    return None


def assigned_names(body: Iterable[ast.stmt]) -> set[str]:
    """The variables and the buffers that statements change."""
    nodes = (node for stmt in body for node in ast.walk(stmt))
    targets = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
    return {name for name in map(stored_name, targets) if name is not None}


def short_lived_assignments(body: Sequence[ast.stmt]) -> set[ast.stmt]:
    """The assignments whose variable is assigned again before any other kind of statement comes."""
    found: set[ast.stmt] = set()
    assigned_later: set[str] = set()
    for stmt in reversed(body):
        if not isinstance(stmt, ast.Assign | ast.AugAssign):
            assigned_later.clear()
            continue
        target = stmt.targets[0] if isinstance(stmt, ast.Assign) else stmt.target
        if isinstance(target, ast.Name) and target.id in assigned_later:
            found.add(stmt)
        assigned_later |= assigned_names([stmt])
    return found


def is_one_store(body: Sequence[ast.stmt]) -> bool:
    """Whether statements are one store to a buffer, and no reduction, perhaps under guards."""
    match body:
        case [ast.With(body=inner) | ast.If(body=inner, orelse=[])]:
            return is_one_store(inner)
        case [ast.Assign([ast.Subscript()], value) | ast.AugAssign(ast.Subscript(), _, value)]:
            return not (isinstance(value, ast.Call) and holds(value, ast.comprehension))
    return False


def starts_after(stmt: ast.stmt, node: ast.expr) -> bool:
    return (stmt.lineno, stmt.col_offset) > (node.lineno, node.col_offset)
