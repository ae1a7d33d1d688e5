"""Times a candidate, or estimates its time."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tir.codegen.benchmark import BATCH_SECONDS
from tir.codegen.kernel import Kernel
from tir.codegen.profiler import profile
from tir.codegen.runner import wall_seconds
from tir.ir.program import Buffer
from tir.running.arrays import Array

LAUNCH_SECONDS = 2e-6  # a round figure, so that a second launch must pay for itself
SPILLING = (
    2  # the profile does not count spills, so a kernel with any is taken to be so much slower
)


def seconds_per_call(
    kernel: Kernel, args: Mapping[str, Array], sizes: Mapping[str, int], duration: float
) -> float:
    """The time of a call in the fastest burst of calls, since other work can only add time.

    A CPU's kernel writes to `args`.
    """
    values, runner = _values(kernel, args), kernel._runner
    if kernel.target.is_gpu:
        with runner.repeatable(values, sizes) as call:
            call.restore()  # the copies that it updates start empty
            return _fastest(call.run, call.seconds, duration)
    # `repeatable` would write to copies, whose alignment differs from one candidate to the next.
    # So the kernel is called as users call it, with numbers for scalars and with as few sizes by
    # name as can be: the slow way into a kernel would hide a small one's time.
    shapes = {name: np.shape(args[name]) for name in runner.signature.shapes}
    implied = runner.signature.partial_sizes(shapes)
    by_name = {name: size for name, size in sizes.items() if name not in implied}
    return _fastest(lambda: kernel(*values, **by_name), wall_seconds, duration)


def estimated_seconds(kernel: Kernel, args: Mapping[str, Array], sizes: Mapping[str, int]) -> float:
    """What stands in for the time where there is no card.

    The bounds of a launch's units are added, so that work saved on any of them counts.
    """
    launches = profile(kernel.program, kernel.target, *_values(kernel, args), **sizes)
    seconds = LAUNCH_SECONDS * max(len(launches), 1)
    for launch in launches:
        seconds += sum(launch.bounds().values()) * (SPILLING if launch.spill_bytes else 1)
    return seconds


def _values(kernel: Kernel, args: Mapping[str, Array]) -> list[Any]:
    return [
        args[param.name] if isinstance(param, Buffer) else args[param.name].item()
        for param in kernel.program.params
    ]


def _fastest(
    call: Callable[[], object], clock: Callable[[Callable[[], object]], float], duration: float
) -> float:
    """`clock` runs some work, and gives the seconds that it took."""

    def burst() -> None:
        for _ in range(count):
            call()

    clock(call)  # the first loads the code, starts the threads and touches the scratch memory
    best, count, end = math.inf, 1, time.perf_counter() + duration
    while best == math.inf or time.perf_counter() < end:
        best = min(best, clock(burst) / count)
        count = math.ceil(BATCH_SECONDS / best)
    return best
