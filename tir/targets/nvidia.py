"""The intrinsics that ship: NVIDIA's tensor-core instructions and asynchronous copies. tir.cuh has
the functions they call.

In a name, `n` means that an operand of the product is indexed as written, `A[i, k]` or `B[k, j]`,
and `t` transposed. `r` is `n` in registers, and a third letter `t` says that the result is `C[j,
i]`. ldmatrix loads the operand `a` or `b` of mma.sync, with `trans` if k runs down the rows in
shared memory.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import replace

from tir.ir.dtypes import STRONG, DType, f32
from tir.ir.expr import Expr, Load, Var
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block, For, plain_axes
from tir.ir.traversal import find
from tir.ir.tree import nest
from tir.targets.intrinsic import Fragment, Intrinsic, Requirements

EXAMPLES = (
    "mma_f16_nn",
    "ldmatrix_f16_a",
    "ldmatrix_f16_b_trans",
    "cp_async_f16",
    "tma_f16_64",
    "wgmma_f16_256_nn",
)
_TYPES = {dtype.name: dtype for dtype in STRONG}


def _by_rows(thread: Expr, register: Expr) -> tuple[Expr, Expr]:
    """Each warp has 16 rows.

    A thread has pairs of neighbours: in two rows 8 apart, and again 8 columns on.
    """
    return (
        thread // 32 * 16 + thread % 32 // 4 + register // 2 % 2 * 8,
        register // 4 * 8 + thread % 4 * 2 + register % 2,
    )


def _by_columns(thread: Expr, register: Expr) -> tuple[Expr, Expr]:
    """mma.sync takes 8 columns of its right operand at a time, from neighbouring registers.

    They are this fragment's rows.
    """
    return _by_rows(thread, register % 2 + register // 4 * 2 + register // 2 % 2 * 4)


OF_WARP, OF_WARPGROUP = Fragment((16, 16), 32, _by_rows, 4), Fragment((64, 16), 128, _by_rows, 4)
RIGHT_OPERAND = Fragment((16, 16), 32, _by_columns)


def _described(name: str, extents: Mapping[str, int], target: Load, value: Expr) -> Program:
    block = Block(target.buffer, plain_axes(list(extents)), target, value)
    params = tuple(
        Buffer(load.buffer, load.dtype, tuple(extents[str(var)] for var in load.indices))
        for load in find(block, Load)
    )
    return Program(
        name,
        params,
        (),
        (),
        nest([For(var, 0, extent, ()) for var, extent in extents.items()], (block,)),
    )


def _at(buffer: str, indices: str, dtype: DType) -> Load:
    return Load(buffer, tuple(map(Var, indices)), dtype)


def _copy(name: str, dtype: DType, **extents: int) -> Program:
    return _described(
        name, extents, _at("D", "".join(extents), dtype), _at("S", "".join(extents), dtype)
    )


def _product(name: str, dtype: DType, order: str, rows: int, columns: int) -> Program:
    a, b = (
        _at("A", "ki" if order[0] == "t" else "ik", dtype),
        _at("B", "kj" if order[1] == "n" else "jk", dtype),
    )
    c = _at("C", "ji" if order[2:] else "ij", f32)
    return _described(name, {"i": rows, "j": columns, "k": 16}, c, c + f32(a) * f32(b))


@functools.cache
def shipped(name: str) -> Intrinsic | None:
    found = re.fullmatch(
        r"(mma|wgmma|ldmatrix|cp_async|tma)_(\w+?)(?:_([1-9]\d*))?(?:_([ntr][nt]t?|[ab](?:_trans)?))?",
        name,
    )
    if found is None or (dtype := _TYPES.get(found[2])) is None:
        return None
    is_bf16, size = str(dtype.name == "bf16").lower(), int(found[3] or 0)
    match found[1], size, found[4]:
        case "mma", 0, str(order) if dtype.is_half and order[0] in "nt":
            operands = {
                "C": Requirements(fragment=OF_WARP, transposed=bool(order[2:])),
                "A": Requirements(fragment=OF_WARP, transposed=order[0] == "t"),
                "B": Requirements(fragment=RIGHT_OPERAND, transposed=order[1] == "n"),
            }
            code = f"tir_mma_sync<{is_bf16}>($C, $A, $B); // mma.sync"
            return Intrinsic(
                name, _product(name, dtype, order, 16, 16), code, "cuda", operands, threads=32
            )
        case "ldmatrix", 0, "a" | "a_trans" | "b" | "b_trans" as form if dtype.is_half:
            kind = form.endswith("trans"), form.startswith("b")
            target = Requirements(
                fragment=RIGHT_OPERAND if kind[1] else OF_WARP, transposed=kind[0]
            )
            operands = {"D": target, "S": Requirements("shared", 16, swizzle=None)}
            code = (
                f"tir_load_fragment<{', '.join(map(str, kind)).lower()}, $S.swizzle>($D, $S,"
                " $S.stride0); // ldmatrix"
            )
            return Intrinsic(
                name, _copy(name, dtype, i=16, j=16), code, "cuda", operands, threads=32
            )
        case "cp_async", 0, None:
            operands = {
                "D": Requirements("shared", 16, swizzle=None),
                "S": Requirements("global", 16, zero_filled=True),
            }
            code = "tir_copy_async<$D.swizzle>($D, $S, $S.valid); // cp.async"
            return Intrinsic(
                name,
                _copy(name, dtype, i=16 // dtype.bytes),
                code,
                "cuda",
                operands,
                completion="copy",
            )
        case "tma", _, None if size % 8 == 0 and 0 < size <= 256:
            operands = {
                "D": Requirements("shared", 128, swizzle=128),
                "S": Requirements("global", 16, zero_filled=True),
            }
            code = f"$ring.load($D, $S.map, {size * 128}, $S.origin); // cp.async.bulk.tensor"
            return Intrinsic(
                name,
                _copy(name, dtype, i=size, j=128 // dtype.bytes),
                code,
                "cuda:sm_90a",
                operands,
                completion="tma",
            )
        case "wgmma", 64 | 128 | 256, str(order) if dtype.is_half and order[0] in "ntr":
            along_k = Requirements("shared", 16, swizzle=128)
            across = {"A": order[0] == "t", "B": order[1] == "n"}
            operands = {
                one: replace(along_k, panel=64) if flag else along_k for one, flag in across.items()
            }
            operands["C"] = Requirements(fragment=OF_WARPGROUP, transposed=bool(order[2:]))
            left, right = (
                f"tir_descriptor(${one}{f', ${one}.stride0' * flag})"
                for one, flag in across.items()
            )
            if order[0] == "r":
                operands["A"], left = Requirements(fragment=OF_WARPGROUP), "$A"
                del across["A"]
            flags = ", ".join(str(flag).lower() for flag in across.values())
            code = f"tir_wgmma<{size}, {is_bf16}, {flags}>($C, {left}, {right});"
            program = _product(name, dtype, order, 64, size)
            return Intrinsic(
                name, program, code, "cuda:sm_90a", operands, threads=128, completion="wgmma"
            )
    return None
