"""Attention as the rules schedule it for a GPU, and the values for each row that it needs beside
the fragments.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from on_cuda import (
    AMPERE,
    HOPPER,
    assert_all_in_registers,
    assert_unbuildable,
    operands,
    ptx_of,
    runnable,
)

import tir
from tir.codegen import build, profile
from tir.schedule import Schedule, auto_schedule, find_attention

MMA, WGMMA = "tir_mma_sync<", "tir_wgmma<"


def scores(q, k):
    return jnp.einsum("hqd,hkd->hqk", q, k, preferred_element_type=jnp.float32) * 0.3


def weigh(s, v):
    return jax.nn.softmax(s).astype(v.dtype) @ v


def window(q, k, v, keep, width=40):
    gap = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
    return weigh(jnp.where((gap >= 0) & (gap < width), scores(q, k), -jnp.inf), v)


def all_in_half(q, k, v, keep):
    return jax.nn.softmax(jnp.where(keep, q @ k.mT / 4, -jnp.inf)) @ v


def capped_with_a_finite_fill(q, k, v, keep):
    return weigh(
        jnp.where(keep, 3 * jnp.tanh(scores(q, k) / 3) + keep[0], np.finfo(np.float32).min), v
    )


def grouped_and_keys_first(q, k, v, keep):
    """Two heads share K and V, which is the left operand."""
    s = jnp.einsum("kd,hqd->khq", k[0], q, preferred_element_type=jnp.float32) / 4
    weights = jax.nn.softmax(jnp.where(keep[0, :, None, None], s, -jnp.inf), axis=0).astype(v.dtype)
    return jax.lax.dot_general(v[0], weights, (((0,), (0,)), ((), ())))


def heads_side_by_side(q, k, v, keep):
    """As a model has them: all are slices of each token's one row, and so are the results."""
    q, k, v = (x.reshape(len(x), 2, -1).swapaxes(0, 1) for x in jnp.split(q[0], 3, axis=1))
    return weigh(jnp.where(keep, scores(q, k), -1e4), v).swapaxes(0, 1).reshape(q.shape[1], -1)


def arrays(dtype, queries, keys, depth, width):
    rng = np.random.default_rng(0)
    q, k, v = (
        rng.standard_normal(shape).astype(dtype)
        for shape in ((2, queries, depth), (2, keys, depth), (2, keys, width))
    )
    keep = rng.random((queries, keys)) < 0.7
    keep[2:3] = keep[0, :-9] = False  # a row with no key, and one whose first tiles have none
    return q, k, v, keep


def check(function, target, args, **options):
    sch = auto_schedule(tir.from_jax(function, *args), target, **options)
    kernel, tolerance = (
        runnable(sch.program, target),
        max(4 * float(jnp.finfo(args[0].dtype).eps), 1e-5),
    )
    got, want = (
        np.asarray(one, float) for one in (kernel(*args), function(*map(jnp.asarray, args)))
    )
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    assert "fuse_reductions" in str(sch.trace) and kernel.scratch_bytes() < args[0].nbytes
    return kernel


