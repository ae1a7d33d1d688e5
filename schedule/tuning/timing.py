"""Times a candidate."""

import math
import time
from collections.abc import Callable, Mapping

import numpy as np

from tir.codegen.benchmark import BATCH_SECONDS
from tir.codegen.kernel import Kernel
from tir.ir.program import Buffer
from tir.running.arguments import Array


def seconds_per_call(
    kernel: Kernel, args: Mapping[str, Array], sizes: Mapping[str, int], duration: float
) -> float:
    """In the fastest burst, since whatever else runs on a machine can only add time.

    A CPU's kernel writes to `args`.
    """
    values = [
        args[param.name] if isinstance(param, Buffer) else args[param.name].item()
        for param in kernel.program.params
    ]
    if kernel.target.is_gpu:
        with kernel._runner.repeatable(values, sizes) as trial:
            trial.restore()  # which also gives the arguments that it updates their first values
            return _fastest(trial.run, trial.wait, duration)
    # A trial would write to copies, whose alignment differs from one candidate to the next. Sizes
    # by name, and scalars as arrays, take the slow way into a kernel, which would hide a small
    # one's time.
    shown = kernel._runner.signature.partial_sizes(
        {name: np.shape(args[name]) for name in kernel._runner.signature.shapes}
    )
    hidden = {name: size for name, size in sizes.items() if name not in shown}
    return _fastest(lambda: kernel(*values, **hidden), lambda: None, duration)


def _fastest(call: Callable[[], object], wait: Callable[[], object], duration: float) -> float:
    call()  # the first loads the code, starts the threads and touches the scratch memory
    wait()
    best, count, end = math.inf, 1, time.perf_counter() + duration
    while (start := time.perf_counter()) < end or best == math.inf:
        for _ in range(count):
            call()
        wait()
        best = min(best, (time.perf_counter() - start) / count)
        count = math.ceil(BATCH_SECONDS / best)
    return best
