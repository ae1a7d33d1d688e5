"""The card's runtime, on a card if there is one, and against a mock of the driver that launches in
the emulator.
"""

import importlib
import pickle
import sys

import numpy as np
import pytest
from mock_driver import MILLISECONDS_A_LAUNCH, MockArray, cu, mock_cupy, mocked_driver

import tir
from tir.codegen import Kernel, build
from tir.codegen.cuda import driver
from tir.codegen.cuda.arrays import exported
from tir.codegen.cuda.module import Module
from tir.codegen.cuda.nvrtc import compile_cubin
from tir.codegen.cuda.runner import CardRunner
from tir.errors import BuildError, CallError
from tir.schedule.tuning.timing import seconds_per_call

needs_card = pytest.mark.skipif(driver.card() is None, reason="there is no card")

PROGRAM = tir.parse("""
def gather(X: f32[N], at: i32[N], alpha: f32, Y: f32[N]):
    for i in range(N):
        Y[i] = alpha * X[at[i]]
""")
UPDATING = tir.parse(str(PROGRAM).replace("Y[i] =", "Y[i] +="))
DEVICE = """#include "tir.cuh"
extern "C" __global__ void __launch_bounds__(32)
pick(const f32* X, const i32* at, f32* T, i64 N, int* fault) {
  const i64 i = blockIdx.x * 32 + threadIdx.x;
  if (i >= N) return;
  if (at[i] < 0 || at[i] >= N) *fault = 1;
  else T[i] = X[at[i]];
}
extern "C" __global__ void __launch_bounds__(32) scale(const f32* T, f32 alpha, f32* Y, i64 N) {
  const i64 i = blockIdx.x * 32 + threadIdx.x;
  if (i < N) Y[i] = alpha * T[i];
}"""
HOST = """#include "host.h"
TIR_EXPORT f64 tir_scratch_bytes(const i64* sizes) { return 64 + tir_lines(4.0 * sizes[0]); }
TIR_EXPORT int tir_entry(void* const* arguments, const i64* sizes, char* scratch) {
  void *X = arguments[0], *at = arguments[1], *Y = arguments[3], *T = scratch + 64;
  i64 N = sizes[0], grid[] = {N / 32 + 1, 1, 1}, block[] = {32, 1, 1};
  void *first[] = {&X, &at, &T, &N, &scratch}, *second[] = {&T, arguments[2], &Y, &N};
  tir_clear_fault((int*)scratch);
  tir_launch(0, grid, block, 0, first);
  tir_launch(1, grid, block, 0, second);
  return RESULT;
}"""
X, AT = np.arange(50, dtype=np.float32), np.arange(50, dtype=np.int32)[::-1].copy()
EXPECTED = 2 * X[AT]


def gather(is_checked=False, architecture="sm_80", before=""):
    host = HOST.replace("RESULT", "tir_read_fault((int*)scratch)" if is_checked else "0")
    return Kernel(
        CardRunner(
            PROGRAM,
            Module(
                DEVICE,
                host.replace("tir_clear", before + "tir_clear"),
                ("pick", "scale"),
                architecture,
            ),
        )
    )


@pytest.fixture
def mock(monkeypatch):
    with mocked_driver(monkeypatch) as found:
        found.emulate(Module(DEVICE, "", ("pick", "scale"), "sm_80"))
        yield found


@pytest.fixture
def cupy(monkeypatch):
    mock_cupy(monkeypatch)


@pytest.fixture
def torch(monkeypatch):
    """Its tensors in main memory pass for tensors on the card."""
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.Tensor, "__dlpack_device__", lambda tensor: (2, 0))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 77, raising=False)
    return torch


@pytest.fixture(params=["mock", pytest.param("card", marks=needs_card)])
def either(request):
    if request.param == "mock":
        request.getfixturevalue("mock")


def test_a_benchmark_leaves_the_arrays_alone(either):
    y = np.zeros_like(X)
    timing = gather(is_checked=True).benchmark(X, AT, 2.0, y, seconds=0)
    assert (timing.flops, timing.bytes) == (50, 600) and not y.any()
    with pytest.raises(CallError, match="index of X is out of bounds"):
        gather(is_checked=True).benchmark(X, AT + 1, 2.0, seconds=0)


