"""The intrinsics that ship: NVIDIA's tensor-core instructions and asynchronous copies.

tir.cuh has the functions that they call. A name is an instruction, a type, perhaps a size, and
perhaps a form. A product of bytes may name two types, that of A and that of B.

The form of a product has a letter for A and one for B: `n` if it is indexed as written, `A[i, k]`
or `B[k, j]`, and `t` if it is transposed. `r` is `n` in registers. A third letter `t` says that the
result is `C[j, i]`. The form of ldmatrix names the operand of mma.sync that it loads, `a` or `b`,
with `trans` if k runs down the rows in shared memory.
"""

import functools
import re
from dataclasses import replace

from tir.ir.dtypes import STRONG, DType, f32, i8, i32, u8
from tir.ir.expr import Expr, cast
from tir.ir.program import Program
from tir.targets.intrinsic import Fragment, Intrinsic, Requirements, description, element_at

EXAMPLES = (
    "mma_f16_nn",
    "mma_i8_nt",
    "ldmatrix_f16_a",
    "ldmatrix_f16_b_trans",
    "cp_async_f16",
    "tma_f16_64",
    "tma_store_f16_64",
    "wgmma_f16_256_nn",
)
NAME = re.compile(
    r"(?P<instruction>mma|wgmma|ldmatrix|cp_async|tma_store|tma_multicast|tma)_(?P<dtype>\w+?)"
    r"(?:_(?P<size>[1-9]\d*))?"
    r"(?:_(?P<form>[ntr][nt]t?|[ab](?:_trans)?))?"
)
_TYPES = {dtype.name: dtype for dtype in STRONG}
_FACTORS = {
    **{
        name: (dtype, dtype) for name, dtype in _TYPES.items() if dtype.is_half or dtype in (i8, u8)
    },
    "u8i8": (u8, i8),
    "i8u8": (i8, u8),
}
Factors = tuple[DType, DType]  # the types of A and B
DEPTH_BYTES = 32  # along k, in one instruction of the tensor cores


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


