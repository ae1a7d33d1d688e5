"""Stops isl in the middle of a call, once the thread has used so much CPU time.

islpy holds the GIL, so neither a Python thread nor a signal handler runs until the call ends. A
POSIX timer does: it calls `isl_ctx_abort` on a thread of its own, and isl's next operation fails.
Only Linux has such timers.
"""

import ctypes
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tir.analysis.formula import isl

SIGEV_THREAD = 2


class _Event(ctypes.Structure):
    """`struct sigevent`. The rest is zero, which asks for a thread with the default attributes."""

    _fields_ = (
        ("argument", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_char * 64),
    )


class _Setting(ctypes.Structure):
    """`struct itimerspec`."""

    _fields_ = (
        ("period", ctypes.c_long * 2),
        ("seconds", ctypes.c_long),
        ("nanoseconds", ctypes.c_long),
    )


def _context_address() -> int | None:
    """The `isl_ctx *`, which islpy does not give out. It is the one field of its wrapper.

    nanobind keeps the wrapper inside the Python object, and its offset right after the header.
    """
    start = id(isl.DEFAULT_CONTEXT)
    offset = ctypes.c_int32.from_address(start + object.__basicsize__).value
    return ctypes.c_void_p.from_address(start + offset).value


if sys.platform == "linux":
    _timers = ctypes.PyDLL("librt.so.1", use_errno=True)
    _abort = ctypes.cast(ctypes.CDLL(isl._isl.__file__).isl_ctx_abort, ctypes.c_void_p)
    _ABORTING = _Event(argument=_context_address(), notify=SIGEV_THREAD, function=_abort)


@contextmanager
def alarm(seconds: float) -> Iterator[None]:
    """After so many seconds every operation of isl fails, until the block ends."""
    if sys.platform != "linux":
        yield
        return
    timer, left = ctypes.c_void_p(), _Setting()
    clock = time.CLOCK_THREAD_CPUTIME_ID
    if _timers.timer_create(clock, ctypes.byref(_ABORTING), ctypes.byref(timer)):
        raise OSError(ctypes.get_errno(), "no timer is left to limit a proof's time")
    whole, nanoseconds = divmod(round(seconds * 10**9), 10**9)
    _timers.timer_settime(timer, 0, ctypes.byref(_Setting((0, 0), whole, nanoseconds)), None)
    try:
        yield
    finally:
        _timers.timer_settime(timer, 0, ctypes.byref(_Setting()), ctypes.byref(left))
        if not (left.seconds or left.nanoseconds):
            _wait_for_abort()
            isl.DEFAULT_CONTEXT.resume()
        _timers.timer_delete(timer)


def _wait_for_abort() -> None:
    """The timer has run out, but its thread may not have run yet, and must not hit later work."""
    for _ in range(1000):
        if isl.DEFAULT_CONTEXT.aborted():
            return
        time.sleep(0.001)
