"""Writes down what a release offers and stores, for the tests beside this file to hold.

    PYTHONPATH=<checkout of the release>:tests python tests/released/record.py <new folder>

A folder that has been written is never changed.
"""

import ast
import importlib
import inspect
import json
import pkgutil
import re
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
from released import samples

import tir
from tir.codegen import build
from tir.schedule import auto_schedule, tune

CHECKOUT = Path(tir.__file__).parent.parent

# Between them, these print every construct of the text that needs no schedule.
PROGRAMS = {
    "types": """
def types(
    H: f16[4], G: bf16[4], F: f32[4], D: f64[4], I1: i8[4], I2: i16[4], I4: i32[4], I8: i64[4],
    U1: u8[4], U2: u16[4], U4: u32[4], U8: u64[4], B: boolean[4], x: f32, n: i32, flag: boolean,
    S: f64[()],
):
    for i in range(4):
        H[i] = H[i] * G[i] + f16(0.1)
        G[i] = F[i] * x + bf16(3)
        F[i] = f32(I1[i]) / 3 + f32(1e-3) * i
        D[i] = D[i] * 0.1 + I4[i] / I2[i] + float(i) / 3
        I1[i] = I1[i] * 100 + i8(n)
        I2[i] = I2[i] + U1[i] - int(I4[i])
        I8[i] = I8[i] * 4611686018427387905 + i64(F[i])
        U2[i] = U2[i] - u16(65535) + i
        U4[i] = u32(I4[i]) >> 3
        U8[i] = U8[i] + u64(18446744073709551615)
        B[i] = (B[i] or flag) and U8[i] > I4[i] or boolean(I1[i]) ^ True
        S[()] += D[i]
""",
    "operators": """
def operators(A: i32[6], B: i32[6], X: f32[6], Y: f32[6], Out: i32[9, 6], Real: f32[9, 6]):
    for i in range(6):
        Out[0, i] = (A[i] + B[i]) * (A[i] - (B[i] - 3)) - -A[i]
        Out[1, i] = A[i] // B[i] + A[i] % B[i] + A[i] // (i - 2) + (i - 3) // 2 + (i - 3) % 4
        Out[2, i] = (A[i] & B[i] | ~A[i]) ^ A[i] << 2 ^ B[i] >> 1 ^ 1 << i
        Out[3, i] = A[i] ** 2 + (-2) ** i + A[i] ** B[i] + abs(B[i])
        Out[4, i] = A[i] < B[i] <= 3 or not A[i] != 1 and B[i] >= 0
        Out[5, i] = (A[i] > 0) == (B[i] > 0)
        Out[6, i] = A[i] if i < 2 else B[i] if B[i] > 0 else -7
        Out[7, i] = tir.maximum(A[i], i) - tir.minimum(B[i], 0) + A[tir.minimum(i + 1, 5)]
        Out[8, i] = A[abs(i - 3)] + B[i // 2 if i % 2 == 0 else 5 - i] + len(A) + Out.shape[0]
        Real[0, i] = X[i] / (Y[i] * 4) + X[i] // Y[i] + X[i] % Y[i]
        Real[1, i] = tir.exp(X[i]) + tir.exp2(Y[i]) + tir.log(abs(X[i]))
        Real[2, i] = tir.tanh(X[i]) + 3 * tir.erf(Y[i])
        Real[3, i] = tir.sqrt(abs(X[i])) + tir.rsqrt(Y[i] ** 2) + abs(X[i]) ** 0.5
        Real[4, i] = tir.sin(X[i]) + 3 * tir.cos(Y[i])
        Real[5, i] = tir.floor(X[i]) + 10 * tir.ceil(Y[i]) + 100 * tir.round(4 * X[i])
        Real[6, i] = tir.inf if i == 0 else -tir.inf if i == 1 else float("nan")
        Real[7, i] = X[i] if X[i] > 0 else 0
        Real[8, i] = i / 4 + tir.sqrt(i) + (1 if i < 3 else 0.5) * X[i]
""",
    "reductions": """
def reductions(
    A: f32[3, 4], H: f16[3, 4], I: i8[3, 4], Out: f32[7, 3], Flags: boolean[2, 3], At: i64[3, 3],
    Wide: i32[3], Half: f16[3],
):
    for i in range(3):
        Out[0, i] = tir.sum(A[i, k] * A[r, k] for r in range(i) for k in range(1, 4) if k != r)
        Out[1, i] = tir.prod(A[i, k] for k in range(4) if A[i, k] > 0)
        Out[2, i] = tir.max(A[i, k] for k in range(i))
        Out[3, i] = 2 * tir.min(A[i, k] - tir.sum(A[r, k] for r in range(3)) for k in range(4))
        Flags[0, i] = tir.any(A[i, k] > 2 for k in range(4))
        Flags[1, i] = tir.all(I[i, k] > -7 for k in range(4))
        At[0, i] = tir.argmax(A[i, k] for k in range(4))
        At[1, i] = tir.argmin(I[r, k] * (i - 1) for r in range(3) for k in range(4))
        At[2, i] = tir.sum(I[i, k] > 0 for k in range(4))
        Wide[i] = tir.sum(I[i, k] * 50 for k in range(4))
        Half[i] = tir.sum(H[i, k] for k in range(4))
    for i, k in tir.grid(3, 4):
        Out[4, i] *= A[i, k]
        Out[5, i] = tir.maximum(Out[5, i], A[i, k])
        Out[6, i] = tir.minimum(Out[6, i], A[i, k])
        Flags[0, i] |= I[i, k] == 3
        Flags[1, i] &= I[i, k] != 4
        Wide[i] -= I[i, k]
""",
    "statements": """
def statements(A: f32[N + 2], At: u8[N], n: i32, Größe: f32[2 * N], Counts: i32[4]):
    assert N % 2 == 0 and N > 0
    W = tir.constant(f32[3], [0.25, 0.5, -2])
    Odd = tir.constant(boolean[2, 2], [[False, True], [True, False]])
    T = tir.alloc(f32[N])
    for i in range(N):
        with tir.block("blur"):
            T[i] = tir.sum(A[i + k] * W[k] for k in range(3))
    for i in range(N - 1, -1, -2):
        x = T[i] * 2
        last = i
        if x > 0:
            x = x + 1
        elif i < 3 and Odd[i % 2, 0]:
            last = 0
        else:
            x = -x
        Größe[2 * i] = x + last
    for i in range(1, N, 3):
        for j in range(At[i] % 3, abs(n) % 5):
            Counts[At[i] % 4] += j + N
""",
    "layouts": """
def layouts(
    A: f32[3, 5].with_layout("{0,1:T(2,2)}"),
    B: f32[3, 5].with_layout(lambda i, j: (j // 4, i, j % 4), pad_value=-1),
):
    T = tir.alloc(f32[3, 5].with_layout(lambda i, j: (4 - j, i)), "local")
    for i, j in tir.grid(3, 5):
        T[i, j] = A[i, j] + j
    for i, j in tir.grid(3, 5):
        B[i, j] = T[2 - i, j]
""",
}
STORED_SHAPES = {("layouts", "A"): (3, 2, 2, 2), ("layouts", "B"): (2, 3, 4)}
SIZE = 6  # N, in the stored calls

