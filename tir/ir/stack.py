"""Lets a walk over a deep expression recurse as far as it needs, whatever Python's limit on
recursion is.

That limit belongs to the user's process, but Python counts each thread's depth apart. So a walk
that has used its share of one thread's stack goes on in a new thread, while the old one waits.
Expressions of ordinary depth never get that far.
"""

import contextvars
import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

LEVELS_PER_CHECK = 8  # measuring the stack costs more than most levels of a walk do
COUNTS_PER_FRAME = 4  # calls through C count towards the limit too, and leave no frame to measure
MOST_LEVELS = 10_000  # a walk that gets here will never end


class _Walk(threading.local):
    # calls of recursive functions that have not returned, those of the waiting threads included
    levels = 0


_walk = _Walk()


def recursive(function: Callable[P, T]) -> Callable[P, T]:
    """Marks a function that is called once more for each level of an expression.

    One in each cycle of calls is enough.

    It must not be a generator, whose body runs only after the call has returned.
    """

    @functools.wraps(function)
    def with_room(*args: P.args, **keywords: P.kwargs) -> T:
        _walk.levels = levels = _walk.levels + 1
        try:
            if levels % LEVELS_PER_CHECK or _has_room():
                return function(*args, **keywords)
            return _on_new_stack(functools.partial(function, *args, **keywords), levels)
        finally:
            _walk.levels = levels - 1

    return with_room


def on_one_chunk(function: Callable[P, T]) -> Callable[P, T]:
    """Marks long work that is made of many walks, which then takes about a twentieth less time.

    CPython keeps frames in chunks of 16 KiB, and unmaps a chunk as soon as it is empty. So a walk
    that goes back and forth over a chunk's end pays for two system calls and a page fault each
    time. A frame of just over 512 KiB gets a chunk of twice that, and the calls that it makes use
    the rest. Pages that nothing touches cost nothing.
    """

    def with_large_frame(*args: P.args, **keywords: P.kwargs) -> T:
        return function(*args, **keywords)

    with_large_frame.__code__ = with_large_frame.__code__.replace(co_stacksize=2**16)
    return functools.wraps(function)(with_large_frame)


def _has_room() -> bool:
    try:
        sys._getframe(sys.getrecursionlimit() // COUNTS_PER_FRAME)
    except ValueError:  # the stack is not that deep
        return True
    return False


def _on_new_stack(call: Callable[[], T], levels: int) -> T:
    if levels >= MOST_LEVELS:
        raise RecursionError(f"a walk is more than {MOST_LEVELS:,} levels deep")

    def resumed() -> Any:
        _walk.levels = levels
        return call()

    context = contextvars.copy_context()  # NumPy keeps `errstate` there
    with ThreadPoolExecutor(max_workers=1) as thread:
        result: T = thread.submit(context.run, resumed).result()
    return result
