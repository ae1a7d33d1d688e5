import ctypes
import os
import platform
import shutil
import warnings

import numpy as np
import pytest
from plain_python import MATMUL, assert_runs_as, schedule, start_python

import tir
from tir import doctor
from tir.codegen import build
from tir.codegen.c import toolchain
from tir.codegen.cache import cached
from tir.schedule import auto_schedule

VECTORS = """
def f(A: f32[N], H: f16[N], I: i8[N], B: f32[N], G: bf16[N], S: f64[()]):
    for i in range(N):
        B[i] = tir.exp(A[i]) + H[i] if I[i] > 0 else I[i] // 3
        G[i] = A[i]
        S[()] += A[i]
"""
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")


def vectorized():
    sch = schedule(VECTORS)
    sch.vectorize(sch.get_loops("B")[0])
    return sch.program


@pytest.mark.parametrize("command", ["clang", pytest.param("cc -march=x86-64", marks=on_x86)])
def test_another_compiler_or_cpu(monkeypatch, command):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"there is no {command}")
    monkeypatch.setenv("CC", command)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert_runs_as(build(vectorized()), VECTORS, [{"N": 37}])
    sizes = {"M": 19, "N": 21, "K": 5}
    assert_runs_as(
        build(auto_schedule(tir.parse(MATMUL).specialize(**sizes)).program), MATMUL, [sizes]
    )


@on_x86
def test_avx512_compiles(monkeypatch):
    build(
        vectorized()
    )  # the library that calls kernels is built once, and must be for this machine
    monkeypatch.setenv("CC", "cc -march=skylake-avx512")
    assert "f64x8" in build(vectorized()).source
    assert (
        "f32x16"
        in build(auto_schedule(tir.parse(MATMUL).specialize(M=50, N=70, K=40)).program).source
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-compiler", "there is no C compiler.*apt install gcc"),
        ("true", "is not GCC or Clang"),
        ("cc --no-such-flag", "the C compiler failed"),
        ("cc '", "is not a command"),
    ],
)
def test_no_compiler(monkeypatch, command, message):
    monkeypatch.setenv("CC", command)
    with pytest.raises(tir.BuildError, match=message):
        build(tir.parse(MATMUL))


def test_misuse():
    with pytest.raises(tir.BuildError, match="pass its .program"):
        build(schedule(MATMUL))
    with pytest.raises(tir.BuildError, match="no target 'fortran'"):
        build(tir.parse(MATMUL), "fortran")


def test_a_cache_that_cannot_be_written(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TIR_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(tir.BuildError, match=r"set \$TIR_CACHE_DIR"):
        build(tir.parse(MATMUL))


def test_processes_share_a_cache(monkeypatch, tmp_path):
    code = """
    import numpy as np, tir, tir.codegen, plain_python
    print(tir.codegen.build(tir.parse(plain_python.MATMUL))(*np.ones((2, 3, 3), np.float32)).sum())
    """
    monkeypatch.setenv("TIR_CACHE_DIR", str(cache := tmp_path / "a cache"))
    assert [process.communicate()[0] for process in [start_python(code), start_python(code)]] == [
        "27.0\n"
    ] * 2
    files = {path: path.stat().st_ino for path in cache.iterdir()}
    assert build(tir.parse(MATMUL))(*np.ones((2, 3, 3), np.float32)).sum() == 27
    assert {path: path.stat().st_ino for path in cache.iterdir()} == files and all(
        path.is_file() for path in files
    )


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: path.write_bytes(b""),
    "overwritten": lambda path: path.write_bytes(b"\xcc" * path.stat().st_size),
    "deleted": lambda path: path.unlink(),
    "no longer executable": lambda path: path.chmod(0o600),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["*", "*.entry", "*[!y]"], ids=["both", "entry", "file"])
def test_a_damaged_file_is_made_again(monkeypatch, tmp_path, damage, pattern):
    def make(path):
        path.write_bytes(b"what was built")
        path.chmod(0o700)

    monkeypatch.setenv("TIR_CACHE_DIR", str(tmp_path))
    cached("key", make)
    for path in list(tmp_path.glob(pattern)):
        DAMAGE[damage](path)
    path = cached("key", make)
    assert path.read_bytes() == b"what was built" and os.access(path, os.X_OK)
    assert cached("key", lambda _: pytest.fail("an intact file is made again")) == path


def test_truncated_libraries_do_not_kill_the_process(tmp_path):
    code = """
    import tir, tir.codegen, plain_python
    matmul, sizes = tir.parse(plain_python.MATMUL), {"M": 2, "N": 3, "K": 4}
    print(tir.codegen.validate(matmul, lambda a, b: a @ b, sizes=sizes).target)
    """
    assert start_python(code, TIR_CACHE_DIR=str(tmp_path)).communicate()[0] == "c\n"
    for path in tmp_path.glob("*[!y]"):
        DAMAGE["truncated"](path)
    assert start_python(code, TIR_CACHE_DIR=str(tmp_path)).communicate()[0] == "c\n"


WITHOUT_OPENMP = """#!/bin/sh
case " $* " in *" -fopenmp "*) echo "clang: error: unsupported option '-fopenmp'" >&2; exit 1;; esac
exec cc "$@"
"""


def test_a_compiler_without_openmp(monkeypatch, tmp_path):
    (wrapper := tmp_path / "cc").write_text(WITHOUT_OPENMP)
    wrapper.chmod(0o700)
    monkeypatch.setenv("CC", str(wrapper))
    with warnings.catch_warnings(action="error"):
        build(tir.parse(MATMUL))
    with pytest.warns(
        UserWarning,
        match="has no OpenMP, so parallel loops run on one thread.*apt install libomp-dev",
    ):
        kernel = build(auto_schedule(tir.parse(MATMUL)).program)
    assert "omp_get_thread_num" in kernel.source
    assert_runs_as(kernel, MATMUL, [{"M": 19, "N": 21, "K": 5}])
    assert "-fopenmp" not in kernel.export(tmp_path).flags
    with pytest.raises(tir.BuildError, match="refuses -fopenmp"):
        doctor._openmp()


IN_PARTS = """#define TIR_PARTS 3
#ifndef TIR_JOBS
#define TIR_JOBS 1
#define TIR_PART 0
#endif
int first(void), second(void), third(void);
#if 0 % TIR_JOBS == TIR_PART
int first(void) { return 100 * TIR_JOBS + second() + third(); }
#endif
#if 1 % TIR_JOBS == TIR_PART
int second(void) { return 10 * TIR_PART; }
#endif
#if 2 % TIR_JOBS == TIR_PART
int third(void) { return TIR_PART; }
#endif
"""


@pytest.mark.parametrize(("cores", "jobs_and_parts"), [(1, 100), (2, 210), (8, 312)])
def test_a_source_in_parts_is_compiled_on_every_core(monkeypatch, tmp_path, cores, jobs_and_parts):
    monkeypatch.setenv("TIR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(toolchain, "usable_cores", lambda: cores)
    assert ctypes.CDLL(str(toolchain.compile_library(IN_PARTS))).first() == jobs_and_parts
    with pytest.raises(tir.BuildError, match="(?s)the C compiler failed.*undeclared"):
        toolchain.compile_library(IN_PARTS.replace("return TIR_PART;", "return nonsense;"))
