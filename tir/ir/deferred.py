"""The three functions that a method of a node or a type calls, but that a later module defines.

`repr(node)` needs the printer, `f32(x)` needs expressions, and `f32[M, N]` needs layouts, while
each of those needs the class that has the method. The package's `__init__` loads all three modules.
"""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Deferred:
    function: Callable[..., Any]

    def define(self, function: F) -> F:
        self.function = function
        return function


TEXT_OF = Deferred()
CAST = Deferred()
BUFFER_TYPE = Deferred()
