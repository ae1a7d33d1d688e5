import numpy as np
import pytest
from plain_python import assert_same, random_array

import tir
from tir import f32
from tir.codegen import build
from tir.schedule import auto_schedule, jit

M, N, K = tir.sizes("M", "N", "K")


def operands(*shapes, dtype=np.float32):
    return [
        random_array(np.random.default_rng(at), dtype, shape) for at, shape in enumerate(shapes)
    ]


@pytest.mark.parametrize(
    "spec, shapes",
    [
        ("ik,kj", [(19, 5), (5, 21)]),
        (" ba , Ab ", [(3, 4), (2, 3)]),
        ("ii->i", [(4, 4)]),
        ("ii", [(4, 4)]),
        ("iij,j->ji", [(3, 3, 2), (2,)]),
        (",->", [(), ()]),
        ("i,j", [(3,), (5,)]),
        ("ik,kj->ij", [(3, 0), (0, 2)]),
        ("ik,kj->ij", [(3, 1), (4, 2)]),
        ("...ik,...kj", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...,i->...", [(3, 2, 4), (3,)]),
        ("ij,jk,kl,l->i", [(5, 6), (6, 7), (7, 2), (2,)]),
        ("imjn,lnkm->ijkl", [(7, 5, 6, 9), (11, 9, 3, 5)]),
        ("kba,jk->ajb", [(9, 10, 7), (19, 9)]),
        ("ijmb,mkac->abcijk", [(3, 4, 5, 6), (5, 12, 2, 3)]),
        ("bik,bkj->bij", [(5, 13, 13), (5, 13, 13)]),
    ],
)
def test_einsum_is_numpys(spec, shapes):
    arrays = operands(*shapes, dtype=np.float64)
    program = tir.einsum(spec, *(tir.f64[shape] for shape in shapes))
    assert tir.parse(str(program)) == program
    assert_same(
        build(auto_schedule(program).program)(*arrays), np.asarray(np.einsum(spec, *arrays))
    )


def test_one_kernel_serves_symbolic_sizes():
    kernel = build(auto_schedule(tir.einsum("ikl,ljk->ij", f32[M, K, 3], f32[3, N, K])).program)
    for m, n, k in (20, 35, 7), (1, 1, 1), (3, 2, 0):
        a, b = operands((m, k, 3), (3, n, k))
        assert_same(kernel(a, b), np.einsum("ikl,ljk->ij", a, b))


def test_three_operands_take_the_cheap_order():
    program = tir.einsum("ij,jk,k->i", f32[50, 60], f32[60, 70], f32[70])
    assert [buffer.shape for buffer in program.temporaries] == [(60,)]


@pytest.mark.parametrize("dtype, out", [(tir.i8, tir.i32), (tir.f16, f32), (tir.boolean, None)])
def test_operands_are_cast_before_they_are_multiplied(dtype, out):
    a, b = (
        np.full(shape, 101 if dtype is tir.i8 else 333).astype(dtype)
        for shape in ((18, 9), (9, 17))
    )
    got = jit("ik,kj->ij", out_dtype=out)(a, b)
    assert_same(got, a.astype(out or dtype) @ b.astype(out or dtype))


@pytest.mark.parametrize(
    "spec, shapes, message",
    [
        ("ij,jk", [(2, 3)], "has 2 operands, but 1 types"),
        ("ij,jk", [(2, 3), (4, 5)], "subscript j has the extent 4 in operand 1, but 3"),
        ("ij,jk", [(2, M), (N, 5)], "extent N in operand 1, but M"),
        ("ii", [(2, 1)], "diagonal i"),
        ("ij->k", [(2, 3)], "k is in no operand"),
        ("ij->ii", [(2, 3)], "i is repeated"),
        ("i", [(2, 3)], "has 2 dimensions"),
        ("i..j", [(2, 3)], "stray '.'"),
        ("i1", [(2, 3)], "must be letters"),
        ("...i->i", [(2, 3)], "result has no `...`"),
    ],
)
def test_a_bad_einsum(spec, shapes, message):
    with pytest.raises(tir.ProgramError, match=message):
        tir.einsum(spec, *(f32[shape] for shape in shapes))


def test_dot_general_gives_batch_left_right():
    a, b = operands((2, 3, 4, 5), (5, 6, 3, 2))
    program = tir.dot_general(f32[a.shape], f32[b.shape], (([3], [0]), ([1, 0], [2, 3])))
    assert_same(build(auto_schedule(program).program)(a, b), np.einsum("abik,kjba->baij", a, b))


@pytest.mark.parametrize(
    "numbers, message",
    [
        ((([1], [0]), ([1], [1])), "dimension 1 of lhs is named twice"),
        ((([2], [0]), ([], [])), "lhs has no dimension 2"),
        (
            (([0], [0]), ([], [])),
            "contracting dimension 0 of lhs is 2, but dimension 0 of rhs is 3",
        ),
        ((([1], []), ([], [])), "lhs has 1 contracting dimensions, but rhs has 0"),
        ((1, 0), "is written"),
    ],
)
def test_a_bad_dot_general(numbers, message):
    with pytest.raises(tir.ProgramError, match=message):
        tir.dot_general(f32[2, 3], f32[3, 4], numbers)


def test_jit_builds_once_for_each_shape_and_type(monkeypatch):
    import importlib

    built = []
    monkeypatch.setattr(
        importlib.import_module("tir.schedule.jit"),
        "build",
        lambda *args: built.append(args) or build(*args),
    )
    for function in jit("ij,j->i"), jit(tir.einsum("ij,j->i", f32[M, N], f32[N])):
        for shape in (3, 9), (3, 9), (4, 9):
            a, x, out = operands(shape, (9,), shape[:1])
            assert_same(function(a, x), a @ x)
        with pytest.raises(tir.CallError, match="8"):
            function(a, x[:8])
        with pytest.raises(tir.CallError, match="list"):
            function(a, [1.0] * 9)
    assert len(built) == 4
    function(a, x, out)
    assert_same(out, a @ x)


@pytest.mark.parametrize(
    "room, used, collapsible",
    [
        ("f32[M, N, K]", "M, N", (("a", "b"),)),
        ("f32[4, 3, K]", "2, 3", (("a", "b"),)),
        ("f32[4, 8, K]", "2, 3", ()),
        ("f32[M, N + 1, K]", "M, N", ()),
        ('f32[M, N, K].with_layout("{1,0,2}")', "M, N", (("a", "b"),)),
        ('f32[M, N, K].with_layout("{0,1,2}")', "M, N", ()),
        ('f32[M, N, K].with_layout("{2,1,0:T(2,2)}")', "M, N", ()),
    ],
)
def test_axes_collapse_only_where_they_are_dense(room, used, collapsible):
    program = tir.parse(f"""
        def f(A: {room}, B: f32[K, 5], C: f32[{used}, 5]):
            for k in range(K):
                for j, a, b in tir.grid(5, {used}):
                    C[a, b, j] += A[a, b, k] * B[k, j]""")
    found = tir.contraction_dimensions(program, "C")
    assert (found.batch, found.left, found.right, found.contracting) == (
        (),
        ("a", "b"),
        ("j",),
        ("k",),
    )
    assert (found.shape, found.collapsible) == (program.buffers["C"].shape, collapsible)
