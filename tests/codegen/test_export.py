"""Exported kernels, compiled with every warning as an error, and called from C, C++ and ctypes."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from on_cuda import AMPERE, HOPPER, assert_multiplies, matmul_text
from plain_python import MATMUL, assert_runs_as

import tir
from tir.codegen import Kernel, build
from tir.codegen.cuda.emulator import EmulatedRunner
from tir.codegen.cuda.module import Module
from tir.ir.traversal import size_names
from tir.schedule import Schedule, auto_schedule

STRICT = ("-Wall", "-Wextra", "-Werror")
COMPILERS = [
    pytest.param(
        pair,
        id=pair[0],
        marks=pytest.mark.skipif(not all(map(shutil.which, pair)), reason=f"there is no {pair[1]}"),
    )
    for pair in (("gcc", "g++"), ("clang", "clang++"))
]
GATHER = """
def gather(Table: f32[M], At: i64[N], scale: f32, Out: f32[N]):
    assert N % 2 == 0
    T = tir.alloc(f32[N])
    for i in range(N):
        T[i] = Table[At[i]]
    for i in range(N):
        Out[i] = T[N - 1 - i] * scale
"""
CONSTANT = (
    "def template(A: f64[4]):\n W = tir.constant(i32[4], [1, 1, 1, 2])\n for i in range(4):\n  A[i]"
    " *= W[i]"
)
KINDS = {
    "matmul": (
        MATMUL,
        [{"M": 13, "N": 37, "K": 20}, {"M": 0, "N": 2, "K": 1}, {"M": 2, "N": 2, "K": 0}],
    ),
    "softmax": (
        """
def softmax(A: f16[M, N], B: bf16[M, N]):
    for i in range(M):
        total = tir.sum(tir.exp(f32(A[i, k])) for k in range(N))
        for j in range(N):
            B[i, j] = tir.exp(f32(A[i, j])) / total""",
        [{"M": 5, "N": 19}],
    ),
    "integers": (
        """
def exp(A: u8[N + 1], S: u64[()], unused: f64, by: i64, flag: boolean, Mask: boolean[N]):
    S[()] = tir.sum(u64(A[i]) * 3 for i in range(N))
    for i in range(N):
        Mask[i] = (A[i] >= 0 and A[i + 1] // 3 < by or A[i] == A[i]) != flag""",
        [{"N": 21}, {"N": 0}],
    ),
    "names": (
        """
def größe(
    int: f32[new],
    scratch: f32[new],
    int64_t: i32,
    this: f32[new, μ],
    größe_kernel: f32[1],
    NAN: f32[new]
):
    for switch in range(new):
        NAN[switch] = int[switch] + scratch[switch] * f32(int64_t) + tir.sum(
            this[switch, k] for k in range(μ)
        )""",
        [{"new": 9, "μ": 3}],
    ),
    "math": (
        (
            "def f(A: f32[N], B: f32[N]):\n for i in range(N):\n  B[i] = tir.tanh(A[i]) +"
            " tir.log(abs(A[i]))"
        ),
        [{"N": 19}],
    ),
}


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and not done.stderr, done.stdout + done.stderr
    return done.stdout


def scheduled(text, target="c", **sizes):
    return build(
        auto_schedule(tir.parse(text).specialize(**sizes), target).program, target, emulate=True
    )


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a földer with spaces")
    kernels = {name: scheduled(text) for name, (text, _) in KINDS.items()}
    kernels |= {"gather": build(tir.parse(GATHER)), "constant": build(tir.parse(CONSTANT))}
    assert "omp_get_thread_num" in kernels["matmul"].source and "f32x" in kernels["softmax"].source
    return {name: kernel.export(folder) for name, kernel in kernels.items()}


@pytest.fixture(scope="module", params=COMPILERS)
def compiled(request, exports, tmp_path_factory):
    """The compilers, and one library of all the kernels.

    Clang goes without OpenMP, which it may lack.
    """
    (cc, cxx), folder = request.param, tmp_path_factory.mktemp("objects")
    for name, one in exports.items():
        flags = [flag for flag in one.flags if cc == "gcc" or flag != "-fopenmp"]
        run(cc, *flags, *STRICT, "-fPIC", "-c", one.source, "-o", folder / f"{name}.o")
    run(
        cc,
        "-shared",
        *folder.glob("*.o"),
        *["-fopenmp"] * (cc == "gcc"),
        "-lm",
        "-o",
        folder / "kernels.so",
    )
    return cc, cxx, folder / "kernels.so"


