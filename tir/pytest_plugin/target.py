"""A place to run kernels in a test, and the report on one that fails there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tir.codegen import Kernel, build, validate
from tir.codegen.cuda import driver
from tir.codegen.harness.validate import Report
from tir.errors import BuildError, Error
from tir.ir.program import Program
from tir.schedule import Schedule, Trace

T = TypeVar("T")


class TargetFixture(str):
    """It is a target's name, such as "c" or "cuda:sm_90a", so `auto_schedule` takes it.

    `place` is "c", "emulated" or "card".
    """

    place: str
    seed: int
    sanitize: bool

    def __new__(cls, name: str, seed: int = 0, sanitize: bool = False) -> TargetFixture:
        """`name` is a place, perhaps with an architecture: "emulated:sm_90a", "c:x86-64-v3"."""
        place, colon, architecture = name.partition(":")
        language = "cuda" if place in ("emulated", "card") else place
        self = super().__new__(cls, f"{language}{colon}{architecture}")
        self.place, self.seed, self.sanitize = place, seed, sanitize
        return self

    def absence(self) -> str | None:
        """Why kernels cannot run here."""
        reason = driver.why_no_card() if self.place == "card" else None
        return f"there is no GPU: {reason}" if reason else None

    def build(self, program: Schedule | Program) -> Kernel:
        return build(_program_of(program), str(self), emulate=self.place == "emulated")

    def validate(
        self,
        sch: Schedule | Program,
        reference: Program | Callable[..., Any],
        sizes: Sequence[Mapping[str, int]] | None = None,
        *,
        inputs: Mapping[str, Any] | None = None,
    ) -> Report:
        """`tir.codegen.validate`, with this run's options."""
        __tracebackhide__ = True
        options: dict[str, Any] = {
            "seed": self.seed,
            "sanitize": self.sanitize,
            "emulate": self.place == "emulated",
        }

        def test(program: Program) -> Report:
            return validate(program, reference, str(self), sizes, inputs=inputs, **options)

        return self._explained(test, sch)

    def check(self, sch: Schedule | Program, test: Callable[[Kernel], object]) -> Kernel:
        """Gives the kernel to a function that raises if it is wrong.

        A failure is reported as one of `validate` is.
        """
        __tracebackhide__ = True

        def built_and_tested(program: Program) -> Kernel:
            kernel = self.build(program)
            test(kernel)
            return kernel

        return self._explained(built_and_tested, sch)

    def _explained(self, test: Callable[[Program], T], sch: Schedule | Program) -> T:
        __tracebackhide__ = True
        try:
            return test(_program_of(sch))
        except (Error, AssertionError) as error:
            if not isinstance(error, BuildError):
                vars(error)["tir_sections"] = functools.partial(self._sections, test, sch)
            # The frames inside `validate` say nothing about the kernel.
            frames = None if isinstance(error, Error) else error.__traceback__
            raise error.with_traceback(frames) from None

    def _sections(
        self, test: Callable[[Program], object], sch: Schedule | Program
    ) -> Iterator[tuple[str, str]]:
        """The titles and texts of the report. It never raises, which would end pytest's run."""
        try:
            yield "generated source", self.build(sch).source
            if isinstance(sch, Schedule):
                yield "first step that fails", _blame(test, sch)
        except Exception as error:
            yield "no further report", f"{type(error).__name__}: {error}"


def _program_of(sch: Schedule | Program) -> Program:
    return sch.program if isinstance(sch, Schedule) else sch


def _replayed(original: Program, trace: Trace, steps: int) -> Schedule:
    sch = Schedule(original)
    Trace(trace.steps[:steps]).apply(sch)
    return sch


def _blame(test: Callable[[Program], object], sch: Schedule) -> str:
    """Tests the program after each step in turn.

    A search by halves could miss a fault that a later step hides.
    """
    total = len(sch.trace.steps)
    last_good, passed = None, 0
    for count in range(total + 1):
        replay = _replayed(sch._original, sch.trace, count)
        try:
            if replay.program != last_good:
                test(replay.program)
        except BuildError:  # a schedule for CUDA may be halfway through binding its threads
            last_good = None
        except (Error, AssertionError) as error:
            return f"{_verdict(replay.trace, passed, total)}\n{error}"
        else:
            last_good, passed = replay.program, count
    return "None: the failure did not happen again, which points to a race."


def _verdict(failing: Trace, passed: int, total: int) -> str:
    """`failing` ends with the first step that failed, and the last that passed is `passed`."""
    count = len(failing.steps)
    if count == 0:
        return "None: the program fails before any step, so it and the reference disagree."
    head = f"The result first differs after step {count} of {total}."
    if passed < count - 1:
        head += (
            f" Steps {passed + 1} to {count - 1} may be the cause too:"
            " their programs cannot be built."
        )
    *before, last = str(failing).splitlines()
    return "\n".join([head, *(f"  {line}" for line in before), f"> {last}"])
