"""The card's runtime, on a card if there is one, and against a mock of the driver that launches in
the emulator.
"""

import contextlib
import ctypes
import importlib
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tir
from tir.codegen import Kernel, benchmark
from tir.codegen.cuda import driver
from tir.codegen.cuda.arrays import exported
from tir.codegen.cuda.emulator import EmulatedRunner
from tir.codegen.cuda.module import Module
from tir.codegen.cuda.nvrtc import compile_cubin
from tir.codegen.cuda.runner import CardRunner
from tir.errors import BuildError, CallError
from tir.schedule.tuning.timing import seconds_per_call

cu = pytest.importorskip("cuda.bindings.driver")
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


class MockDriver:
    """Its memory is main memory.

    Each call first goes to the real bindings, which convert the arguments and find no driver.
    """

    def __init__(self):
        self.calls, self.memory, self.failures, self.capability = [], {}, {}, (9, 0)
        host = """#include "host.h"
        TIR_EXPORT f64 tir_scratch_bytes(const i64* sizes) { return 0; }
        TIR_EXPORT int tir_entry(void* const* arguments, const i64* sizes, char* scratch) {
          const i64* launch = (const i64*)arguments[0];
          tir_launch(launch[0] - 1, launch + 1, launch + 4, launch[7], (void**)launch[8]);
          return 0;
        }"""
        program = tir.parse("def launch(words: i64[9]):\n    words[0] = words[1]")
        self.emulated = Kernel(
            EmulatedRunner(program, Module(DEVICE, host, ("pick", "scale"), "sm_80"))
        )

    def __getattr__(self, name):
        if not name[2].isupper() or not name.startswith("cu"):
            return getattr(cu, name)

        def function(*args):
            with pytest.raises(RuntimeError, match="(?i)cuda"):
                getattr(cu, name)(*args)
            self.calls.append((name, *args))
            return self.failures.get(name, cu.CUresult.CUDA_SUCCESS), (
                None if name in self.failures else self.answer(name, args)
            )

        return function

    def answer(self, name, args):
        match name, *args:
            case "cuDeviceGetName", *_:
                return b"Mock\0  "
            case "cuDeviceGetAttribute", attribute, _:
                return {"MAJOR": self.capability[0], "MINOR": self.capability[1]}.get(
                    attribute.name[-5:], 132
                )
            case "cuModuleGetFunction", _, kernel:
                return cu.CUfunction([b"pick", b"scale"].index(kernel) + 1)
            case "cuMemAllocAsync", size, _:
                memory = np.full(size, 0xFF, np.uint8)
                self.memory[memory.ctypes.data] = memory
                return cu.CUdeviceptr(memory.ctypes.data)
            case "cuMemFreeAsync", address, _:
                del self.memory[address]
            case (
                "cuMemcpyHtoDAsync" | "cuMemcpyDtoHAsync" | "cuMemcpyDtoDAsync",
                to,
                source,
                size,
                _,
            ):
                ctypes.memmove(to, source, size)
            case "cuMemsetD8Async", to, byte, size, _:
                ctypes.memset(to, byte, size)
            case "cuLaunchKernel", function, *shape, _, pointers, _:
                self.emulated(np.array([int(function), *shape, pointers]))
            case "cuTensorMapEncodeTiled", *_:
                return cu.CUtensorMap()
        return 1

    def named(self, name):
        return [args for called, *args in self.calls if called == name]


class MockArray:
    """Enough of a CuPy array."""

    def __init__(self, array, device=0):
        self.array, self.device = array, device

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, stream):
        self.stream = stream
        return self.array.__dlpack__()

    def __setitem__(self, index, other):
        self.array[index] = other.array


def forget_driver():
    for cache in (driver._probe, driver._primary_context, driver.functions):
        cache.cache_clear()


@pytest.fixture
def mock(monkeypatch):
    with contextlib.suppress(RuntimeError):
        cu.cuDriverGetVersion()
        pytest.skip("a real driver would get the mock's calls")
    found = MockDriver()
    monkeypatch.setattr(driver, "api", lambda: found)
    forget_driver()
    yield found
    forget_driver()
    assert not found.memory
    assert len(found.named("cuCtxPushCurrent")) == len(found.named("cuCtxPopCurrent"))


@pytest.fixture
def cupy(monkeypatch):
    streams = SimpleNamespace(get_current_stream=lambda device: SimpleNamespace(ptr=77))
    library = SimpleNamespace(
        ndarray=MockArray,
        cuda=streams,
        empty=lambda shape, dtype: MockArray(np.full(shape, 9, dtype)),
    )
    monkeypatch.setitem(sys.modules, "cupy", library)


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


def test_a_benchmark_reads_the_clock_only_when_the_card_is_idle(mock, cupy, monkeypatch):
    def clock():
        readings.append(mock.calls[-1])
        return len(readings) * 0.005

    readings, y = [], np.zeros_like(X)
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(perf_counter=clock))
    updating = Kernel(
        CardRunner(tir.parse(str(PROGRAM).replace("Y[i] =", "Y[i] +=")), gather().module)
    )
    assert updating.benchmark(MockArray(X), AT, 2.0, MockArray(y), seconds=0).calls == 5
    assert set(readings) == {("cuStreamSynchronize", 77)} and not y.any()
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


def test_tensor_maps_reach_the_driver(mock):
    encode = (
        "TensorMap m; i64 e[] = {N, 3}, s[] = {4, 208}, b[] = {32, 8}; tir_tensor_map(&m, X, 4, 2,"
        " e, s, b, 128);"
    )
    kernel = gather(before=encode)
    kernel(X, AT, 2.0), kernel(X[:0], AT[:0], 2.0)
    full, empty = (
        (
            kind.name[-6:],
            rank,
            bool(data),
            *([int(n) for n in numbers] for numbers in lists),
            swizzle.name[-4:],
        )
        for kind, rank, data, *lists, _, swizzle, _, _ in mock.named("cuTensorMapEncodeTiled")
    )
    assert full == ("UINT32", 2, True, [50, 3], [208], [32, 8], [1, 1], "128B")
    assert empty == ("UINT32", 2, True, [1, 1], [16], [32, 8], [1, 1], "128B")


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