def as_header_says(library, header, sizes):
    """Calls the functions by their prototypes."""
    name, parameters = re.search(
        r"(?m)^int (\w+)_run\((.*)\);", header.read_text(encoding="utf-8")
    ).groups()
    function, measure = library[f"{name}_run"], library[f"{name}_scratch_bytes"]
    types = [one.rsplit(" ", 1)[0] for one in parameters.split(", ")]
    function.argtypes = [
        ctypes.c_void_p if "*" in one else getattr(ctypes, f"c_{one.removesuffix('_t')}")
        for one in types
    ]
    measure.argtypes, measure.restype = [ctypes.c_int64] * len(sizes), ctypes.c_int64

    def call(*args):
        needed = measure(*sizes.values())
        memory = np.full(needed + 65, 255, np.uint8)
        values = [arg.ctypes.data if isinstance(arg, np.ndarray) else arg.item() for arg in args]
        assert function(*values, *sizes.values(), memory.ctypes.data + 1, needed) == 0
        assert set(memory[:1]) | set(memory[-64:]) == {255}

    return call


@pytest.mark.parametrize("kind", KINDS)
def test_results(compiled, exports, kind):
    text, all_sizes = KINDS[kind]
    for sizes in all_sizes:
        ordered = {name: sizes[name] for name in size_names(tir.parse(text).params)}
        assert_runs_as(
            as_header_says(ctypes.CDLL(str(compiled[2])), exports[kind].header, ordered),
            text,
            [sizes],
        )


@pytest.mark.parametrize("language", ["c", "c++"])
def test_a_program_that_calls_them(compiled, exports, language, tmp_path):
    cc, cxx, library = compiled
    command = (cc, "-std=c99") if language == "c" else (cxx, "-std=c++11")
    headers = [word for one in exports.values() for word in ("-include", one.header)]
    main = Path(__file__).with_name("export_caller.c")
    run(
        *command,
        *STRICT,
        "-pedantic",
        "-include",
        "math.h",
        *headers,
        "-x",
        language,
        main,
        "-x",
        "none",
        library,
        "-o",
        tmp_path / "main",
    )
    assert run(tmp_path / "main") == "all as expected\n"


def test_the_source_is_cxx_too(compiled, exports):
    for one in exports.values():
        flags = [
            flag
            for flag in one.flags
            if flag.startswith("-m") or (flag, compiled[1]) == ("-fopenmp", "g++")
        ]
        run(compiled[1], *flags, *STRICT, "-fsyntax-only", "-x", "c++", one.source)


def test_only_the_two_functions_are_public(compiled):
    symbols = run("nm", "-g", "--defined-only", compiled[2].with_name("matmul.o"))
    assert sorted(re.findall(r" T _?(\w+)", symbols)) == ["matmul_run", "matmul_scratch_bytes"]


def test_the_header(exports):
    header = exports["gather"].header.read_text()
    for line in [
        (
            "int gather_run(const float* Table, const int64_t* At, float scale, float* Out, int64_t"
            " M, int64_t N, void* scratch,"
        ),
        "Table: f32[M], read",
        "Out: f32[N], written",
        "== 0.",
        " 1  an index of Table is out of bounds",
        "-fwrapv",
    ]:
        assert line in header
    assert re.findall(r"#include.*", exports["matmul"].source.read_text()) == [
        '#include "matmul.h"'
    ]


MACROS = """
M_PI M_PIf I errno stdin EOF NULL SIZE_MAX INT8_C EDOM L_tmpnam SIGINT si_pid math_errhandling
complex noreturn bool offsetof isnan size_t FILE uint8_t typeof_unqual xor restrict linux
""".split()
STANDARD_HEADERS = """
assert complex errno iso646 limits math signal stdbool stddef stdint stdio stdlib string time
""".split()


@pytest.mark.parametrize("compilers", COMPILERS)
def test_names_that_are_macros_or_keywords(compilers, tmp_path):
    buffers = ", ".join(f"{name}: u8[M_E]" for name in MACROS)
    text = (
        f"def errno({buffers}, N: f32):\n for INT_MAX in range(M_E):\n  M_PI[INT_MAX] = I[INT_MAX]"
        " + SIZE_MAX[INT_MAX]"
    )
    exported = build(tir.parse(text)).export(tmp_path)
    includes = "".join(f"#include <{name}.h>\n" for name in STANDARD_HEADERS)
    uses_macros = (
        "int main(void) { errno = EDOM; return errno_scratch_bytes(N) + (M_PI < M_E) + (SIZE_MAX <"
        " N); }"
    )
    (main := tmp_path / "main.c").write_text(
        f'{includes}#define N 3\n#include "errno.h"\n{uses_macros}\n'
    )
    for compiler, language in zip(compilers, ("c", "c++"), strict=True):
        run(
            compiler,
            *STRICT,
            "-fwrapv",
            "-x",
            language,
            main,
            exported.source,
            "-o",
            tmp_path / "main",
        )
        run(tmp_path / "main")


