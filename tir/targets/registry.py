"""The intrinsics by name: those that ship, and those that users define."""

import re
from collections.abc import Mapping, Sequence

from tir.errors import ProgramError, unknown
from tir.ir.program import Program
from tir.targets import nvidia
from tir.targets.dots import DOTS, dot
from tir.targets.intrinsic import Intrinsic, operand_requirements

_DEFINED: dict[str, Intrinsic] = {}


def define_intrinsic(
    name: str,
    program: Program,
    code: str,
    *,
    target: str = "c",
    support: str = "",
    align: Mapping[str, int] | None = None,
    strides: Mapping[str, Sequence[int | None]] | None = None,
) -> Intrinsic:
    """Registers an instruction for `tensorize`.

    `program` says what it computes; that `code` does so is the caller's word.

    In `code`, `$A` is a pointer to the first element of the operand A, and `$A.stride0` the
    elements from one row to the next. `align` gives the bytes that operands must be aligned to.
    `target` is "c", "cuda", or one such as "cuda:sm_90a".

    `strides` gives, for each dimension of an operand, the stride that `build` insists on, or None
    for any. An operand that it leaves out must be contiguous in its last dimension, and have the
    strides that it has in `program` wherever `code` does not read them.
    """
    if not isinstance(name, str) or not name.isidentifier() or shipped(name):
        raise ProgramError(
            f"an intrinsic's name is an identifier that no shipped one has, not {name!r}"
        )
    is_target = isinstance(target, str) and re.fullmatch(r"c|cuda(:sm_\d+a?)?", target)
    if not isinstance(program, Program) or not isinstance(code, str) or not is_target:
        raise ProgramError(
            'an intrinsic takes a program, its code as text, and the target "c" or "cuda"'
        )
    operands = operand_requirements(name, program, code, align or {}, strides or {})
    _DEFINED[name] = Intrinsic(name, program, code, target, operands, support)
    return _DEFINED[name]


def shipped(name: str) -> Intrinsic | None:
    return dot(name) if name in DOTS else nvidia.shipped(name)


def intrinsic_named(name: str) -> Intrinsic:
    found = (_DEFINED.get(name) or shipped(name)) if isinstance(name, str) else None
    if found is None:
        raise ProgramError(unknown("intrinsic", name, [*_DEFINED, *DOTS, *nvidia.EXAMPLES]))
    return found
