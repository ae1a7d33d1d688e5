"""The intrinsics that ship: NVIDIA's tensor-core instructions and asynchronous copies.

tir.cuh has the functions that they call. A name is an instruction, a type, perhaps a size, and
perhaps a form.

The form of a product has a letter for A and one for B: `n` if it is indexed as written, `A[i, k]`
or `B[k, j]`, and `t` if it is transposed. `r` is `n` in registers. A third letter `t` says that the
result is `C[j, i]`. The form of ldmatrix names the operand of mma.sync that it loads, `a` or `b`,
with `trans` if k runs down the rows in shared memory.
"""

import functools
import re

from tir.ir.dtypes import STRONG, DType, f32
from tir.ir.expr import Expr
from tir.ir.program import Program
from tir.targets.intrinsic import Fragment, Intrinsic, Requirements, description, element_at

EXAMPLES = (
    "mma_f16_nn",
    "ldmatrix_f16_a",
    "ldmatrix_f16_b_trans",
    "cp_async_f16",
    "tma_f16_64",
    "wgmma_f16_256_nn",
)
NAME = re.compile(
    r"(?P<instruction>mma|wgmma|ldmatrix|cp_async|tma)_(?P<dtype>\w+?)"
    r"(?:_(?P<size>[1-9]\d*))?"
    r"(?:_(?P<form>[ntr][nt]t?|[ab](?:_trans)?))?"
)
_TYPES = {dtype.name: dtype for dtype in STRONG}


def _by_rows(thread: Expr, register: Expr) -> tuple[Expr, Expr]:
    """The row and the column of the element that a thread holds in a register.

    Each warp has 16 rows. A thread has pairs of neighbours: in two rows 8 apart, and again 8
    columns on.
    """
    row = thread // 32 * 16 + thread % 32 // 4 + register // 2 % 2 * 8
    column = register // 4 * 8 + thread % 4 * 2 + register % 2
    return row, column


