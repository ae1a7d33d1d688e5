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
from tir.codegen.cache import cached
from tir.codegen.harness.inputs import packed, random_arguments
from tir.codegen.harness.reference import Reference
from tir.codegen.harness.sandbox import arrays_from_bytes
from tir.codegen.targets import as_target, runs_here
from tir.errors import BuildError, CallError, Error, ValidationError
from tir.ir.program import Program
from tir.ir.stmt import For
from tir.ir.traversal import find
from tir.running.arguments import Signature
from tir.running.arrays import Array
from tir.schedule.choices import Choice, Decisions
from tir.schedule.rules import apply_rules
from tir.schedule.schedule import Schedule
from tir.schedule.trace import Trace
from tir.schedule.trials import Task, Trial, TuningError
from tir.schedule.tuning.job import Job
from tir.schedule.tuning.timing import estimated_seconds, seconds_per_call
from tir.targets.registry import _DEFINED
from tir.text.parser import parse

MOST_HELD = 16  # candidates


class Bench:
    """A worker's state. Candidates are named by their traces, as JSON.

    Inside `with unhurried():` the clock of the time limit stands still.
    """

    def __init__(self, job: Job, unhurried: Callable[[], AbstractContextManager[None]]) -> None:
        _DEFINED.update(job.intrinsics)
        self.job, self.unhurried, self.program = job, unhurried, parse(job.text)
        self.target = as_target(job.target, self.program)
        self.signature = Signature(self.program)
        self.programs: dict[str, Program] = {}
        self.kernels: dict[str, Kernel] = {}
        self.expected: dict[str, bytes] = {}  # the reference's outputs, by a hash of the arguments
        self.estimates: dict[str, float] = {}  # of seconds, where there is no card
        self.timing_args: dict[str, Array] = {}

    def task(self) -> Task:
        """Raises TuningError unless this machine can time the target's kernels, or profile them."""
        if not self.target.is_gpu and not runs_here(self.target):
            raise TuningError(
                f"tuning for {self.target} times its instructions, and this CPU lacks some;"
                " auto_schedule needs no such CPU"
            )
        return Task.here(self.program, self.target, self.job.sizes)

    def schedule(self, wanted: Mapping[str, Any]) -> tuple[Trial, dict[str, Choice]]:
        """A trial that is "ok" so far or has failed, and the choices on the way to it."""
        sch, decisions = Schedule(self.program), Decisions(wanted)
        sch._search = decisions
        space = self.job.space or partial(apply_rules, target=self.target)
        try:
            returned = space(sch)
            if isinstance(returned, Schedule) and returned is not sch:
                # Only its steps are taken over, as it may be a schedule of another program.
                sch = self._replayed(returned.trace)
            trial = Trial("ok", trace=sch.trace.to_json(), digest=_digest(sch.program))
            _hold(self.programs, trial.trace, sch.program)
        except Exception as error:
            trial = failure(error)
        return replace(trial, decisions=decisions.changed), decisions.met

    def check(self, trace: str) -> None:
        """Validates a candidate at the job's sizes."""

        def reference(*args: Any) -> None:
            self._write_expected([np.asarray(arg) for arg in args])

        # `validate` passes the outputs too if the function names all arguments.
        kind, count = inspect.Parameter.POSITIONAL_ONLY, len(self.program.params)
        parameters = [inspect.Parameter(f"_{at}", kind) for at in range(count)]
        vars(reference)["__signature__"] = inspect.Signature(parameters)
        program = self._kernel(trace).program
        validate(program, reference, self.target, [self.job.sizes], inputs=self.job.inputs)

    def time(self, trace: str, duration: float) -> float:
        kernel, sizes = self._kernel(trace), self.job.sizes
        if not self.timing_args:
            rng = np.random.default_rng(0)
            self.timing_args = random_arguments(self.signature, sizes, self.job.inputs, rng)
        args = dict(self.timing_args)
        for name in set(self.signature.written) - set(self.signature.pure_outputs):
            args[name] = args[name].copy()  # the kernel updates it
        args = packed(kernel.program, args, sizes)
        if runs_here(self.target):
            return seconds_per_call(kernel, args, sizes, duration)
        if trace not in self.estimates:
            self.estimates[trace] = estimated_seconds(kernel, args, sizes)
        return self.estimates[trace]

    def _replayed(self, trace: Trace) -> Schedule:
        sch = Schedule(self.program)
        trace.apply(sch)
        return sch

    def _kernel(self, trace: str) -> Kernel:
        if trace not in self.kernels:
            if trace not in self.programs:
                _hold(self.programs, trace, self._replayed(Trace.from_json(trace)).program)
            _hold(self.kernels, trace, build(self.programs[trace], self.target))
        return self.kernels[trace]

    def _write_expected(self, args: list[Array]) -> None:
        """Fills the outputs with the reference's results.

        `validate` gives every candidate the same data, so the reference need run only once on it.
        """
        named = dict(zip((param.name for param in self.program.params), args, strict=True))
        outputs = {name: array for name, array in named.items() if name in self.signature.written}
        key = hashlib.sha256(b"".join(array.tobytes() for array in args)).hexdigest()
        if key not in self.expected:
            with self.unhurried():
                self.expected[key] = self._reference_outputs(named, key)
        for name, array in arrays_from_bytes(self.expected[key], like=outputs).items():
            outputs[name][...] = array

    def _reference_outputs(self, args: dict[str, Array], key: str) -> bytes:
        """The interpreter is slow, so its results go on disk, for other workers and runs."""
        job = self.job

        def computed() -> bytes:
            try:
                reference = Reference(job.reference or self.program, self.signature)
                results = reference.run(args, job.sizes)
            except Exception as error:
                cause = str(error) if isinstance(error, Error) else repr(error)
                raise TuningError(f"no candidate can be validated: {cause}") from None
            written = [name for name in args if name in self.signature.written]
            return b"".join(results[name].tobytes() for name in written)

        def save(path: Path) -> None:
            path.write_bytes(computed())

        if job.reference:
            return computed()
        return cached(("reference", job.text, sorted(job.sizes.items()), key), save).read_bytes()


def failure(error: Exception) -> Trial:
    """The trial of a candidate that raised an error."""
    message = str(error)
    if isinstance(error, ValidationError | CallError):
        return Trial("crashed" if "the kernel crashed" in message else "wrong", message=message)
    if isinstance(error, BuildError):
        return Trial("refused", message=message)
    if isinstance(error, Error):  # a refusal ends with the whole program, after an empty line
        return Trial("refused", message=message.partition("\n\n")[0])
    return Trial("crashed", message="".join(traceback.format_exception(error)))


def _digest(program: Program) -> str:
    """A hash of the program's text, and of its intrinsics' code, which the text does not show."""
    loops = find(program.body, For)
    used = [_DEFINED[loop.intrinsic] for loop in loops if loop.intrinsic in _DEFINED]
    identity = str(program), [(intrinsic.code, intrinsic.support) for intrinsic in used]
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def _hold(held: dict[str, Any], trace: str, value: object) -> None:
    """Adds an entry, and drops the oldest if there are too many."""
    held[trace] = value
    if len(held) > MOST_HELD:
        del held[next(iter(held))]
