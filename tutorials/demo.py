"""The main job from end to end: a program, its schedule, a refusal, the validation, the speed."""

import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

import tir
from tir import f32
from tir.codegen import build, validate
from tir.schedule import Schedule, auto_schedule

M, N, K = tir.sizes("M", "N", "K")


@tir.program
def matmul(A: f32[M, K], B: f32[K, N], C: f32[M, N]):
    for i, j in tir.grid(M, N):
        C[i, j] = tir.sum(A[i, k] * B[k, j] for k in range(K))


@tir.program
def diagonal_sums(A: f32[N, N]):
    for i in range(1, N):
        for j in range(N - 1):
            A[i, j] += A[i - 1, j + 1]


def show(title: str, what: object) -> None:
    print(f"\n=== {title}\n\n{what}")


def seconds_of(run: Callable[[], object]) -> float:
    return min(timeit.repeat(run, number=200, repeat=20)) / 200


def main() -> None:
    show("A program", matmul)
    awkward = matmul.specialize(M=127, N=127, K=127)
    sch = Schedule(awkward)
    sch.pad_einsum("C", [4, 16, 1])
    i, j, k = sch.get_loops("C")
    io, ii = sch.split(i, [None, 4])
    jo, ji = sch.split(j, [None, 16])
    sch.reorder(io, jo, k, ii, ji)
    sch.unroll(ii)
    sch.vectorize(ji)
    show("Steps by hand, for 127 x 127 x 127", sch.trace)
    show("What they make of it", sch.program)

    other = Schedule(diagonal_sums)
    try:
        other.reorder(*reversed(other.get_loops("A")))
    except tir.ScheduleError as error:
        show("A step that is refused", error)

    automatic = auto_schedule(awkward, "c")
    by_hand, by_rules = validate(sch.program, matmul), validate(automatic.program, matmul)
    show("Validation", f"by hand: {by_hand}\nby rules: {by_rules}")

    a, b, c = np.random.default_rng(0).standard_normal((3, 127, 127), np.float32)
    kernels = {
        "by hand": build(sch.program),
        "by rules": build(automatic.program),
        "NumPy": np.matmul,
    }
    seconds = {name: seconds_of(partial(kernel, a, b, c)) for name, kernel in kernels.items()}
    lines = [
        f"{name:9}{2e-9 * 127**3 / time:6.1f} GFLOP/s, {seconds['NumPy'] / time:.2f}x NumPy"
        for name, time in seconds.items()
    ]
    show("Speed", "\n".join(lines))


if __name__ == "__main__":
    main()