def test_a_benchmark_takes_the_time_between_events_on_the_stream(mock, cupy):
    y, updating = np.zeros_like(X), Kernel(CardRunner(UPDATING, gather().module))
    timing = updating.benchmark(MockArray(X), AT, 2.0, MockArray(y), seconds=0)
    assert (timing.calls, timing.seconds) == (5, 2 * MILLISECONDS_A_LAUNCH / 1000)
    assert {stream for _, stream in mock.named("cuEventRecord")} == {77} and not y.any()
    assert len(mock.named("cuMemcpyHtoDAsync")) == 1 and not mock.named("cuMemcpyDtoHAsync")
    assert len(mock.named("cuLaunchKernel")) == 2 * len(mock.named("cuMemcpyDtoDAsync")) == 14


def test_the_tuner_keeps_the_arguments_on_the_card(mock):
    updating = Kernel(
        CardRunner(tir.parse(str(PROGRAM).replace("Y[i] =", "Y[i] +=")), gather().module)
    )
    args = {"X": X, "at": AT, "alpha": np.array(2, np.float32), "Y": np.zeros_like(X)}
    assert seconds_per_call(updating, args, {"N": len(X)}, duration=0) > 0
    assert [len(mock.named(f"cuMemcpy{way}Async")) for way in ("HtoD", "DtoD", "DtoH")] == [3, 1, 0]
    assert len(mock.named("cuLaunchKernel")) == 4


def test_compiling_needs_no_card():
    kernel = pickle.loads(pickle.dumps(gather()))
    assert kernel.source == DEVICE and kernel.cubin.data.startswith(b"\x7fELF")
    assert kernel.cubin.spill_bytes == {"pick": 0, "scale": 0} and all(
        0 < n < 40 for n in kernel.cubin.registers.values()
    )
    assert kernel.scratch_bytes(N=17) == 192


def test_spills_are_reported():
    source = """extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {
      float held[64];
      for (int i = 0; i < 64; ++i) held[i] = x[i];
      for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
    }"""
    cubin = compile_cubin(source, "sm_80")
    assert cubin.registers["crowded"] <= 32 and cubin.spill_bytes["crowded"] > 0


def test_build_errors(monkeypatch):
    with pytest.raises(BuildError, match='(?s)NVRTC failed.*"nonsense" is undefined'):
        compile_cubin("__global__ void f() { nonsense; }", "sm_80")
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    with pytest.raises(BuildError, match=r"the extra \[cuda\]"):
        gather()


@pytest.mark.skipif(driver.card() is not None, reason="there is a card")
def test_no_card_points_to_the_emulator():
    with pytest.raises(CallError, match="no GPU.*emulate=True"):
        gather()(X, AT, 2.0)


@pytest.mark.parametrize(
    ("capability", "architecture"),
    [((7, 5), None), ((8, 6), "sm_86"), ((9, 0), "sm_90a"), ((12, 0), "sm_120")],
)
def test_sm_80_source_is_compiled_again_for_a_newer_card(mock, capability, architecture):
    mock.capability = capability
    assert driver.card() == (architecture and driver.Card("Mock", architecture, 132))
    if architecture:
        np.testing.assert_array_equal(gather()(X, AT, 2.0), EXPECTED)
        assert mock.named("cuModuleLoadData") == [[compile_cubin(DEVICE, architecture).data]]


def test_sm_90a_runs_nowhere_else(mock):
    mock.capability = 10, 0
    with pytest.raises(CallError, match="for sm_90a only, but the Mock is sm_100"):
        gather(architecture="sm_90a")(X, AT, 2.0)


def test_numpy_arrays_are_copied_there_and_back(either):
    kernel, wide = gather(), np.zeros(100, np.float32)
    np.testing.assert_array_equal(kernel(X, AT, 2.0), EXPECTED)
    assert kernel(X.astype(">f4"), np.arange(50, dtype=np.int32)[::-1], 2, wide[::2]) is None
    np.testing.assert_array_equal(wide.reshape(50, 2).T, [EXPECTED, 0 * X])
    assert kernel(X[:0], AT[:0], 2.0).shape == (0,)