@pytest.mark.parametrize(
    ("function", "target", "dtype", "shape", "calls"),
    [
        (all_in_half, AMPERE, "float16", (70, 83, 24, 40), (MMA, "tir_copy_async")),
        (
            capped_with_a_finite_fill,
            HOPPER,
            "bfloat16",
            (131, 141, 72, 24),
            (WGMMA, "tir_ring0.load"),
        ),
        (grouped_and_keys_first, HOPPER, "float16", (9, 141, 16, 136), (WGMMA,)),
        (
            grouped_and_keys_first,
            HOPPER,
            "bfloat16",
            (17, 75, 5, 7),
            (MMA,),
        ),  # TMA cannot load such rows
        (heads_side_by_side, HOPPER, "float16", (70, 70, 6 * 64, 1), (WGMMA,)),
        (heads_side_by_side, AMPERE, "float16", (9, 9, 6 * 24, 1), (MMA,)),
        (all_in_half, AMPERE, "float32", (70, 37, 5, 7), ()),
        (capped_with_a_finite_fill, HOPPER, "float16", (2, 300, 24, 40), ()),
        (all_in_half, AMPERE, "float16", (5, 131, 3, 260), ()),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_it_is_fused_and_keeps_its_meaning(function, target, dtype, shape, calls):
    kernel = check(function, target, arrays(jnp.dtype(dtype), *shape))
    assert all(call in kernel.source for call in calls) and "tir_atomic" not in kernel.source
    if calls:
        assert_all_in_registers(kernel)
        assert "f32* const" not in kernel.source  # no score or sum is in shared memory


@pytest.mark.parametrize("target", [AMPERE, HOPPER])
def test_tiles_outside_a_window_are_not_read(target):
    q, k, v, keep = arrays(np.float16, 300, 300, 16, 16)
    kernel = check(window, target, (q, k, v, keep))
    assert_all_in_registers(kernel)
    for key, unharmed in ((0, slice(256, None)), (299, slice(256))):
        spoiled = v.copy()
        spoiled[:, key] = np.nan
        np.testing.assert_array_equal(
            kernel(q, k, spoiled, keep)[:, unharmed], kernel(q, k, v, keep)[:, unharmed]
        )


def test_a_wide_head_keeps_its_tensor_cores_in_little_shared_memory():
    program = tir.from_jax(all_in_half, *arrays(np.float16, 64, 32, 256, 256))
    assert "mma_f16" in str(auto_schedule(program, "cuda:sm_86").trace)


def test_explain_says_why_the_tensor_cores_are_lost():
    def uncast(q, k, v, keep):
        return jax.nn.softmax(scores(q, k)) @ v

    sch = auto_schedule(tir.from_jax(uncast, *arrays(np.float16, 9, 9, 8, 8)), AMPERE)
    assert "cast the weights to the type of the values" in " ".join(sch.explain().split())


def test_between_other_kernels_it_stays_on_the_tensor_cores():
    def layer(q, k, v, keep):
        return weigh(scores(q * 2, k), v).max(1)

    sch = auto_schedule(tir.from_jax(layer, *arrays(np.float16, 9, 20, 8, 8)), HOPPER)
    assert "wgmma_f16_64_rn" in str(sch.trace)


def test_without_skipping_every_value_counts():
    q, k, v, keep = arrays(np.float32, 5, 70, 4, 4)
    v[0, -1, 0] = np.inf
    kernel = check(window, AMPERE, (q, k, v, keep), skip_neutral=False)
    assert np.isnan(kernel(q, k, v, keep)[0, :, 0]).all()


HANDWRITTEN = """
def attention(Q: {0}[M, 24], K: {0}[N, 24], V: {0}[N, 24], Out: {1}[M, 24], Lse: {1}[M]):
    S = tir.alloc({1}[M, N])
    Top = tir.alloc({1}[M])
    Sum = tir.alloc({1}[M])
    P = tir.alloc({0}[M, N])
    for i in range(M):
        for j in range(N):
            S[i, j] = tir.sum({1}(Q[i, d]) * {1}(K[j, d]) for d in range(24))
        Top[i] = tir.max(S[i, j] for j in range(N))
        Sum[i] = tir.sum(tir.exp(S[i, j] - Top[i]) for j in range(N))
        for j in range(N):
            P[i, j] = tir.exp(S[i, j] - Top[i]) / Sum[i]
        for d in range(24):
            Out[i, d] = tir.sum({1}(P[i, j]) * {1}(V[j, d]) for j in range(N))
        Lse[i] = Top[i] + tir.log(Sum[i])
"""


@pytest.mark.parametrize(
    ("types", "dtype", "tolerance"),
    [(("f16", "f32"), np.float16, 2e-3), (("f64", "f64"), float, 1e-12)],
)
def test_symbolic_lengths_and_a_result_for_each_row(types, dtype, tolerance):
    kernel = runnable(auto_schedule(tir.parse(HANDWRITTEN.format(*types)), HOPPER).program, HOPPER)
    assert (WGMMA in kernel.source) == (dtype is np.float16) and kernel.scratch_bytes(
        M=10_000, N=10_000
    ) == 0
    for queries, keys in ((131, 135), (1, 1), (3, 0), (0, 3)):
        q, k, v = np.split(
            np.random.default_rng(0).standard_normal((queries + 2 * keys, 24)).astype(dtype),
            [queries, queries + keys],
        )
        s = q.astype(float) @ k.T
        lse = np.logaddexp.reduce(s, 1)
        for got, want in zip(kernel(q, k, v), (np.exp(s - lse[:, None]) @ v, lse), strict=True):
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def test_blocks_share_the_keys_of_a_few_queries():
    program = tir.parse(HANDWRITTEN.format("f16", "f32")).specialize(M=3)
    assert "faster apart" in find_attention(program, HOPPER)[0].refusal
    scheduled = auto_schedule(program, HOPPER).program
    q, k, v = (x[0] for x in arrays(np.float16, 3, 2100, 24, 24)[:3])
    out, lse = np.zeros((3, 24), np.float32), np.zeros(3, np.float32)
    launches = profile(scheduled, HOPPER, q, k, v, out, lse)
    s = q.astype(float) @ k.T
    np.testing.assert_allclose(lse, np.logaddexp.reduce(s, 1), rtol=1e-5)
    np.testing.assert_allclose(out, np.exp(s - lse[:, None]) @ v, atol=2e-3)
    for operand in "KV":
        [reader] = [
            one for one in launches if any(f"&{operand}[" in at.text for at in one.statements)
        ]
        assert reader.blocks > 1 and reader.load_efficiency > 0.9
    assert not any(one.global_atomics + one.shared_atomics for one in launches)


def test_at_full_size_the_hot_loop_has_its_instructions_and_no_spills():
    shapes = [
        *[jax.ShapeDtypeStruct((64, 4096, 128), jnp.float16)] * 3,
        jax.ShapeDtypeStruct((), bool),
    ]
    kernel = build(
        auto_schedule(tir.from_jax(lambda *args: window(*args, 4096), *shapes), HOPPER).program,
        HOPPER,
    )
    assert_all_in_registers(kernel)
    ptx = ptx_of(kernel)
    assert (
        ptx.count("wgmma.mma_async.sync.aligned.m64n128k16") == 16
        and "cp.async.bulk.tensor.3d" in ptx
    )
    assert "tir_warp() < 8" in kernel.source and "= tir_zero();" in kernel.source
    assert 64 <= ptx.count("ex2.approx") < 72 and "max.NaN" in ptx
    assert (
        ptx.count("mul.rn.f32") >= 64
    )  # fused into the subtraction, a huge score would differ from its own maximum


AFTER_A_PRODUCT = """
def f(A: f16[32, 16], B: f16[16, 32], Out: f32[32, 32]):
    C = tir.alloc(f32[32, 32], "local")
    Least = tir.alloc(f32[32], "local")
    for i, j in tir.grid(32, 32):
        C[i, j] = tir.sum(f32(A[i, k]) * f32(B[k, j]) for k in range(16))
    for i in range(32):
        Least[i] = tir.min(C[i, j] for j in range(27) if j <= i)
    for i, j in tir.grid(32, 32):
        Out[i, j] = {}
"""


def on_one_warp(text):
    sch = Schedule(tir.parse(text))
    (io, ii), (jo, ji) = (sch.split(loop, [None, 16]) for loop in sch.get_loops("C")[:2])
    sch.reorder(io, jo, ii, ji)
    for name in "AB":
        sch.cache_read("C", name, "local")
    sch.tensorize(ii, "mma_f16_nn")
    sch.decompose_reduction("Least", sch.get_loops("Least")[0])
    return sch


@pytest.mark.parametrize("axis", "ij")
def test_a_value_for_each_row_stays_in_registers_unless_other_rows_read_it(axis):
    kernel = runnable(on_one_warp(AFTER_A_PRODUCT.format(f"C[i, j] - Least[{axis}]")).program)
    a, b = operands("f16", (32, 16), (16, 32))
    c = a.astype(float) @ b
    least = np.where(np.tri(32, 27, dtype=bool), c[:, :27], np.inf).min(1)
    np.testing.assert_array_equal(kernel(a, b), c - (least[:, None] if axis == "i" else least))
    assert ("tir_shuffled" in kernel.source, "tir_shared" in kernel.source) == (
        axis == "i",
        axis == "j",
    )


def test_an_accumulator_cannot_be_read_across_threads():
    assert_unbuildable(
        on_one_warp(AFTER_A_PRODUCT.format("C[i, j] - C[j, i] + Least[i]")),
        "C that different threads hold",
    )
