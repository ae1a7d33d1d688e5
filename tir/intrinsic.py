"""Intrinsics: instructions that do the work of a whole loop nest."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tir.errors import ProgramError, unknown
from tir.expr import Expr, Load, Scalar
from tir.stmt import Block, For, Program
from tir.tree import find, paths, reads, size_names, touched

PLACEHOLDER = re.compile(r"\$(\w+)(?:\.(stride\d|swizzle|valid|map|origin)\b)?")


@dataclass(frozen=True)
class Fragment:
    """How a 2-D tile is spread over threads: `element(thread, register)` is a row and a column.

    With `row_threads`, that many neighbours share two rows, and their pairs of registers lie in the one and the other by turns.
    """

    shape: tuple[int, int]
    threads: int
    element: Callable[[Expr, Expr], tuple[Expr, Expr]]
    row_threads: int = 0

    @property
    def registers(self) -> int:
        return self.shape[0] * self.shape[1] // self.threads


@dataclass(frozen=True)
class Operand:
    """What an intrinsic needs of one of its buffers. In memory, the last dimension must be contiguous."""

    scope: str | None = None  # "global" or "shared"; None is anywhere
    align: int = 1  # in bytes, of the first element and of the strides
    swizzle: int | None = 0  # None is any; a number also asks for rows of that many bytes, in aligned groups of 8
    panel: int | None = None  # the last dimension lies in contiguous runs of this length, which are dimension 0 of the strides
    zero_filled: bool = False  # elements outside the buffer read as 0
    fragment: Fragment | None = None  # it is in registers
    transposed: bool = False  # its second index runs down the fragment's rows


@dataclass(frozen=True)
class Intrinsic:
    """`program` says what `code` computes: it is one block in loops of constant extents."""

    name: str
    program: Program
    code: str
    target: str = "c"
    operands: Mapping[str, Operand] = field(default_factory=dict)
    support: str = ""  # C that goes at the top of the file
    threads: int = 1  # that run it together
    completion: str | None = None  # "copy", "tma" or "wgmma", if it has to be waited for

    @property
    def block(self) -> Block:
        return next(find(self.program.body, Block))

    def operand(self, name: str) -> Operand:
        return self.operands.get(name, Operand())


_DEFINED: dict[str, Intrinsic] = {}


def define_intrinsic(
    name: str, program: Program, code: str, *, target: str = "c", support: str = "", align: Mapping[str, int] | None = None
) -> Intrinsic:
    """Registers an instruction for `tensorize`. `program` says what it computes; that `code` does so is the caller's word.

    In `code`, `$A` is a pointer to the first element of the operand A, and `$A.stride0` the elements from one row to the
    next. `align` gives the bytes that operands must be aligned to. `target` is "c", "cuda", or one such as "cuda:sm_90a".
    """
    if not isinstance(name, str) or not name.isidentifier() or _shipped(name):
        raise ProgramError(f"an intrinsic's name is an identifier that no shipped one has, not {name!r}")
    if not isinstance(program, Program) or not isinstance(code, str) or not re.fullmatch(r"c|cuda(:sm_\d+a?)?", target):
        raise ProgramError('an intrinsic takes a program, its code as text, and the target "c" or "cuda"')
    blocks = [(stmt, path) for stmt, path in paths(program.body) if isinstance(stmt, Block)]
    if len(blocks) != 1 or size_names(program) or program.temporaries or any(isinstance(one, Scalar) for one in program.params):
        raise ProgramError(f"intrinsic {name} must be described by one block, on buffers of constant shapes")
    block, path = blocks[0]
    is_box = all(isinstance(loop, For) and loop.start == 0 and isinstance(loop.stop, int) for loop in path)
    if not is_box or block.where or block.when or touched([load.indices for load in find(block, Load)]):
        raise ProgramError(f"the loops of intrinsic {name} must run from 0 to a constant, with no guard and no index from data")
    used = [load.buffer for load in dict.fromkeys((block.target, *reads(block)))]
    if len(set(used)) < len(used):
        raise ProgramError(f"intrinsic {name} uses one buffer at two indices; give each use an argument of its own")
    for operand in (*(found[1] for found in PLACEHOLDER.finditer(code)), *(align or {})):
        if operand not in used:
            raise ProgramError(f"in intrinsic {name}, {unknown('operand', operand, used)}")
    operands = {operand: Operand(align=size) for operand, size in (align or {}).items()}
    _DEFINED[name] = Intrinsic(name, program, code, target, operands, support)
    return _DEFINED[name]


def _shipped(name: str) -> Intrinsic | None:
    from tir.instructions import shipped

    return shipped(name)


def intrinsic_named(name: str) -> Intrinsic:
    from tir.instructions import EXAMPLES

    if not isinstance(name, str) or (found := _DEFINED.get(name) or _shipped(name)) is None:
        raise ProgramError(unknown("intrinsic", name, [*_DEFINED, *EXAMPLES]))
    return found
