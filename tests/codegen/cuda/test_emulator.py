"""Hand-written kernels.

Those that take `make` also compile for the card, and run on it if there is one.
"""

import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tir
from tir.codegen import Kernel
from tir.codegen.cuda.driver import card
from tir.codegen.cuda.emulator import EmulatedRunner
from tir.codegen.cuda.module import Module
from tir.codegen.cuda.runner import CardRunner
from tir.codegen.harness.sandbox import run_guarded
from tir.codegen.runner import aligned_empty
from tir.errors import BuildError, CallError, ValidationError

HALVES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
RANGE = np.arange(256, dtype=np.float32)


def module(
    body, types="f32 f32", threads="64", blocks="1", shared=4096, architecture="sm_80", tensor=None
):
    """A program from X to Y, and one kernel that stands for it.

    `tensor` is (rank, extents, strides, box, swizzle) of X.
    """
    x, y = types.split()
    program = tir.parse(
        f"def f(X: {x}[M], Y: {y}[N]):\n    for i in range(N):\n        Y[i] = Y[i] + 1"
    )
    device = f"""#include "tir.cuh"
extern "C" __global__ void __launch_bounds__(256)
run(const {x}* __restrict__ X, {y}* Y, const __grid_constant__ TensorMap map) {{
  const int t = threadIdx.x;
  {x}* S = ({x}*)tir_shared_memory();
  const u32 s = tir_shared_address(S);
  {body}
}}"""
    encode = (
        "const i64 e[] = {{{1}}}, s[] = {{{2}}}, b[] = {{{3}}}; tir_tensor_map(&map, X, sizeof *X,"
        " {0}, e, s, b, {4});"
    )
    host = f"""#include "host.h"
TIR_EXPORT f64 tir_scratch_bytes(const i64* sizes) {{ return 0; }}
TIR_EXPORT int tir_entry(void* const* arguments, const i64* sizes, char* scratch) {{
  {x}* X = ({x}*)arguments[0];
  TensorMap map;
  {encode.format(*tensor) if tensor else ""}
  const i64 grid[] = {{{blocks}, 1, 1}}, block[] = {{{threads}, 1, 1}};
  void* args[] = {{&X, (void*)&arguments[1], &map}};
  tir_launch(0, grid, block, {shared} + 1024, args);
  return 0;
}}"""
    return program, Module(device, host, ("run",), architecture)


def emulated(body, **options):
    return Kernel(EmulatedRunner(*module(body, **options)))


def on_card(body, **options):
    kernel = Kernel(CardRunner(*module(body, **options)))
    assert kernel.cubin.spill_bytes == {"run": 0}
    if not card() or kernel.module.architecture not in ("sm_80", card().architecture):
        pytest.skip("it compiles, but there is no card to run it on")
    return kernel


@pytest.fixture(params=[emulated, on_card])
def make(request):
    return request.param


def result(kernel, x, count, dtype=np.float32):
    kernel(x, y := np.zeros(count, dtype))
    return y


def aligned_copy(array):
    """The emulator uses it in place, so that a store to an input shows."""
    copy = aligned_empty(array.shape, array.dtype, 256)
    copy[...] = array
    return copy


def small_integers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float64)


REVERSE = "S[t] = X[t]; __syncthreads(); Y[t] = S[63 - t];"
ASYNC = """
  tir_cp_async(s + 16 * t, X + 4 * t, t % 5 * 4); tir_cp_commit();
  tir_cp_async(s + 1024 + 16 * t, X + 4 * t, 16); tir_cp_commit();
  tir_cp_wait<1>();
  f32 four[4];
  tir_load(four, S + 4 * t); tir_store(Y + 4 * t, four);"""
