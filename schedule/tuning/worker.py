"""A long-lived process that holds a Bench.

A candidate may kill it or hang it, and it then starts again.
"""

import math
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from tir.schedule.trials import Trial, TuningError
from tir.schedule.tuning.bench import Bench, failure

# multiprocessing would run an unguarded script again, and a fork would inherit OpenMP's and CUDA's
# dead threads.
START = "from tir.schedule.tuning.worker import serve; serve()"


class Failed(Exception):
    """A candidate has failed; the search goes on."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial


class Lost(Exception):
    """A worker or a station was closed or has vanished, through no fault of a candidate."""


class Worker:
    """The tuner's handle on one such process. One thread calls it, and any may close it."""

    def __init__(self, job: bytes, threads: int, time_limit: float) -> None:
        self._job, self._threads, self._time_limit = job, threads, time_limit
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self._is_closed = threading.Lock(), False

    def call(self, method: str, *args: Any) -> Any:
        """Calls a method of the Bench."""
        if self._process is None:
            self._start()
        return self._exchange(pickle.dumps((method, args)), self._time_limit)

    def close(self) -> None:
        self._is_closed = True
        self.kill()

    def kill(self) -> int:
        """Ends the process, with its compilers and sandboxes, and returns its exit status."""
        with self._lock:
            process, self._process = self._process, None
            if process is None:
                return 0
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
            return process.returncode

    def _start(self) -> None:
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        environment["OMP_NUM_THREADS"] = str(self._threads)
        with self._lock:
            if self._is_closed:
                raise Lost
            self._pipe, theirs = multiprocessing.Pipe()
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", START, str(theirs.fileno())],
                    stdin=subprocess.PIPE,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the tuner alone
                )
        try:
            self._exchange(self._job, math.inf)
        except Failed as failed:
            raise TuningError(f"a worker cannot start: {failed.trial.message}") from None

    def _exchange(self, request: bytes, limit: float) -> Any:
        """Sends a request, and waits up to `limit` seconds for each message until the answer."""
        try:
            self._pipe.send_bytes(request)
            is_paused = False
            while self._pipe.poll(None if is_paused or limit == math.inf else limit):
                match self._pipe.recv():
                    case "paused", is_paused:
                        pass
                    case "failed", trial:
                        raise Failed(trial)
                    case "fatal", message:
                        raise TuningError(message)
                    case _, result:
                        return result
            self.kill()
            trial = Trial("hung", message=f"it passed the time limit of {limit:g} s")
        except (EOFError, OSError):
            status = self.kill()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            trial = Trial("crashed", message=f"its worker died ({cause})")
        raise Lost if self._is_closed else Failed(trial)


def serve() -> None:
    """The worker's main loop. The first request is the job, and the others call its Bench."""
    # Standard input closes when the tuner dies, even of kill -9. The watch is a process, as a hung
    # thread may hold the GIL.
    watch = subprocess.Popen(["/bin/sh", "-c", "read line; kill -s KILL 0"])
    pipe, bench = Connection(int(sys.argv[1])), None

    @contextmanager
    def unhurried() -> Iterator[None]:
        pipe.send(("paused", True))
        try:
            yield
        finally:
            pipe.send(("paused", False))

    with suppress(EOFError, ConnectionError):
        while True:
            request, result = pipe.recv_bytes(), None
            try:
                if bench is None:
                    bench = Bench(pickle.loads(request), unhurried)
                else:
                    method, args = pickle.loads(request)
                    result = getattr(bench, method)(*args)
                pipe.send(("done", result))
            except TuningError as error:
                pipe.send(("fatal", str(error)))
            except Exception as error:
                pipe.send(("failed", failure(error)))
    watch.wait()