def test_a_bad_index(either):
    kernel = gather(is_checked=True)
    with pytest.raises(CallError, match="an index of X is out of bounds"):
        kernel(X, AT + 1, 2.0)
    np.testing.assert_array_equal(kernel(X, AT, 2.0), EXPECTED)


def test_arrays_on_the_card_stay_there_and_nothing_waits(mock, cupy):
    y = gather()(MockArray(X), MockArray(AT), 2.0)
    np.testing.assert_array_equal(y.array, EXPECTED)
    assert [launch[8] for launch in mock.named("cuLaunchKernel")] == [77, 77]
    assert not any("Memcpy" in name or "Synchronize" in name for name, *_ in mock.calls)


def test_strided_and_misaligned_arrays_are_copied(mock, cupy):
    shifted, wide = np.r_[X[:1], X][1:], np.zeros(100, np.float32)
    gather()(MockArray(shifted), AT, 2.0, MockArray(wide[::2]))
    np.testing.assert_array_equal(wide.reshape(50, 2).T, [EXPECTED, 0 * X])
    assert (
        exported("X", MockArray(X), -1).fits_kernels()
        and not exported("X", MockArray(shifted), -1).fits_kernels()
    )


def test_arrays_of_an_unknown_library(mock):
    kernel, x, y = gather(), MockArray(X), MockArray(0 * X)
    kernel(x, MockArray(AT), 2.0, y)
    np.testing.assert_array_equal(y.array, EXPECTED)
    assert x.stream == 1 and mock.named("cuStreamSynchronize")
    with pytest.raises(CallError, match="X must be contiguous"):
        kernel(MockArray(X[::-1]), AT, 2.0)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((MockArray(X.astype(np.float64)), AT, 2.0), "X has dtype f64, but the program takes f32"),
        ((MockArray(X), MockArray(AT[:7]), 2.0), r"at has shape \(7,\)"),
        ((MockArray(X), AT, 2.0, MockArray(X[::-1])), "output Y overlaps argument X"),
        ((MockArray(X), MockArray(AT, device=1), 2.0), "different cards: X on 0, at on 1"),
        ((MockArray(X), AT, "2"), "alpha must be a number"),
        ((MockArray(X), AT), "alpha is missing"),
    ],
)
def test_bad_arguments(mock, cupy, args, message):
    with pytest.raises(CallError, match=message):
        gather()(*args)
    assert not mock.named("cuLaunchKernel")


@pytest.mark.parametrize(
    "name",
    [
        "cuModuleLoadData",
        "cuMemAllocAsync",
        "cuMemsetD8Async",
        "cuLaunchKernel",
        "cuStreamSynchronize",
    ],
)
def test_driver_errors_are_named_and_end_the_call(mock, name):
    mock.failures[name] = cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(CallError, match=f"{name} failed with CUDA_ERROR_OUT_OF_MEMORY"):
        gather()(X, AT, 2.0)
    assert len(mock.named("cuLaunchKernel")) == {"cuLaunchKernel": 1, "cuStreamSynchronize": 2}.get(
        name, 0
    )


def test_a_tensor_map_is_aligned_and_is_encoded_once(mock, cupy):
    encode = """TensorMap m = {{0}};
    i64 e[] = {N, 3}, s[] = {4, 208}, b[] = {32, 8};
    tir_tensor_map(&m, X, 4, 2, e, s, b, 128);
    if (N && m.opaque[0] != (u64)X) return 1;"""
    kernel, other = gather(before=encode), X.copy()
    for x in (X, X, X[:7], other, X, X[:0]):
        kernel(MockArray(x), MockArray(0 * AT[: len(x)]), 2.0)
    described = []
    for to, kind, rank, data, *lists, plain, swizzle, promotion, fill in mock.named(
        "cuTensorMapEncodeTiled"
    ):
        assert to % 64 == 0 and (rank, plain, fill) == (2, 0, 0)
        assert cu.CUtensorMapDataType(kind).name.endswith("_UINT32")
        assert cu.CUtensorMapSwizzle(swizzle).name.endswith("_128B")
        assert cu.CUtensorMapL2promotion(promotion).name.endswith("_256B")
        described.append((data, *lists))
    [zeros] = mock.memory
    assert not mock.memory[zeros].any()
    assert described == [
        (X.ctypes.data, [50, 3], [208], [32, 8], [1, 1]),
        (X.ctypes.data, [7, 3], [208], [32, 8], [1, 1]),
        (other.ctypes.data, [50, 3], [208], [32, 8], [1, 1]),
        (zeros, [1, 1], [16], [32, 8], [1, 1]),
    ]


