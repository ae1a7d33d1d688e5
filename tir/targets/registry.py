"""The intrinsics by name: those that ship, and those that users define."""

import re
from collections.abc import Mapping

from tir.errors import ProgramError, unknown
from tir.ir.expr import Load, Scalar
from tir.ir.program import Program
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, size_names
from tir.ir.tree import paths, reads, touched
from tir.targets.intrinsic import PLACEHOLDER, Intrinsic, Operand
from tir.targets.nvidia import EXAMPLES, shipped

_DEFINED: dict[str, Intrinsic] = {}


def define_intrinsic(
    name: str,
    program: Program,
    code: str,
    *,
    target: str = "c",
    support: str = "",
    align: Mapping[str, int] | None = None,
) -> Intrinsic:
    """Registers an instruction for `tensorize`.

    `program` says what it computes; that `code` does so is the caller's word.

    In `code`, `$A` is a pointer to the first element of the operand A, and `$A.stride0` the
    elements from one row to the next. `align` gives the bytes that operands must be aligned to.
    `target` is "c", "cuda", or one such as "cuda:sm_90a".
    """
    if not isinstance(name, str) or not name.isidentifier() or shipped(name):
        raise ProgramError(
            f"an intrinsic's name is an identifier that no shipped one has, not {name!r}"
        )
    if (
        not isinstance(program, Program)
        or not isinstance(code, str)
        or not re.fullmatch(r"c|cuda(:sm_\d+a?)?", target)
    ):
        raise ProgramError(
            'an intrinsic takes a program, its code as text, and the target "c" or "cuda"'
        )
    blocks = [(stmt, path) for stmt, path in paths(program.body) if isinstance(stmt, Block)]
    if (
        len(blocks) != 1
        or size_names(program)
        or program.temporaries
        or any(isinstance(one, Scalar) for one in program.params)
    ):
        raise ProgramError(
            f"intrinsic {name} must be described by one block, on buffers of constant shapes"
        )
    block, path = blocks[0]
    is_box = all(
        isinstance(loop, For) and loop.start == 0 and isinstance(loop.stop, int) for loop in path
    )
    if (
        not is_box
        or block.where
        or block.when
        or touched([load.indices for load in find(block, Load)])
    ):
        raise ProgramError(
            f"the loops of intrinsic {name} must run from 0 to a constant, with no guard and no"
            " index from data"
        )
    used = [load.buffer for load in dict.fromkeys((block.target, *reads(block)))]
    if len(set(used)) < len(used):
        raise ProgramError(
            f"intrinsic {name} uses one buffer at two indices; give each use an argument of its own"
        )
    for operand in (*(found[1] for found in PLACEHOLDER.finditer(code)), *(align or {})):
        if operand not in used:
            raise ProgramError(f"in intrinsic {name}, {unknown('operand', operand, used)}")
    operands = {operand: Operand(align=size) for operand, size in (align or {}).items()}
    _DEFINED[name] = Intrinsic(name, program, code, target, operands, support)
    return _DEFINED[name]


def intrinsic_named(name: str) -> Intrinsic:
    if not isinstance(name, str) or (found := _DEFINED.get(name) or shipped(name)) is None:
        raise ProgramError(unknown("intrinsic", name, [*_DEFINED, *EXAMPLES]))
    return found
