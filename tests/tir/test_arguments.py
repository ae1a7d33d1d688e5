"""Calling a kernel.

Each call is made twice, since the second takes the fast path that the first has filed.
"""

import functools
import pickle
import warnings

import ml_dtypes
import numpy as np
import pytest
from plain_python import MATMUL, random_array

import tir
from tir.codegen import build
from tir.schedule import auto_schedule, jit

SCALE = "def f(A: {0}[M, N], B: {0}[M, N]):\n for i, j in tir.grid(M, N):\n  B[i, j] = A[i, j] * 2"


@functools.cache
def kernel_of(text):
    return build(tir.parse(text))


@pytest.fixture(params=["kernel", "interpreter"])
def compiled(request):
    return (
        kernel_of
        if request.param == "kernel"
        else lambda text: functools.partial(tir.interpret, tir.parse(text))
    )


def floats(*shape):
    return random_array(np.random.default_rng(shape), np.float32, shape)


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def read_only(array):
    array.flags.writeable = False
    return array


FORMS = {
    "plain": np.copy,
    "Fortran": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, 1)[:, ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "unaligned": unaligned,
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "subclass": lambda array: array.copy().view(np.recarray),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("m", "n", "k"), [(3, 4, 5), (0, 4, 5), (3, 4, 0)])
def test_any_memory_layout(compiled, form, m, n, k):
    matmul, a, b = compiled(MATMUL), floats(m, k), floats(k, n)
    for make in (np.copy, FORMS[form], FORMS[form]):
        c = make(floats(m, n))
        assert matmul(make(a), make(b), c) is None
        np.testing.assert_array_equal(c, a @ b)
        np.testing.assert_array_equal(matmul(make(a), make(b)), a @ b)


def test_inputs_may_be_shared_broadcast_or_interleaved_with_the_output(compiled):
    a, both = np.broadcast_to(floats(3), (3, 3)), floats(3, 6)
    np.testing.assert_array_equal(compiled(MATMUL)(a, a), a @ a)
    compiled(MATMUL)(both[:, ::2], a, both[:, 1::2])
    np.testing.assert_array_equal(both[:, 1::2], floats(3, 6)[:, ::2] @ a)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda a, b, c: (a.astype(float), b, c),
            "argument A has dtype f64, but the program takes f32",
        ),
        (lambda a, b, c: (a, b.view(np.int32), c), "argument B has dtype i32"),
        (lambda a, b, c: (a.astype(object), b, c), "argument A has dtype object"),
        (lambda a, b, c: (a.astype(np.dtypes.StringDType()), b, c), "argument A has dtype String"),
        (lambda a, b, c: (a[0], b, c), "argument A has shape .* rank 2"),
        (lambda a, b, c: (a, b[:3], c), r"argument B has shape \(3, 4\).*K=4 from A"),
        (lambda a, b, c: (a, b, c[:2]), "argument C has shape"),
        (lambda a, b, c: (a, b, read_only(c.view())), "output C is read-only; leave it out"),
        (lambda a, b, c: (c, b, c), "output C overlaps argument A"),
        (lambda a, b, c: (a, c.T, c), "output C overlaps argument B"),
        (
            lambda a, b, c: (a, b, np.lib.stride_tricks.as_strided(c, strides=(0, 4))),
            "output C has elements that share memory",
        ),
        (
            lambda a, b, c: (a.tolist(), b, c),
            "argument A must be a NumPy, PyTorch or JAX array, not a list",
        ),
        (lambda a, b, c: (a, b, None), "argument C must be"),
        (lambda a, b, c: (a, 1.0, c), "argument B must be"),
        (lambda a, b, c: (np.ma.array(a), b, c), "argument A is a masked array"),
        (lambda a, b, c: (a,), "argument B is missing"),
        (lambda a, b, c: (), "argument A is missing"),
        (lambda a, b, c: (a, b, c) * 20, r"takes 3 arguments \(A, B, C\), not 60"),
    ],
)
def test_a_bad_call_names_the_argument_and_writes_nothing(compiled, change, message):
    matmul, a, b, c = compiled(MATMUL), floats(4, 4), floats(4, 4), floats(4, 4)
    matmul(a, b, c.copy())
    with pytest.raises(tir.CallError, match=message):
        matmul(*change(a, b, c))
    np.testing.assert_array_equal(c, floats(4, 4))


