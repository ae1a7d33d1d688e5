"""Fuzzes schedules. `python tests/fuzz/schedule_fuzzer.py 20000` runs that many, and prints what was accepted and found."""

import argparse
import collections
import contextlib
import faulthandler
import functools
import gc
import itertools
import multiprocessing
import os
import random
import re
import signal
import tempfile
import traceback
from dataclasses import replace
from unittest import mock

import numpy as np
from counterexamples import DEPENDENCE, executions, replay
from random_programs import random_program
from random_softmaxes import random_softmax, take_softmax_steps
from random_steps import Steps, step_names

import tir
from tir.analysis import promises
from tir.codegen import validate
from tir.schedule import Schedule, Trace, auto_schedule
from tir.schedule.primitives import proofs
from tir.stmt import Block
from tir.tree import rewrite, size_names

PATIENCE, WAIT = 60, 900  # seconds for one schedule: of its process's own time, and by the clock
CUDA_SHARE, SANITIZED_SHARE, RULES_SHARE, REREAD_SHARE = 0.05, 0.05, 0.05, 0.3
PER_PROGRAM, SOFTMAX_EVERY = 4, 25  # schedules, and programs


@contextlib.contextmanager
def replaying_refusals(counts):
    """Each counterexample that one of the proofs gives is checked against the programs that it was given."""

    def checked(function, arguments):
        def wrapper(*args, **keywords):
            if fault := function(*args, **keywords):
                try:
                    counts["counterexamples replayed"] += replay(fault, **arguments(*args, **keywords))
                except AssertionError as error:
                    raise AssertionError(f"{error}: {fault}") from None
            return fault

        return wrapper

    order = checked(proofs.changed_order, lambda before, after, *_: {"before": before, "after": after})
    dataflow = checked(
        proofs.changed_dataflow, lambda before, after, _, gone: {"before": before, "after": after, "dissolved": gone}
    )
    race = checked(promises.race, lambda program, loop, **_: {"before": program, "loop": loop})
    with mock.patch.multiple(proofs, changed_order=order, changed_dataflow=dataflow), mock.patch.object(promises, "race", race):
        yield


def random_inputs(program, has_specials, drawn):
    """Small whole numbers, whose sums are exact in any order; perhaps with an inf or a NaN. `drawn` collects them."""

    def values(param, rng, shape, sizes):
        is_float = param.dtype.is_float
        array = rng.integers(*((0, 2) if param.name == "Index" else (-2, 4)), shape).astype(float if is_float else int)
        if is_float and has_specials and param.name not in program.finite and array.size and rng.random() < 0.5:
            array.flat[rng.integers(array.size)] = rng.choice([np.inf, -np.inf, np.nan])
        drawn[param.name] = np.asarray(array > 0 if param.dtype is tir.boolean and "Top" in program.buffers else array)
        return drawn[param.name]

    return {param.name: functools.partial(values, param) for param in program.params}


def is_rounding_noise(program, drawn, fault):
    """Whether the interpreter's own value for the wrong element changes by a tenth in float64, as where sums feed back."""
    if not (found := re.search(r": (\w+)\[(.*?)\] is ", fault)) or program.buffers[found[1]].dtype is not tir.f32:
        return False
    results = []
    for one in (program, tir.parse(str(program).replace("f32", "f64"))):
        arrays = {param.name: drawn[param.name].astype(param.dtype.dtype) for param in one.params}
        tir.interpret(one, *arrays.values())
        results.append(arrays[found[1]][tuple(map(int, re.findall(r"\d+", found[2])))])
    return bool(np.isfinite(results).all() and abs(results[0] - results[1]) > 0.1 * abs(results[1]))


def take_steps(sch, rng, target, counts):
    def take(name, *args, **keywords):
        before = sch.program
        counts[name, "tried"] += 1
        try:
            result = getattr(sch, name)(*args, **keywords)
        except tir.ScheduleError as error:
            assert sch.program is before
            if (
                name in ("compute_inline", "pad_einsum")
                and not re.search("would now|same time", text := str(error).split("\n")[0])
                and DEPENDENCE.search(text)
            ):
                counts["counterexamples replayed"] += replay(text, before)
            raise
        except Exception as error:
            error.add_note(f"in the step {name}{args}")
            raise
        counts[name, "accepted"] += 1
        return result

    steps, names = Steps(sch, rng, target, take), step_names(target)
    with replaying_refusals(counts):
        if is_softmax := "Top" in sch.program.buffers:
            take_softmax_steps(sch, rng, take)
        for _ in range(rng.randint(0, 3) if is_softmax else rng.randint(2, 9)):
            with contextlib.suppress(tir.ScheduleError):
                getattr(steps, rng.choice(names))()


