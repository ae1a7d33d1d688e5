"""Times a kernel."""

import math
import numbers
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tir.analysis.limits import proof_budget
from tir.analysis.work import operations
from tir.errors import CallError
from tir.ir.expr import Load, Scalar
from tir.ir.stmt import For
from tir.ir.traversal import find
from tir.running.arguments import Signature, evaluate

BATCH_SECONDS = 0.002  # beside which reading the clock, or waiting for a card, costs little
LEAST_SAMPLES = 5


@dataclass(frozen=True, repr=False)
class Timing:
    """`seconds` is the median time of a call, and `spread` half the distance between the
    quartiles.
    """

    seconds: float
    spread: float
    best: float
    calls: int
    flops: float | None  # of one call; None if they depend on data
    bytes: int

    @property
    def gflops(self) -> float | None:
        """GFLOP/s."""
        return None if self.flops is None else self.flops / self.seconds / 1e9

    @property
    def gbps(self) -> float:
        """GB/s."""
        return self.bytes / self.seconds / 1e9

    def __repr__(self) -> str:
        scale, unit = next(
            pair
            for pair in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
            if self.seconds >= pair[0]
        )
        rates = [
            f"{_rounded(rate)} {name}"
            for rate, name in ((self.gflops, "GFLOP/s"), (self.gbps, "GB/s"))
            if rate
        ]
        return ", ".join(
            [
                f"{_rounded(self.seconds / scale)} {unit} ± {self.spread / self.seconds:.1%}",
                *rates,
                f"{self.calls:,} calls",
            ]
        )


class Trial(NamedTuple):
    """One call, ready to be repeated on copies of the arguments that it writes."""

    sizes: Mapping[str, int]
    run: Callable[[], None]
    wait: Callable[[], None]  # until the calls so far are done
    restore: Callable[[], None]  # the arguments that it updates
    may_batch: bool  # whether it may run again without that


def benchmark(
    signature: Signature,
    prepare: Callable[[Any, Mapping[str, int]], AbstractContextManager[Trial]],
    args: tuple[Any, ...],
    sizes: Mapping[str, int],
    seconds: float,
    flops: float | None,
) -> Timing:
    for name, value in (("seconds", seconds), ("flops", 0 if flops is None else flops)):
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise CallError(f"{name} must be a finite number that is not negative, not {value!r}")
    with prepare(args or _made_up(signature, signature.solve({}, sizes)), sizes) as trial:
        _sample(trial, 1)  # the first call loads code, starts threads and touches pages
        batch = 1
        while trial.may_batch and _sample(trial, batch) * batch < BATCH_SECONDS:
            batch *= 2
        samples: list[float] = []
        end = time.perf_counter() + seconds
        while len(samples) < LEAST_SAMPLES or time.perf_counter() < end:
            samples.append(_sample(trial, batch))
    if flops is None:
        with proof_budget(CallError, len(list(find(signature.program.body, For)))):
            flops = operations(signature.program.specialize(**trial.sizes))
    low, median, high = map(float, np.percentile(samples, [25, 50, 75]))
    return Timing(
        median,
        (high - low) / 2,
        min(samples),
        batch * len(samples),
        flops,
        _traffic(signature, trial.sizes),
    )


def _sample(trial: Trial, calls: int) -> float:
    trial.restore()
    trial.wait()
    run, start = trial.run, time.perf_counter()
    for _ in range(calls):
        run()
    trial.wait()
    return max((time.perf_counter() - start) / calls, 1e-9)


def _traffic(signature: Signature, sizes: Mapping[str, int]) -> int:
    """The bytes that any schedule must move: each argument and constant once, or twice if it is
    both read and written.
    """
    return sum(
        buffer.dtype.bytes
        * math.prod(evaluate(extent, sizes) for extent in buffer.shape)
        * (1 + (name in signature.written and name not in signature.pure_outputs))
        for name, buffer in signature.program.buffers.items()
        if not signature.program.is_temporary(name)
    )


def _made_up(signature: Signature, sizes: Mapping[str, int]) -> list[Any]:
    """Positive floats, so that no root or logarithm meets a slow special case."""
    program, rng = signature.program, np.random.default_rng(0)
    steering = (
        [load.indices for load in find(program.body, Load)],
        [(loop.start, loop.stop) for loop in find(program.body, For)],
    )
    if [*find(steering, Load), *find(steering, Scalar)]:
        raise CallError(
            f"{program.name} takes indices or loop bounds from its arguments, so random ones will"
            " not do; pass arrays"
        )
    args = []
    for param in program.params:
        shape = signature.shape(param.name, sizes) if param.name in signature.shapes else ()
        try:
            values = (
                rng.random(shape, np.float32) + 0.5
                if param.dtype.is_float
                else rng.integers(0, 8, shape, np.uint8)
            )
            args.append(np.asarray(values, param.dtype.dtype))
        except (ValueError, MemoryError) as error:
            raise CallError(
                f"argument {param.name} of shape {shape} cannot be allocated: {error}"
            ) from None
    return args


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"