ASYNC_RESULT = np.where(RANGE % 4 < RANGE // 4 % 5, RANGE, 0)
TMA = """
  if (t == 0) tir_mbarrier_init(s + 4096, 2), tir_fence_async();
  __syncthreads();
  if (t == 0) tir_mbarrier_expect(s + 4096, {bytes}), tir_tma_load(s, &map, s + 4096, {corner});
  if (t == 33) tir_mbarrier_arrive(s + 4096);
  tir_mbarrier_wait(s + 4096, 0);
  for (int i = t; i < {bytes} / 4; i += 64) Y[i] = S[i];"""
WHOLE_TMA = TMA.format(bytes=1024, corner="0, 0")
HOPPER = {"architecture": "sm_90a", "shared": 4104, "tensor": (2, "32, 8", "4, 128", "32, 8", 0)}


def test_barriers_count_only_threads_that_have_not_exited(make):
    kernel = make(
        """if (t >= 40 && t < 128) return;
        S[t] = X[t]; __syncthreads();
        if (t < 40) { const f32 x = S[t + 128]; __syncwarp(); Y[t] = x; return; }
        const f32 x = S[383 - t]; tir_sync(1, 128); S[t] = x; tir_sync(1, 128);
        Y[t] = S[t ^ 64];""",
        threads="256",
    )
    assert list(result(kernel, RANGE, 256)) == [
        *range(128, 168),
        *[0] * 88,
        *(383 - (t ^ 64) for t in range(128, 256)),
    ]


def test_shuffles_and_atomics(make):
    kernel = make(
        """f64 x = X[blockIdx.x * blockDim.x + t];
        for (int d = 16; d; d /= 2) x += __shfl_xor_sync(~0u, x, d);
        if (t % 32 == 0) atomicAdd(Y, x);
        const int neighbour = __shfl_xor_sync(0xffffu << (t & 16), t, 1);
        atomicAdd(Y + 1, neighbour - t == 1 - t % 2 * 2 ? 1.0 / gridDim.x : 0.0);
        for (u64 seen = 0, old = 1; seen != old;)
          old = seen, seen = atomicCAS(
            (u64*)Y + 2, old, __double_as_longlong(fmax(__longlong_as_double(old), x)));""",
        types="f32 f64",
        blocks="4",
    )
    assert list(result(kernel, RANGE, 3, np.float64)) == [RANGE.sum(), 64, RANGE[-32:].sum()]


@pytest.mark.parametrize("half", HALVES)
def test_halves_round_to_even(make, half):
    kernel = make(
        f"const int i = blockIdx.x * 64 + t; Y[i] = {half}_widen({half}_narrow(X[i]));",
        blocks="sizes[0] / 64",
    )
    with np.errstate(all="ignore"):
        exact = np.arange(2**16, dtype=np.uint16).view(HALVES[half]).astype(np.float32)
        ties = exact / 2 + np.roll(exact, 1) / 2
        x = np.concatenate(
            [exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), exact * 3, exact / 3]
        )
        np.testing.assert_array_equal(
            result(kernel, x, len(x)), x.astype(HALVES[half]).astype(np.float32)
        )


def test_cp_async_fills_with_zeros(make):
    np.testing.assert_array_equal(result(make(ASYNC), RANGE, 256), ASYNC_RESULT)


@pytest.mark.parametrize("half", HALVES)
def test_ldmatrix_and_mma(make, half):
    kernel = make(
        f"""for (int i = t; i < 512; i += 32) S[i] = X[i];
        __syncwarp();
        u32 a[4], b[4];
        tir_ldmatrix<false>(a, s + t % 16 * 32 + t / 16 * 16);
        tir_ldmatrix<true>(b, s + 512 + t % 16 * 32 + t / 16 * 16);
        for (int j = 0; j < 2; ++j) {{
          f32 d[4] = {{1, 1, 1, 1}};
          tir_mma<{int(half == "bf16")}>(d, a, b[2 * j], b[2 * j + 1]);
          for (int e = 0; e < 4; ++e)
            Y[(t / 4 + e / 2 * 8) * 16 + j * 8 + t % 4 * 2 + e % 2] = d[e];
        }}""",
        types=f"{half} f32",
        threads="32",
    )
    a, b = x = small_integers(2, 16, 16)
    np.testing.assert_array_equal(
        result(kernel, x.astype(HALVES[half]).ravel(), 256), (a @ b + 1).ravel()
    )


