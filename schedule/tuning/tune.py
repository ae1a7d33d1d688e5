"""`tune`, and the schedule that it returns."""

import itertools
import math
import numbers
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tir.codegen.c.host import host_cpu
from tir.codegen.c.toolchain import usable_cores
from tir.codegen.harness.inputs import given_shapes
from tir.errors import CallError, unknown, warn
from tir.ir.program import Program
from tir.running.arguments import Signature
from tir.schedule.records import Records, RecordsPath
from tir.schedule.schedule import Schedule
from tir.schedule.trace import Trace
from tir.schedule.trials import NO_CARD, Task, Trial, TuningError
from tir.schedule.tuning.cluster import ray_stations
from tir.schedule.tuning.job import Job, Space, library
from tir.schedule.tuning.session import Session, Verdict
from tir.schedule.tuning.station import LocalStation, Station
from tir.schedule.tuning.worker import Lost
from tir.targets.registry import _DEFINED
from tir.targets.target import Target

MOST_WORKERS = 8
FINALS_SECONDS = 5  # are set aside for the finals, or a quarter of a short tuning
BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"


class Tuned(Schedule):
    """The schedule that won.

    It has the `seconds` of one call, its `speedup` over the default, the `hardware` that it was
    timed on, and this tuning's `trials`.
    """

    def __init__(
        self, program: Program, verdict: Verdict, trials: Sequence[Trial], hardware: str
    ) -> None:
        super().__init__(program)
        Trace.from_json(verdict.trace).apply(self)
        self.seconds, self.speedup = verdict.seconds, verdict.speedup
        self.trials, self.hardware = tuple(trials), hardware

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
            default_time = 1e3 * self.seconds * self.speedup
            axes.axhline(default_time, color="0.3", linestyle="--", label="default")
        axes.set(
            title=self.program.name,
            xlabel="seconds of tuning",
            ylabel="milliseconds a call" + (", estimated" if self.hardware == NO_CARD else ""),
            yscale="log",
        )
        axes.legend()
        return axes


def tune(
    program: Program,
    target: str | Target = "c",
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

    Ctrl-C ends the search and keeps its result. With no card, CUDA candidates are ranked by their
    profiles.

    `space` is a function that takes steps on a Schedule and declares its choices; by default it is
    `auto_schedule`'s rules. A symbolic program is timed at `sizes`. `records` is a file to resume
    from and add to. Each candidate is validated first, with `inputs` and `reference` as in
    `validate`, and has `time_limit` seconds each to be scheduled, validated and timed. With `ray`,
    it runs on the cluster that `ray.init` has connected to, on the nodes whose description contains
    `hardware`.
    """
    most_trials = math.inf if trials is None else trials
    _check(program, space, seconds=seconds, time_limit=time_limit, trials=most_trials)
    if hardware is not None and not ray:
        raise TuningError("hardware picks among the nodes of a cluster, so it needs ray=True")
    inputs = dict(inputs or {})
    sizes = _sizes(program, sizes or {}, inputs)
    here, tqdm = Task.here(program, target, sizes), library("tqdm", "tune").tqdm
    if space:
        space(Schedule(program))  # a mistake in it shows here, with its own traceback
    job = Job(str(program), target, sizes, space, inputs, reference, dict(_DEFINED)).pickled()
    file = None if records is None else Records(records, create=True)
    threads = host_cpu().threads
    stations: list[Station]
    if ray:
        stations = ray_stations(job, here, threads, time_limit, hardware)
    else:
        stations = [LocalStation(job, min(usable_cores(), MOST_WORKERS), threads, time_limit)]
    try:
        session = Session(stations, file, seed)
        if session.task.hardware == NO_CARD:
            warn(
                f"there is no card for {session.task.target} here, so tune ranks the candidates by"
                " their profiles in the emulator; its times are estimates, and none is measured"
            )
        with tqdm(total=100, desc=program.name, bar_format=BAR_FORMAT, disable=not progress) as bar:

            def show() -> None:
                share = max(session.elapsed / seconds, len(session.trials) / most_trials)
                bar.n = 100 * min(share, 1)
                bar.set_postfix_str(_summary(session))

            search_seconds = seconds - min(FINALS_SECONDS, seconds / 4)
            verdict = _run(session, search_seconds, most_trials, show)
            bar.n = 100
            bar.set_postfix_str(_summary(session, verdict))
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
        advice = "; pass its .program" if hasattr(program, "program") else ""
        raise TuningError(f"tune takes a program, not a {type(program).__name__}{advice}")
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
    shapes = given_shapes(signature, inputs)
    implied = signature.partial_sizes(shapes)
    if not isinstance(given, Mapping) or set(signature.sizes) - {*given, *implied}:
        example = dict.fromkeys(signature.sizes, 512)
        raise TuningError(
            f"{program.name} needs sizes to be timed at, as in sizes={example}; specialize it to"
            " fix them for good"
        )
    try:
        return {name: int(size) for name, size in signature.solve(shapes, given).items()}
    except CallError as error:
        raise TuningError(f"the sizes {dict(given)} do not fit {program.name}: {error}") from None


def _summary(session: Session, verdict: Verdict | None = None) -> str:
    """Such as "12 ok, 1 refused, best 0.41 ms"."""
    counts = Counter(trial.status for trial in session.trials)
    parts = [f"{count} {status}" for status, count in counts.items()]
    best = verdict.seconds if verdict else session.best_seconds
    if best:
        note = " by the profile" if session.task.hardware == NO_CARD else ""
        parts.append(f"best {1e3 * best:.3g} ms{note}")
    if verdict and verdict.speedup:
        parts.append(f"{verdict.speedup:.2f} x the default's speed")
    return ", ".join(parts)
