"""What all nodes share. They never change, so what is computed of one can be kept with it."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from tir.ir.deferred import TEXT_OF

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


_living: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
_making = threading.RLock()
# A child must not inherit the lock from a thread that it does not have.
os.register_at_fork(
    before=_making.acquire, after_in_parent=_making.release, after_in_child=_making.release
)


def the_one(key: object, kind: type[N], *fields: object) -> N:
    """The node that has this key. If none is alive, it is made of these fields."""
    node: N | None = _living.get(key)
    if node is not None:
        return node
    node = object.__new__(kind)
    for name, value in zip(kind.__match_args__, fields, strict=True):  # type: ignore[attr-defined]
        object.__setattr__(node, name, value)
    object.__setattr__(node, "_memo", {})  # finding that a slot is empty costs more
    with _making:
        return _living.setdefault(key, node)  # type: ignore[no-any-return]


def remembered_hash(node: Any) -> int:
    """For a statement that is a key of caches, which would otherwise walk it at every lookup."""
    try:
        return node._hash  # type: ignore[no-any-return]
    except AttributeError:
        fields = tuple([getattr(node, name) for name in node.__match_args__])
        object.__setattr__(node, "_hash", found := hash(fields))
        return found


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