def test_sizes_are_solved_checked_or_given(compiled):
    kernel = compiled(
        "def f(A: f32[2 * N + 1], B: f32[N + M]):\n assert N < 5\n for i in range(N + M):\n "
        " B[i] = M"
    )
    assert kernel(floats(3), M=2).tolist() == [2, 2, 2]
    for args, sizes, message in [
        ([floats(3)], {}, "do not give size M; pass it by name"),
        ([floats(4)], {"M": 1}, r"argument A has shape \(4,\)"),
        ([floats(11)], {"M": 1}, "`assert N < 5` fails with N=5 from A"),
        ([floats(3)], {"M": -1}, "size M must be a whole number"),
        ([floats(3)], {"M": 2**61}, "output B of shape .* cannot be allocated"),
        ([floats(3)], {"B": floats(3)}, "arrays are passed by position"),
    ]:
        with pytest.raises(tir.CallError, match=message):
            kernel(*args, **sizes)


def test_outputs_that_are_left_out(compiled):
    kernel = compiled(
        "def f(A: f32[3], S: f32[()], B: f32[3], C: i8[()]):\n S[()] += 1\n B[1] = A[1]\n C[()] = 5"
    )
    for _ in range(2):
        b, c = kernel(np.ones(3, np.float32), np.zeros((), np.float32))
        assert b.tolist() == [0, 1, 0] and (c.dtype, c.shape, c) == (np.int8, (), 5)
    with pytest.raises(tir.CallError, match="argument S is missing"):
        kernel(floats(3))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        (
            "f32",
            [1.5, 2, np.float64(0.25), np.array(3.0), ml_dtypes.bfloat16(2), np.inf],
            ["1", None, 1j, np.ones(2), 10**400],
        ),
        ("f16", [1.5, 2], [[1]]),
        ("i32", [-(2**31), np.int8(3), True], [2**31, 2**70, 1.0]),
        ("u64", [2**64 - 2048], [-1]),
        ("boolean", [True, np.False_], [2]),
    ],
)
def test_scalars(compiled, name, good, bad):
    kernel = compiled(f"def f(x: {name}, R: f64[()]):\n R[()] = x")
    for value in good * 2:
        assert kernel(value) == float(value)
    for value in bad:
        with pytest.raises(tir.CallError, match="argument x"):
            kernel(value)


def test_a_kernel_pickles():
    a = floats(3, 3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(kernel_of(MATMUL)))(a, a), a @ a)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [("f32", "float32"), ("f16", "float16"), ("bf16", "bfloat16"), ("i32", "int32")],
)
@pytest.mark.filterwarnings("ignore:argument A requires grad")
def test_torch(name, theirs):
    torch = pytest.importorskip("torch")
    kernel, a = (
        kernel_of(SCALE.format(name)),
        torch.arange(6).reshape(2, 3).to(getattr(torch, theirs)),
    )
    for given in (
        a,
        a.T,
        a[:0],
        a[:1].expand(4, 3),
        torch.nn.Parameter(a, requires_grad=name != "i32"),
    ):
        made, out = kernel(given), torch.zeros(given.shape[::-1], dtype=a.dtype).T
        kernel(given, out)
        assert made.dtype == a.dtype and torch.equal(made, given * 2) and torch.equal(out, made)


WAYS_TO_CALL = {
    "kernel": build,
    "interpreter": lambda program: functools.partial(tir.interpret, program),
    "jit": jit,
    "emulated": lambda program: build(auto_schedule(program, "cuda").program, "cuda", emulate=True),
}


