"""A mock of NVIDIA's driver whose memory is main memory, and enough of CuPy to go with it."""

import contextlib
import ctypes
import gc
import sys
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint8, c_uint32, c_uint64, c_void_p
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import tir
from tir.codegen import Kernel
from tir.codegen.cuda import driver
from tir.codegen.cuda.emulator import EmulatedRunner

cu = pytest.importorskip("cuda.bindings.driver")

# The parameters of the functions that C calls, as cuda.h has them.
PROTOTYPES = {
    "cuCtxPushCurrent": (c_uint64,),
    "cuCtxPopCurrent": (c_void_p,),
    "cuLaunchKernel": (c_uint64, *[c_uint32] * 7, c_uint64, c_uint64, c_uint64),
    "cuTensorMapEncodeTiled": (
        *(c_uint64, c_int, c_uint32, c_uint64),
        *[POINTER(c_uint64)] * 2,
        *[POINTER(c_uint32)] * 2,
        *[c_int] * 4,
    ),
    "cuMemsetD8Async": (c_uint64, c_uint8, c_uint64, c_uint64),
    "cuMemcpyDtoHAsync": (c_uint64,) * 4,
    "cuStreamSynchronize": (c_uint64,),
}
LAUNCHING = tir.parse("def launch(words: i64[9]):\n    words[0] = words[1]")
LAUNCHING_HOST = """#include "host.h"
TIR_EXPORT f64 tir_scratch_bytes(const i64* sizes) { return 0; }
TIR_EXPORT int tir_entry(void* const* arguments, const i64* sizes, char* scratch) {
  const i64* launch = (const i64*)arguments[0];
  tir_launch(launch[0] - 1, launch + 1, launch + 4, launch[7], (void**)launch[8]);
  return 0;
}"""
MILLISECONDS_A_LAUNCH = 3


class MockDriver:
    """It launches the kernels of the module that it is told to `emulate`, if any.

    Each call from Python first goes to the real bindings, which convert the arguments and find no
    driver.
    """

    def __init__(self):
        self.calls, self.memory, self.failures, self.capability = [], {}, {}, (9, 0)
        self.kernels, self.emulated, self.events = [], None, []
        self.for_c = {name: self._for_c(name) for name in PROTOTYPES}

    def emulate(self, module):
        self.kernels = [name.encode() for name in module.kernels]
        self.emulated = Kernel(EmulatedRunner(LAUNCHING, replace(module, host=LAUNCHING_HOST)))

    def __getattr__(self, name):
        if not name[2].isupper() or not name.startswith("cu"):
            return getattr(cu, name)

        def function(*args):
            with pytest.raises(RuntimeError, match="(?i)cuda"):
                getattr(cu, name)(*args)
            return self._called(name, args)

        return function

    def _for_c(self, name):
        def function(*args):
            if name == "cuTensorMapEncodeTiled":
                to, kind, rank, data, extents, strides, box, steps, *options = args
                lists = extents[:rank], strides[: rank - 1], box[:rank], steps[:rank]
                args = to, kind, rank, data, *lists, *options
            return int(self._called(name, args)[0])

        return CFUNCTYPE(c_int, *PROTOTYPES[name])(function)

    def _called(self, name, args):
        self.calls.append((name, *args))
        if name in self.failures:
            return self.failures[name], None
        return cu.CUresult.CUDA_SUCCESS, self._answer(name, args)

    def _answer(self, name, args):
        match name, *args:
            case "cuGetProcAddress", function, *_:
                return ctypes.cast(self.for_c[function.decode()], c_void_p).value
            case "cuDeviceGetName", *_:
                return b"Mock\0  "
            case "cuDeviceGetAttribute", attribute, _:
                major, minor = self.capability
                return {"MAJOR": major, "MINOR": minor}.get(attribute.name[-5:], 132)
            case "cuModuleGetFunction", _, kernel if self.emulated:
                return cu.CUfunction(self.kernels.index(kernel) + 1)
            case "cuMemAlloc" | "cuMemAllocAsync", size, *_:
                memory = np.full(size, 0xFF, np.uint8)
                self.memory[memory.ctypes.data] = memory
                return cu.CUdeviceptr(memory.ctypes.data)
            case "cuMemFree" | "cuMemFreeAsync", address, *_:
                del self.memory[address]
            case copy, to, source, size, _ if copy.startswith("cuMemcpy"):
                ctypes.memmove(to, source, size)
            case "cuMemsetD8Async", to, byte, size, _:
                ctypes.memset(to, byte, size)
            case "cuLaunchKernel", function, *shape, _, pointers, _ if self.emulated:
                self.emulated(np.array([function, *shape, pointers]))
            case "cuTensorMapEncodeTiled", to, _, _, data, *_:
                c_uint64.from_address(to).value = data
            case "cuEventCreate", _:
                self.events.append(None)
                return len(self.events)
            case "cuEventRecord", event, _:
                self.events[event - 1] = MILLISECONDS_A_LAUNCH * len(self.named("cuLaunchKernel"))
            case "cuEventElapsedTime", start, end:
                return self.events[end - 1] - self.events[start - 1]
        return 1

    def named(self, name):
        return [args for called, *args in self.calls if called == name]


class MockArray:
    """Enough of a CuPy array."""

    device = contextlib.nullcontext()

    def __init__(self, array, device=0):
        self.array, self.data = array, SimpleNamespace(ptr=array.ctypes.data, device_id=device)
        self.shape, self.strides, self.dtype = array.shape, array.strides, array.dtype

    def __dlpack_device__(self):
        return 2, self.data.device_id

    def __dlpack__(self, *, stream):
        self.stream = stream
        return self.array.__dlpack__()

    def __setitem__(self, index, other):
        self.array[index] = other.array


def _forget_driver():
    for cache in (driver._probe, driver.context, driver.functions):
        cache.cache_clear()


@contextlib.contextmanager
def mocked_driver(monkeypatch):
    with contextlib.suppress(RuntimeError):
        cu.cuDriverGetVersion()
        pytest.skip("a real driver would get the mock's calls")
    found = MockDriver()
    monkeypatch.setattr(driver, "api", lambda: found)
    _forget_driver()
    yield found
    if found.memory:
        gc.collect()  # a kernel frees its constants when it goes
    _forget_driver()
    assert not found.memory
    for opening, closing in (("CtxPushCurrent", "CtxPopCurrent"), ("EventCreate", "EventDestroy")):
        assert len(found.named(f"cu{opening}")) == len(found.named(f"cu{closing}"))


def mock_cupy(monkeypatch):
    streams = SimpleNamespace(get_current_stream=lambda device: SimpleNamespace(ptr=77))
    library = SimpleNamespace(
        ndarray=MockArray,
        cuda=streams,
        empty=lambda shape, dtype: MockArray(np.full(shape, 9, dtype)),
    )
    monkeypatch.setitem(sys.modules, "cupy", library)