def _of_bytes(pairs: Fragment) -> Fragment:
    """The fragment that has four bytes in each register where another has two 16-bit elements."""

    def element(thread: Expr, register: Expr) -> tuple[Expr, Expr]:
        row, column = pairs.element(thread, register // 4 * 2)
        return row, column * 2 + register % 4

    return Fragment((pairs.shape[0], pairs.shape[1] * 2), pairs.threads, element)


OF_WARP = Fragment((16, 16), 32, _by_rows, row_threads=4)
OF_WARPGROUP = Fragment((64, 16), 128, _by_rows, row_threads=4)
RIGHT_OPERAND = Fragment((16, 16), 32, _by_columns)
# The operands of mma.sync, by their side and the bytes of an element.
_OPERANDS = {
    ("a", 2): OF_WARP,
    ("b", 2): RIGHT_OPERAND,
    ("a", 1): _of_bytes(OF_WARP),
    ("b", 1): _of_bytes(RIGHT_OPERAND),
}


@functools.cache
def shipped(name: str) -> Intrinsic | None:
    """The intrinsic that a name spells, if there is one."""
    found = NAME.fullmatch(name)
    if found is None:
        return None
    instruction, size, form = found["instruction"], int(found["size"] or 0), found["form"]
    if instruction in ("mma", "wgmma"):
        factors = _FACTORS.get(found["dtype"])
        return (
            _shipped_product(name, instruction, factors, size, form) if factors and form else None
        )
    dtype = _TYPES.get(found["dtype"])
    if dtype is None:
        return None
    is_box = size % 8 == 0 and 0 < size <= 256
    match instruction, size, form:
        case "ldmatrix", 0, "a" | "b" if dtype.name in _FACTORS:
            return _ldmatrix(name, dtype, form)
        case "ldmatrix", 0, "a_trans" | "b_trans" if dtype.is_half:
            return _ldmatrix(name, dtype, form)
        case "cp_async", 0, None:
            return _cp_async(name, dtype)
        case "tma", _, None if is_box:
            return _tma(name, dtype, rows=size)
        case "tma_multicast", _, None if is_box:
            return _tma_multicast(name, dtype, rows=size)
        case "tma_store", _, None if is_box:
            return _tma_store(name, dtype, rows=size)
    return None


def _shipped_product(
    name: str, instruction: str, factors: Factors, size: int, form: str
) -> Intrinsic | None:
    if not factors[0].is_half and not form.startswith("nt"):  # no instruction transposes bytes
        return None
    if instruction == "mma" and size == 0 and form[0] in "nt":
        return _mma(name, factors, form)
    if instruction == "wgmma" and size in (64, 128, 256) and form[0] in "ntr":
        return _wgmma(name, factors, form, columns=size)
    return None


def _mma(name: str, factors: Factors, form: str) -> Intrinsic:
    """A warp multiplies tiles in its registers, for 16 x 16 sums."""
    dtype = factors[0]
    operands = {
        "C": Requirements(fragment=OF_WARP, transposed=form[2:] == "t"),
        "A": Requirements(fragment=_OPERANDS["a", dtype.bytes], transposed=form[0] == "t"),
        "B": Requirements(fragment=_OPERANDS["b", dtype.bytes], transposed=form[1] == "n"),
    }
    code = f"tir_mma_sync<{_type_flags(factors)}>($C, $A, $B); // mma.sync"
    return Intrinsic(
        name, _product(name, factors, form, 16, 16), code, "cuda", operands, threads=32
    )


def _ldmatrix(name: str, dtype: DType, form: str) -> Intrinsic:
    """A warp loads 16 rows of 32 bytes from shared memory into its registers."""
    transposed, fragment = form.endswith("trans"), _OPERANDS[form[0], dtype.bytes]
    operands = {
        "D": Requirements(fragment=fragment, transposed=transposed),
        "S": Requirements("shared", 16, swizzle=None),
    }
    function = f"tir_load_fragment<{_booleans(transposed, form[0] == 'b')}, $S.swizzle>"
    code = f"{function}($D, $S.base, $S.offset, $S.stride0); // ldmatrix"
    program = _copy(name, dtype, i=16, j=fragment.shape[1])
    return Intrinsic(name, program, code, "cuda", operands, threads=32)


def _cp_async(name: str, dtype: DType) -> Intrinsic:
    """A thread starts a copy of 16 bytes from global to shared memory."""
    operands = {
        "D": Requirements("shared", 16, swizzle=None),
        "S": Requirements("global", 16, zero_filled=True),
    }
    code = "tir_copy_async<$D.swizzle>($D.base, $D.offset, $S, $S.valid); // cp.async"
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


def _tma_multicast(name: str, dtype: DType, rows: int) -> Intrinsic:
    """The same copy for two blocks of a cluster, which one of them starts."""
    single = _tma(name, dtype, rows)
    return replace(single, code=single.code.replace(".load(", ".multicast("), blocks=2)


def _tma_store(name: str, dtype: DType, rows: int) -> Intrinsic:
    """A thread starts a copy of rows of 128 bytes from shared to global memory."""
    operands = {
        "D": Requirements("global", 16, clipped=True),
        "S": Requirements("shared", 128, swizzle=128),
    }
    code = "tir_store_box($S, $D.map, $D.origin); // cp.async.bulk.tensor"
    program = _copy(name, dtype, i=rows, j=128 // dtype.bytes)
    return Intrinsic(name, program, code, "cuda:sm_90a", operands, completion="store")


def _wgmma(name: str, factors: Factors, form: str, columns: int) -> Intrinsic:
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
    flags = _type_flags(factors)
    if factors[0].is_half:
        flags += f", {_booleans(*k_runs_down.values())}"
    code = f"tir_wgmma<{columns}, {flags}>($C, {arguments['A']}, {arguments['B']});"
    program = _product(name, factors, form, 64, columns)
    return Intrinsic(name, program, code, "cuda:sm_90a", operands, threads=128, completion="wgmma")


def _type_flags(factors: Factors) -> str:
    """Whether 16-bit factors are bf16, or for each factor of a byte, whether it is signed."""
    if factors[0].is_half:
        return _booleans(factors[0].name == "bf16")
    return _booleans(*(dtype is i8 for dtype in factors))


def _booleans(*values: bool) -> str:
    """Arguments of a C++ template."""
    return ", ".join(str(value).lower() for value in values)


def _copy(name: str, dtype: DType, **extents: int) -> Program:
    """The description of a copy from S to D."""
    indices = "".join(extents)
    return description(
        name, extents, element_at("D", indices, dtype), element_at("S", indices, dtype)
    )


def _product(name: str, factors: Factors, form: str, rows: int, columns: int) -> Program:
    """The description of `C += A * B`."""
    wide = f32 if factors[0].is_half else i32
    a = element_at("A", "ki" if form[0] == "t" else "ik", factors[0])
    b = element_at("B", "kj" if form[1] == "n" else "jk", factors[1])
    c = element_at("C", "ji" if form[2:] == "t" else "ij", wide)
    extents = {"i": rows, "j": columns, "k": DEPTH_BYTES // factors[0].bytes}
    return description(name, extents, c, c + cast(a, wide) * cast(b, wide))
