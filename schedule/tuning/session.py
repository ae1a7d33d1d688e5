"""One tuning: hands candidates to the stations, keeps their trials, and picks the winner."""

import queue
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tir.schedule.records import Records
from tir.schedule.trials import Trial, TuningError
from tir.schedule.tuning.search import Search, Wanted
from tir.schedule.tuning.station import Outcome, Station
from tir.schedule.tuning.worker import Lost

FINALISTS = 4
NEAR = 1.3  # times the best; a slower candidate is no finalist
ROUNDS, FEW_ROUNDS, SLOW = 15, 7, 0.1  # few, if a call takes that many seconds
MARGIN = 1.02


@dataclass(frozen=True)
class Verdict:
    trace: str
    seconds: float
    speedup: float | None  # over the default, unless that has failed


class Session:
    """Only the caller's thread touches it; each busy station has one that passes its outcomes
    on.
    """

    def __init__(self, stations: list[Station], records: Records | None, seed: int) -> None:
        self.stations, self.task, self._records = stations, stations[0].task, records
        earlier = records.trials(self.task) if records else []
        self.trials: list[Trial] = []
        # An earlier failure may have come from that run's reference, time limit or compiler, so it
        # can be tried again.
        latest = {trial.digest: trial for trial in earlier}
        self._known = {digest: trial for digest, trial in latest.items() if trial.seconds}
        self._champion = records.traces(self.task)[:1] if records else []
        self._default: Trial | None = None
        self._search, self._start = Search(earlier, seed), time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def ranked(self) -> list[Trial]:
        return sorted(
            (trial for trial in self._known.values() if trial.seconds),
            key=lambda trial: trial.seconds or 0,
        )

    def explore(self, seconds: float, most: float, show: Callable[[], None]) -> None:
        """Until the time is up, `most` trials are made, the space is exhausted or all stations are
        lost.
        """
        events: queue.SimpleQueue[tuple[Station, Outcome | BaseException | None]] = (
            queue.SimpleQueue()
        )
        busy: dict[Station, list[Wanted]] = {}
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
                room = min(
                    2 * station.workers, most - len(self.trials) - sum(map(len, busy.values()))
                )
                if station not in busy and (self.elapsed < seconds or self._default is None):
                    if batch := [
                        wanted
                        for _ in range(int(room))
                        if (wanted := self._search.ask()) is not None
                    ]:
                        busy[station] = list(batch)
                        threading.Thread(
                            target=run, args=(station, batch, set(self._known)), daemon=True
                        ).start()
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
        """Times the best few again in turns with the default, since the fastest of many noisy times
        is partly luck.
        """
        if not (ranked := self.ranked):
            return self.unconfirmed()
        best, first = ranked[0].seconds or 0, self._default_trial()
        default = first.trace if first and first.seconds else None
        near = [trial.trace for trial in ranked[:FINALISTS] if (trial.seconds or 0) <= NEAR * best]
        traces = list(dict.fromkeys([*filter(None, [default]), *self._champion, *near]))
        while self.stations:
            try:
                results = self.stations[0].in_turns(
                    traces, 1 if len(traces) == 1 else FEW_ROUNDS if best > SLOW else ROUNDS
                )
                break
            except Lost:
                self.stations.pop(0).close()
        else:
            return self.unconfirmed()
        if failed := {
            trace: result for trace, result in results.items() if isinstance(result, Trial)
        }:
            self._champion = [trace for trace in self._champion if trace not in failed]
            for trial in ranked:
                if (fault := failed.get(trial.trace)) and fault.status == "refused":
                    del self._known[
                        trial.digest
                    ]  # a stored trace, which may still fit where its intrinsics are defined
                elif fault:
                    self._keep(
                        replace(trial, status=fault.status, message=fault.message, seconds=None)
                    )
            return self.finals()
        verdict = winner(
            {trace: times for trace, times in results.items() if isinstance(times, list)}, default
        )
        if self._records:
            self._records.add_winner(self.task, verdict.trace)
        return verdict

    def unconfirmed(self) -> Verdict:
        """The fastest trial, when there can be no finals."""
        default = self._default_trial()
        if not (ranked := self.ranked):
            cause = (
                f"the default's trial is {default.status!r}: {default.message}"
                if default
                else "every worker was lost"
            )
            raise TuningError(f"no candidate has passed; {cause}")
        seconds = ranked[0].seconds or 0
        return Verdict(
            ranked[0].trace,
            seconds,
            default.seconds / seconds if default and default.seconds else None,
        )

    def _default_trial(self) -> Trial | None:
        return self._default and self._known.get(self._default.digest, self._default)

    def _take(self, outcome: Outcome) -> bool:
        """False if it is the twin of a candidate that is still in flight."""
        trial = outcome.trial
        if trial.digest not in self._known:
            if trial.status == "ok" and trial.seconds is None:
                return False
            self._keep(trial)
        elif (
            not outcome.wanted
        ):  # an earlier run may have reached the default's kernel by other steps
            self._known[trial.digest] = replace(self._known[trial.digest], trace=trial.trace)
        if not outcome.wanted:
            self._default = trial
        self._search.tell(outcome, self._known.get(trial.digest, trial).seconds)
        return True

    def _keep(self, trial: Trial) -> None:
        self.trials.append(trial := replace(trial, elapsed=self.elapsed))
        if trial.digest:
            self._known[trial.digest] = trial
        if self._records:
            self._records.add(self.task, trial)


def winner(times: Mapping[str, Sequence[float]], default: str | None) -> Verdict:
    """To replace the default, a finalist must beat it by the margin in three rounds of four."""
    if default is None:
        trace = min(times, key=lambda trace: statistics.median(times[trace]))
        return Verdict(trace, statistics.median(times[trace]), None)
    gains = {
        trace: [theirs / own for theirs, own in zip(times[default], mine, strict=True)]
        for trace, mine in times.items()
    }
    better = [
        trace
        for trace, own in gains.items()
        if sum(gain > MARGIN for gain in own) >= 0.75 * len(own)
    ]
    trace = max(better, key=lambda trace: statistics.median(gains[trace]), default=default)
    return Verdict(trace, statistics.median(times[trace]), statistics.median(gains[trace]))
