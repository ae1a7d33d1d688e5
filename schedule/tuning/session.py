"""One tuning: hands candidates to the stations, keeps their trials, and picks the winner."""

import queue
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tir.schedule.records import Records
from tir.schedule.trials import Trial, TuningError, fastest_first
from tir.schedule.tuning.search import Search, Wanted
from tir.schedule.tuning.station import Outcome, Station
from tir.schedule.tuning.worker import Lost

FINALISTS = 4
NEAR = 1.3  # a candidate that takes more than so many times the best is no finalist
ROUNDS = 15  # of the finals
SLOW_SECONDS, ROUNDS_IF_SLOW = 0.1, 7
MARGIN = 1.02  # the least speedup that counts as a win in a round

# What a station's thread reports: an outcome, an error, or None at the end of its batch.
Event = tuple[Station, Outcome | BaseException | None]


@dataclass(frozen=True)
class Verdict:
    trace: str
    seconds: float
    speedup: float | None  # over the default, unless that has failed


class Session:
    """The state of a tuning, which only the caller's thread touches.

    Each busy station has a thread that passes its outcomes on. Two candidates are twins if they
    make the same kernel, which is then timed once.
    """

    def __init__(self, stations: list[Station], records: Records | None, seed: int) -> None:
        self.stations, self.task, self._records = stations, stations[0].task, records
        earlier = records.trials(self.task) if records else []
        self.trials: list[Trial] = []
        # An earlier failure may have come from that run's reference, time limit or compiler, so it
        # can be tried again.
        latest = {trial.digest: trial for trial in earlier}
        self._known = {digest: trial for digest, trial in latest.items() if trial.seconds}
        self._champion = records.traces(self.task)[:1] if records else []  # of earlier runs
        self._default: Trial | None = None
        self._search, self._start = Search(earlier, seed), time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def ranked(self) -> list[Trial]:
        """The kernels that have been timed, the fastest first."""
        return fastest_first(self._known.values())

    @property
    def best_seconds(self) -> float:
        """0 until a kernel has been timed."""
        return min((trial.seconds for trial in self._known.values() if trial.seconds), default=0)

    def explore(self, seconds: float, most_trials: float, show: Callable[[], None]) -> None:
        """Tries candidates until the time, the trials, the space or the stations run out."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        busy: dict[Station, list[Wanted]] = {}  # with what each has yet to report
        waiting: list[Outcome] = []  # twins of a candidate that has yet to be timed

        def run(station: Station, batch: list[Wanted], known: set[str]) -> None:
            try:
                for outcome in station.trials(batch, known, seconds - self.elapsed):
                    events.put((station, outcome))
                events.put((station, None))
            except BaseException as error:
                events.put((station, error))

        while True:
            for station in self.stations:
                is_over = self.elapsed >= seconds and self._default is not None
                if station in busy or is_over:
                    continue
                trials_left = most_trials - len(self.trials) - sum(map(len, busy.values()))
                if batch := self._batch(int(min(2 * station.workers, trials_left))):
                    busy[station] = list(batch)
                    args = station, batch, set(self._known)
                    threading.Thread(target=run, args=args, daemon=True).start()
            if not busy:
                return
            show()
            try:
                station, event = events.get(timeout=0.5)
            except queue.Empty:
                continue
            if isinstance(event, Outcome):
                busy[station].remove(event.wanted)
                waiting = [outcome for outcome in (event, *waiting) if not self._take(outcome)]
                continue
            if isinstance(event, Lost):
                self.stations.remove(station)
                station.close()
            elif event:
                raise event
            for wanted in busy.pop(station):
                self._search.retry(wanted)

    def finals(self) -> Verdict:
        """Times the best few again, in turns with the default.

        The fastest of many noisy times is partly luck.
        """
        ranked, best = self.ranked, self.best_seconds
        if not ranked:
            return self.unconfirmed()
        default_trial = self._default_trial()
        default = default_trial.trace if default_trial and default_trial.seconds else None
        near = [trial.trace for trial in ranked[:FINALISTS] if (trial.seconds or 0) <= NEAR * best]
        finalists = [default] if default else []
        finalists = list(dict.fromkeys([*finalists, *self._champion, *near]))
        rounds = ROUNDS_IF_SLOW if best > SLOW_SECONDS else ROUNDS
        results = self._in_turns(finalists, rounds if len(finalists) > 1 else 1)
        if results is None:
            return self.unconfirmed()
        faults = {trace: one for trace, one in results.items() if isinstance(one, Trial)}
        if faults:
            self._disqualify(faults)
            return self.finals()
        times = {trace: one for trace, one in results.items() if isinstance(one, list)}
        verdict = winner(times, default)
        if self._records:
            self._records.add_winner(self.task, verdict.trace)
        return verdict

    def unconfirmed(self) -> Verdict:
        """The fastest trial, when there can be no finals."""
        ranked, best, default = self.ranked, self.best_seconds, self._default_trial()
        if not ranked:
            cause = "every worker was lost"
            if default:
                cause = f"the default's trial is {default.status!r}: {default.message}"
            raise TuningError(f"no candidate has passed; {cause}")
        speedup = default.seconds / best if default and default.seconds else None
        return Verdict(ranked[0].trace, best, speedup)

    def _batch(self, most: int) -> list[Wanted]:
        asked = [self._search.ask() for _ in range(most)]
        return [wanted for wanted in asked if wanted is not None]

    def _in_turns(self, traces: list[str], rounds: int) -> dict[str, list[float] | Trial] | None:
        """The results of the first station that lasts, or None if all are lost."""
        while self.stations:
            try:
                return self.stations[0].in_turns(traces, rounds)
            except Lost:
                self.stations.pop(0).close()
        return None

    def _disqualify(self, faults: Mapping[str, Trial]) -> None:
        """Drops the finalists that have failed, which are given by their traces."""
        self._champion = [trace for trace in self._champion if trace not in faults]
        for trial in self.ranked:
            fault = faults.get(trial.trace)
            if fault and fault.status == "refused":
                # It is a stored trace, which may still fit where its intrinsics are defined.
                del self._known[trial.digest]
            elif fault:
                self._keep(replace(trial, status=fault.status, message=fault.message, seconds=None))

    def _default_trial(self) -> Trial | None:
        return self._default and self._known.get(self._default.digest, self._default)

    def _take(self, outcome: Outcome) -> bool:
        """Notes an outcome, unless it is the twin of a candidate that is still in flight."""
        trial, is_default = outcome.trial, not outcome.wanted
        if trial.digest not in self._known:
            if trial.status == "ok" and trial.seconds is None:
                return False
            self._keep(trial)
        elif is_default:  # an earlier run may have reached the default's kernel by other steps
            self._known[trial.digest] = replace(self._known[trial.digest], trace=trial.trace)
        if is_default:
            self._default = trial
        self._search.tell(outcome, self._known.get(trial.digest, trial).seconds)
        return True

    def _keep(self, trial: Trial) -> None:
        trial = replace(trial, elapsed=self.elapsed)
        self.trials.append(trial)
        if trial.digest:
            self._known[trial.digest] = trial
        if self._records:
            self._records.add(self.task, trial)


def winner(times: Mapping[str, Sequence[float]], default: str | None) -> Verdict:
    """To replace the default, a finalist must beat it by the margin in three rounds of four."""
    if default is None:
        trace = min(times, key=lambda trace: statistics.median(times[trace]))
        return Verdict(trace, statistics.median(times[trace]), None)
    gains, better = {}, []
    for trace, own_times in times.items():
        pairs = zip(times[default], own_times, strict=True)
        gains[trace] = [default_time / own_time for default_time, own_time in pairs]
        wins = sum(gain > MARGIN for gain in gains[trace])
        if wins >= 0.75 * len(own_times):
            better.append(trace)
    best = max(better, key=lambda trace: statistics.median(gains[trace]), default=default)
    return Verdict(best, statistics.median(times[best]), statistics.median(gains[best]))