@pytest.mark.parametrize(("rank", "swizzle"), [(2, 128), (3, 64), (4, 32), (5, 0)])
def test_tma_swizzles_and_fills_with_zeros(make, rank, swizzle):
    shape, box, corner = (
        (2, 2, 2, 5, 12)[-rank:],
        (2, 1, 2, 8, swizzle // 4 or 12)[-rank:],
        (1, 1, 0, -1, 4)[-rank:],
    )
    whole = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
    x = whole[..., :11]

    def text(numbers):
        return ", ".join(map(str, numbers[::-1]))

    boxed = np.pad(x, [(1, max(box[at], 2)) for at in range(rank)])
    boxed = boxed[
        tuple(slice(start + 1, start + 1 + side) for start, side in zip(corner, box, strict=True))
    ].reshape(-1, 4)
    chunks = np.arange(len(boxed))
    tensor = rank, text(x.shape), text(x.strides), text(box), swizzle
    kernel = make(
        TMA.format(bytes=boxed.nbytes, corner=text(corner)), **HOPPER | {"tensor": tensor}
    )
    np.testing.assert_array_equal(
        result(kernel, whole.ravel(), boxed.size),
        boxed[chunks ^ (chunks // 8 % (swizzle // 16 or 1))].ravel(),
    )


def test_tma_from_an_empty_array(make):
    kernel = make(WHOLE_TMA, **HOPPER | {"tensor": (2, "0, 8", "4, 0", "32, 8", 0)})
    kernel(RANGE[:0], y := RANGE.copy())
    assert not y.any()


def wgmma(n=64, half="f16", a_mn=0, b_mn=0, a_held=False):
    """X holds A[64, 64] and B[n, 64]. Each 64 x 64 box is stored as it is, or transposed.

    A may come from registers.
    """
    flags, a = (
        (b_mn, "a + 8 * k")
        if a_held
        else (f"{a_mn}, {b_mn}", f"at(s + k * {2048 if a_mn else 32})")
    )
    body = f"""
      for (int i = t; i < {(64 + n) * 64}; i += 128) {{
        const int is_mn = i < 4096 ? {a_mn} : {b_mn};
        const int row = is_mn ? i % 64 : i / 64 % 64, column = is_mn ? i / 64 % 64 : i % 64;
        S[i / 4096 * 4096 + row * 64 + (column ^ row % 8 * 8)] = X[i];
      }}
      tir_fence_async(); __syncthreads();
      const auto at = [](u32 address) {{
        return address / 16 | 512ull << 16 | 64ull << 32 | 1ull << 62;
      }};
      f32 d[{n // 2}];
      for (f32& sum : d) sum = 1;
      __align__(16) u16 a[32];
      for (int e = 0; e < 32; ++e)
        a[e] = X[(t / 32 * 16 + t % 32 / 4 + e / 2 % 2 * 8) * 64 + e / 4 * 8 + t % 4 * 2 + e % 2];
      tir_pin(a); tir_pin(d); tir_wgmma_fence();
      for (int k = 0; k < 4; ++k)
        tir_wgmma<{n}, {int(half == "bf16")}, {flags}>(
          d, {a}, at(s + 8192 + k * {2048 if b_mn else 32}));
      tir_wgmma_commit(); tir_wgmma_wait<0>(); tir_pin(d);
      #pragma unroll
      for (int e = 0; e < {n // 2}; ++e)
        Y[(t / 32 * 16 + t % 32 / 4 + e / 2 % 2 * 8) * {n} + e / 4 * 8 + t % 4 * 2 + e % 2] =
          d[e];"""
    x = small_integers(64 + n, 64)
    options = {
        "types": f"{half} f32",
        "threads": "128",
        "shared": (64 + n) * 128,
        "architecture": "sm_90a",
    }
    return body, options, x.astype(HALVES[half]).ravel(), (x[:64] @ x[64:].T + 1).ravel()


FROM_SHARED = [(64, "f16", 0, 0), (128, "bf16", 1, 0), (256, "f16", 0, 1), (256, "bf16", 1, 1)]


@pytest.mark.parametrize(
    "form", [*FROM_SHARED, (64, "bf16", 0, 0, True), (256, "f16", 0, 1, True)], ids=str
)
def test_wgmma(make, form):
    body, options, x, expected = wgmma(*form)
    np.testing.assert_array_equal(result(make(body, **options), x, len(expected)), expected)


def test_handing_registers_over_compiles():
    body = "if (t < 128) tir_release_registers<40>(); else tir_claim_registers<232>(); Y[t] = X[t];"
    Kernel(CardRunner(*module(body, architecture="sm_90a")))
    np.testing.assert_array_equal(
        result(emulated(body, threads="256", architecture="sm_90a"), RANGE, 256), RANGE
    )


@pytest.mark.parametrize(
    ("body", "options", "x", "expected", "old", "new"),
    [
        (REVERSE, {}, RANGE, RANGE[63::-1], "__syncthreads();", ""),
        (
            REVERSE + "__syncthreads(); S[t] = -1;",
            {},
            RANGE,
            RANGE[63::-1],
            "__syncthreads(); S[t] = -1;",
            "S[t] = -1;",
        ),
        (ASYNC, {}, RANGE, ASYNC_RESULT, "tir_cp_wait<1>();", ""),
        (ASYNC, {}, RANGE, ASYNC_RESULT, "tir_cp_wait<1>();", "tir_cp_wait<2>();"),
        (WHOLE_TMA, HOPPER, RANGE, RANGE, "tir_mbarrier_wait(s + 4096, 0);", "__syncthreads();"),
        (
            WHOLE_TMA,
            HOPPER,
            RANGE,
            RANGE,
            "tir_mbarrier_wait(s + 4096, 0);",
            "__syncthreads(); tir_mbarrier_wait(s + 4096, 1);",
        ),
        (*wgmma(), "tir_wgmma_wait<0>();", "__syncthreads();"),
        (*wgmma(), "tir_wgmma_commit();", ""),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_missing_barrier_or_wait_gives_a_wrong_value(
    monkeypatch, body, options, x, expected, old, new
):
    sound, broken = emulated(body, **options), emulated(body.replace(old, new), **options)
    for seed in range(4):
        monkeypatch.setenv("TIR_EMULATOR_SEED", str(seed))
        assert np.array_equal(result(sound, x, len(expected)), expected)
        assert not np.array_equal(result(broken, x, len(expected)), expected)


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        (
            "if (t < 32) __syncthreads(); else tir_sync(1, 64);",
            {},
            "deadlock.*32 at __syncthreads.*32 at bar.sync",
        ),
        ("if (t % 2) __syncthreads(); else __syncwarp();", {}, "deadlock"),
        (WHOLE_TMA.replace("4096, 1024", "4096, 2048"), HOPPER, "deadlock.*64 at an mbarrier"),
        ("tir_mbarrier_arrive(s);", HOPPER, "not initialised"),
        (
            "f32 v[4]; tir_load(v, X + 2);",
            {},
            r"kernel run, thread \(\d+, 0, 0\) of block \(0, 0, 0\): misaligned.*byte 8 .* 16",
        ),
        ("f32 v[2] = {}; tir_store(S + 1, v);", {}, "misaligned.*byte 4 of shared memory"),
        ("tir_cp_async(s, X + 1, 16);", {}, "misaligned cp.async"),
        ("u32 r[4]; tir_ldmatrix<false>(r, s + 8);", {}, "misaligned ldmatrix"),
        ("u32 r[4]; if (t) tir_ldmatrix<false>(r, s);", {}, "all 32 threads"),
        ("S[1024] = 0;", {}, "out of bounds.*byte 4096 of shared memory, which has 4096"),
        ("tir_cp_async(s + 4096, X, 16);", {}, "cp.async is out of bounds"),
        ("", {"threads": "288"}, "288 x 1 x 1 threads is past the limit of 256"),
        ("", {"blocks": "1ll << 31"}, "grid of 2147483648"),
        ("", {"shared": 163 * 1024}, "past the limit of 166912 on sm_80"),
        ("tir_fence_async();", {}, "needs sm_90a"),
        ("", HOPPER | {"tensor": (2, "30, 8", "4, 120", "32, 8", 0)}, "multiples of 16 bytes.*120"),
        ("", HOPPER | {"tensor": (2, "32, 8", "4, 128", "32, 257", 0)}, "1 to 256, not 257"),
        (
            "",
            HOPPER | {"tensor": (2, "32, 8", "4, 128", "64, 8", 128)},
            "128 bytes of its swizzle, not 256",
        ),
        (TMA.format(bytes=1024, corner="1, 0"), HOPPER, "misaligned TMA load"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_errors(body, options, message):
    kernel = emulated(body, **options)
    with pytest.raises(CallError, match=message):
        result(kernel, RANGE, 256)
    with pytest.raises(ValidationError, match=message):
        run_guarded(kernel, {"X": RANGE, "Y": RANGE}, {"M": 256, "N": 256}, at_end=True)


def planted(body, faults, **options):
    """A kernel that makes the replacement whose number is in Y[0], counted from 1.

    So one compilation serves for all the faults.
    """
    for number, (old, new, _) in enumerate(faults, 1):
        before, _, after = body.rpartition(old)
        body = f"{before} if (fault == {number}) {{ {new} }} else {{ {old} }} {after}"
    return emulated(f"const int fault = Y[0]; __syncthreads(); {body}", **options)


def assert_faults_are_errors(kernel, faults, x, count):
    for number, (_, _, message) in enumerate(faults, 1):
        with pytest.raises(CallError, match=message):
            kernel(x, np.full(count, number, np.float32))
            pytest.fail(f"fault {number} went unnoticed")


def test_misuses_of_wgmma():
    body, options, x, expected = wgmma(a_held=True)
    commit, fence = "tir_wgmma_commit();", "tir_wgmma_fence();"
    faults = [
        ("tir_fence_async();", "", "no tir_fence_async"),
        ("__syncthreads();", "", "no tir_fence_async|changed between the issue of wgmma"),
        (fence, "", "needs a tir_wgmma_fence"),
        (fence, f"{fence} d[3] = 2;", "after the last write"),
        (fence, f"{fence} a[30] ^= 1;", "after the last write"),
        (commit, f"{commit} d[0] = 0;", "accumulator was written while wgmma held it"),
        (commit, f"{commit} a[9] ^= 1;", "operand in registers was written"),
        # One warp's wait says nothing of the others.
        (
            "tir_wgmma_wait<0>();",
            "__syncthreads(); if (t > 31) __syncthreads(); tir_wgmma_wait<0>();"
            " if (t < 32) S[4096 + t] ^= 1, __syncthreads();",
            "changed between the issue of wgmma",
        ),
    ]
    kernel = planted(body, faults, **options)
    np.testing.assert_array_equal(result(kernel, x, len(expected)), expected)
    assert_faults_are_errors(kernel, faults, x, len(expected))


def test_misuses_of_the_proxies_and_of_tma_stores():
    """X is loaded, read, loaded again, doubled in place, and stored back one row further down."""
    body = """
      if (t == 0) tir_mbarrier_init(s + 4096, 1), tir_fence_async();
      __syncthreads();
      for (int turn = 0; turn < 2; ++turn) {
        if (t == 0) tir_mbarrier_expect(s + 4096, 1024), tir_tma_load(s, &map, s + 4096, 0, 0);
        tir_mbarrier_wait(s + 4096, turn);
        Y[t] = S[t]; tir_fence_async(); __syncthreads();
      }
      for (int i = t; i < 256; i += 64) S[i] *= 2;
      tir_fence_async(); /* for the store */ __syncthreads();
      if (t == 0) { tir_tma_store(s, &map, 0, 1); }
      tir_tma_store_wait();"""
    read, store = "Y[t] = S[t]; tir_fence_async();", "tir_tma_store(s, &map, 0, 1);"
    overwrites = r"TMA load overwrites byte \d+ of shared memory, which warp \d used with no tir_f"
    faults = [
        (read, "Y[t] = S[t];", overwrites),
        (read, "f32 v[4]; tir_load(v, S);", overwrites),
        (read, "u32 r[4]; tir_ldmatrix<false>(r, s);", overwrites),
        (read, "tir_fence_async(); __syncthreads(); Y[t] = S[t];", overwrites),
        (read, "Y[t] = S[1026 + t];", "out of bounds"),
        ("tir_fence_async(); /* for the store */", "", "TMA store reads .* no tir_fence_async"),
        (store, f"{store} S[0] = -1;", "changed between the issue of a TMA store"),
        (store, "tir_tma_store(s, &map, 0, -1);", "no negative coordinate"),
        ("tir_tma_store_wait();", "", "exits before it has waited"),
    ]
    kernel = planted(body, faults, **HOPPER)
    result(kernel, x := aligned_copy(np.arange(288, dtype=np.float32)), 64)
    assert list(x) == [*range(32), *range(0, 448, 2), *range(256, 288)]
    assert_faults_are_errors(kernel, faults, x, 64)


def test_each_block_starts_with_poison():
    assert np.isnan(
        result(emulated("Y[blockIdx.x] = S[0]; S[0] = 0;", threads="1", blocks="3"), RANGE, 3)
    ).all()


def test_the_seed_chooses_the_order(monkeypatch):
    kernel, orders = (
        emulated("Y[1 + (int)atomicAdd(Y, 1.f)] = blockIdx.x * 64 + t;", blocks="6"),
        [],
    )
    for seed in "010":
        monkeypatch.setenv("TIR_EMULATOR_SEED", seed)
        orders.append(list(result(kernel, RANGE, 385)[1:]))
    assert orders[0] == orders[2] != orders[1]
    assert sorted(orders[1]) == list(range(384))


def test_buffers_count_as_aligned_wherever_they_start():
    kernel = emulated("f32 v[4]; tir_load(v, X); tir_store(Y + 4 * t, v);", threads="sizes[1] / 4")
    assert list(result(kernel, RANGE[1:], 5)) == [1, 2, 3, 4, 0]
    assert list(
        run_guarded(kernel, {"X": RANGE[:7], "Y": RANGE[4:9]}, {"M": 7, "N": 5}, at_end=True)["Y"]
    ) == [0, 1, 2, 3, 8]
    with pytest.raises(ValidationError, match="element 3 of X, which has 3"):
        run_guarded(kernel, {"X": RANGE[:3], "Y": RANGE[:4]}, {"M": 3, "N": 4}, at_end=True)


def test_names_of_the_c_library_are_free():
    kernel = emulated(
        "const int errno = 1, EOF = 2, NAN = 3, I = 4, stdin = 5, M_PI = 6, linux = 7; Y[0] = errno"
        " + M_PI + linux;"
    )
    assert result(kernel, RANGE, 1) == 14


def test_pickling_and_calls_from_several_threads():
    kernel = pickle.loads(pickle.dumps(emulated(REVERSE, blocks="200")))
    assert REVERSE in kernel.source
    with ThreadPoolExecutor(2) as pool:
        for start, y in enumerate(
            pool.map(lambda start: result(kernel, RANGE + start, 64), range(8))
        ):
            np.testing.assert_array_equal(y, RANGE[63::-1] + start)


def test_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match=r"no C\+\+ compiler.*\$CXX"):
        emulated("")
