"""Builds kernels for the tests of CUDA.

NVRTC compiles each. It runs on the card if there is one, and else in the emulator.
"""

import re
from dataclasses import replace

import numpy as np
import pytest
from cuda.bindings import nvrtc
from plain_python import TYPES, check_on, random_array

import tir
from tir.codegen import Kernel, build
from tir.codegen.cuda.emulator import EmulatedRunner
from tir.codegen.cuda.nvrtc import HERE, OPTIONS, compile_cubin
from tir.codegen.targets import as_target, runs_here
from tir.pytest_plugin.target import TargetFixture

AMPERE, HOPPER = "cuda:sm_80", "cuda:sm_90a"


def place_for(target):
    architecture = target.partition(":")[2]
    place = "card" if runs_here(as_target(target)) else "emulated"
    return TargetFixture(f"{place}:{architecture}")


def runnable(program, target=AMPERE):
    return _compiling(place_for(target).build(program))


def _compiling(kernel):
    assert tir.parse(str(kernel.program)) == kernel.program
    assert set(cubin_of(kernel).registers) == set(kernel.module.kernels)
    return kernel


def cubin_of(kernel):
    return compile_cubin(kernel.source, kernel.module.architecture)


def ptx_of(kernel):
    options = [
        f"--gpu-architecture={kernel.module.architecture}",
        f"--include-path={HERE}",
        *OPTIONS,
    ]
    _, program = nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"device.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), list(map(str.encode, options)))
    assert not status
    _, size = nvrtc.nvrtcGetPTXSize(program)
    text = bytearray(size)
    nvrtc.nvrtcGetPTX(program, text)
    nvrtc.nvrtcDestroyProgram(program)
    return text.decode()


def check_cuda(sch, text, sizes=({},), target=AMPERE, **inputs):
    """The kernel does what Python does with the original text."""
    return _compiling(check_on(place_for(target), sch, text, sizes, **inputs))


def bind(sch, loops, *axes):
    for loop, axis in zip(loops, axes, strict=True):
        sch.bind(loop, axis)


def threads_of(kernel):
    return [int(count) for count in re.findall(r"__launch_bounds__\((\d+)", kernel.source)]


def assert_unbuildable(sch, message, target=AMPERE):
    with pytest.raises(tir.BuildError, match=message):
        build(sch.program, target, emulate=True)


def assert_all_in_registers(kernel):
    cubin = cubin_of(kernel)
    assert set(cubin.spill_bytes.values()) == {0}, cubin.log
    assert set(re.findall(r"(\d+) bytes stack frame", cubin.log)) == {"0"}
    assert "Potential Performance Loss" not in cubin.log and "setmaxnreg" not in cubin.log
    if "tir_claim_registers" in kernel.source:
        assert max(cubin.registers.values()) == 168, "with fewer, a claim never ends"


def without(kernel, statement):
    """The kernel in the emulator, with one kind of statement cut out of its source."""
    assert statement in kernel.source
    module = replace(kernel.module, device=kernel.source.replace(statement, ";"))
    return Kernel(EmulatedRunner(kernel.program, module))


def matmul_text(dtype="f16", order="nn", result="f32"):
    """`order` has a letter for each operand: "t" if it is stored transposed, and else "n"."""
    a, at_a = ("K, M", "k, i") if order[0] == "t" else ("M, K", "i, k")
    b, at_b = ("N, K", "j, k") if order[1] == "t" else ("K, N", "k, j")
    wide = "f32" if dtype in ("f16", "bf16") else result
    return f"""
def matmul(A: {dtype}[{a}], B: {dtype}[{b}], C: {result}[M, N]):
    for i, j in tir.grid(M, N):
        C[i, j] = tir.sum({wide}(A[{at_a}]) * {wide}(B[{at_b}]) for k in range(K))
"""


def operands(dtype, *shapes):
    """Their products and sums are exact in f32."""
    rng = np.random.default_rng(0)
    return [random_array(rng, TYPES[dtype], shape) for shape in shapes]


def assert_multiplies(kernel, dtype, order, m, n, k):
    a, b = operands(dtype, (m, k), (k, n))
    left = np.ascontiguousarray(a.T) if order[0] == "t" else a
    right = np.ascontiguousarray(b.T) if order[1] == "t" else b
    got = kernel(left, right)
    want = (a.astype(float) @ b.astype(float)).astype(got.dtype)
    np.testing.assert_array_equal(got.astype(float), want.astype(float))
