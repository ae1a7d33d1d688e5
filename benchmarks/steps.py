"""What a step and a build cost, in programs of 20 and of 200 blocks."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import tir
from tir.codegen import build
from tir.schedule import Schedule


def layers(blocks: int, width: int) -> tir.Program:
    """A matmul and an activation, again and again.

    Each layer has its own sizes, so that no proof is found in a cache.
    """
    widest = width + blocks
    params = f"T0: f32[{width}, {widest}], W: f32[{widest}, {widest}], Out: f32[{width}, {width}]"
    lines = [f"def layers({params}):"]
    for at in range(0, blocks, 2):
        depth, columns = widest - at, widest - at - 2
        source, product, result = f"T{at}", f"T{at + 1}", block_name(at + 2, blocks)
        lines.append(f"    {product} = tir.alloc(f32[{width}, {columns}])")
        if result != "Out":
            lines.append(f"    {result} = tir.alloc(f32[{width}, {columns}])")
        lines += [
            f"    for i, j in tir.grid({width}, {columns}):",
            f"        {product}[i, j] = tir.sum({source}[i, k] * W[k, j] for k in range({depth}))",
            f"    for i, j in tir.grid({width}, {columns}):",
            f"        {result}[i, j] = tir.maximum({product}[i, j], 0)",
        ]
    return tir.parse("\n".join(lines))


def block_name(number: int, blocks: int) -> str:
    return f"T{number}" if number < blocks else "Out"


def scheduled(program: tir.Program, blocks: int) -> tuple[Schedule, list[float]]:
    """The schedule, and the seconds that each of its steps took."""
    sch = Schedule(program)
    seconds = []

    def timed(step: Callable[..., Any], *args: object) -> Any:
        start = time.perf_counter()
        result = step(*args)
        seconds.append(time.perf_counter() - start)
        return result

    for at in range(1, blocks, 2):
        product, activation = block_name(at, blocks), block_name(at + 1, blocks)
        i, j, k = sch.get_loops(product)
        io, ii = timed(sch.split, i, [None, 4])
        jo, ji = timed(sch.split, j, [None, 8])
        timed(sch.reorder, io, jo, k, ii, ji)
        timed(sch.reverse_compute_at, activation, jo)
        copy = timed(sch.cache_read, product, "W", "local")
        timed(sch.compute_at, copy, jo)
        timed(sch.vectorize, ji)
        timed(sch.parallel, io)
    return sch, seconds


def cold_build_seconds(program: tir.Program) -> float:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TIR_CACHE_DIR"] = cache
        start = time.perf_counter()
        build(program)
        return time.perf_counter() - start


def measured(blocks: int, width: int) -> tuple[float, float, float]:
    """Prints and returns the seconds of the median step, of the mean step and of the build."""
    sch, seconds = scheduled(layers(blocks, width), blocks)
    median, mean = statistics.median(seconds), statistics.mean(seconds)
    building = cold_build_seconds(sch.program)
    step = f"{1e3 * median:.1f} ms (median), {1e3 * mean:.1f} ms (mean)"
    print(f"{blocks} blocks: a step {step}; build {building:.1f} s")
    return median, mean, building


def main() -> None:
    few = measured(blocks=20, width=301)
    many = measured(blocks=200, width=37)
    median, mean, building = (large / small for large, small in zip(many, few, strict=True))
    print(f"200 over 20: median step {median:.2f}, mean step {mean:.2f}, build {building:.1f}")


if __name__ == "__main__":
    main()
