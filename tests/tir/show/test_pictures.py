"""Iteration spaces and layouts."""

import sys

import matplotlib.colors
import matplotlib.image
import numpy as np
import pytest
from plain_python import schedule

import tir
from tir import show
from tir.show.figures import RED

MATMUL = """
def f(A: f32[M, K], B: f32[K, N], C: f32[M, N]):
    for i, j in tir.grid(M, N):
        C[i, j] = tir.sum(A[i, k] * B[k, j] for k in range(K))
"""
WINDOW = """
def f(A: f32[N + 1], B: f32[N]):
    T = tir.alloc(f32[N + 1])
    for i in range(N + 1):
        T[i] = A[i] * 2
    for j in range(N):
        B[j] = T[j] + T[j + 1]
"""


def wave(name="A", read="A[i - 1, j + 1]"):
    loops = "def f(A: f32[N, N]):\n for i in range(1, N):\n  for j in range(N - 1):"
    return schedule(f"{loops}\n   with tir.block({name!r}):\n    A[i, j] = {read}")


def refusal(step, *args):
    with pytest.raises(tir.ScheduleError) as caught:
        step(*args)
    return caught.value


def table(picture, field="label", grid=0):
    """A field of each cell, row by row, with a dot where nothing runs."""
    found = picture.grids[grid]
    cells = [
        [found.cells.get((row, column)) for column in range(len(found.columns))]
        for row in range(len(found.rows))
    ]
    return [
        " ".join(str(getattr(cell, field)) if cell and cell.label else "." for cell in row)
        for row in cells
    ]


def tiled(sch):
    (io, ii), (jo, ji) = (sch.split(loop, [None, 2]) for loop in sch.get_loops("C")[:2])
    sch.reorder(jo, io, sch.get_loops("C")[-1], ii, ji)
    return sch


def cells_of(picture, kind):
    return {place for place, cell in picture.grids[0].cells.items() if cell.kind == kind}


def test_order_tiles_and_guards():
    picture = show.space(tiled(schedule(MATMUL)), M=3, N=4, K=2)
    assert table(picture) == ["0 1 6 7", "2 3 8 9", "4 5 10 11", ". . . ."]
    assert table(picture, "tile")[:3] == ["0 0 2 2", "0 0 2 2", "1 1 3 3"]
    assert cells_of(picture, "skipped") == {(3, column) for column in range(4)}
    assert not picture.arrows and not cells_of(picture, "padding")


@pytest.mark.parametrize(
    "text",
    [MATMUL, MATMUL.replace("tir.sum", "tir.max").replace("B[k, j]", "B[0, j] if K > 0 else 0")],
)
def test_padding_of_results_and_of_terms(text):
    sch = schedule(text)
    sch.pad_einsum("C", [2, 2, 2])
    tiled(sch)
    edge = {(row, column) for row in range(4) for column in range(4) if 3 in (row, column)}
    for axes in (None, ["i", "k"], ("k", "j")):
        assert cells_of(show.space(sch, "C", axes=axes, M=3, N=3, K=3), "padding") == edge


def test_a_result_that_is_stored_under_a_guard():
    sch = schedule(MATMUL)
    crop = sch.pad_einsum("C", [2, 2, 1]).write
    partial = sch.rfactor(sch.get_loops("C")[-1])
    sch.reverse_compute_inline(crop)
    picture = show.space(sch, partial, axes=["i", "j"], M=3, N=3, K=2)
    assert (
        cells_of(picture, "plain") == set(np.ndindex(3, 3))
        and len(cells_of(picture, "padding")) == 7
    )


def test_the_pieces_of_a_symbolic_fusion_run_in_their_own_order():
    sch = schedule("def f(A: f32[M, N]):\n for i, j in tir.grid(M, N):\n  A[i, j] = 1")
    outer, inner = sch.split(sch.fuse(*sch.get_loops("A")), [None, 4])
    assert table(show.space(sch, M=2, N=3), "tile") == ["0 0 0", "0 1 1"]
    sch.reorder(inner, outer)
    assert table(show.space(sch, M=2, N=3)) == ["0 2 4", "5 1 3"]


def test_fused_blocks_share_their_order_and_tiles():
    sch = schedule(WINDOW)
    sch.compute_at("T", sch.get_loops("B")[0])
    picture = show.space(sch, N=3)
    assert table(picture) + table(picture, grid=1) == ["0 1 3 5", "2 4 6"]
    assert table(picture, "tile") + table(picture, "tile", 1) == ["0 0 1 2", "0 1 2"]
    assert table(picture, "repeats") == ["1 2 2 1"]
    sch.rolling_buffer("T")
    assert table(show.space(sch, N=3), "repeats") == ["1 1 1 1"]