def assert_same_executions(replayed, program):
    """How isl spells a derived guard can depend on what it was asked before; what the guard lets through cannot."""
    if replayed != program:
        sizes = dict.fromkeys(size_names(program.params), 5)
        runs = [[(one.who, one.touches) for one in executions(each, sizes)] for each in (replayed, program)]
        unguarded = [rewrite(each, lambda block: replace(block, where=()), Block) for each in (replayed, program)]
        assert unguarded[0] == unguarded[1] and runs[0] == runs[1], "the trace gives another program"


parsed = functools.lru_cache(tir.parse)


def fuzz_one(text, rng, counts):
    """Draws a schedule for a program, and checks the kernel. `counts["schedules"]` goes up unless nothing could be run."""
    sch = None
    target = "cuda:sm_80" if rng.random() < CUDA_SHARE else "c"
    try:
        try:
            program = parsed(text)
        except tir.ProgramError:
            counts["invalid programs"] += 1
            return
        sch, by_rules = Schedule(program), rng.random() < RULES_SHARE
        if by_rules:
            sch = auto_schedule(program, target)
        else:
            take_steps(sch, rng, target, counts)
        if not sch.trace and not by_rules:
            return
        if rng.random() < REREAD_SHARE:
            assert tir.parse(str(sch.program)) == sch.program, "the printed program is another"
            Trace.from_json(sch.trace.to_json()).apply(again := Schedule(program))
            assert_same_executions(again.program, sch.program)
        names = size_names(program.params)
        sizes = [
            {name: rng.choice(choices) for name in names} for choices in ([3, 4, 5, 8, 9], [0, 1, 2, 7, 17])[: 1 + bool(names)]
        ]
        sanitize, drawn = rng.random() < SANITIZED_SHARE, {}
        try:
            validate(
                sch.program,
                program,
                target,
                sizes,
                inputs=random_inputs(sch.program, rng.random() < 0.3, drawn),
                sanitize=sanitize,
            )
        except tir.ValidationError as error:
            if not is_rounding_noise(program, drawn, str(error)):
                raise
            counts["with no stable reference"] += 1
            return
        except tir.BuildError as error:
            # Only the target knows about threads and memories, and so `build` may refuse what the steps could not.
            is_expected = target != "c" or re.search("pair_c|which is the limit|isl cannot solve", str(error))
            if by_rules or "compiler failed" in str(error) or not is_expected:
                raise
            counts["refused by build"] += 1
            return
        counts.update(["schedules", f"on {target}", *["sanitized"] * sanitize, *["by rules"] * by_rules])
    except Exception as error:
        error.add_note(f"target = {target!r}\n{text}\n{sch.trace if sch else ''}")
        raise


def _run_seed(seed):
    counts = collections.Counter()
    # A hang inside isl cannot be interrupted, so it ends the worker. Its seed then never comes back.
    faulthandler.register(signal.SIGVTALRM, chain=True)
    signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE)
    try:
        draw = random_softmax if seed // PER_PROGRAM % SOFTMAX_EVERY == 0 else random_program
        fuzz_one(draw(random.Random(seed // PER_PROGRAM)), random.Random(-seed), counts)
    except Exception:
        return counts, f"=== seed {seed}\n{traceback.format_exc(limit=-3)}"
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return counts, None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schedules", type=int)
    parser.add_argument("--seed", type=int, default=0, help="the first; each schedule has its own")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--cache", help="a folder that keeps the kernels, so that the same seeds run faster the next time")
    options = parser.parse_args()
    total, findings, seeds = collections.Counter(), 0, itertools.count(options.seed)
    os.environ["OMP_NUM_THREADS"], os.environ["OMP_WAIT_POLICY"] = "3", "passive"
    assert tir.bf16.dtype.itemsize == 2  # so that the workers need not each import ml_dtypes
    gc.freeze()
    gc.set_threshold(50_000)
    while missing := max(options.schedules - total["schedules"], 0):
        cache = contextlib.nullcontext(options.cache) if options.cache else tempfile.TemporaryDirectory()
        with cache as os.environ["TIR_CACHE_DIR"], multiprocessing.Pool(options.jobs) as pool:
            results = {seed: pool.apply_async(_run_seed, [seed]) for seed in itertools.islice(seeds, min(missing, 2000))}
            for seed, result in results.items():
                try:
                    counts, finding = result.get(WAIT)
                except multiprocessing.TimeoutError:
                    counts, finding = collections.Counter(), f"=== seed {seed}\nIt hangs or crashes."
                total += counts
                findings += bool(finding)
                print(finding or "", end="", flush=True)
        print(f"{total['schedules']} schedules, {findings} findings", flush=True)
    print(", ".join(f"{count} {name}" for name, count in total.items() if isinstance(name, str)), f"- {findings} findings")
    for name in sorted({key[0] for key in total if isinstance(key, tuple)}):
        print(f"{name}: {total[name, 'accepted'] / total[name, 'tried']:.0%} of {total[name, 'tried']}")
    raise SystemExit(bool(findings))


if __name__ == "__main__":
    main()
