"""This machine's CPU: its record, and the compiler that builds another CPU's kernels for it."""

import functools
import os
import re
from pathlib import Path

from tir.codegen.c.toolchain import Compiler, CompilerError, compiler, usable_cores
from tir.targets.machines import KIB, MIB, vector_unit
from tir.targets.target import Target

COMMON_CACHE_BYTES = {1: 32 * KIB, 2: 512 * KIB, 3: 8 * MIB}  # by level
# The macros for those extensions of x86 and Arm that a compiler uses on its own accord.
INSTRUCTION_MACRO = re.compile(
    r"#define __(?:"
    r"((?:SSE\d|SSSE|AVX|AMX|APX|FMA|BMI)\w*|F16C|LZCNT|MOVBE|POPCNT|GFNI|PRFCHW|XOP|TBM)__"
    r"|ARM_(NEON)|ARM_FEATURE_(\w+)) "
)


def host_cpu() -> Target:
    """The target "c". Its instructions are those that the C compiler builds for."""
    instructions = _instructions(compiler())
    width, registers = vector_unit(instructions)
    asked = re.match(r"\s*([1-9]\d*)", os.environ.get("OMP_NUM_THREADS", ""))
    threads = int(asked[1]) if asked else usable_cores()
    return Target("c", width, registers, _cache_bytes(), threads, instructions)


def has_instructions(target: Target) -> bool:
    """Whether this CPU can execute whatever the compiler makes with the target's flags."""
    if not target.flags:
        return True
    present = _instructions(compiler())
    if not target.instructions <= present:
        return False
    try:
        return _instructions(compiler(target.flags)) <= present
    except CompilerError:  # it does not know that CPU
        return False


def compiler_for(target: Target) -> Compiler:
    """What builds the target's kernels to run on this machine.

    Their source is portable. If this CPU lacks an instruction of the target's, the same source is
    built with the instructions that it has.
    """
    return compiler(target.flags) if has_instructions(target) else compiler()


@functools.cache
def _instructions(found: Compiler) -> frozenset[str]:
    return frozenset("".join(groups).lower() for groups in INSTRUCTION_MACRO.findall(found.macros))


@functools.cache
def _cache_bytes() -> tuple[int, ...]:
    """Caches that the system does not report get common sizes."""
    by_level = dict(COMMON_CACHE_BYTES)
    for file in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        size = file.read_text().strip()
        level = int(file.with_name("level").read_text())
        holds_data = file.with_name("type").read_text().strip() != "Instruction"
        if holds_data and size.endswith("K") and int(size[:-1]):
            by_level[level] = int(size[:-1]) * KIB
    return by_level[1], by_level[2], by_level[3]
