"""tensorize, and intrinsics that users define."""

import pytest
from on_cuda import assert_unbuildable, bind, check_cuda, matmul_text
from plain_python import check_schedule, refused, schedule

import tir
from tir.codegen import build

OUTER = tir.parse(
    "def outer(X: f32[2], Y: f32[4], Z: f32[2, 4]):\n for i, j in tir.grid(2, 4):\n  Z[i, j] +="
    " X[i] * Y[j]"
)
CODE = "for (int r = 0; r < 2; ++r) add_row($Z + r * $Z.stride0, $X[r], $Y);"
ADD_ROW = (
    "void add_row(float* z, float x, const float* y) { for (int c = 0; c < 4; ++c) z[c] += x *"
    " y[c]; }"
)


def tiled(text):
    sch = schedule(text)
    i, j, k = sch.get_loops("C")
    (io, ii), (jo, ji) = sch.split(i, [None, 2]), sch.split(j, [None, 4])
    sch.reorder(io, jo, k, ii, ji)
    return sch, io, jo, ii


def product(order="tn", m="6", dtype="f32"):
    return matmul_text(dtype, order, dtype).replace("M", m).replace("N", "8")


@pytest.fixture(autouse=True)
def intrinsics():
    tir.define_intrinsic("outer_c", OUTER, CODE, support=f"static {ADD_ROW}")
    tir.define_intrinsic(
        "outer_cuda", OUTER, CODE, target="cuda", support=f"static __device__ {ADD_ROW}"
    )


def test_an_intrinsic_for_c():
    sch, _, _, ii = tiled(text := product())
    sch.tensorize(ii, "outer_c")
    check_schedule(sch, text, [{"K": 5}, {"K": 0}])
    assert_unbuildable(sch, "outer_c, which is for the target c, not cuda:sm_80")


def test_an_intrinsic_for_cuda():
    sch, io, jo, ii = tiled(text := product())
    sch.tensorize(ii, "outer_cuda")
    bind(sch, (io, jo), "blockIdx.x", "threadIdx.x")
    assert check_cuda(sch, text, [{"K": 5}, {"K": 0}]).source.count("add_row(") == 2


def test_an_intrinsic_cannot_point_into_a_swizzle():
    sch, io, _, ii = tiled(product().replace("K", "8"))
    sch.compute_at(sch.cache_read("C", "B", "shared"), io)
    sch.swizzle("B_shared", 32)
    sch.tensorize(ii, "outer_cuda")
    sch.bind(io, "blockIdx.x")
    assert_unbuildable(sch, r"outer_cuda cannot use B_shared: it needs swizzle\('B_shared', 0\)")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (product(m="7"), "the guard .* cuts through the tile; use pad_einsum first"),
        (product(dtype="f64"), "block C takes a sum in f64, and the intrinsic takes a sum in f32"),
        (product().replace("tir.sum", "tir.max"), "block C takes a max in f32"),
        (
            product().replace(") * f32(", ") + f32("),
            r"its term is `A\[k, i\] \+ B\[k, j\]`, not `X\[i\] \* Y\[j\]`",
        ),
        (product().replace("B[k, j]", "B[k, 7 - j]"), "which is another pattern"),
    ],
)
def test_it_says_where_a_nest_differs(text, message):
    sch, _, _, ii = tiled(text)
    with refused(sch, message):
        sch.tensorize(ii, "outer_c")


def test_the_match_must_hold_and_last():
    sch, _, _, ii = tiled(product())
    ji = sch.get_loops("C")[-1]
    with refused(sch, r"its extents are \[4\], not \[2, 4\]"):
        sch.tensorize(ji, "outer_c")
    with refused(sch, "mma_f16_nn"):
        sch.tensorize(ii, "mma_f16_n")
    sch.tensorize(ii, "outer_c")
    with refused(sch, "does not compute outer_c"):
        sch.split(ji, [2, 2])


def test_a_strided_operand_is_a_build_error():
    sch, _, _, ii = tiled(product("nn").replace("K", "3"))
    sch.tensorize(ii, "outer_c")
    assert_unbuildable(
        sch,
        "outer_c cannot use A: the last dimension of its tile must be contiguous, but has the"
        " stride 3",
        "c",
    )


DOT = tir.parse(
    "def dot(X: i8[4], W: i8[16, 4], Y: i32[16]):\n for j, k in tir.grid(16, 4):\n"
    "  Y[j] += i32(X[k]) * i32(W[j, k])"
)
MATVEC = (
    "def f(A: i8[{0}], B: i8[16, {0}], C: i32[16]):\n for j in range(16):\n"
    "  C[j] = tir.sum(i32(A[k]) * i32(B[j, k]) for k in range({0}))"
)