def test_constants_go_to_the_card_once(mock, cupy):
    text = """
    def f(A: i32[3], step: i32, B: i32[3]):
        Table = tir.constant(i32[3], [5, 6, 7])
        for i in range(3):
            B[i] = A[i] + Table[i] * step"""
    kernel = build(tir.parse(text), "cuda:sm_80")
    mock.emulate(kernel.module)
    for step in (1, -2):
        got = kernel(MockArray(AT[:3]), step).array
        np.testing.assert_array_equal(got, AT[:3] + step * np.array([5, 6, 7]))
    with pytest.raises(CallError, match="i32 cannot hold"):
        kernel(MockArray(AT[:3]), 2**31)
    assert len(mock.named("cuMemcpyHtoDAsync")) == len(mock.memory) == 1


def test_a_repeated_call_skips_the_checks_and_lets_nothing_wrong_through(mock, torch, monkeypatch):
    kernel, at, y = gather(is_checked=True), torch.tensor(AT), torch.zeros(50)
    kernel(0 * y, at, 1.0), kernel(0 * y, at, 1.0, y), kernel(0 * y, at, 1)
    x, version = torch.tensor(X), y._version
    with monkeypatch.context() as patch:
        patch.delattr(CardRunner, "_opened")
        assert kernel(x, at, 2.0, y) is None and y._version > version
        assert kernel(x, at, 2.0).tolist() == y.tolist() == EXPECTED.tolist()
        with pytest.raises(CallError, match="index of X is out of bounds"):
            kernel(x, at + 1, 2.0)
    assert {launch[8] for launch in mock.named("cuLaunchKernel")} == {77}
    wide = torch.tensor(np.r_[np.float32(0), X, X.repeat(2)])
    for unusual in 2 * [torch._neg_view(-x), wide[1:51], wide[52::2][:50], x]:
        assert kernel(unusual, at[-len(unusual) :], 2.0).tolist()[-2:] == [2, 0]
    for outputs, inputs in ((wide[48:98], wide[:50]), (wide[:50], wide[48:98])):
        with pytest.raises(CallError, match="output Y overlaps argument X"):
            kernel(inputs, at, 2.0, outputs)
    with pytest.raises(CallError, match="X has dtype i32"):
        kernel(at, at, 2.0)
    with pytest.warns(match="X requires grad"):
        kernel(x.requires_grad_(), at, 2.0)


def test_reading_dlpack():
    torch = pytest.importorskip("torch")
    tensor = torch.ones(4, 8, dtype=torch.bfloat16, requires_grad=True)[1:].T
    view = exported("X", tensor, -1)
    assert (view.address, view.shape, view.strides, view.dtype.name) == (
        tensor.data_ptr(),
        (8, 3),
        (2, 16),
        "bfloat16",
    )
    assert view.is_writable and not view.fits_kernels() and (view.stand_in() == 1).all()


@needs_card
@pytest.mark.parametrize("name", ["torch", "cupy", "jax.numpy"])
def test_libraries_on_the_card(name):
    library = pytest.importorskip(name)
    if (name == "torch" and not library.cuda.is_available()) or (
        name == "jax.numpy" and importlib.import_module("jax").default_backend() != "gpu"
    ):
        pytest.skip(f"this {name} has no CUDA")
    x, at = (
        library.asarray(array, **{"device": "cuda"} if name == "torch" else {})
        for array in (np.repeat(X, 2), AT)
    )
    y = gather()(x[::2], at, 2.0)
    assert type(y) is type(x) and y.__dlpack_device__()[0] == 2 and y.tolist() == EXPECTED.tolist()


@needs_card
def test_capture_in_a_graph():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    kernel, x, at, graph = (
        gather(),
        torch.zeros(50, device="cuda"),
        torch.asarray(AT, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        y = kernel(x, at, 2.0)
    x.copy_(torch.from_numpy(X))
    graph.replay()
    assert y.tolist() == EXPECTED.tolist()
