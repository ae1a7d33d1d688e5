"""Fixes sizes."""

import operator
from collections.abc import Mapping
from dataclasses import replace

from tir.errors import ProgramError, unknown
from tir.expr import Size, conjuncts, is_const, number
from tir.stmt import Buffer, Program
from tir.tree import rewrite, size_names


def specialize(program: Program, sizes: Mapping[str, int]) -> Program:
    known, values = size_names(program), {}
    for name, value in sizes.items():
        if name not in known:
            raise ProgramError(unknown("size", name, known))
        if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 <= operator.index(value) < 2**62:
            raise ProgramError(f"size {name} must be a whole number from 0 to 2**62, not {value!r}")
        values[name] = operator.index(value)
    fixed = rewrite(program, lambda size: values.get(size.name), Size)
    given = ", ".join(f"{name}={value}" for name, value in values.items())
    for stated, test in zip(program.assumptions, fixed.assumptions, strict=True):
        if is_const(test) and not number(test):
            raise ProgramError(f"{given} breaks `assert {stated}`")

    def clamp(buffer: Buffer) -> Buffer:
        shape = tuple(max(extent, 0) if isinstance(extent, int) else extent for extent in buffer.shape)
        if shape != buffer.shape and not program.is_temporary(buffer.name):
            raise ProgramError(f"with {given}, {buffer.name} would have the shape {list(buffer.shape)}")
        return replace(buffer, shape=shape)

    return replace(rewrite(fixed, clamp, Buffer), assumptions=conjuncts(*fixed.assumptions))
