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
from plain_python import refused, schedule

import tir
from tir.codegen import as_target, build, profile
from tir.schedule import Schedule, auto_schedule
from tir.schedule.choices import Decisions
from tir.schedule.rules import apply_rules

CALLS = {AMPERE: "tir_mma_sync<", HOPPER: "tir_wgmma<"}
both = pytest.mark.parametrize("target", CALLS)


def kernel_of(text, target, make=runnable, **sizes):
    """With `make=build`, it is compiled only for the card."""
    kernel = make(auto_schedule(tir.parse(text).specialize(**sizes), target).program, target)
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


def test_two_blocks_of_a_cluster_share_their_loads_of_b():
    sch = Schedule(tir.parse(matmul_text()).specialize(M=250, N=72, K=200))
    sch._search = Decisions({"C.multicast": True, "C.tile": (64, 128), "C.stages": 2})
    apply_rules(sch, replace(as_target(HOPPER), multiprocessors=2))
    kernel = runnable(sch.program, HOPPER)
    assert "__cluster_dims__(2" in kernel.source and ".multicast::cluster" in ptx_of(kernel)
    assert_all_in_registers(kernel)
    assert_multiplies(kernel, "f16", "nn", 250, 72, 200)
    with pytest.raises(tir.CallError, match="not initialised"):
        assert_multiplies(without(kernel, "tir_cluster_sync();"), "f16", "nn", 250, 72, 200)

    both_shared = tir.parse(str(sch.program).replace("tma_f16", "tma_multicast_f16"))
    with pytest.raises(tir.BuildError, match=r"load the same tiles, but .* may differ"):
        build(both_shared, HOPPER)


@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        (AMPERE, ["mma.sync.aligned.m16n8k16", "ldmatrix.sync", "cp.async.cg"]),
        (
            HOPPER,
            [
                "wgmma.mma_async.sync.aligned.m64n256k16",
                "cp.async.bulk.tensor.2d",
                "cp.async.bulk.tensor.2d.global.shared::cta",
                "mbarrier.try_wait",
            ],
        ),
    ],
)
def test_large_kernels_hold_their_instructions(target, instructions):
    ptx = ptx_of(kernel_of(matmul_text(result="f16"), target, build, M=4096, N=4096, K=4096))
    assert [one for one in instructions if one not in ptx] == []


@pytest.mark.parametrize(
    ("sizes", "copies"), [((4096, 50257, 768), 1), ((4095, 4095, 4095), 2), ((4095, 4104, 776), 0)]
)
def test_only_misaligned_operands_are_copied(sizes, copies):
    named = dict(zip("MNK", sizes, strict=True))
    kernel = kernel_of(matmul_text(result="f16"), HOPPER, build, **named)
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


def test_operands_that_are_no_plain_matrices():
    """Heads in the middle of one buffer, by their own transposes, into the columns of another."""
    text = """
def f(A: bf16[70, 3, 144], C: f32[70, 192]):
    for i, h, j in tir.grid(70, 2, 64):
        C[i, h * 96 + j] = tir.sum(f32(A[i, h, k]) * f32(A[j + 5, 2, k + 8]) for k in range(128))
"""
    kernel, (a,) = kernel_of(text, HOPPER), operands("bf16", (70, 3, 144))
    assert len(kernel.module.kernels) == 1 and "tir_store_box(" in kernel.source
    want, wide = np.full((70, 2, 96), 7, np.float32), a.astype(float)
    kernel(a, got := want.reshape(70, 192).copy())
    want[..., :64] = np.einsum("ihk,jk->ihj", wide[:, :2, :128], wide[5:69, 2, 8:136])
    np.testing.assert_array_equal(got, want.reshape(70, 192))


def test_a_convolution_with_an_epilogue():
    text = """
def f(X: f16[2, 8, 8, 8], W: f16[3, 3, 8, 40], Y: f32[2, 6, 6, 40]):
    S = tir.alloc(f32[2, 6, 6, 40])
    for n, h, w, o in tir.grid(2, 6, 6, 40):
        S[n, h, w, o] = tir.sum(
            f32(X[n, h + r, w + s, c]) * f32(W[r, s, c, o])
            for r in range(3) for s in range(3) for c in range(8)
        )
    for n, h, w, o in tir.grid(2, 6, 6, 40):
        Y[n, h, w, o] = S[n, h, w, o] + h
"""
    x, w = operands("f16", (2, 8, 8, 8), (3, 3, 8, 40))
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (1, 2))
    want = np.einsum("nhwcrs,rsco->nhwo", windows, w.astype(float))
    kernel = kernel_of(text, AMPERE)
    assert len(kernel.module.kernels) == 1
    np.testing.assert_array_equal(kernel(x, w), want + np.arange(6)[:, None, None])