def test_another_cpu_and_fast_math(exports, tmp_path):
    run(
        "cc",
        "-fwrapv",
        "-Wno-psabi",
        *STRICT,
        "-c",
        exports["softmax"].source,
        "-o",
        tmp_path / "plain.o",
    )
    with pytest.raises(AssertionError, match="relies on IEEE arithmetic"):
        run("cc", "-Ofast", "-fsyntax-only", exports["softmax"].source)


def test_a_layout_and_sizes_that_would_overflow(tmp_path):
    sch = Schedule(
        tir.parse(
            "def f(A: f32[M, N]):\n assert M * N <= 100\n for i, j in tir.grid(M, N):\n  A[i,"
            " j] = 1"
        )
    )
    sch.transform_layout("A", lambda i, j: (j, i))
    exported = build(sch.program).export(tmp_path)
    assert "which holds [M, N] in the layout lambda i, j: (j, i)" in exported.header.read_text()
    run("cc", *exported.flags, "-shared", "-fPIC", exported.source, "-o", tmp_path / "f.so")
    measure = ctypes.CDLL(str(tmp_path / "f.so")).f_scratch_bytes
    measure.argtypes, measure.restype = [ctypes.c_int64] * 2, ctypes.c_int64
    assert [measure(*sizes) for sizes in ((10, 10), (10, 11), (2**32, 2**32))] == [0, -1, -1]


def test_nothing_is_lost_or_half_written(tmp_path, monkeypatch):
    kernel = build(tir.parse(GATHER))
    (tmp_path / "gather.h").write_text("mine")
    with pytest.raises(tir.BuildError, match="gather.h exists, and is not an earlier export"):
        kernel.export(tmp_path)
    with pytest.raises(tir.BuildError, match="cannot be exported to .*gather.h"):
        kernel.export(tmp_path / "gather.h")
    with pytest.raises(tir.BuildError, match="is an identifier"):
        kernel.export(tmp_path, name="../up")
    write = Path.write_text

    def fill_the_disk(path, text, **options):
        write(path, text, **options)
        if path.suffix == ".h":
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(tir.BuildError, match="No space left"):
        patch.setattr(Path, "write_text", fill_the_disk)
        kernel.export(tmp_path, name="other")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("gather.h", "mine")]
    assert kernel.export(str(tmp_path / "new" / "deep"), "other") == kernel.export(
        tmp_path / "new" / "deep", "other"
    )


@pytest.mark.parametrize("compilers", COMPILERS)
def test_large_constants_go_in_a_file_beside_the_source(compilers, tmp_path):
    table = np.arange(20000, dtype=np.float32)

    @tir.program
    def scaled(A: tir.f32[20000]):
        Odd = tir.constant(tir.i8[3], [1, 2, 3])
        Table = tir.constant(tir.f32[20000], table)
        for i in range(20000):
            A[i] *= Table[i] + Odd[2]

    exported = build(scaled).export(tmp_path / "first place")
    assert exported.data.stat().st_size > table.nbytes > exported.source.stat().st_size
    moved = (tmp_path / "first place").rename(tmp_path / "sécond place")
    for compiler, language in zip(compilers, ("c", "c++"), strict=True):
        library = tmp_path / f"{language}.so"
        options = "-fwrapv", *STRICT, "-shared", "-fPIC", "-x", language
        run(compiler, *options, moved / "scaled.c", "-o", library)
        a = np.full(20000, 2, np.float32)
        as_header_says(ctypes.CDLL(str(library)), moved / "scaled.h", {})(a)
        np.testing.assert_array_equal(a, 2 * (table + 3))
    assert build(tir.parse(CONSTANT)).export(moved, "scaled").data is None


def test_programs_of_many_functions_link_together(tmp_path):
    steps = "".join(
        f" W{n} = tir.constant(i32[3], [{n}, 1, 0])\n for i in range(3):\n  A[i] += W{n}[i]\n"
        for n in range(40)
    )
    kernel = build(tir.parse(f"def f(A: i32[3]):\n{steps}"))
    assert "#define TIR_PARTS" in kernel.source
    one, other = kernel.export(tmp_path, "one"), kernel.export(tmp_path, "other")
    library = tmp_path / "both.so"
    run("cc", *one.flags, *STRICT, "-shared", "-fPIC", one.source, other.source, "-o", library)
    a = np.zeros(3, np.int32)
    kernel(a)
    for exported in (one, other):
        as_header_says(ctypes.CDLL(str(library)), exported.header, {})(a)
    assert a.tolist() == [3 * 780, 3 * 40, 0]


CONSTANT_LINES = ":\n    M_PI = tir.constant(f32[1], [3])\n    größe_kernel[0] = M_PI[0]\n"
CUDA = {
    "gather": (GATHER, AMPERE),
    "names": (KINDS["names"][0].replace(":\n", CONSTANT_LINES, 1), AMPERE),
    "hopper": (matmul_text(), HOPPER),
}