MATMUL = """
def matmul(A: {0}[{1}, {3}], B: {0}[{3}, {2}], C: f32[{1}, {2}]):
    for i, j in tir.grid({1}, {2}):
        C[i, j] = tir.sum(f32(A[i, k]) * f32(B[k, j]) for k in range({3}))
"""
BLUR = """
def blur(A: f32[72, 22], B: f32[70, 20]):
    T = tir.alloc(f32[72, 20])
    for i, j in tir.grid(72, 20):
        T[i, j] = A[i, j] + A[i, j + 1] + A[i, j + 2]
    for i, j in tir.grid(70, 20):
        B[i, j] = T[i, j] + T[i + 1, j] + T[i + 2, j]
"""
# Tuning records hold traces that the rules wrote.
RULES = {
    "matmul": (MATMUL.format("f32", 67, 35, 19), "c"),
    "blur": (BLUR, "c"),
    "attention": (samples.ATTENTION, "c"),
    "mma": (MATMUL.format("f16", 20, 24, 40), "cuda:sm_80"),
    "wgmma": (MATMUL.format("f16", 64, 64, 72), "cuda:sm_90a"),
}


def parameters_of(function):
    """As Python's text, without annotations. A default that is no literal becomes `...`."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty:
            try:
                ast.literal_eval(repr(default))
            except (SyntaxError, ValueError):
                default = ...
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def entry(owner, prefix, name):
    member = getattr(owner, name)
    is_error = inspect.isclass(member) and issubclass(member, Exception)
    has_signature = (inspect.isroutine(member) or inspect.isclass(member)) and not is_error
    return f"{prefix}:{name}{parameters_of(member) if has_signature else ''}"


def public_names(owner):
    return [name for name in dir(owner) if not name.startswith("_")]


def surface():
    packages = [found.name for found in pkgutil.walk_packages(tir.__path__, "tir.") if found.ispkg]
    for module in map(importlib.import_module, ["tir", *packages]):
        for name in getattr(module, "__all__", []):
            yield entry(module, module.__name__, name)
    for name in sorted(tir._WORD_NAMES):
        yield f"tir:{name}"
    for sample, make in samples.INSTANCES.items():
        instance = make()
        yield from (entry(instance, sample, name) for name in public_names(instance))
    for sample, (make, names) in samples.RESULTS.items():
        result = make()
        yield from (entry(result, sample, name) for name in names.split())


def write_manual(folder):
    for page in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")]:
        blocks = re.findall(r"(?ms)^```python\n(.*?)^```$", page.read_text(encoding="utf-8"))
        if blocks:
            write(folder / f"{page.stem}.py", "\n".join(blocks))


def write_programs(folder):
    """Each printed program, and its arguments before and after a call."""
    rng = np.random.default_rng(0)
    for name, text in PROGRAMS.items():
        program = tir.parse(text)
        fixed = program.specialize(N=SIZE) if "N]" in text else program
        arguments = {}
        for param in fixed.params:
            shape = STORED_SHAPES.get((name, param.name), getattr(param, "shape", ()))
            values = np.asarray(rng.integers(-9, 10, shape))
            if param.dtype.is_float:
                values = (2 * values + 1) / 8
            elif param.dtype == tir.boolean:
                values = values > 0
            array = np.asarray(values).astype(param.dtype.dtype)
            arguments[param.name] = array if hasattr(param, "shape") else array[()]
        before = {key: value.tolist() for key, value in arguments.items()}
        build(program)(*arguments.values())
        rows = [
            json.dumps(
                {
                    "name": key,
                    "dtype": value.dtype.name,
                    "is_scalar": not isinstance(value, np.ndarray),
                    "before": before[key],
                    "after": value.tolist(),
                }
            )
            for key, value in arguments.items()
        ]
        write(folder / f"{name}.txt", f"{program}\n")
        write(folder / f"{name}.json", "[\n" + ",\n".join(rows) + "\n]\n")


def write_schedules(folder):
    for name, (text, target) in RULES.items():
        program = tir.parse(text)
        sch = auto_schedule(program, target)
        write(folder / name / "program.txt", f"{program}\n")
        write(folder / name / "trace.json", sch.trace.to_json())
        write(folder / name / "scheduled.txt", f"{sch.program}\n")


def write_records(path):
    with tempfile.TemporaryDirectory() as folder:
        records = Path(folder) / "records.db"
        options = {"space": samples.tiles, "records": records, "progress": False}
        tune(samples.transpose(), **options)
        tune(samples.symbolic_row_sums(), sizes={"N": 20}, **options)
        with closing(sqlite3.connect(records)) as db:
            pragmas = [
                f"PRAGMA {name} = {db.execute(f'PRAGMA {name}').fetchone()[0]};"
                for name in ("application_id", "user_version")
            ]
            write(path, "\n".join([*pragmas, *db.iterdump(), ""]))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    release = Path(sys.argv[1])
    write_manual(release / "manual")
    write_programs(release / "programs")
    write_schedules(release / "schedules")
    write_records(release / "records.sql")
    write(release / "surface.txt", "\n".join(surface()) + "\n")
