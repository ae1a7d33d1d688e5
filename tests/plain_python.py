"""The tests' reference: a program's text run as plain Python on NumPy arrays.

None of the project's code takes part in that.
"""

import contextlib
import itertools
import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import tir
from tir.pytest_plugin.target import TargetFixture
from tir.schedule import Schedule

TYPES = {
    **{
        f"{kind[0]}{bits}": getattr(np, f"{kind}{bits}")
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    "boolean": np.bool_,
}
SEED = 0  # conftest.py sets it from --tir-seed
MARGIN = 64  # elements of poison on each side of an argument

MATMUL = """
def matmul(A: f32[M, K], B: f32[K, N], C: f32[M, N]):
    for i, j in tir.grid(M, N):
        C[i, j] = tir.sum(A[i, k] * B[k, j] for k in range(K))
"""


class _Type:
    def __init__(self, name):
        self.type = TYPES[name]

    def __getitem__(self, shape):
        shape = shape if isinstance(shape, tuple) else (shape,)
        return SimpleNamespace(type=self.type, shape=shape)

    def __call__(self, value):
        return np.asarray(value).astype(self.type)[()]


def _extreme(function, empty):
    def reduce(terms):
        terms = list(terms)
        return function(terms) if terms else empty

    return reduce


def _sigmoid(x):
    dtype = np.exp(x).dtype
    return (1 / (1 + np.exp(-np.asarray(x, float)))).astype(dtype)


AS_IN_NUMPY = """
    maximum minimum abs copysign floor ceil round inf exp exp2 expm1 log log2 log10 log1p sqrt
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
""".split()
WORDS = SimpleNamespace(
    **{name: getattr(np, name) for name in AS_IN_NUMPY},
    grid=lambda *extents: itertools.product(*map(range, extents)),
    alloc=lambda of: np.zeros([max(extent, 0) for extent in of.shape], of.type),
    block=lambda name: contextlib.nullcontext(),
    rsqrt=lambda x: 1 / np.sqrt(x),
    rounded=lambda x: x,
    sigmoid=_sigmoid,
    popcount=np.bitwise_count,
    bitcast=lambda x, to: x.view(to.type),
    erf=lambda x: np.vectorize(math.erf)(x.astype(float)).astype(np.tanh(x).dtype),
    sum=sum,
    prod=math.prod,
    any=any,
    all=all,
    max=_extreme(np.max, -np.inf),
    min=_extreme(np.min, np.inf),
    argmax=lambda terms: np.argmax(list(terms)),
    argmin=lambda terms: np.argmin(list(terms)),
)


def namespace(**names):
    return {"tir": WORDS, **{name: _Type(name) for name in TYPES}, **names}


def as_python(text, **sizes):
    scope = namespace(**sizes)
    exec(textwrap.dedent(text), scope)
    return scope[text.split("def ")[1].split("(")[0]]


def random_array(rng, dtype, shape):
    """Eighths and small integers, whose sums and products are exact in any order."""
    values = rng.integers(-9, 10, shape)
    kind = np.dtype(dtype).kind
    if kind == "b":
        values = values > 0
    elif kind not in "iu":
        values = (2 * values + 1) / 8
    return np.asarray(values).astype(dtype)


def _fenced(array):
    """A copy of an array in the middle of a poisoned one, and the poisoned one."""
    whole = np.full((array.size + 2 * MARGIN) * array.itemsize, 255, np.uint8).view(array.dtype)
    whole[MARGIN:-MARGIN] = array.ravel()
    return whole[MARGIN:-MARGIN].reshape(array.shape), whole


def assert_same(got, want, note=""):
    """Integers are equal, and floats within a few roundings of their type."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape), note
    if got.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want, note)
    else:
        error = float(ml_dtypes.finfo(got.dtype).eps) * (1 if got.itemsize == 2 else 16)
        np.testing.assert_allclose(
            got.astype(float), want.astype(float), error, error, err_msg=note
        )


def _arguments(types, inputs):
    """Random arrays by name. Each of `inputs` is a value for one, or a function of it."""
    rng = np.random.default_rng(SEED)
    arrays = {}
    for name, of in types.items():
        array = random_array(rng, of.type, getattr(of, "shape", ()))
        if name in inputs:
            array[...] = inputs[name](array) if callable(inputs[name]) else inputs[name]
        arrays[name] = array
    return arrays


def assert_runs_as(function, text, sizes=({},), **inputs):
    """A kernel leaves in every argument what Python does, and stores nothing around them."""
    for own in sizes:
        reference = as_python(text, **own)
        types = reference.__annotations__
        want = _arguments(types, inputs)
        fenced = {name: _fenced(array) for name, array in want.items()}
        got = {name: array for name, (array, _) in fenced.items()}
        scalars = {name: want[name][()] for name, of in types.items() if not hasattr(of, "shape")}
        with np.errstate(all="ignore"):
            reference(**want | scalars)
        function(*(got | scalars).values())
        for name, (array, whole) in fenced.items():
            assert_same(array, want[name], f"{name} at {own}")
            margins = whole[:MARGIN].tobytes() + whole[-MARGIN:].tobytes()
            assert set(margins) == {255}, f"a store outside {name} at {own}"


def check_on(target, sch, text, sizes=({},), /, **inputs):
    """The kernel does what Python does with the text.

    If not, the plugin reports its source and the step to blame.
    """
    return target.check(sch, lambda kernel: assert_runs_as(kernel, text, sizes, **inputs))


def check_program(text, sizes=({},), **inputs):
    """The interpreter and the kernel do what Python does, and the printed program reads back."""
    program = tir.parse(text)
    assert tir.parse(str(program)) == program
    assert_runs_as(lambda *args: tir.interpret(program, *args), text, sizes, **inputs)
    check_on(TargetFixture("c"), program, text, sizes, **inputs)


def check_schedule(sch, text, sizes=({},), **inputs):
    """The kernel does what Python does with the original text. Program and trace read back."""
    check_on(TargetFixture("c"), sch, text, sizes, **inputs)
    assert tir.parse(str(sch.program)) == sch.program
    replayed = schedule(text)
    exec(str(sch.trace), {"sch": replayed})
    assert replayed.program == sch.program


def schedule(text):
    return Schedule(tir.parse(text))


def extents(sch, block):
    return [sch.get(loop).extent for loop in sch.get_loops(block)]


@contextlib.contextmanager
def refused(sch, message):
    """The step inside is refused with this text, and changes nothing."""
    before = sch.program, sch.trace
    with pytest.raises(tir.ScheduleError, match=message):
        yield
    assert (sch.program, sch.trace) == before


def start_python(code, **environment):
    """A new interpreter that imports the same `tir` as this one."""
    path = os.pathsep.join([str(Path(tir.__file__).parent.parent), str(Path(__file__).parent)])
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