@pytest.fixture(scope="module")
def cuda_exports(tmp_path_factory):
    folder, kernels = (
        tmp_path_factory.mktemp("cuda"),
        {name: scheduled(*pair) for name, pair in CUDA.items()},
    )
    assert "tir_tensor_map" in kernels["hopper"].module.host
    return {name: (kernel, kernel.export(folder, name)) for name, kernel in kernels.items()}


def emulated(kernel, exported):
    """The exported file, whole, on a stand-in for the CUDA runtime that launches in the
    emulator.
    """
    program, stem = kernel.program, exported.source.stem
    text = re.sub(
        r"#include <cuda.*|#include \".*", "", exported.source.read_text("utf-8")
    ).replace("tir_tensor_map", "own_tensor_map")
    types = re.findall(r"(?:\(|, )([\w *]+) \w+", re.search(rf"(?m)^int {stem}_run(.*)", text)[1])[
        : len(program.params)
    ]
    arguments = [
        f"({of})arguments[{at}]" if "*" in of else f"*({of}*)arguments[{at}]"
        for at, of in enumerate(types)
    ]
    sizes = [f"sizes[{at}]" for at in range(len(size_names(program.params)))]
    device = f"""{Path(__file__).with_name("export_runtime.h").read_text()}
namespace exported {{\n{text}\n}}
{"".join(f"using exported::{name};" for name in kernel.module.kernels)}
static const void* const* mock_kernels() {{ return exported::tir_kernels; }}"""
    host = f"""
TIR_EXPORT f64 tir_scratch_bytes(const i64* sizes) {{
  return exported::{stem}_scratch_bytes({", ".join(sizes)});
}}
TIR_EXPORT int tir_entry(void* const* arguments, const i64* sizes, char* scratch) {{
  return exported::{stem}_run(
    {", ".join(arguments + sizes)}, scratch, tir_scratch_bytes(sizes), MOCK_STREAM);
}}"""
    return Kernel(
        EmulatedRunner(
            program, Module(device, host, kernel.module.kernels, kernel.module.architecture)
        )
    )


def test_cuda_in_the_emulator(cuda_exports):
    gather = emulated(*cuda_exports["gather"])
    assert_runs_as(gather, GATHER, [{"M": 10, "N": 300}], At=np.abs)
    with pytest.raises(tir.CallError, match="index of Table is out of bounds"):
        gather(np.ones(3, np.float32), np.array([0, 3]), 1.0)
    ones, constant = np.ones(2, np.float32), np.zeros(1, np.float32)
    names = emulated(*cuda_exports["names"])
    for _ in range(2):  # the stand-in has room for only one copy of the constants
        assert names(ones, ones, 5, np.ones((2, 3), np.float32), constant).tolist() == [9, 9]
        assert constant[0] == 3
    hopper = emulated(*cuda_exports["hopper"])
    for shape in ((70, 131, 77), (3, 3, 0)):
        assert_multiplies(hopper, "f16", "nn", *shape)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_cuda_with_nvcc(cuda_exports, tmp_path):
    """The program only makes calls that are refused before they reach a card."""
    for name, (kernel, one) in cuda_exports.items():
        run(
            "nvcc",
            *one.flags,
            "-Werror=all-warnings",
            f"-Xcompiler={','.join(STRICT)}",
            "-c",
            one.source,
            "-o",
            tmp_path / f"{name}.o",
            "--no-compress",
        )
        assert f".target {kernel.module.architecture}".encode() in (
            (tmp_path / f"{name}.o").read_bytes()
        ), "there is no PTX for a newer card"
    includes = "".join(f'#include "{one.header}"\n' for _, one in cuda_exports.values())
    calls = (
        "gather_run(0, 0, 1, 0, 1, 3, 0, 0, 0) != -1 || gather_run(0, 0, 1, 0, 1, 2, 0, 0, 0) != -2"
    )
    (tmp_path / "main.c").write_text(
        f"{includes}int main(void) {{ return {calls} || hopper_scratch_bytes(1, 1, -1) != -1; }}\n"
    )
    run("cc", *STRICT, "-c", tmp_path / "main.c", "-o", tmp_path / "main.o")
    run("nvcc", "--no-device-link", *tmp_path.glob("*.o"), "-o", tmp_path / "main")
    run(tmp_path / "main")


@pytest.mark.parametrize(("extent", "bits"), [("N * N", 31), ("N**3", 21), ("N << 40", 23)])
def test_sizes_are_bounded_so_that_no_shape_overflows(tmp_path, extent, bits):
    build(
        tir.parse(f"def f(A: f32[N], B: f32[{extent}]):\n for i in range(N):\n  A[i] = 1")
    ).export(tmp_path)
    assert f"less than 2^{bits}." in (tmp_path / "f.h").read_text()
