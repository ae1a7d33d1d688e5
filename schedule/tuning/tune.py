"""`tune`, and the schedule that it returns."""

import itertools
import math
import numbers
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tir.codegen.c.host import host
from tir.errors import CallError, unknown
from tir.ir.program import Program
from tir.running.arguments import Signature
from tir.schedule.records import Records, RecordsPath
from tir.schedule.schedule import Schedule
from tir.schedule.trace import Trace
from tir.schedule.trials import Task, Trial, TuningError
from tir.schedule.tuning.cluster import ray_stations
from tir.schedule.tuning.job import Job, Space, library
from tir.schedule.tuning.session import Session, Verdict
from tir.schedule.tuning.station import LocalStation, Station
from tir.schedule.tuning.worker import Lost
from tir.targets.registry import _DEFINED

MOST_WORKERS = 8
FINALS_SECONDS = 5  # set aside, or a quarter of a short tuning


class Tuned(Schedule):
    """The schedule that won, with the `seconds` of one call, its `speedup` over the default, and
    this tuning's `trials`.
    """

    def __init__(
        self, program: Program, verdict: Verdict, trials: Sequence[Trial], hardware: str
    ) -> None:
        super().__init__(program)
        Trace.from_json(verdict.trace).apply(self)
        self.seconds, self.speedup, self.trials, self.hardware = (
            verdict.seconds,
            verdict.speedup,
            tuple(trials),
            hardware,
        )

    def plot(self, axes: Any = None) -> Any:
        """Draws each trial's time and the best so far, against the time spent.

        Gives matplotlib's axes.
        """
        axes = axes or library("matplotlib.pyplot", "plot").subplots()[1]
        timed = [(trial.elapsed, 1e3 * trial.seconds) for trial in self.trials if trial.seconds]
        spent, times = [at for at, _ in timed], [time for _, time in timed]
        axes.plot(spent, times, ".", color="0.6", label="candidate")
        axes.step(spent, list(itertools.accumulate(times, min)), where="post", label="best so far")
        if self.speedup:
            axes.axhline(
                1e3 * self.seconds * self.speedup, color="0.3", linestyle="--", label="default"
            )
        axes.set(
            title=self.program.name,
            xlabel="seconds of tuning",
            ylabel="milliseconds a call",
            yscale="log",
        )
        axes.legend()
        return axes


def tune(
    program: Program,
    target: str = "c",
    *,
    seconds: float = 60,
    space: Space | None = None,
    sizes: Mapping[str, int] | None = None,
    records: RecordsPath | None = None,
    trials: int | None = None,
    time_limit: float = 30,
    inputs: Mapping[str, Any] | None = None,
    reference: Program | Callable[..., Any] | None = None,
    ray: bool = False,
    hardware: str | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Tuned:
    """The fastest schedule found in about `seconds`, or in `trials` candidates.

    Ctrl-C ends the search and keeps its result.

    `space` is a function that takes steps on a Schedule and declares its choices; by default it is
    `auto_schedule`'s rules. A symbolic program is timed at `sizes`. `records` is a file to resume
    from and add to. Each candidate is validated first, with `inputs` and `reference` as in
    `validate`, and has `time_limit` seconds each to be scheduled, validated and timed. With `ray`,
    it runs on the cluster that `ray.init` has connected to, on the nodes whose description contains
    `hardware`.
    """
    _check(
        program,
        space,
        seconds=seconds,
        time_limit=time_limit,
        trials=math.inf if trials is None else trials,
    )
    if hardware is not None and not ray:
        raise TuningError("hardware picks among the nodes of a cluster, so it needs ray=True")
    sizes = _sizes(program, sizes or {}, inputs := dict(inputs or {}))
    here, bar = Task.here(program, target, sizes), library("tqdm", "tune").tqdm
    if space:
        space(Schedule(program))  # a mistake in it shows here, with its own traceback
    job = Job(str(program), target, sizes, space, inputs, reference, dict(_DEFINED)).pickled()
    file = None if records is None else Records(records, create=True)
    stations = (
        ray_stations(job, here, host().threads, time_limit, hardware)
        if ray
        else _local_stations(job, time_limit)
    )
    try:
        session = Session(stations, file, seed)
        shape = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        with bar(total=100, desc=program.name, bar_format=shape, disable=not progress) as shown:

            def show() -> None:
                shown.n = min(
                    100
                    * max(session.elapsed / seconds, len(session.trials) / (trials or math.inf)),
                    100,
                )
                shown.set_postfix_str(_summary(session))

            verdict = _run(
                session, seconds - min(FINALS_SECONDS, seconds / 4), trials or math.inf, show
            )
            shown.n, gain = (
                100,
                f", {verdict.speedup:.2f} x the default's speed" if verdict.speedup else "",
            )
            shown.set_postfix_str(_summary(session, verdict.seconds) + gain)
    finally:
        for station in stations:
            station.close()
    return Tuned(program, verdict, session.trials, session.task.hardware)


def _run(session: Session, seconds: float, trials: float, show: Callable[[], None]) -> Verdict:
    """The first Ctrl-C ends the search, and one during the finals ends those."""
    try:
        try:
            session.explore(seconds, trials, show)
        except KeyboardInterrupt:
            if not session.ranked:
                raise
            for station in session.stations:
                station.close()
            session.stations[:] = [station.renewed() for station in session.stations[:1]]
        return session.finals()
    except (KeyboardInterrupt, Lost):
        if not session.ranked:
            raise
        return session.unconfirmed()


def _check(program: object, space: object, **amounts: object) -> None:
    if not isinstance(program, Program):
        raise TuningError(
            "tune takes a program, not a"
            f" {type(program).__name__}{'; pass its .program' * hasattr(program, 'program')}"
        )
    if space is not None and not callable(space):
        raise TuningError(
            f"space is a function that takes a Schedule, not a {type(space).__name__}"
        )
    for name, amount in amounts.items():
        if not isinstance(amount, numbers.Real) or not float(amount) > 0:
            raise TuningError(f"{name} must be a number above 0, not {amount!r}")


def _sizes(program: Program, given: Mapping[str, int], inputs: Mapping[str, Any]) -> dict[str, int]:
    signature, names = Signature(program), [param.name for param in program.params]
    for name in inputs.keys() - set(names):
        raise TuningError(f"in inputs, {unknown('argument', name, names)}")
    shapes = {
        name: np.shape(one)
        for name, one in inputs.items()
        if name in signature.shapes and np.ndim(one)
    }
    if not isinstance(given, Mapping) or set(signature.sizes) - {
        *given,
        *signature.partial_sizes(shapes),
    }:
        example = dict.fromkeys(signature.sizes, 512)
        raise TuningError(
            f"{program.name} needs sizes to be timed at, as in sizes={example}; specialize it to"
            " fix them for good"
        )
    try:
        return {name: int(size) for name, size in signature.solve(shapes, given).items()}
    except CallError as error:
        raise TuningError(f"the sizes {dict(given)} do not fit {program.name}: {error}") from None


def _local_stations(job: bytes, time_limit: float) -> list[Station]:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return [LocalStation(job, min(cores, MOST_WORKERS), host().threads, time_limit)]


def _summary(session: Session, seconds: float | None = None) -> str:
    counts = Counter(trial.status for trial in session.trials)
    best = seconds or next((trial.seconds for trial in session.ranked), None)
    return ", ".join(
        [
            *(f"{count} {status}" for status, count in counts.items()),
            *([f"best {1e3 * best:.3g} ms"] if best else []),
        ]
    )
