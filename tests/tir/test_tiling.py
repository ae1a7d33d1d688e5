import numpy as np
import pytest
from plain_python import assert_same, refused, schedule

import tir
from tir import Layout, f32
from tir.codegen import build
from tir.schedule import Schedule, Trace, auto_schedule


def tiled_by_reshaping(array, order, tiles):
    """Pads, reshapes and transposes, one tile after another."""
    array = array.transpose(order)
    for tile in tiles:
        array = array.reshape((1,) * (len(tile) - array.ndim) + array.shape)
        lead = array.ndim - len(tile)
        gaps = [(0, 0)] * lead + [
            (0, -extent % size) for extent, size in zip(array.shape[lead:], tile, strict=True)
        ]
        array = np.pad(array, gaps, constant_values=-1)
        parts = [
            n
            for extent, size in zip(array.shape[lead:], tile, strict=True)
            for n in (extent // size, size)
        ]
        array = array.reshape(*array.shape[:lead], *parts)
        array = array.transpose(
            *range(lead), *range(lead, array.ndim, 2), *range(lead + 1, array.ndim, 2)
        )
    return array


@pytest.mark.parametrize(
    "text, shape",
    [
        ("{0,1}", (2, 3)),
        ("{1,0:T(2,4)(2,1)}", (5, 7)),
        ("{0,2,1:T(3)}", (4, 2, 3)),
        ("{0:T(4,8)}", (11,)),
        ("{:T(4)}", ()),
        ("{1,0:T(4,4)(3,1)}", (3, 6)),
        ("{1,0:T(2,2)}", (0, 3)),
    ],
)
def test_a_layout(text, shape):
    layout, array = Layout.parse(text), np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    packed = layout.pack(array, fill=-1)
    assert (str(layout), Layout(layout.major_to_minor, layout.tiling)) == (text, layout)
    assert_same(packed, tiled_by_reshaping(array, layout.major_to_minor, layout.tiling))
    assert packed.size == layout.size(shape)
    assert all(
        packed.flat[layout.offset(shape, index)] == array[index] for index in np.ndindex(shape)
    )
    assert_same(layout.unpack(packed.ravel(), shape), array)

    sch = Schedule(original := tir.einsum("...->...", f32[shape]))
    sch.transform_layout("Out", layout, pad_value=-1)
    assert_same(build(sch.program)(array), packed)
    assert tir.parse(str(sch.program)) == sch.program
    Trace.from_json(sch.trace.to_json()).apply(again := Schedule(original))
    assert again.program == sch.program


def test_a_star_joins_dimensions():
    array = np.arange(30).reshape(2, 3, 5)
    assert_same(
        Layout.parse("f32[2,3,5]{2,1,0:T(*,4,2)}").pack(array, -1),
        tiled_by_reshaping(array.reshape(6, 5), (0, 1), [(4, 2)]),
    )


@pytest.mark.parametrize(
    "text, message",
    [
        ("{1,1}", "each dimension from 0 to 1 once"),
        ("{1,0:T(0,2)}", r"tile \(0,2\)"),
        ("{1,0:T(2,*)}", "cannot end with"),
        ("{1,0:T(2,2)S(1)}", "memory space, is not supported"),
        ("{1,0:E(4)}", "element size, is not supported"),
        ("{1,0:T(2,}", "is no tile"),
        ("1,0", "a layout is written"),
    ],
)
def test_a_bad_layout(text, message):
    with pytest.raises(tir.ProgramError, match=message):
        Layout.parse(text)


DECLARED = """
def f(A: f32[M, K], W: f32[K, N].with_layout("{0,1:T(4,8)}"), C: f32[M, N]):
    T = tir.alloc(f32[M, K].with_layout("{1,0:T(2,4)(2,1)}"))
    for i, k in tir.grid(M, K):
        T[i, k] = A[i, k]
    for i, j in tir.grid(M, N):
        C[i, j] = tir.sum(T[i, k] * W[k, j] for k in range(K))
"""


def test_a_declared_layout_survives_the_rules(target):
    program = tir.parse(DECLARED).specialize(M=19, N=21, K=9)
    scheduled = (sch := auto_schedule(program, target)).program
    assert [str(scheduled.buffers[name].layout.xla) for name in "WT"] == [
        "{0,1:T(4,8)}",
        "{1,0:T(2,4)(2,1)}",
    ]
    target.validate(sch, program)


def test_no_step_changes_a_declared_layout():
    sch = schedule(DECLARED)
    with refused(sch, "is a constraint"):
        sch.compute_inline("T")
    with refused(sch, "neither takes nor joins a second"):
        sch.transform_layout("W", lambda a, b, c, d: (b, a, c, d))
