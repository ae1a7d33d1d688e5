"""Times a candidate."""

import math
import time
from collections.abc import Callable, Mapping

import numpy as np

from tir.codegen.benchmark import BATCH_SECONDS
from tir.codegen.kernel import Kernel
from tir.ir.program import Buffer
from tir.running.arrays import Array


def seconds_per_call(
    kernel: Kernel, args: Mapping[str, Array], sizes: Mapping[str, int], duration: float
) -> float:
    """The time of a call in the fastest burst of calls, since other work can only add time.

    A CPU's kernel writes to `args`.
    """
    values = [
        args[param.name] if isinstance(param, Buffer) else args[param.name].item()
        for param in kernel.program.params
    ]
    runner = kernel._runner
    if kernel.target.is_gpu:
        with runner.repeatable(values, sizes) as call:
            call.restore()  # the copies that it updates start empty
            return _fastest(call.run, call.wait, duration)
    # `repeatable` would write to copies, whose alignment differs from one candidate to the next.
    # So the kernel is called as users call it, with numbers for scalars and with as few sizes by
    # name as can be: the slow way into a kernel would hide a small one's time.
    shapes = {name: np.shape(args[name]) for name in runner.signature.shapes}
    implied = runner.signature.partial_sizes(shapes)
    by_name = {name: size for name, size in sizes.items() if name not in implied}
    return _fastest(lambda: kernel(*values, **by_name), lambda: None, duration)


def _fastest(call: Callable[[], object], wait: Callable[[], object], duration: float) -> float:
    call()  # the first loads the code, starts the threads and touches the scratch memory
    wait()
    best, count, end = math.inf, 1, time.perf_counter() + duration
    while best == math.inf or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        best = min(best, (time.perf_counter() - start) / count)
        count = math.ceil(BATCH_SECONDS / best)
    return best