def test_the_second_of_two_products_reads_rows_that_the_first_has_aligned():
    text = """
def f(A: f16[64, 64], B: f16[67, 64], D: f16[67, 64], E: f32[64, 64]):
    T = tir.alloc(f32[64, 67])
    U = tir.alloc(f16[64, 67])
    for i, j in tir.grid(64, 67):
        T[i, j] = tir.sum(f32(A[i, k]) * f32(B[j, k]) for k in range(64))
    for i, j in tir.grid(64, 67):
        U[i, j] = T[i, j]
    for i, j in tir.grid(64, 64):
        E[i, j] = tir.sum(f32(U[i, k]) * f32(D[k, j]) for k in range(67))
"""
    kernel = kernel_of(text, HOPPER)
    assert len(kernel.module.kernels) == kernel.source.count("tir_wgmma<") == 2
    a, b, d = (np.sign(one) for one in operands("f16", (64, 64), (67, 64), (67, 64)))
    np.testing.assert_array_equal(kernel(a, b, d), a.astype(float) @ b.T @ d)


def test_blocks_share_a_long_sum():
    kernel = kernel_of(matmul_text(), HOPPER, M=60, N=56, K=1608)
    assert "f32[3, 64, 64]" in str(kernel.program) and len(kernel.module.kernels) == 2
    assert_multiplies(kernel, "f16", "nn", 60, 56, 1608)


@pytest.mark.parametrize(("target", "a", "b"), [(AMPERE, "u8", "i8"), (HOPPER, "i8", "u8")])
def test_bytes(target, a, b):
    text = f"""
def f(A: {a}[70, 144], B: {b}[144, 48], C: i32[70, 48]):
    for i, j in tir.grid(70, 48):
        C[i, j] = tir.sum(i32(A[i, k]) * i32(B[k, j]) for k in range(144))
"""
    rng, types = np.random.default_rng(0), {"u8": np.uint8, "i8": np.int8}
    left = rng.integers(0, 256, (70, 144)).astype(types[a])
    right = rng.integers(0, 256, (144, 48)).astype(types[b])
    np.testing.assert_array_equal(kernel_of(text, target)(left, right), left.astype(int) @ right)


def test_f32_tiles_are_read_in_vectors_with_no_conflict():
    program = tir.parse(matmul_text("f32", "nt")).specialize(M=63, N=64, K=32)
    a, b = operands("f32", (63, 32), (64, 32))
    c = np.zeros((63, 64), np.float32)
    (launch,) = profile(auto_schedule(program, AMPERE).program, AMPERE, a, b, c)
    np.testing.assert_array_equal(c, a @ b.T)
    assert (launch.shared_passes, launch.store_efficiency) == (1, 1)
    assert launch.shared_requests * 32 * 12 < 64 * 64 * 32


def through_tma(rows, buffer_rows):
    """A copy through tiles in shared memory, its loop over those, and that over a store's rows."""
    sch = schedule(f"""
def f(A: f32[32, 32], B: f32[{buffer_rows}, 32]):
    for i, j in tir.grid({rows}, 32):
        B[i, j] = A[i, j]
""")
    io, ii = sch.split(sch.get_loops("B")[0], [None, 8])
    sch.bind(sch.add_unit_loop(io), "blockIdx.x")
    sch.reverse_compute_at(store := sch.cache_write("B", "B", "shared"), io)
    sch.swizzle("B_shared", 128)
    sch.bind(sch.get_loops("B")[-1], "threadIdx.x")
    return sch, io, sch.get_loops(store)[-2]


def test_a_slot_that_plain_loads_read_is_fenced_before_tma_fills_it_again():
    sch, io, _ = through_tma(32, 32)
    sch.compute_at(load := sch.cache_read("B", "A", "shared"), io)
    sch.swizzle("A_shared", 128)
    sch.tensorize(sch.get_loops(load)[-2], "tma_f32_8")
    sch.pipeline(io, 2)
    kernel, (a,) = runnable(sch.program, HOPPER), operands("f32", (32, 32))
    np.testing.assert_array_equal(kernel(a), a)
    with pytest.raises(tir.CallError, match=r"TMA load overwrites .* no tir_fence_async"):
        without(kernel, "tir_fence_async();")(a)


def test_a_tma_store_is_clipped_only_at_the_end_of_its_buffer():
    sch, _, rows = through_tma(20, 21)
    with refused(sch, "cuts through the tile"):
        sch.tensorize(rows, "tma_store_f32_8")
    sch, _, rows = through_tma(20, 20)
    sch.tensorize(rows, "tma_store_f32_8")
    assert "tir_store_box(" in build(sch.program, HOPPER).source


def test_nothing_in_its_kernel_may_read_what_tma_stores():
    text = """
def f(A: f32[8, 32], B: f32[8, 32], C: f32[1]):
    for i, j in tir.grid(8, 32):
        B[i, j] = A[i, j]
    C[0] = B[3, 3]
"""
    sch = schedule(text)
    store = sch.cache_write("B", "B", "shared")
    sch.tensorize(sch.get_loops(store)[0], "tma_store_f32_8")
    assert_unbuildable(sch, "may land as late as its kernel's end", HOPPER)
