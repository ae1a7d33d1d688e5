"""Tuning and shards on a Ray cluster, to which the caller has connected."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import Any

from tir.schedule.trials import Task, Trial, TuningError
from tir.schedule.tuning.job import library
from tir.schedule.tuning.station import LocalStation, Outcome, Station
from tir.schedule.tuning.worker import Lost

FIRST_WAIT = 300  # seconds for the first station to get its resources
LATER_WAIT = 30  # and then for the others
RESTARTS = 3  # of one station
CPUS_PER_GPU = 4  # to build on


def _ray() -> Any:
    ray = library("ray", "ray")
    if not ray.is_initialized():
        raise TuningError(
            "Ray is not connected;"
            " call ray.init() first, with the cluster's address if there is one"
        )
    return ray


class RayExecutor(Executor):
    """Runs each call as a Ray task, as for `Sharded.run`.

    `options` are those of `ray.remote`, such as `num_cpus=4`.
    """

    def __init__(self, **options: Any) -> None:
        self._remote = _ray().remote(_call).options(**options)

    def submit(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = self._remote.remote(function, args, keywords).future()
        return future


def _call(function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return function(*args, **keywords)


class StationActor:
    """A LocalStation on a node of the cluster.

    Its candidates run in processes of their own, so if it dies, none of them is to blame.
    """

    def start(self, *settings: Any) -> Task:
        self.station = LocalStation(*settings)
        return self.station.task

    def trials(self, *args: Any) -> Iterator[Outcome]:
        yield from self.station.trials(*args)

    def in_turns(self, *args: Any) -> dict[str, list[float] | Trial]:
        return self.station.in_turns(*args)


class RayStation:
    """An actor that holds whole CPUs or a GPU of one node.

    If it dies, another takes its place there.
    """

    task: Task

    def __init__(self, node: str, job: bytes, cpus: int, gpus: int, time_limit: float) -> None:
        self._ray, self.workers = _ray(), max(cpus, 1)
        self._settings = node, job, cpus, gpus, time_limit
        self._restarts, self._is_closed = 0, False
        self._launch()

    def trials(
        self, batch: Sequence[Mapping[str, Any]], known: Collection[str], seconds: float
    ) -> Iterator[Outcome]:
        left = list(batch)
        while left:
            try:
                for reference in self._actor.trials.remote(left, known, seconds):
                    outcome = self._ray.get(reference)
                    left.remove(outcome.wanted)
                    yield outcome
                return
            except self._ray.exceptions.RayError as error:
                self._recover(error)

    def in_turns(self, traces: Sequence[str], rounds: int) -> dict[str, list[float] | Trial]:
        while True:
            try:
                return dict(self._ray.get(self._actor.in_turns.remote(traces, rounds)))
            except self._ray.exceptions.RayError as error:
                self._recover(error)

    def renewed(self) -> "RayStation":
        station = RayStation(*self._settings)
        station.task = self.task
        station._require_same_task()
        return station

    def close(self) -> None:
        self._is_closed = True
        self._ray.kill(self._actor)

    def _launch(self) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        node, job, cpus, gpus, time_limit = self._settings
        options = {
            "num_cpus": cpus,
            "num_gpus": gpus,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False),
        }
        self._actor = self._ray.remote(StationActor).options(**options).remote()
        self.started = self._actor.start.remote(job, self.workers, self.workers, time_limit)

    def _recover(self, error: Exception) -> None:
        if isinstance(error, self._ray.exceptions.RayTaskError):
            raise error.cause from None
        self._restarts += 1
        if self._is_closed or self._restarts > RESTARTS:
            raise Lost
        self._ray.kill(self._actor)
        self._launch()
        self._require_same_task()

    def _require_same_task(self) -> None:
        """The node may be gone or busy, or have given it another kind of card."""
        with suppress(self._ray.exceptions.RayError):
            task = self._ray.get(self.started, timeout=2 * LATER_WAIT)
            if task == self.task and not self._is_closed:
                return
        self.close()
        raise Lost


def ray_stations(
    job: bytes, here: Task, threads: int, time_limit: float, hardware: str | None
) -> list[Station]:
    """As many stations as the nodes of one kind can hold. Each has `threads` CPUs, or a GPU."""
    ray, stations, kept = _ray(), [], []
    try:
        for node in ray.nodes():
            for cpus, gpus in _shares(node, here, threads):
                stations.append(RayStation(node["NodeID"], job, cpus, gpus, time_limit))
        if not stations and here.is_on_gpu:
            raise TuningError("no node of the Ray cluster has a GPU to time on")
        if not stations:
            raise TuningError(
                f"no node of the Ray cluster has {threads} CPUs;"
                " OMP_NUM_THREADS sets how many a kernel has"
            )
        started = _started(ray, stations)
        kind = _chosen_kind(started, here, hardware)
        kept = [station for station in started if station.task.hardware == kind]
        return list(kept)
    finally:
        for station in set(stations) - set(kept):
            station.close()


def _shares(node: Mapping[str, Any], here: Task, threads: int) -> list[tuple[int, int]]:
    """The CPUs and the GPUs of each station that a node can hold."""
    if not node["Alive"]:
        return []
    cpus, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
    if here.is_on_gpu:
        return [(min(cpus // gpus, CPUS_PER_GPU), 1) for _ in range(gpus)]
    return [(threads, 0) for _ in range(cpus // threads)]


def _chosen_kind(stations: Sequence[RayStation], here: Task, hardware: str | None) -> str:
    """Of the kinds whose description contains `hardware`: this machine's, or else the commonest."""
    counts = Counter(station.task.hardware for station in stations)
    kinds = [kind for kind, _ in counts.most_common() if (hardware or "").lower() in kind.lower()]
    if not kinds:
        raise TuningError(
            f"the Ray cluster has no hardware like {hardware!r}, only: {'; '.join(counts)}"
        )
    return here.hardware if here.hardware in kinds else kinds[0]


def _started(ray: Any, stations: list[RayStation]) -> list[RayStation]:
    """Those that get their resources in time, and can run the job."""
    references, started = [station.started for station in stations], []
    cause: object = f"it had no resources free for {FIRST_WAIT} s"
    if ray.wait(references, timeout=FIRST_WAIT)[0]:
        ready, _ = ray.wait(references, num_returns=len(references), timeout=LATER_WAIT)
        for station in stations:
            if station.started not in ready:
                continue
            try:
                station.task = ray.get(station.started)
                started.append(station)
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", error)
    if not started:
        raise TuningError(f"no worker has started on the Ray cluster: {cause}")
    return started
