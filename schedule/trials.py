"""What a tuning is for, and what became of each candidate."""

import json
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tir.codegen.build import architecture_of
from tir.codegen.c.host import host
from tir.codegen.cuda.driver import card
from tir.errors import Error
from tir.ir.program import Program


class TuningError(Error):
    """A tuning cannot run, or its records cannot be used."""


@dataclass(frozen=True)
class Task:
    """Times can be compared only within one task."""

    program: str
    target: str
    hardware: str
    sizes: str | None  # as JSON; a look-up with None takes any

    @staticmethod
    def here(program: Program, target: str, sizes: Mapping[str, int] | None) -> "Task":
        architecture = architecture_of(target, program)
        hardware = _gpu() if architecture else _cpu()
        return Task(
            str(program),
            f"cuda:{architecture}" if architecture else "c",
            hardware,
            None if sizes is None else _text(sizes),
        )


@dataclass(frozen=True)
class Trial:
    """`status` is "ok", "refused", "wrong", "crashed" or "hung"; all but the first come with a
    `message`.
    """

    status: str
    decisions: Mapping[str, Any] = field(
        default_factory=dict
    )  # the choices not named here have their defaults
    seconds: float | None = None  # for one call
    message: str = ""
    trace: str = field(default="", repr=False)  # as JSON
    digest: str = field(default="", repr=False)  # the same for candidates that make the same kernel
    elapsed: float = 0.0  # since its tuning began


def _text(sizes: Mapping[str, int]) -> str:
    return json.dumps({name: int(value) for name, value in sorted(sizes.items())})


def _cpu() -> str:
    """Virtual machines give many CPUs one name, and Arm gives none, so the model's numbers count
    too.
    """
    text = info.read_text().partition("\n\n")[0] if (info := Path("/proc/cpuinfo")).exists() else ""
    names = re.findall(r"^model name\s*: (.*)", text, re.MULTILINE) or [platform.machine()]
    numbers = re.findall(
        r"^(?:cpu family|model|CPU implementer|CPU part)\s*: (.*)", text, re.MULTILINE
    )
    cpu = host()
    return (
        f"{names[0]} ({'/'.join(numbers)}), {8 * cpu.vector_bytes}-bit vectors, {cpu.threads}"
        f" thread{'s' * (cpu.threads > 1)}"
    )


def _gpu() -> str:
    return (
        f"{found.name}, {found.multiprocessors} multiprocessors" if (found := card()) else "no GPU"
    )
