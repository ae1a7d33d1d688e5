"""What a tuning is for, and what became of each candidate."""

import json
import platform
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tir.codegen.c.host import host_cpu
from tir.codegen.cuda.driver import card
from tir.codegen.targets import as_target
from tir.errors import Error
from tir.ir.program import Program
from tir.targets.target import Target

NO_CARD = "no card: estimated from the profile"  # as a task's hardware


class TuningError(Error):
    """A tuning cannot run, or its records cannot be used."""


@dataclass(frozen=True)
class Task:
    """What a tuning is for. Times can be compared only within one task."""

    program: str
    target: str
    hardware: str
    sizes: str | None  # as JSON; a look-up with None takes any

    @staticmethod
    def here(program: Program, target: str | Target, sizes: Mapping[str, int] | None) -> "Task":
        """The task of timing a program on this machine."""
        target = as_target(target, program)
        hardware = _gpu_description(target) if target.is_gpu else _cpu_description(target)
        return Task(str(program), target.name, hardware, None if sizes is None else _json(sizes))

    @property
    def is_on_gpu(self) -> bool:
        return self.target.startswith("cuda")


@dataclass(frozen=True)
class Trial:
    """What became of one candidate."""

    status: str  # "ok", "refused", "wrong", "crashed" or "hung"
    decisions: Mapping[str, Any] = field(default_factory=dict)  # those that are not the default
    seconds: float | None = None  # for one call
    message: str = ""  # why it is not "ok"
    trace: str = field(default="", repr=False)  # as JSON
    digest: str = field(default="", repr=False)  # the same for candidates that make the same kernel
    elapsed: float = 0.0  # since its tuning began


def fastest_first(trials: Iterable[Trial]) -> list[Trial]:
    """The trials that were timed."""
    timed = [trial for trial in trials if trial.seconds]
    return sorted(timed, key=lambda trial: trial.seconds or 0)


def _json(sizes: Mapping[str, int]) -> str:
    return json.dumps({name: int(value) for name, value in sorted(sizes.items())})


def _cpu_description(target: Target) -> str:
    """Stored records are looked up by this text, so it must never change.

    Virtual machines give many CPUs one name, and Arm gives none, so it has the model's numbers too.
    """
    info = Path("/proc/cpuinfo")
    first_core = info.read_text().partition("\n\n")[0] if info.exists() else ""
    names = re.findall(r"(?m)^model name\s*: (.*)", first_core) or [platform.machine()]
    numbers = re.findall(r"(?m)^(?:cpu family|model|CPU implementer|CPU part)\s*: (.*)", first_core)
    count = host_cpu().threads
    threads = "1 thread" if count == 1 else f"{count} threads"
    return f"{names[0]} ({'/'.join(numbers)}), {8 * target.vector_bytes}-bit vectors, {threads}"


def _gpu_description(target: Target) -> str:
    found = card()
    if found is None or not found.can_run(target.architecture):
        return NO_CARD
    return f"{found.name}, {found.multiprocessors} multiprocessors"
