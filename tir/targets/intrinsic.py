"""Intrinsics: instructions that do the work of a whole loop nest.

docs/intrinsics.md is their manual.
"""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tir.errors import ProgramError, unknown
from tir.ir.dtypes import DType
from tir.ir.expr import Expr, Load, Scalar, Var
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block, For, plain_axes
from tir.ir.traversal import find, size_names
from tir.ir.tree import nest, paths, reads, touched

# In an intrinsic's code: an operand, as in `$A`, and perhaps a property of it, as in `$A.stride0`.
PLACEHOLDER = re.compile(r"\$(\w+)(?:\.(stride\d|swizzle|base|offset|valid|map|origin)\b)?")

# For each dimension of an operand, the elements from one index to the next. None allows any.
Strides: TypeAlias = tuple[int | None, ...]


@dataclass(frozen=True)
class Fragment:
    """How a 2-D tile is spread over threads: `element(thread, register)` is a row and a column.

    With `row_threads`, that many neighbours share two rows, and their pairs of registers lie in the
    one and the other by turns.
    """

    shape: tuple[int, int]
    threads: int
    element: Callable[[Expr, Expr], tuple[Expr, Expr]]
    row_threads: int = 0

    @property
    def registers(self) -> int:
        return self.shape[0] * self.shape[1] // self.threads


@dataclass(frozen=True)
class Requirements:
    """How an intrinsic needs one of its operands to be stored."""

    # "global" or "shared". None allows any.
    scope: str | None = None
    # In bytes, of the first element and of each row.
    align: int = 1
    # The span of its swizzle, in bytes. Rows must be as long, in aligned groups of 8. None allows
    # any swizzle, and 0 none.
    swizzle: int | None = 0
    # If given, the last dimension lies in contiguous runs of this length. The step from one run to
    # the next is then `stride0`.
    panel: int | None = None
    # Whether the instruction reads elements outside the buffer as 0.
    zero_filled: bool = False
    # Whether it skips the elements that it would store past the buffer's end.
    clipped: bool = False
    # If given, the operand is in registers.
    fragment: Fragment | None = None
    # Whether the operand's second index runs down the fragment's rows.
    transposed: bool = False
    # The strides that the definition states. With none, the last dimension must be contiguous.
    strides: Strides = ()
    # Where it states none: the strides of the description, for those that the code does not read.
    presumed_strides: Strides = ()


@dataclass(frozen=True)
class Intrinsic:
    """`program`, the description, says what `code` computes.

    It is one block in loops of constant extents.
    """

    name: str
    program: Program
    code: str
    target: str = "c"
    operands: Mapping[str, Requirements] = field(default_factory=dict)
    support: str = ""  # C that goes at the top of the file
    threads: int = 1  # how many run it together
    completion: str | None = None  # "copy", "tma", "store" or "wgmma", if it must be waited for
    blocks: int = 1  # how many of a cluster get what one loads

    @property
    def block(self) -> Block:
        return next(find(self.program.body, Block))

    def operand(self, name: str) -> Requirements:
        return self.operands.get(name, Requirements())


def operand_requirements(
    name: str,
    description: Program,
    code: str,
    align: Mapping[str, int],
    strides: Mapping[str, Sequence[int | None]],
) -> dict[str, Requirements]:
    """What a user's intrinsic needs of each operand. Raises ProgramError for a bad definition."""
    operands = _operand_names(name, _only_block(name, description))
    for keyword, given in (("align", align), ("strides", strides)):
        if not isinstance(given, Mapping):
            raise ProgramError(
                f"in intrinsic {name}, `{keyword}` must be a dict by operand, not {given!r}"
            )
    in_code = [placeholder[1] for placeholder in PLACEHOLDER.finditer(code)]
    for operand in (*in_code, *align, *strides):
        if operand not in operands:
            raise ProgramError(f"in intrinsic {name}, {unknown('operand', operand, operands)}")

    requirements = {}
    for operand in operands:
        buffer = description.buffers[operand]
        alignment = align.get(operand, 1)
        if not _is_integer(alignment) or alignment < 0:
            raise ProgramError(
                f"in intrinsic {name}, the alignment of {operand} must be a number of bytes, not"
                f" {alignment!r}"
            )
        if operand in strides:
            stated = _checked_strides(name, buffer, strides[operand])
            requirements[operand] = Requirements(align=int(alignment), strides=stated)
        else:
            presumed = _unread_strides(buffer, code)
            requirements[operand] = Requirements(align=int(alignment), presumed_strides=presumed)
    return requirements


def _only_block(name: str, description: Program) -> Block:
    """The block of a description, which must fill a box of constant extents."""
    blocks = [(stmt, path) for stmt, path in paths(description.body) if isinstance(stmt, Block)]
    has_scalars = any(isinstance(param, Scalar) for param in description.params)
    if len(blocks) != 1 or size_names(description) or description.temporaries or has_scalars:
        raise ProgramError(
            f"intrinsic {name} must be described by one block, on buffers of constant shapes"
        )
    block, loops = blocks[0]
    is_box = all(
        isinstance(loop, For) and loop.start == 0 and isinstance(loop.stop, int) for loop in loops
    )
    indexing_buffers = touched([load.indices for load in find(block, Load)])
    if not is_box or block.where or block.when or indexing_buffers:
        raise ProgramError(
            f"the loops of intrinsic {name} must run from 0 to a constant, with no guard and no"
            " index from data"
        )
    return block


def _operand_names(name: str, block: Block) -> list[str]:
    distinct_accesses = dict.fromkeys((block.target, *reads(block)))
    operands = [load.buffer for load in distinct_accesses]
    if len(set(operands)) < len(operands):
        raise ProgramError(
            f"intrinsic {name} uses one buffer at two indices; give each use an argument of its own"
        )
    return operands


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _checked_strides(name: str, buffer: Buffer, strides: Sequence[int | None]) -> Strides:
    rank = len(buffer.shape)
    has_rank = isinstance(strides, tuple | list) and len(strides) == rank
    if not has_rank or not all(stride is None or _is_integer(stride) for stride in strides):
        raise ProgramError(
            f"in intrinsic {name}, the strides of {buffer.name} must be a tuple of {rank}, each a"
            f" number of elements or None, not {strides!r}"
        )
    return tuple(None if stride is None else int(stride) for stride in strides)


def _unread_strides(buffer: Buffer, code: str) -> Strides:
    """The strides of a description's buffer, with None for each that the code reads.

    Code that is not told a stride can be right for only one, and the description says which.
    """
    placeholders = PLACEHOLDER.findall(code)
    strides: list[int | None] = []
    for axis in range(len(buffer.shape)):
        if (buffer.name, f"stride{axis}") in placeholders:
            strides.append(None)
        else:
            strides.append(math.prod(map(int, buffer.shape[axis + 1 :])))
    return tuple(strides)


def element_at(buffer: str, indices: str, dtype: DType) -> Load:
    """Each letter of `indices` is a variable."""
    return Load(buffer, tuple(map(Var, indices)), dtype)


def description(name: str, extents: Mapping[str, int], target: Load, value: Expr) -> Program:
    """`target = value`, in loops of these extents."""
    block = Block(target.buffer, plain_axes(list(extents)), target, value)
    params = tuple(
        Buffer(load.buffer, load.dtype, tuple(extents[str(var)] for var in load.indices))
        for load in find(block, Load)
    )
    loops = [For(var, 0, extent, ()) for var, extent in extents.items()]
    return Program(name, params, temporaries=(), assumptions=(), body=nest(loops, (block,)))
