"""What record.py and the tests both make. It uses only the public API, so any release can."""

import functools
import tempfile

import numpy as np

import tir
from tir import show
from tir.codegen import build, validate
from tir.pytest_plugin.target import TargetFixture
from tir.schedule import Schedule, find_attention, shard, tune

ROW_SUMS = """
def row_sums(A: f32[3, 5], S: f32[3]):
    for i in range(3):
        S[i] = tir.sum(A[i, k] for k in range(5))
"""
ATTENTION = """
def attention(Q: f32[9, 8], K: f32[9, 8], V: f32[9, 8], Out: f32[9, 8]):
    S = tir.alloc(f32[9, 9])
    Top = tir.alloc(f32[9])
    Sum = tir.alloc(f32[9])
    for i, j in tir.grid(9, 9):
        S[i, j] = tir.sum(Q[i, d] * K[j, d] for d in range(8)) if j <= i else -tir.inf
    for i in range(9):
        Top[i] = tir.max(S[i, j] for j in range(9))
    for i in range(9):
        Sum[i] = tir.sum(tir.exp(S[i, j] - Top[i]) for j in range(9))
    for i, d in tir.grid(9, 8):
        Out[i, d] = tir.sum(tir.exp(S[i, j] - Top[i]) / Sum[i] * V[j, d] for j in range(9))
"""


def program():
    return tir.parse(ROW_SUMS)


def symbolic_row_sums():
    return tir.parse(ROW_SUMS.replace("[3", "[N").replace("(3", "(N"))


def transpose():
    return tir.einsum("ij->ji", tir.f32[20, 30])


def tiles(sch):
    """A space for `tune`, whose winner no rule would write."""
    outermost = sch.get_loops(sch.program.params[-1].name)[0]
    sch.split(outermost, sch.sample_categorical([[None, 7], [1, 1]], name="factors"))


def loop():
    sch = Schedule(program())
    return sch.get(sch.get_loops("S")[0])


def cuda_kernel(emulate=False):
    return build(program(), "cuda:sm_80", emulate=emulate)


def exported():
    with tempfile.TemporaryDirectory() as folder:
        return build(program()).export(folder)


@functools.cache
def tuned():
    return tune(program(), trials=1, reference=lambda a: np.sum(a, 1), progress=False)


# Instances of the exported classes. All their public members are held.
INSTANCES = {
    "builder": lambda: tir.Builder("f"),
    "layout": lambda: tir.Layout.parse("{1,0}"),
    "program": program,
    "schedule": lambda: Schedule(program()),
    "trace": lambda: Schedule(program()).trace,
    "kernel": lambda: build(program()),
}
# What public functions return, and the members of each that the manual or a tutorial names.
RESULTS = {
    "type": (lambda: tir.f32[3], "with_layout"),
    "buffer": (lambda: program().buffers["A"], "shape"),
    "loop": (loop, "extent kind"),
    "block": (lambda: Schedule(program()).get("S"), "value"),
    "copies": (lambda: Schedule(program()).pad_einsum("S", [2, 2]), "reads write"),
    "dimensions": (
        lambda: tir.contraction_dimensions(program(), "S"),
        "batch left right contracting shape collapsible",
    ),
    "chain": (
        lambda: find_attention(tir.parse(ATTENTION))[0],
        "scores normalisers output refusal",
    ),
    "sharded": (lambda: shard(program(), ("A", 1), 2), "program combine run"),
    "report": (lambda: validate(program(), program()), "sizes runs target"),
    "timing": (
        lambda: build(program()).benchmark(seconds=0.01),
        "seconds best spread flops gflops bytes gbps",
    ),
    "exported": (exported, "source header flags"),
    "cuda_kernel": (cuda_kernel, "program source cubin scratch_bytes benchmark export"),
    "emulated_kernel": (
        lambda: cuda_kernel(emulate=True),
        "program source scratch_bytes benchmark export",
    ),
    "cubin": (lambda: cuda_kernel().cubin, "registers spill_bytes log"),
    "tuned": (tuned, "program trace seconds speedup trials hardware plot"),
    "trial": (lambda: tuned().trials[0], "status decisions seconds message elapsed"),
    "listing": (lambda: show.code(program()), "print"),
    "picture": (lambda: show.space(program()), "print save figure"),
    "target_fixture": (lambda: TargetFixture("c"), "validate check build place seed sanitize"),
}
