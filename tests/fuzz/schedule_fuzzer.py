"""Fuzzes schedules. `python tests/fuzz/schedule_fuzzer.py 20000` runs that many, and prints what was accepted and found."""

import argparse
import collections
import contextlib
import functools
import gc
import importlib
import os
import random
import re
import shutil
import sys
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[1]))  # for plain_python

import numpy as np
import workers
from counterexamples import DEPENDENCE, executions, replay
from plain_python import MATMUL
from python_meaning import NoAnswer, run_as_python
from random_programs import random_program
from random_softmaxes import random_softmax, take_softmax_steps
from random_steps import Steps, step_names
from random_tails import random_tail, take_tail_steps

import tir
from tir.analysis import promises
from tir.arguments import Signature
from tir.codegen import validate
from tir.codegen.harness.reference import Reference
from tir.codegen.harness.validate import _compare
from tir.errors import TargetLimit
from tir.schedule import Schedule, Trace, auto_schedule
from tir.schedule.primitives import proofs
from tir.stmt import Block
from tir.tree import rewrite, size_names

# How programs are drawn, the steps that open their schedules, the least and the most random steps after those, and how often.
Family = collections.namedtuple("Family", "draw open steps share")
FAMILIES = {
    "nests": Family(random_program, lambda *_: None, (2, 9), 0.61),
    "tails": Family(random_tail, take_tail_steps, (0, 2), 0.35),
    "softmaxes": Family(random_softmax, take_softmax_steps, (0, 3), 0.04),
}
CUDA_SHARE, SANITIZED_SHARE, RULES_SHARE, REREAD_SHARE, CLANG_SHARE = 0.05, 0.05, 0.15, 0.3, 0.25
GCC, CLANG = {"CC": "gcc", "CXX": "g++"}, {"CC": "clang", "CXX": "clang++"}
SEEDS_PER_CACHE = 1000  # the kernels are thrown away after this many
SMALL_PROGRAM = "def f(A: f32[4], B: f32[4]):\n for i in range(4):\n  B[i] = 2 * A[i]"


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
    """Small whole numbers, whose sums are exact in any order; perhaps with an inf or a NaN. `drawn` collects them by sizes."""

    def values(param, rng, shape, sizes):
        is_float = param.dtype.is_float
        array = rng.integers(*((0, 2) if param.name == "Index" else (-2, 4)), shape).astype(float if is_float else int)
        if is_float and has_specials and param.name not in program.finite and array.size and rng.random() < 0.5:
            array.flat[rng.integers(array.size)] = rng.choice([np.inf, -np.inf, np.nan])
        array = np.asarray(array > 0 if param.dtype is tir.boolean else array).astype(param.dtype.dtype)
        drawn.setdefault(frozenset(sizes.items()), {})[param.name] = array
        return array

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


def take_steps(sch, family, rng, target, counts):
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
        family.open(sch, rng, take)
        for _ in range(rng.randint(*family.steps)):
            with contextlib.suppress(tir.ScheduleError):
                getattr(steps, rng.choice(names))()


def assert_same_executions(replayed, program):
    """How isl spells a derived guard can depend on what it was asked before; what the guard lets through cannot."""
    if replayed != program:
        sizes = dict.fromkeys(size_names(program.params), 5)
        runs = [[(one.who, one.touches) for one in executions(each, sizes)] for each in (replayed, program)]
        unguarded = [rewrite(each, lambda block: replace(block, where=()), Block) for each in (replayed, program)]
        assert unguarded[0] == unguarded[1] and runs[0] == runs[1], "the trace gives another program"


def check_against_python(text, program, args, sizes):
    """The interpreter, which the kernel is compared with on these arguments, gives what Python gives. It may raise NoAnswer."""
    got = run_as_python(text, args, sizes)
    interpreter = Reference(program, Signature(program))
    expected = interpreter.run(args, sizes)
    try:
        _compare(got, expected, args, interpreter, sizes, np.random.default_rng(0))
    except tir.ValidationError:
        got = run_as_python(text, args, sizes, with_common_types=True)
        try:
            _compare(got, expected, args, interpreter, sizes, np.random.default_rng(0))
        except tir.ValidationError as error:
            raise tir.ValidationError(f"as plain Python at {sizes}, beside the interpreter: {error}") from None


def installed_compilers():
    """The settings for each compiler to try. If $CC is set, only that one is."""
    found = [one for one in (GCC, CLANG) if all(map(shutil.which, one.values()))]
    return found if found and not os.environ.get("CC") else [{}]


@functools.cache
def has_sanitizers(compiler):
    """`compiler` is $CC, which must be set already."""
    try:
        validate(tir.parse(SMALL_PROGRAM), lambda a: 2 * a, sanitize=True)
    except tir.BuildError:
        return False
    return True


