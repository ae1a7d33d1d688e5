"""What a worker process does with a candidate: schedule it, validate it, time it."""

import hashlib
import inspect
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tir.codegen import Kernel, build, validate
from tir.codegen.build import architecture_of, can_run
from tir.codegen.cache import cached
from tir.codegen.cuda.driver import card
from tir.codegen.harness.inputs import packed, random_arguments
from tir.codegen.harness.reference import Reference
from tir.errors import BuildError, CallError, Error, ValidationError
from tir.ir.program import Program
from tir.ir.stmt import For
from tir.ir.traversal import find
from tir.running.arguments import Array, Signature
from tir.schedule.choices import Choice, Decisions
from tir.schedule.rules import apply_rules
from tir.schedule.schedule import Schedule
from tir.schedule.trace import Trace
from tir.schedule.trials import Task, Trial, TuningError
from tir.schedule.tuning.job import Job
from tir.schedule.tuning.timing import seconds_per_call
from tir.targets.registry import _DEFINED
from tir.text.parser import parse

MOST_HELD = 16  # candidates


class Bench:
    """Candidates are named by their traces. `unhurried` stops the clock of the time limit."""

    def __init__(self, job: Job, unhurried: Callable[[], AbstractContextManager[None]]) -> None:
        _DEFINED.update(job.intrinsics)
        self.job, self.unhurried, self.program = job, unhurried, parse(job.text)
        self.signature = Signature(self.program)
        self.programs: dict[str, Program] = {}
        self.kernels: dict[str, Kernel] = {}
        self.expected: dict[str, bytes] = {}
        self.data: dict[str, Array] = {}

    def task(self) -> Task:
        architecture, found = (
            architecture_of(self.job.target, self.program),
            card() if self.job.target != "c" else None,
        )
        if architecture and not can_run(architecture):
            lack = f"the {found.name} cannot run it" if found else "there is none here"
            raise TuningError(
                f"tuning for {self.job.target} times kernels on a GPU, and {lack}; auto_schedule"
                " needs no card"
            )
        return Task.here(self.program, self.job.target, self.job.sizes)

    def schedule(self, wanted: Mapping[str, Any]) -> tuple[Trial, dict[str, Choice]]:
        """A trial that is "ok" so far or has failed, and the choices on the way to it."""
        sch, search = Schedule(self.program), Decisions(wanted)
        sch._search = search
        try:
            made = (self.job.space or partial(apply_rules, target=self.job.target))(sch)
            if (
                isinstance(made, Schedule) and made is not sch
            ):  # only its steps count, so that it cannot be another program's
                made.trace.apply(sch := Schedule(self.program))
            trial = Trial("ok", trace=sch.trace.to_json(), digest=_digest(sch.program))
            _hold(self.programs, trial.trace, sch.program)
        except Exception as error:
            trial = failure(error)
        return replace(trial, decisions=search.changed), search.met

    def check(self, trace: str) -> None:
        def reference(*args: Any) -> None:
            self._write_expected([np.asarray(arg) for arg in args])

        names = [
            inspect.Parameter(f"_{at}", inspect.Parameter.POSITIONAL_ONLY)
            for at in range(len(self.program.params))
        ]
        vars(reference)["__signature__"] = inspect.Signature(
            names
        )  # so that it gets the outputs too
        validate(
            self._kernel(trace).program,
            reference,
            self.job.target,
            [self.job.sizes],
            inputs=self.job.inputs,
        )

    def time(self, trace: str, duration: float) -> float:
        kernel, sizes = self._kernel(trace), self.job.sizes
        self.data = self.data or random_arguments(
            self.signature, sizes, self.job.inputs, np.random.default_rng(0)
        )
        updated = set(self.signature.written) - set(self.signature.pure_outputs)
        args = {
            name: array.copy() if name in updated else array for name, array in self.data.items()
        }
        return seconds_per_call(kernel, packed(kernel.program, args, sizes), sizes, duration)

    def _kernel(self, trace: str) -> Kernel:
        if trace not in self.kernels:
            if trace not in self.programs:
                Trace.from_json(trace).apply(sch := Schedule(self.program))
                _hold(self.programs, trace, sch.program)
            _hold(self.kernels, trace, build(self.programs[trace], self.job.target))
        return self.kernels[trace]

    def _write_expected(self, args: list[Array]) -> None:
        """The harness gives every candidate the same data.

        The interpreter's results go on disk, for other workers and runs.
        """
        job, named = (
            self.job,
            dict(zip((param.name for param in self.program.params), args, strict=True)),
        )
        outputs = [name for name in named if name in self.signature.written]
        key = hashlib.sha256(b"".join(array.tobytes() for array in args)).hexdigest()

        def computed() -> bytes:
            try:
                results = Reference(job.reference or self.program, self.signature).run(
                    named, job.sizes
                )
            except Exception as error:
                raise TuningError(
                    "no candidate can be validated:"
                    f" {error if isinstance(error, Error) else repr(error)}"
                ) from None
            return b"".join(results[name].tobytes() for name in outputs)

        def save(path: Path) -> None:
            path.write_bytes(computed())

        if key not in self.expected:
            with self.unhurried():
                identity = "reference", job.text, sorted(job.sizes.items()), key
                self.expected[key] = (
                    computed() if job.reference else cached(identity, save).read_bytes()
                )
        offset = 0
        for array in (named[name] for name in outputs):
            array[...] = np.frombuffer(
                self.expected[key][offset : offset + array.nbytes], array.dtype
            ).reshape(array.shape)
            offset += array.nbytes


def failure(error: Exception) -> Trial:
    """The trial of a candidate that raised an error."""
    if isinstance(error, ValidationError | CallError):
        return Trial(
            "crashed" if "the kernel crashed" in str(error) else "wrong", message=str(error)
        )
    if isinstance(error, Error):  # a refused step ends with the whole program
        return Trial(
            "refused",
            message=(
                str(error) if isinstance(error, BuildError) else str(error).partition("\n\n")[0]
            ),
        )
    return Trial("crashed", message="".join(traceback.format_exception(error)))


def _digest(program: Program) -> str:
    """The text names an intrinsic, but does not show its code."""
    used = [
        _DEFINED[loop.intrinsic] for loop in find(program.body, For) if loop.intrinsic in _DEFINED
    ]
    return hashlib.sha256(
        repr((str(program), [(one.code, one.support) for one in used])).encode()
    ).hexdigest()[:32]


def _hold(held: dict[str, Any], trace: str, value: object) -> None:
    held[trace] = value
    if len(held) > MOST_HELD:
        del held[next(iter(held))]