def _by_columns(thread: Expr, register: Expr) -> tuple[Expr, Expr]:
    """mma.sync takes 8 columns of its right operand at a time, from neighbouring registers.

    They are this fragment's rows.
    """
    return _by_rows(thread, register % 2 + register // 4 * 2 + register // 2 % 2 * 4)


OF_WARP = Fragment((16, 16), 32, _by_rows, row_threads=4)
OF_WARPGROUP = Fragment((64, 16), 128, _by_rows, row_threads=4)
RIGHT_OPERAND = Fragment((16, 16), 32, _by_columns)


@functools.cache
def shipped(name: str) -> Intrinsic | None:
    """The intrinsic that a name spells, if there is one."""
    found = NAME.fullmatch(name)
    if found is None or found["dtype"] not in _TYPES:
        return None
    dtype, size = _TYPES[found["dtype"]], int(found["size"] or 0)
    match found["instruction"], size, found["form"]:
        case "mma", 0, str(form) if dtype.is_half and form[0] in "nt":
            return _mma(name, dtype, form)
        case "ldmatrix", 0, "a" | "a_trans" | "b" | "b_trans" as form if dtype.is_half:
            return _ldmatrix(name, dtype, form)
        case "cp_async", 0, None:
            return _cp_async(name, dtype)
        case "tma", _, None if size % 8 == 0 and 0 < size <= 256:
            return _tma(name, dtype, rows=size)
        case "wgmma", 64 | 128 | 256, str(form) if dtype.is_half and form[0] in "ntr":
            return _wgmma(name, dtype, form, columns=size)
    return None


def _mma(name: str, dtype: DType, form: str) -> Intrinsic:
    """A warp multiplies 16 x 16 tiles in its registers."""
    operands = {
        "C": Requirements(fragment=OF_WARP, transposed=form[2:] == "t"),
        "A": Requirements(fragment=OF_WARP, transposed=form[0] == "t"),
        "B": Requirements(fragment=RIGHT_OPERAND, transposed=form[1] == "n"),
    }
    code = f"tir_mma_sync<{_booleans(dtype.name == 'bf16')}>($C, $A, $B); // mma.sync"
    return Intrinsic(name, _product(name, dtype, form, 16, 16), code, "cuda", operands, threads=32)


def _ldmatrix(name: str, dtype: DType, form: str) -> Intrinsic:
    """A warp loads a 16 x 16 tile from shared memory into its registers."""
    transposed, is_right = form.endswith("trans"), form.startswith("b")
    operands = {
        "D": Requirements(fragment=RIGHT_OPERAND if is_right else OF_WARP, transposed=transposed),
        "S": Requirements("shared", 16, swizzle=None),
    }
    function = f"tir_load_fragment<{_booleans(transposed, is_right)}, $S.swizzle>"
    code = f"{function}($D, $S, $S.stride0); // ldmatrix"
    return Intrinsic(name, _copy(name, dtype, i=16, j=16), code, "cuda", operands, threads=32)


def _cp_async(name: str, dtype: DType) -> Intrinsic:
    """A thread starts a copy of 16 bytes from global to shared memory."""
    operands = {
        "D": Requirements("shared", 16, swizzle=None),
        "S": Requirements("global", 16, zero_filled=True),
    }
    code = "tir_copy_async<$D.swizzle>($D, $S, $S.valid); // cp.async"
    program = _copy(name, dtype, i=16 // dtype.bytes)
    return Intrinsic(name, program, code, "cuda", operands, completion="copy")


def _tma(name: str, dtype: DType, rows: int) -> Intrinsic:
    """A thread starts a copy of rows of 128 bytes from global to shared memory."""
    operands = {
        "D": Requirements("shared", 128, swizzle=128),
        "S": Requirements("global", 16, zero_filled=True),
    }
    code = f"$ring.load($D, $S.map, {rows * 128}, $S.origin); // cp.async.bulk.tensor"
    program = _copy(name, dtype, i=rows, j=128 // dtype.bytes)
    return Intrinsic(name, program, code, "cuda:sm_90a", operands, completion="tma")


def _wgmma(name: str, dtype: DType, form: str, columns: int) -> Intrinsic:
    """Four warps start a product of 64 rows. B is in shared memory, and A there or in registers."""
    # Whether an operand in shared memory has k running down its rows, and not along them.
    k_runs_down = {"A": form[0] == "t", "B": form[1] == "n"}
    operands, arguments = {}, {}
    if form[0] == "r":
        del k_runs_down["A"]
        operands["A"], arguments["A"] = Requirements(fragment=OF_WARPGROUP), "$A"
    for operand, runs_down in k_runs_down.items():
        if runs_down:
            operands[operand] = Requirements("shared", 16, swizzle=128, panel=64)
            arguments[operand] = f"tir_descriptor(${operand}, ${operand}.stride0)"
        else:
            operands[operand] = Requirements("shared", 16, swizzle=128)
            arguments[operand] = f"tir_descriptor(${operand})"
    operands["C"] = Requirements(fragment=OF_WARPGROUP, transposed=form[2:] == "t")
    flags = _booleans(dtype.name == "bf16", *k_runs_down.values())
    code = f"tir_wgmma<{columns}, {flags}>($C, {arguments['A']}, {arguments['B']});"
    program = _product(name, dtype, form, 64, columns)
    return Intrinsic(name, program, code, "cuda:sm_90a", operands, threads=128, completion="wgmma")


def _booleans(*values: bool) -> str:
    """Arguments of a C++ template."""
    return ", ".join(str(value).lower() for value in values)


def _copy(name: str, dtype: DType, **extents: int) -> Program:
    """The description of a copy from S to D."""
    indices = "".join(extents)
    return description(
        name, extents, element_at("D", indices, dtype), element_at("S", indices, dtype)
    )


def _product(name: str, dtype: DType, form: str, rows: int, columns: int) -> Program:
    """The description of `C += A * B`, over 16 values of k."""
    a = element_at("A", "ki" if form[0] == "t" else "ik", dtype)
    b = element_at("B", "kj" if form[1] == "n" else "jk", dtype)
    c = element_at("C", "ji" if form[2:] == "t" else "ij", f32)
    return description(name, {"i": rows, "j": columns, "k": 16}, c, c + f32(a) * f32(b))
