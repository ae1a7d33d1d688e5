"""Times one kernel."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from tir.arguments import Array
from tir.codegen.c.kernel import Kernel, words
from tir.codegen.cuda import driver
from tir.codegen.cuda.arrays import LEGACY_STREAM
from tir.codegen.cuda.kernel import CudaKernel
from tir.codegen.cuda.launcher import Launcher
from tir.stmt import Buffer

BURST = 0.002  # seconds of calls between two readings of the clock

Calls = tuple[Callable[[], object], Callable[[], object]]  # to start one, and to wait for all


def seconds_per_call(kernel: Kernel, args: Mapping[str, Array], sizes: Mapping[str, int], duration: float) -> float:
    """In the fastest burst, since whatever else runs on a machine can only add time. The kernel writes to `args`."""
    with _on_card(kernel, args, sizes) if isinstance(kernel, CudaKernel) else _on_cpu(kernel, args, sizes) as (call, wait):
        call()  # the first loads the code, starts the threads and touches the scratch memory
        wait()
        best, count, end = math.inf, 1, time.perf_counter() + duration
        while (start := time.perf_counter()) < end or best == math.inf:
            for _ in range(count):
                call()
            wait()
            best = min(best, (time.perf_counter() - start) / count)
            count = math.ceil(BURST / best)
    return best


@contextmanager
def _on_cpu(kernel: Kernel, args: Mapping[str, Array], sizes: Mapping[str, int]) -> Iterator[Calls]:
    """Sizes by name, and scalars as arrays, take the slow way into a kernel, which would hide a small one's time."""
    values = [args[param.name] if isinstance(param, Buffer) else args[param.name].item() for param in kernel.program.params]
    shown = kernel._signature.partial_sizes({name: np.shape(args[name]) for name in kernel._signature.shapes})
    hidden = {name: size for name, size in sizes.items() if name not in shown}
    yield lambda: kernel(*values, **hidden), lambda: None


@contextmanager
def _on_card(kernel: CudaKernel, args: Mapping[str, Array], sizes: Mapping[str, int]) -> Iterator[Calls]:
    """The arguments stay on the card, and the launches of a burst queue up."""
    numbers, library = kernel._size_list(sizes), kernel._library
    with driver.on_device(0), Launcher(kernel._loaded(0, driver.require_card(0)), LEGACY_STREAM) as launcher:
        pointers = []
        for param in kernel.program.params:
            array = args[param.name]
            pointers.append(launcher.allocate(array.nbytes) if isinstance(param, Buffer) else array.ctypes.data)
            if isinstance(param, Buffer):
                launcher.upload(pointers[-1], array)
        scratch = launcher.allocate(int(library.tir_scratch_bytes(words(numbers))))
        yield lambda: launcher.run(library, pointers, numbers, scratch), launcher.wait
