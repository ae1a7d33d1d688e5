"""Times a kernel."""

import math
import numbers
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tir.analysis.limits import proof_budget
from tir.analysis.work import operations
from tir.codegen.runner import Repeatable, Runner
from tir.errors import CallError
from tir.ir.expr import Load, Scalar
from tir.ir.stmt import For
from tir.ir.traversal import find
from tir.running.arguments import Signature, evaluate

BATCH_SECONDS = 0.002  # beside which reading the clock, or waiting for a card, costs little
LEAST_SAMPLES = 5
TIME_UNITS = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))


@dataclass(frozen=True, repr=False)
class Timing:
    """How long one call takes, and the rates that follow."""

    seconds: float  # the median
    spread: float  # half the distance between the quartiles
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
        scale, unit = next((scale, unit) for scale, unit in TIME_UNITS if self.seconds >= scale)
        parts = [f"{_rounded(self.seconds / scale)} {unit} ± {self.spread / self.seconds:.1%}"]
        if self.gflops:
            parts.append(f"{_rounded(self.gflops)} GFLOP/s")
        if self.gbps:
            parts.append(f"{_rounded(self.gbps)} GB/s")
        return ", ".join([*parts, f"{self.calls:,} calls"])


def benchmark(
    runner: Runner,
    args: tuple[Any, ...],
    sizes: Mapping[str, int],
    seconds: float,
    flops: float | None,
) -> Timing:
    _require_amount("seconds", seconds)
    if flops is not None:
        _require_amount("flops", flops)
    signature, program = runner.signature, runner.program
    arguments = args or _made_up_arguments(signature, signature.solve({}, sizes))
    with runner.repeatable(arguments, sizes) as call:
        _sample(call, 1)  # the first call loads code, starts threads and touches pages
        batch = 1
        while call.may_batch and _sample(call, batch) * batch < BATCH_SECONDS:
            batch *= 2
        samples: list[float] = []
        end = time.perf_counter() + seconds
        while len(samples) < LEAST_SAMPLES or time.perf_counter() < end:
            samples.append(_sample(call, batch))
    if flops is None:
        with proof_budget(CallError, len(list(find(program.body, For)))):
            flops = operations(program.specialize(**call.sizes))
    low, median, high = map(float, np.percentile(samples, [25, 50, 75]))
    return Timing(
        seconds=median,
        spread=(high - low) / 2,
        best=min(samples),
        calls=batch * len(samples),
        flops=flops,
        bytes=_traffic(signature, call.sizes),
    )


def _require_amount(name: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise CallError(f"{name} must be a finite number that is not negative, not {value!r}")


def _sample(call: Repeatable, count: int) -> float:
    """The mean time of `count` runs in a row."""
    run = call.run

    def runs() -> None:
        for _ in range(count):
            run()

    call.restore()
    return max(call.seconds(runs) / count, 1e-9)


def _traffic(signature: Signature, sizes: Mapping[str, int]) -> int:
    """The bytes that any schedule must move.

    Each argument and constant counts once, or twice if it is both read and written.
    """
    total = 0
    for name, buffer in signature.program.buffers.items():
        if not signature.program.is_temporary(name):
            elements = math.prod(evaluate(extent, sizes) for extent in buffer.shape)
            is_updated = name in signature.written and name not in signature.pure_outputs
            total += elements * buffer.dtype.bytes * (2 if is_updated else 1)
    return total


def _made_up_arguments(signature: Signature, sizes: Mapping[str, int]) -> list[Any]:
    """The floats are positive, so that no root or logarithm meets a slow special case."""
    program, rng = signature.program, np.random.default_rng(0)
    indices = [load.indices for load in find(program.body, Load)]
    bounds = [(loop.start, loop.stop) for loop in find(program.body, For)]
    if [*find((indices, bounds), Load), *find((indices, bounds), Scalar)]:
        raise CallError(
            f"{program.name} takes indices or loop bounds from its arguments,"
            " so random ones will not do; pass arrays"
        )
    args = []
    for param in program.params:
        shape = signature.shape(param.name, sizes) if param.name in signature.shapes else ()
        try:
            if param.dtype.is_float:
                args.append(np.asarray(rng.random(shape, np.float32) + 0.5, param.dtype.dtype))
            else:
                args.append(np.asarray(rng.integers(0, 8, shape, np.uint8), param.dtype.dtype))
        except (ValueError, MemoryError) as error:
            raise CallError(
                f"argument {param.name} of shape {shape} cannot be allocated: {error}"
            ) from None
    return args


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"
