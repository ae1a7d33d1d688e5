"""Runs each seed in a process of its own, forked from one that never changes.

So no cache, counter or state of isl passes from seed to seed, and a crash or a hang costs only its
own seed.
"""

import faulthandler
import multiprocessing
import multiprocessing.connection
import signal

PATIENCE, WAIT = 120, 1800  # seconds for one seed: of its process's own time, and by the clock
FORK = multiprocessing.get_context("fork")


def _work(function, seed, sender):
    # Python's own handlers would not run inside isl. These signals end the process, once it has
    # shown where it was.
    faulthandler.enable()
    for timer, number, seconds in (
        (signal.ITIMER_VIRTUAL, signal.SIGVTALRM, PATIENCE),
        (signal.ITIMER_REAL, signal.SIGALRM, WAIT),
    ):
        signal.signal(number, signal.SIG_DFL)
        faulthandler.register(number, chain=True)
        signal.setitimer(timer, seconds)
    sender.send(function(seed))


def results(function, seeds, jobs):
    """Each seed with `function(seed)`, as they finish.

    The result is None if the process crashed or ran out of time.
    """
    running, seeds = {}, iter(seeds)
    while True:
        while len(running) < jobs and (seed := next(seeds, None)) is not None:
            receiver, sender = FORK.Pipe(duplex=False)
            process = FORK.Process(target=_work, args=(function, seed, sender), daemon=True)
            process.start()
            sender.close()
            running[receiver] = seed, process
        if not running:
            return
        for receiver in multiprocessing.connection.wait(running):
            seed, process = running.pop(receiver)
            with receiver:
                try:
                    result = receiver.recv()
                except EOFError:
                    result = None
            process.join()
            yield seed, result
