"""What all nodes share. They never change, so what is computed of one can be kept with it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from tir.ir.deferred import TEXT_OF
from tir.ir.stack import recursive

N = TypeVar("N")
T = TypeVar("T")


class Node:
    """The base of every IR node: a frozen dataclass that `traversal` can take apart."""

    __slots__ = ("_hash", "_memo")

    def __repr__(self) -> str:
        return str(TEXT_OF.function(self))


class Stmt(Node):
    """The base of the statements of a program, and of those that lowering adds."""

    __slots__ = ()


def remembered_hash(node: Any) -> int:
    """For nodes with children, which caches would otherwise walk at every lookup."""
    try:
        return node._hash  # type: ignore[no-any-return]
    except AttributeError:
        object.__setattr__(node, "_hash", found := _hash_of_fields(node))
        return found


@recursive
def _hash_of_fields(node: Any) -> int:
    return hash(tuple([getattr(node, name) for name in node.__match_args__]))


def memo_of(node: Any) -> dict[object, Any]:
    """What has been computed of a node, by the question."""
    memo = getattr(node, "_memo", None)
    if memo is None:
        object.__setattr__(node, "_memo", memo := {})
    return memo


def per_node(function: Callable[[N], T]) -> Callable[[N], T]:
    """Keeps a function's result in the node, where it outlasts steps that leave the node alone."""

    @functools.wraps(function)
    def remembering(node: Any) -> T:
        memo = memo_of(node)
        if function not in memo:
            memo[function] = function(node)
        return memo[function]  # type: ignore[no-any-return]

    return remembering


# For pure functions of expressions, which steps and passes ask the same of again and again.
memoized = functools.lru_cache(maxsize=2**14)