@pytest.fixture(scope="module", params=WAYS_TO_CALL)
def double(request):
    return WAYS_TO_CALL[request.param](tir.parse(SCALE.format("f32")))


def test_autograd_sees_that_a_saved_tensor_was_written(double):
    torch = pytest.importorskip("torch")
    weight, read, written = (
        torch.ones(2, 2, requires_grad=True),
        torch.full((2, 2), 3.0),
        torch.full((2, 2), 5.0),
    )
    safe, spoiled = (weight * read).sum(), (weight * written).sum()
    with pytest.raises(tir.CallError):
        double(torch.ones(3, 3), read)
    double(read, written.T)
    safe.backward()
    assert weight.grad.tolist() == [[3, 3], [3, 3]]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoiled.backward()


def test_a_tensor_that_requires_grad_gets_a_warning(double):
    torch = pytest.importorskip("torch")
    weight = torch.ones(2, 2, requires_grad=True)
    with pytest.warns(
        UserWarning, match="argument A requires grad, but no gradient flows through f"
    ) as caught:
        assert double(weight).tolist() == [[2, 2], [2, 2]]
    assert [one.filename for one in caught] == [__file__]
    with pytest.warns(UserWarning, match="argument B requires grad"):
        double(torch.ones(2, 2), weight * 1)
    with warnings.catch_warnings(action="error"):
        double(weight.detach())
        with torch.no_grad():
            double(weight)
        with torch.inference_mode():
            double(weight, out := torch.zeros(2, 2))
    assert out.tolist() == [[2, 2], [2, 2]]


def test_a_jit_function_can_be_pickled():
    a = floats(3, 3)
    for function, args, want in [
        (jit(tir.parse(SCALE.format("f32"))), (a,), 2 * a),
        (jit("ij->ji", out_dtype=tir.f64), (a,), a.T.astype(np.float64)),
    ]:
        function(*args)
        np.testing.assert_array_equal(
            pickle.loads(pickle.dumps(function))(*args), want, strict=True
        )


def test_torch_tensors_that_cannot_be_used():
    torch = pytest.importorskip("torch")
    kernel, a = kernel_of(SCALE.format("f32")), torch.ones(2, 2)
    for args, message in [
        ((a.to("meta"),), "argument A is not an array in this machine's main memory"),
        ((a.to_sparse(),), "argument A"),
        ((a.double(),), "argument A has dtype f64"),
        ((a, a.numpy()), "output B overlaps argument A"),
        ((a, torch.ones(2).expand(2, 2)), "share memory"),
    ]:
        with pytest.raises(tir.CallError, match=message):
            kernel(*args)
    assert torch.equal(kernel(torch.complex(a, a).conj().imag), -2 * a)


@pytest.mark.parametrize(("name", "theirs"), [("f32", "float32"), ("bf16", "bfloat16")])
def test_jax(name, theirs):
    jax = pytest.importorskip("jax")
    kernel, a = kernel_of(SCALE.format(name)), jax.numpy.asarray(floats(2, 3).astype(theirs))
    made = kernel(a)
    assert isinstance(made, jax.Array) and made.dtype == a.dtype
    np.testing.assert_array_equal(np.asarray(made, float), 2 * floats(2, 3))
    with pytest.raises(tir.CallError, match="output B is read-only"):
        kernel(a, made)
    with pytest.raises(tir.CallError, match="argument A"):
        jax.jit(lambda traced: kernel(traced))(a)


def test_jax_does_not_narrow_an_output():
    jax = pytest.importorskip("jax")
    made = kernel_of("def f(A: i32[1], B: i64[1]):\n B[0] = i64(A[0]) << 40")(
        jax.numpy.asarray(np.ones(1, np.int32))
    )
    assert np.asarray(made).tolist() == [2**40]


def test_an_array_given_by_name():
    with pytest.raises(tir.CallError, match="argument A is given by name.*by position"):
        tir.interpret(tir.einsum("i->i", tir.f32[2]), A=np.ones(2, np.float32))