def check_schedule(text, program, sch, target, rng, counts):
    if rng.random() < REREAD_SHARE:
        assert tir.parse(str(sch.program)) == sch.program, "the printed program is another"
        Trace.from_json(sch.trace.to_json()).apply(again := Schedule(program))
        assert_same_executions(again.program, sch.program)
    names = size_names(program.params)
    sizes = [{name: rng.choice([3, 4, 5, 8, 9]) for name in names}]
    if names:
        sizes.append({name: rng.choice([0, 1, 2, rng.randint(1, 19), rng.randint(10, 19)]) for name in names})
    sanitize, drawn = rng.random() < SANITIZED_SHARE and has_sanitizers(os.environ.get("CC")), {}
    inputs = random_inputs(sch.program, rng.random() < 0.3, drawn)
    args = None
    try:
        validate(sch.program, program, target, sizes, inputs=inputs, sanitize=sanitize, emulate=True)
        answers = 0
        for own, args in drawn.items():
            with contextlib.suppress(NoAnswer):
                check_against_python(text, program, args, dict(own))
                answers += 1
    except tir.ValidationError as error:
        if not is_rounding_noise(program, args or list(drawn.values())[-1], str(error)):
            raise
        counts["with no stable reference"] += 1
        return []
    facts = {"schedules": True, f"on {target}": True, "sanitized": sanitize, "compared with Python": answers}
    return [fact for fact, holds in facts.items() if holds]


def fuzz_one(rng, counts, family=None):
    """Draws a program and a schedule, and checks the kernel. `counts["schedules"]` goes up unless nothing could be run."""
    family = family or rng.choices(list(FAMILIES.values()), [one.share for one in FAMILIES.values()])[0]
    text, sch = family.draw(rng), None
    target = "cuda:sm_80" if rng.random() < CUDA_SHARE else "c"
    by_rules = rng.random() < RULES_SHARE
    compiler = installed_compilers()[-1 if rng.random() < CLANG_SHARE else 0]
    try:
        try:
            program = tir.parse(text)
        except tir.ProgramError:
            counts["invalid programs"] += 1
            return
        with mock.patch.dict(os.environ, compiler):
            if by_rules:
                sch = auto_schedule(program, target)
            else:
                take_steps(sch := Schedule(program), family, rng, target, counts)
            if sch.trace or by_rules:
                facts = check_schedule(text, program, sch, target, rng, counts)
                counts.update(facts)
                if facts:
                    counts.update({"by rules": by_rules, f"with {os.environ.get('CC', 'cc')}": 1})
    except Exception as error:
        # Steps do not know the target, so `build` may meet its limits. Rules know it, and must stay within them.
        if isinstance(error, TargetLimit) and not by_rules:
            counts["past a target's limit"] += 1
            return
        error.add_note(f"target = {target!r}, {compiler}\n{text}\n{sch.trace if sch else ''}")
        raise


def run_seed(seed):
    """What was counted, and the finding if there is one."""
    counts = collections.Counter()
    try:
        fuzz_one(random.Random(seed), counts)
    except Exception:
        return counts, traceback.format_exc(limit=-3)
    return counts, None


def warm_up():
    """Does once what each seed's process would do again: the lazy imports, and the probes of the compilers."""
    importlib.import_module("sympy")
    for compiler in installed_compilers():
        with mock.patch.dict(os.environ, compiler):
            has_sanitizers(os.environ.get("CC"))
            program = tir.parse(MATMUL)
            validate(auto_schedule(program).program, program, sizes={"M": 2, "N": 2, "K": 2})
    gc.freeze()
    gc.set_threshold(50_000)


def cache_folder(kept):
    return contextlib.nullcontext(kept) if kept else tempfile.TemporaryDirectory()


def print_counts(total):
    print(", ".join(f"{count} {name}" for name, count in total.items() if isinstance(name, str)))
    for name in sorted({key[0] for key in total if isinstance(key, tuple)}):
        print(f"{name}: {total[name, 'accepted'] / total[name, 'tried']:.0%} of {total[name, 'tried']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schedules", type=int, help="how many must be checked; a finding counts as one")
    parser.add_argument("--seed", type=int, default=0, help="the first; each schedule has its own")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="worker processes")
    parser.add_argument("--cache", help="a folder that keeps the kernels, so that the same seeds run faster the next time")
    options = parser.parse_args()
    if options.jobs < 1 or options.seed < 0:
        parser.error("--jobs must be at least 1, and --seed at least 0")
    if os.environ.get("PYTHONHASHSEED") != "0":  # it decides the order of every set of names
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    os.environ["OMP_NUM_THREADS"], os.environ["OMP_WAIT_POLICY"] = "3", "passive"
    with cache_folder(options.cache) as os.environ["TIR_CACHE_DIR"]:
        warm_up()
    total, next_seed = collections.Counter(), options.seed

    def seeds():
        """Those for one cache. Seeds that are still running may give nothing, so the last few come in another round."""
        nonlocal next_seed
        for _ in range(SEEDS_PER_CACHE):
            if total["schedules"] + total["findings"] + next_seed - options.seed - total["seeds"] >= options.schedules:
                return
            next_seed += 1
            yield next_seed - 1

    while total["schedules"] + total["findings"] < options.schedules:
        with cache_folder(options.cache) as os.environ["TIR_CACHE_DIR"]:
            for seed, result in workers.results(run_seed, seeds(), options.jobs):
                counts, finding = result or ({}, "Its process crashed or ran out of time.")
                total.update(counts)
                total.update(seeds=1, findings=bool(finding))
                if finding:
                    print(f"=== seed {seed}\n{finding}", flush=True)
        print(
            f"seeds {options.seed} to {next_seed - 1}: {total['schedules']} schedules, {total['findings']} findings", flush=True
        )
    print_counts(total)
    raise SystemExit(bool(total["findings"]))


if __name__ == "__main__":
    main()
