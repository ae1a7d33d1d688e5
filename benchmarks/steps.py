"""What a step and a build cost, in programs of 20 and of 200 blocks."""

import os
import statistics
import tempfile
import time

import tir
from tir.codegen import build
from tir.schedule import Schedule


def layers(blocks: int, width: int) -> tir.Program:
    """A matmul and an activation, again and again.

    Each layer has its own sizes, so that no proof is found in a cache.
    """
    lines = [
        f"def layers(T0: f32[{width}, {width + blocks}], W: f32[{width + blocks},"
        f" {width + blocks}], Out: f32[{width}, {width}]):"
    ]
    for at in range(0, blocks, 2):
        n, result = width + blocks - at - 2, f"T{at + 2}" if at + 2 < blocks else "Out"
        lines += [
            f"    {name} = tir.alloc(f32[{width}, {n}])"
            for name in (f"T{at + 1}", result)
            if name != "Out"
        ]
        lines += [
            f"    for i, j in tir.grid({width}, {n}):",
            f"        T{at + 1}[i, j] = tir.sum(T{at}[i, k] * W[k, j] for k in range({n + 2}))",
            f"    for i, j in tir.grid({width}, {n}):",
            f"        {result}[i, j] = tir.maximum(T{at + 1}[i, j], 0)",
        ]
    return tir.parse("\n".join(lines))


def scheduled(program: tir.Program, blocks: int) -> tuple[Schedule, list[float]]:
    sch, seconds = Schedule(program), []

    def step(name: str, *args: object) -> list[object]:
        start = time.perf_counter()
        result = getattr(sch, name)(*args)
        seconds.append(time.perf_counter() - start)
        return result

    for at in range(1, blocks, 2):
        i, j, k = sch.get_loops(f"T{at}")
        (io, ii), (jo, ji) = step("split", i, [None, 4]), step("split", j, [None, 8])
        step("reorder", io, jo, k, ii, ji)
        step("reverse_compute_at", f"T{at + 1}" if at + 1 < blocks else "Out", jo)
        step("compute_at", step("cache_read", f"T{at}", "W", "local"), jo)
        step("vectorize", ji)
        step("parallel", io)
    return sch, seconds


def main() -> None:
    figures = []
    for blocks, width in ((20, 301), (200, 37)):
        sch, seconds = scheduled(layers(blocks, width), blocks)
        with tempfile.TemporaryDirectory() as os.environ["TIR_CACHE_DIR"]:
            start = time.perf_counter()
            build(sch.program)
            figures.append(
                (statistics.median(seconds), statistics.mean(seconds), time.perf_counter() - start)
            )
        median, mean, built = figures[-1]
        print(
            f"{blocks} blocks: a step {1e3 * median:.1f} ms (median), {1e3 * mean:.1f} ms (mean);"
            f" build {built:.1f} s"
        )
    print(
        "200 over 20: median step {:.2f}, mean step {:.2f}, build {:.1f}".format(
            *(b / a for a, b in zip(*figures, strict=True))
        )
    )


if __name__ == "__main__":
    main()
