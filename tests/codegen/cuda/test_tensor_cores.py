"""mma.sync and wgmma, as the rules schedule them."""

from dataclasses import replace

import numpy as np
import pytest
from on_cuda import (
    AMPERE,
    HOPPER,
    assert_all_in_registers,
    assert_multiplies,
    assert_unbuildable,
    matmul_text,
    operands,
    ptx_of,
    runnable,
    without,
)

import tir
from tir.codegen import as_target
from tir.schedule import auto_schedule

CALLS = {AMPERE: "tir_mma_sync<", HOPPER: "tir_wgmma<"}
both = pytest.mark.parametrize("target", CALLS)


def kernel_of(text, target, **sizes):
    kernel = runnable(auto_schedule(tir.parse(text).specialize(**sizes), target).program, target)
    assert CALLS[target] in kernel.source
    assert_all_in_registers(kernel)
    return kernel


@both
@pytest.mark.parametrize(
    ("dtype", "order"), [("f16", "nn"), ("bf16", "nt"), ("f16", "tn"), ("bf16", "tt")]
)
def test_either_operand_transposed(target, dtype, order):
    assert_multiplies(
        kernel_of(matmul_text(dtype, order), target, M=136, N=72, K=200), dtype, order, 136, 72, 200
    )


@both
def test_symbolic_sizes(target):
    kernel = kernel_of(matmul_text("f16", "tn", "f16"), target)
    for shape in ((129, 259, 323), (3, 3, 0), (0, 5, 5), (1100, 1, 1)):
        assert_multiplies(kernel, "f16", "tn", *shape)


@both
def test_a_batch_with_an_epilogue(target):
    text = """
def f(A: f16[3, 70, 72], B: f16[72, 40], Bias: f16[40], C: f16[3, 70, 40]):
    T = tir.alloc(f32[3, 70, 40])
    for b, i, j in tir.grid(3, 70, 40):
        T[b, i, j] = tir.sum(f32(A[b, i, k]) * f32(B[k, j]) for k in range(72))
    for b, i, j in tir.grid(3, 70, 40):
        C[b, i, j] = tir.maximum(T[b, i, j] + Bias[j], 0)
"""
    kernel, (a, b, bias) = kernel_of(text, target), operands("f16", (3, 70, 72), (72, 40), (40,))
    assert len(kernel.module.kernels) == 1
    np.testing.assert_array_equal(
        kernel(a, b, bias), np.maximum(a.astype(float) @ b + bias, 0).astype(np.float16)
    )


@both
def test_adding_to_a_batch(target):
    text = """
def f(A: f16[2, 64, 72], B: f16[2, 72, 72], C: f32[2, 64, 72]):
    for b, i, j, k in tir.grid(2, 64, 72, 72):
        C[b, i, j] += f32(A[b, i, k]) * f32(B[b, k, j])
"""
    (a, b), (c,) = operands("f16", (2, 64, 72), (2, 72, 72)), operands("f32", (2, 64, 72))
    want = c + a.astype(float) @ b
    kernel_of(text, target)(a, b, c)
    np.testing.assert_array_equal(c, want)


@pytest.mark.parametrize("shape", [(5, 8, 8), (8, 8, 0)])
def test_less_than_a_fragment(shape):
    program = tir.parse(matmul_text()).specialize(**dict(zip("MNK", shape, strict=True)))
    assert_multiplies(runnable(auto_schedule(program, HOPPER).program, HOPPER), "f16", "nn", *shape)


def test_two_contracted_axes():
    text = """
def f(A: f16[3, 70, 72], B: f16[3, 72, 72], C: f32[70, 72]):
    for i, j in tir.grid(70, 72):
        C[i, j] = tir.sum(f32(A[h, i, k]) * f32(B[h, k, j]) for h in range(3) for k in range(72))
"""
    a, b = operands("f16", (3, 70, 72), (3, 72, 72))
    np.testing.assert_array_equal(kernel_of(text, HOPPER)(a, b), (a.astype(float) @ b).sum(0))


def test_a_persistent_block_carries_its_ring_across_tiles():
    program = tir.parse(matmul_text()).specialize(M=520, N=72, K=456)
    small_card = replace(as_target(HOPPER), multiprocessors=2)
    kernel = runnable(auto_schedule(program, small_card).program, HOPPER)
    assert_all_in_registers(kernel)
    assert_multiplies(kernel, "f16", "nn", 520, 72, 456)
    for statement in ("tir_ring0.wait();", "tir_ring0.acquire();", "tir_wgmma_wait<0>();"):
        with pytest.raises(
            (AssertionError, tir.CallError), match="not equal|deadlock|mbarrier|wgmma"
        ):
            assert_multiplies(without(kernel, statement), "f16", "nn", 520, 72, 456)


@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        (AMPERE, ["mma.sync.aligned.m16n8k16", "ldmatrix.sync", "cp.async.cg"]),
        (
            HOPPER,
            [
                "wgmma.mma_async.sync.aligned.m64n256k16",
                "cp.async.bulk.tensor.2d",
                "mbarrier.try_wait",
            ],
        ),
    ],
)
def test_large_kernels_hold_their_instructions(target, instructions):
    ptx = ptx_of(kernel_of(matmul_text(result="f16"), target, M=4096, N=4096, K=4096))
    assert [one for one in instructions if one not in ptx] == []


@pytest.mark.parametrize(
    ("sizes", "copies"), [((4096, 50257, 768), 1), ((4095, 4095, 4095), 2), ((4095, 4104, 776), 0)]
)
def test_only_misaligned_operands_are_copied(sizes, copies):
    kernel = kernel_of(matmul_text(result="f16"), HOPPER, **dict(zip("MNK", sizes, strict=True)))
    assert len(kernel.module.kernels) == 1 + copies


def test_a_small_odd_product_is_one_launch():
    sch = auto_schedule(tir.parse(matmul_text()).specialize(M=127, N=65, K=67), HOPPER)
    kernel = runnable(sch.program, HOPPER)
    assert len(kernel.module.kernels) == 1 and "tir_mma_sync<" in kernel.source
    assert_multiplies(kernel, "f16", "nn", 127, 65, 67)


def test_what_wgmma_needs():
    sch = auto_schedule(tir.parse(matmul_text()).specialize(M=64, N=64, K=128), HOPPER)
    assert_unbuildable(sch, "which is for the target cuda:sm_90a, not cuda:sm_80")
    sch.swizzle("A_shared", 64)
    assert_unbuildable(sch, r"cannot use A_shared: it needs swizzle\('A_shared', 128\)", HOPPER)