def dotted(row_stride, row_length=64, **keywords):
    """A product on rows of `row_length`, by code that takes them to be `row_stride` apart."""
    code = (
        "for (int j = 0; j < 16; ++j) for (int k = 0; k < 4; ++k)"
        f" $Y[j] += $X[k] * $W[j * {row_stride} + k];"
    )
    tir.define_intrinsic("dot", DOT, code, **keywords)
    sch = schedule(MATVEC.format(row_length))
    j, k = sch.get_loops("C")
    ko, _ = sch.split(k, [None, 4])
    sch.reorder(ko, j)
    sch.tensorize(j, "dot")
    return sch


def test_code_that_reads_no_stride_needs_those_of_its_description():
    sch = dotted(4)
    assert_unbuildable(sch, r"dot cannot use B: .*\$W.stride0.* stride 4 .* the tile has 64", "c")
    sch.compute_at(sch.cache_read("C", "B", "local"), sch.get_loops("C")[0])
    check_schedule(sch, MATVEC.format(64))


def test_stated_strides_are_required():
    message = "dot cannot use B: dimension 0 of its tile must have the stride 64, but has 32"
    assert_unbuildable(dotted(64, 32, strides={"W": (64, 1)}), message, "c")
    check_schedule(dotted("(1 << 6)", strides={"W": (64, 1)}), MATVEC.format(64))


def test_a_stride_that_the_code_spells_out_is_only_warned_of():
    with pytest.warns(UserWarning, match="dot may misread B"):
        check_schedule(dotted(64), MATVEC.format(64))


def test_a_last_dimension_may_be_declared_strided():
    code = CODE.replace("$X[r]", "$X[r * $X.stride0]")
    tir.define_intrinsic("any", OUTER, code, support=f"static {ADD_ROW}", strides={"X": [None]})
    sch, _, _, ii = tiled(text := product("nn"))
    sch.tensorize(ii, "any")
    check_schedule(sch, text, [{"K": 5}])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"strides": {"Z": (4,)}}, "the strides of Z must be a tuple of 2"),
        ({"strides": {"Z": (4.0, 1)}}, "the strides of Z must be a tuple of 2"),
        ({"strides": {"z": (4, 1)}}, "no operand named 'z'; did you mean Z"),
        ({"strides": (4, 1)}, "`strides` must be a dict"),
        ({"align": {"Z": "16"}}, "the alignment of Z must be a number of bytes"),
    ],
)
def test_bad_requirements(keywords, message):
    with pytest.raises(tir.ProgramError, match=message):
        tir.define_intrinsic("mine", OUTER, CODE, **keywords)


@pytest.mark.parametrize(
    ("name", "program", "code", "message"),
    [
        ("mma_f16_nn", OUTER, "", "no shipped one has"),
        ("mine", OUTER, "$W", "operand"),
        (
            "mine",
            tir.parse("def f(A: f32[N]):\n for i in range(N):\n  A[i] = 0"),
            "",
            "constant shapes",
        ),
    ],
)
def test_bad_definitions(name, program, code, message):
    with pytest.raises(tir.ProgramError, match=message):
        tir.define_intrinsic(name, program, code)


def bit_count(term, clause):
    ones = tir.parse(
        "def ones(X: i32[()], C: i32[()]):\n for b in range(8):\n  C[()] += X[()] >> b & 1"
    )
    tir.define_intrinsic("ones", ones, "*$C += __builtin_popcount(*$X & 255);")
    return (
        f"def f(A: i32[N], D: i32[N]):\n for i in range(N):\n  D[i] = tir.sum(A[i] >> {term} & 1"
        f" for {clause})"
    )


@pytest.mark.parametrize(
    ("term", "clause"),
    [("b", "b in range(8)"), ("k", "k in range(8)"), ("(k - 3)", "k in range(3, 11)")],
)
def test_a_loop_variable_as_a_value(term, clause):
    sch = schedule(text := bit_count(term, clause))
    sch.tensorize(sch.get_loops("D")[-1], "ones")
    check_schedule(sch, text, [{"N": 37}])
    assert "popcount" in build(sch.program).source


@pytest.mark.parametrize(
    ("term", "clause"),
    [
        ("b", "b in range(1, 9)"),
        ("(7 - b)", "b in range(8)"),
        ("i", "b in range(8)"),
        ("b", "b in range(16)"),
    ],
)
def test_a_loop_variable_with_other_values(term, clause):
    sch = schedule(bit_count(term, clause))
    _, inner = sch.split(sch.get_loops("D")[-1], [None, 8])
    with refused(
        sch,
        r"is refused: .* has `b`, its own has `.*`, which takes other values\.\n\nThe intrinsic"
        r" is:\ndef ones",
    ):
        sch.tensorize(inner, "ones")
