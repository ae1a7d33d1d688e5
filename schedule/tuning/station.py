"""Cores, or a GPU, that a tuning has to itself.

They build several candidates at once, or time one, but never both.
"""

import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from tir.schedule.choices import Choice
from tir.schedule.trials import Task, Trial
from tir.schedule.tuning.worker import Failed, Worker

TRIAL_SECONDS, TURN_SECONDS = 0.08, 0.025  # of calls, to time a candidate and a finalist's turn

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Outcome:
    """What a station reports of one candidate."""

    wanted: Mapping[str, Any]  # the decisions that the search asked for
    trial: Trial  # it has no seconds if it has failed, or is a kernel that was known
    met: Mapping[str, Choice]  # the choices that its schedule came to


class Station(Protocol):
    """Its methods raise Lost once it is closed or gone."""

    task: Task
    workers: int

    def trials(
        self, batch: Sequence[Mapping[str, Any]], known: Collection[str], seconds: float
    ) -> Iterator[Outcome]:
        """Tries each set of decisions, but starts none after `seconds`.

        Kernels whose digests are `known` are not built.
        """

    def in_turns(self, traces: Sequence[str], rounds: int) -> dict[str, list[float] | Trial]:
        """For each trace, its seconds in each round, or how it failed."""

    def renewed(self) -> "Station":
        """Another in the place of a closed one."""

    def close(self) -> None: ...


class LocalStation:
    """Worker processes on this machine."""

    def __init__(self, job: bytes, workers: int, threads: int, time_limit: float) -> None:
        self._settings, self.workers = (job, workers, threads, time_limit), workers
        self._all = [Worker(job, threads, time_limit) for _ in range(workers)]
        self._validated: set[str] = set()
        try:  # all start now, so that none starts while a candidate is timed
            tasks = list(self._on_all(lambda worker, _: worker.call("task"), self._all))
            self.task: Task = tasks[0]
        except BaseException:
            self.close()
            raise

    def trials(
        self, batch: Sequence[Mapping[str, Any]], known: Collection[str], seconds: float
    ) -> Iterator[Outcome]:
        digests, lock, end = set(known), threading.Lock(), time.monotonic() + seconds

        def prepared(
            worker: Worker, wanted: Mapping[str, Any]
        ) -> tuple[Outcome | None, Worker | None]:
            """The outcome so far, and the worker that holds its kernel if it is to be timed."""
            if wanted is not batch[0] and time.monotonic() > end:
                return None, None
            outcome = Outcome(wanted, Trial("ok", wanted), {})
            try:
                outcome = Outcome(wanted, *worker.call("schedule", wanted))
                with lock:
                    is_new = outcome.trial.status == "ok" and outcome.trial.digest not in digests
                    digests.add(outcome.trial.digest)
                if is_new:
                    self._validate(worker, outcome.trial.trace)
                return outcome, worker if is_new else None
            except Failed as failed:
                return _failed(outcome, failed), None

        ready = []
        for outcome, worker in self._on_all(prepared, batch):
            if outcome and worker:
                ready.append((outcome, worker))
            elif outcome:
                yield outcome
        for outcome, worker in ready:
            try:
                measured = worker.call("time", outcome.trial.trace, TRIAL_SECONDS)
                yield replace(outcome, trial=replace(outcome.trial, seconds=measured))
            except Failed as failed:
                yield _failed(outcome, failed)

    def in_turns(self, traces: Sequence[str], rounds: int) -> dict[str, list[float] | Trial]:
        results: dict[str, list[float] | Trial] = {trace: [] for trace in traces}

        def validate(worker: Worker, trace: str) -> None:
            try:
                self._validate(worker, trace)
            except Failed as failed:
                results[trace] = failed.trial

        list(self._on_all(validate, [trace for trace in traces if trace not in self._validated]))
        timer = self._all[0]  # one process gives all the same arrays and threads
        for turn in range(rounds):
            for trace in reversed(traces) if turn % 2 else traces:
                times = results[trace]
                if isinstance(times, Trial):
                    continue
                try:
                    times.append(timer.call("time", trace, TURN_SECONDS))
                except Failed as failed:
                    results[trace] = failed.trial
        return results

    def renewed(self) -> "LocalStation":
        return LocalStation(*self._settings)

    def close(self) -> None:
        for worker in self._all:
            worker.close()

    def _validate(self, worker: Worker, trace: str) -> None:
        try:
            worker.call("check", trace)
        except Failed as failed:
            if self.task.is_on_gpu and failed.trial.status != "refused":
                worker.kill()  # after a fault, a process cannot use the card again
            raise
        self._validated.add(trace)

    def _on_all(
        self, work: Callable[[Worker, Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Gives each item to the next idle worker, and the results as they come."""
        idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._all:
            idle.put(worker)

        def run(item: Item) -> Result:
            worker = idle.get()
            try:
                return work(worker, item)
            finally:
                idle.put(worker)

        pool = ThreadPoolExecutor(self.workers)
        try:
            futures = [pool.submit(run, item) for item in items]
            for future in as_completed(futures):
                yield future.result()
        finally:
            # After an error or Ctrl-C, closing the workers ends the calls that have begun.
            pool.shutdown(wait=False, cancel_futures=True)


def _failed(outcome: Outcome, failed: Failed) -> Outcome:
    trial = replace(outcome.trial, status=failed.trial.status, message=failed.trial.message)
    return replace(outcome, trial=trial)
