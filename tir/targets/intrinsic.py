"""Intrinsics: instructions that do the work of a whole loop nest."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tir.ir.expr import Expr
from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.ir.traversal import find

PLACEHOLDER = re.compile(r"\$(\w+)(?:\.(stride\d|swizzle|valid|map|origin)\b)?")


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
class Operand:
    """What an intrinsic needs of one of its buffers.

    In memory, the last dimension must be contiguous.
    """

    scope: str | None = None  # "global" or "shared"; None is anywhere
    align: int = 1  # in bytes, of the first element and of the strides
    swizzle: int | None = (
        0  # None is any; a number also asks for rows of that many bytes, in aligned groups of 8
    )
    panel: int | None = (
        # the last dimension lies in contiguous runs of this length, which are dimension 0 of the
        # strides
        None
    )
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