def test_tiles_that_lean_and_tiles_from_times():
    text = "def f(A: f32[2, 4]):\n for t, i in tir.grid(2, 4):\n  A[t, i] = 1"
    by_steps, by_times = schedule(text), schedule(text)
    t, i = by_steps.get_loops("A")
    by_steps.skew(i, by=t)
    by_steps.reorder(by_steps.split(i, [None, 2], absolute=True)[0], t)
    by_times.reschedule({"A": lambda t, i: ((t + i) // 2, t, i)})
    for sch in (by_steps, by_times):
        assert table(show.space(sch), "tile") == ["0 0 1 1", "0 1 1 2"]


def test_dependences_stay_as_the_order_changes():
    sch = wave(read="A[i - 1, j] + A[i, j + 1]")
    expected = {((0, j), (1, j), True) for j in (0, 1)} | {((i, 0), (i, 1), False) for i in (0, 1)}
    assert {(a[1:], b[1:], flows) for a, b, flows in show.space(sch, N=3).arrows} == expected
    i, j = sch.get_loops("A")
    sch.skew(j, by=i)
    sch.reorder(j, i)
    assert {(a[1:], b[1:], flows) for a, b, flows in show.space(sch, N=3).arrows} == expected
    assert table(show.space(sch, N=4), "tile") == ["0 1 2", "1 2 3", "2 3 4"]


@pytest.mark.parametrize(
    "name", ["A", r"$\frac{$ 100% <b>", "A reads A[0, 0], which block A", "with N=9, .*"]
)
def test_a_counterexample_is_red_whatever_the_name(name, tmp_path):
    sch = wave(name)
    error = refusal(sch.reorder, *sch.get_loops(name)[::-1])
    assert "with N=3" in str(error) and "(i=2, j=0) reads A[1, 1], which (i=1, j=1) writes" in str(
        error
    )
    picture = show.space(sch, refusal=error)
    assert picture.broken == show.space(sch, refusal=error, N=5).broken == [(0, 0, 1), (0, 1, 0)]
    assert len(picture.grids[0].cells) == 4
    picture.save(tmp_path / "space.png")
    pixels = matplotlib.image.imread(tmp_path / "space.png")[..., :3]
    assert (abs(pixels - matplotlib.colors.to_rgb(RED)).max(axis=2) < 0.01).sum() > 300


def test_a_counterexample_between_blocks():
    sch = schedule(WINDOW)
    error = refusal(sch.merge, *sch.get_loops("T"), *sch.get_loops("B"))
    picture = show.space(sch, refusal=error, N=4)
    assert [grid.title for grid in picture.grids] == ["block T", "block B"] and picture.broken == [
        (0, 0, 1),
        (1, 0, 0),
    ]


def test_a_counterexample_chooses_the_axes():
    sch = schedule(MATMUL)
    picture = show.space(sch, refusal=refusal(sch.parallel, sch.get_loops("C")[-1]))
    assert picture.grids[0].axes == ("i", "k") and len(set(picture.broken)) == 2


def test_a_counterexample_is_not_drawn_where_it_does_not_hold():
    sch = wave(read="A[N - 1 - i, j]")
    error = refusal(sch.parallel, sch.get_loops("A")[0])
    assert len(show.space(sch, refusal=error).broken) == 2
    with pytest.raises(tir.ProgramError, match="leave the sizes out"):
        show.space(sch, refusal=error, N=20)


def test_indices_from_data():
    sch = schedule("def f(At: i32[4], A: f32[4]):\n for i in range(4):\n  A[At[i]] = A[i]")
    assert "from data are left out" in show.space(sch).caption
    assert len(show.space(sch, refusal=refusal(sch.parallel, *sch.get_loops("A"))).broken) == 2


@pytest.mark.parametrize(
    ("text", "shape"),
    [("{0,1:T(2,4)}", (5, 7)), ("{2,1,0:T(2,2)(2,1)}", (2, 3, 3)), ("{0:T(4)}", (6,))],
)
def test_offsets_are_those_of_the_layout(text, shape):
    layout = tir.Layout.parse(text)
    picture = show.layout(text, shape)
    assert " ".join(table(picture)).split() == [
        str(layout.offset(shape, index)) for index in np.ndindex(shape)
    ]
    assert f"of {layout.size(shape)}." in picture.caption and picture._repr_png_().startswith(
        b"\x89PNG"
    )


def test_an_index_map():
    assert table(show.layout(lambda i, j: (j // 2, i, j % 2), np.array([2, 3]))) == [
        "0 1 4",
        "2 3 6",
    ]


def test_without_matplotlib(monkeypatch):
    monkeypatch.delitem(sys.modules, "tir.show.figures")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    picture = show.layout("{0}", [2])
    assert "0 1" in str(picture)
    with pytest.raises(tir.Error, match=r"pip install '\.\[plot\]'"):
        picture.figure()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: show.space(schedule(MATMUL), M=2), "pass small ones, as in K=6, N=6"),
        (
            lambda: show.space(schedule(MATMUL), M=10**9, N=9, K=9),
            "more than 50,000 turns; .* pass small ones",
        ),
        (lambda: show.space(schedule(MATMUL), M=41, N=1, K=1), "41 x 1 cells, and a side holds 40"),
        (lambda: show.space(schedule(MATMUL), M=0, N=1, K=1), "never runs at these sizes"),
        (lambda: show.space(schedule(MATMUL), "D"), "no block named 'D'"),
        (lambda: show.space(wave(), axes=["i", "k"], N=3), r"one or two of the axes \['i', 'j'\]"),
        (lambda: show.space(wave(), refusal="no"), "takes the ScheduleError"),
        (
            lambda: show.space(sch := wave(), refusal=refusal(sch.unroll, sch.get_loops("A")[0])),
            "names no execution",
        ),
        (
            lambda: show.space(
                schedule("def f(n: i32, A: f32[4]):\n for i in range(n):\n  A[0] += 1")
            ),
            "comes from data",
        ),
        (lambda: show.space(None), "takes a program or a schedule"),
        (lambda: show.layout("{1,0}", tir.sizes("M", "N")), "pass a shape of whole numbers"),
        (lambda: show.layout("{1,0}", (128, 128)), "1 to 40 rows and columns"),
        (lambda: show.layout(lambda i, j: i + j, (2, 2)), r"\[0, 1\] and \[1, 0\] in one place"),
        (lambda: show.layout(lambda i: i - 1, (2,)), "negative"),
        (lambda: show.layout(lambda i: i, (2, 2)), "2 dimensions, but the layout takes 1"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(tir.ProgramError, match=message):
        call()
