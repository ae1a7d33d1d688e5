"""Fuzzes schedules.

`python tests/fuzz/schedule_fuzzer.py 20000` runs that many, and prints what was accepted and found.
"""

import argparse
import collections
import contextlib
import functools
import gc
import itertools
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

# For plain_python; and the root, or else tests/tir would hide a package that is installed editable.
sys.path += [str(folder) for folder in Path(__file__).resolve().parents[1:3]]

import numpy as np
import sympy
import workers
from counterexamples import DEPENDENCE, executions, replay
from enumerated_flows import assert_flows_agree
from plain_python import MATMUL
from python_meaning import NoAnswer, run_as_python
from random_layers import LAYERS, random_layers
from random_overwrites import random_overwrites
from random_plain_loops import random_plain_loops, take_plain_steps
from random_programs import random_program
from random_scans import random_scan, take_scan_steps
from random_softmaxes import random_softmax, take_softmax_steps
from random_steps import Steps, step_names
from random_strides import random_strides, take_stride_steps
from random_tails import random_tail, take_tail_steps

import tir
from tir.analysis import limits, promises
from tir.codegen import validate
from tir.codegen.harness.reference import Reference
from tir.codegen.harness.validate import _compare
from tir.errors import TargetLimit
from tir.ir.expr import op, select
from tir.ir.stmt import Block
from tir.ir.traversal import find, rewrite, size_names
from tir.ir.tree import written
from tir.running.arguments import Signature
from tir.schedule import Schedule, Trace, auto_schedule, gate
from tir.schedule.proposals import Inlined, Recomputed, Rehoused, Reordered

Family = collections.namedtuple(
    "Family",
    [
        "draw",  # gives the text of a program
        "open",  # takes a schedule's first steps
        "steps",  # the least and the most random steps after those
        "schedules",  # of each program; they share its parsing and its expected results
        "share",  # of the programs
    ],
)
FAMILIES = {
    "nests": Family(random_program, lambda *_: None, (2, 9), 4, 0.38),
    "overwrites": Family(random_overwrites, lambda *_: None, (1, 5), 4, 0.03),
    "layers": Family(random_layers, lambda *_: None, (1, 5), 3, 0.06),
    "tails": Family(random_tail, take_tail_steps, (0, 2), 2, 0.34),
    "plain": Family(random_plain_loops, take_plain_steps, (0, 0), 2, 0.03),
    "scans": Family(random_scan, take_scan_steps, (0, 2), 2, 0.03),
    "strides": Family(random_strides, take_stride_steps, (0, 1), 2, 0.1),
    "softmaxes": Family(random_softmax, take_softmax_steps, (0, 3), 4, 0.03),
}
CUDA_SHARE, SANITIZED_SHARE, RULES_SHARE, REREAD_SHARE, CLANG_SHARE = 0.05, 0.05, 0.17, 0.3, 0.2
GROUP_SHARE = 0.1  # of the schedules that start with steps on a group, as all of layers do
AS_LARGE_SHARE = 0.15  # of those that rules and lowering treat as large, as they do all of layers
GCC, CLANG = {"CC": "gcc", "CXX": "g++"}, {"CC": "clang", "CXX": "clang++"}
CUDA = "cuda:sm_80"
SEEDS_PER_CACHE = 300  # the kernels are thrown away after this many
SMALL_PROGRAM = "def f(A: f32[4], B: f32[4]):\n for i in range(4):\n  B[i] = 2 * A[i]"


@contextlib.contextmanager
def recording_refusals(refusals):
    """Collects the counterexamples of the proofs that enumeration can check, each with the
    arguments for `replay`.
    """
    prove, race = gate.prove, promises.race

    def recorded_prove(before, proposal):
        try:
            prove(before, proposal)
        except gate.Counterexample as refusal:
            if isinstance(proposal, Reordered | Recomputed | Rehoused):
                programs = {"before": before, "after": proposal.program}
                origins = proposal.origins if isinstance(proposal, Reordered) else {}
                refusals.append((str(refusal), {**programs, "origins": origins}))
            elif isinstance(proposal, Inlined) and DEPENDENCE.search(str(refusal)):
                refusals.append((str(refusal), {"before": before}))
            raise

    def recorded_race(program, loop, *args, **keywords):
        if fault := race(program, loop, *args, **keywords):
            refusals.append((fault, {"before": program, "loop": loop}))
        return fault

    with (
        mock.patch.object(gate, "prove", recorded_prove),
        mock.patch.object(promises, "race", recorded_race),
    ):
        yield


def random_inputs(program, has_specials, drawn):
    """Small whole numbers, whose sums are exact in any order; perhaps with an inf or a NaN. `drawn`
    collects them by sizes.
    """

    def values(param, rng, shape, sizes):
        is_float = param.dtype.is_float
        array = rng.integers(*((0, 2) if param.name == "Index" else (-2, 4)), shape).astype(
            float if is_float else int
        )
        if (
            is_float
            and has_specials
            and param.name not in program.finite
            and array.size
            and rng.random() < 0.5
        ):
            array.flat[rng.integers(array.size)] = rng.choice([np.inf, -np.inf, np.nan])
        array = np.asarray(array > 0 if param.dtype is tir.boolean else array).astype(
            param.dtype.dtype
        )
        drawn.setdefault(frozenset(sizes.items()), {})[param.name] = array
        return array

    return {param.name: functools.partial(values, param) for param in program.params}


def is_rounding_noise(program, drawn, fault):
    """Whether the interpreter's own value for the wrong element changes by a tenth in float64, as
    where sums feed back.
    """
    if (
        not (found := re.search(r": (\w+)\[(.*?)\] is ", fault))
        or program.buffers[found[1]].dtype is not tir.f32
    ):
        return False
    results = []
    for one in (program, tir.parse(str(program).replace("f32", "f64"))):
        arrays = {param.name: drawn[param.name].astype(param.dtype.dtype) for param in one.params}
        tir.interpret(one, *arrays.values())
        results.append(arrays[found[1]][tuple(map(int, re.findall(r"\d+", found[2])))])
    return bool(np.isfinite(results).all() and abs(results[0] - results[1]) > 0.1 * abs(results[1]))


def overflows_in_another_order(program, drawn, fault):
    """Whether a NaN stands for a 0 whose other factors overflow, which may come first."""
    found = re.search(r": (\w+)\[(.*?)\] is nan, but the reference gives -?0(\.0)? ", fault)
    if not found:
        return False

    def without_zeros(block):
        if block.reducer == "prod":
            return replace(block, value=select(op("==", block.value, 0), 1, block.value))

    arrays = {param.name: drawn[param.name].copy() for param in program.params}
    tir.interpret(rewrite(program, without_zeros, Block), *arrays.values())
    return bool(np.isinf(arrays[found[1]][tuple(map(int, re.findall(r"\d+", found[2])))]))


def take_steps(sch, family, rng, target, counts):
    def replay_all(refusals):
        for fault, arguments in refusals:
            try:
                counts["counterexamples replayed"] += replay(fault, **arguments)
            except AssertionError as error:
                raise AssertionError(f"{error}: {fault}") from None

    def attempt(name, args, keywords):
        before, refusals = sch.program, []
        try:
            with recording_refusals(refusals):
                result = getattr(sch, name)(*args, **keywords)
        except tir.ScheduleError as error:
            assert sch.program is before
            headline = str(error).split("\n")[0]
            if (
                name == "pad_einsum"
                and not re.search("would now|same time", headline)
                and DEPENDENCE.search(headline)
            ):
                refusals.append((headline, {"before": before}))
            # `rewrite` first guesses which execution became which. A refused guess says nothing of
            # the program.
            replay_all(refusals[-1:] if name == "rewrite" else refusals)
            raise
        if name != "rewrite":
            replay_all(refusals)
        return result

    def take(name, *args, **keywords):
        counts[name, "tried"] += 1
        try:
            result = attempt(name, args, keywords)
        except Exception as error:
            error.add_note(f"in the step {name}({', '.join(map(str, args))})")
            raise
        counts[name, "accepted"] += 1
        return result

    steps, names = Steps(sch, rng, target, take), step_names(target)
    family.open(sch, rng, take)
    for _ in range(rng.randint(*family.steps)):
        if not sch.program.body:  # a temporary that nothing read was inlined
            break
        with contextlib.suppress(tir.ScheduleError):
            getattr(steps, rng.choice(names))()


def take_steps_in_group(sch, family, rng, target, counts):
    """On some nests of the first layer, for the same nests of the others too."""
    nests = [[block.name for block in find(nest, Block)] for nest in sch.program.body]
    length = max(len(nests) // LAYERS, 1) if family is FAMILIES.get("layers") else len(nests)
    first, last = sorted(rng.randrange(length) for _ in range(2))
    repeats = [blocks[0] for blocks in nests[first + length :: length]]
    counts["group", "tried"] += 1
    with sch.attempt(), sch.group(nests[first][0], nests[last][-1], repeats) as part:
        take_steps(part, family, rng, target, counts)
    counts["group", "accepted"] += bool(sch.trace)


@contextlib.contextmanager
def as_large_program():
    with (
        mock.patch("tir.codegen.functions.MOST_IN_ONE_FUNCTION", 0),
        mock.patch("tir.schedule.rules.grouping.MOST_UNGROUPED", 0),
    ):
        yield


def assert_same_executions(replayed, program):
    """How isl spells a derived guard can depend on what it was asked before; what the guard lets
    through cannot.
    """
    if replayed != program:
        sizes = dict.fromkeys(size_names(program.params), 5)
        runs = [
            [(one.who, one.touches) for one in executions(each, sizes)]
            for each in (replayed, program)
        ]
        unguarded = [
            rewrite(each, lambda block: replace(block, where=()), Block)
            for each in (replayed, program)
        ]
        assert unguarded[0] == unguarded[1] and runs[0] == runs[1], (
            "the trace gives another program"
        )


def check_against_python(text, program, args, sizes):
    """The interpreter, which the kernel is compared with on these arguments, gives what Python
    gives. It may raise NoAnswer.
    """
    got = run_as_python(text, args, sizes)
    interpreter = Reference(program, Signature(program))
    expected = interpreter.run(args, sizes)
    try:
        _compare(got, expected, args, interpreter, sizes, np.random.default_rng(0))
    except tir.ValidationError as error:
        raise tir.ValidationError(
            f"as plain Python at {sizes}, beside the interpreter: {error}"
        ) from None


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


@contextlib.contextmanager
def remembering_references():
    """The interpreter runs a program once on the same arguments, however many kernels are compared
    with it.
    """
    run, results = Reference.run, {}

    def remembered(self, args, sizes):
        key = (
            self.reference,
            frozenset(sizes.items()),
            *(array.tobytes() for array in args.values()),
        )
        if key not in results:
            results[key] = run(self, args, sizes)
        return results[key]

    with mock.patch.object(Reference, "run", remembered):
        yield


class Subject:
    """A program, and the sizes and data on which all its schedules are checked."""

    def __init__(self, text, rng):
        self.text, self.program = text, tir.parse(text)
        names = size_names(self.program.params)
        self.sizes = [{name: rng.choice([3, 4, 5, 8, 9]) for name in names}]
        if names:
            self.sizes.append(
                {
                    name: rng.choice([0, 1, 2, rng.randint(1, 19), rng.randint(10, 19)])
                    for name in names
                }
            )
        self.has_specials = rng.random() < 0.3
        self.answered = {}  # whether Python had an answer, by sizes and data
        self.ruled_targets = set()  # auto_schedule would give the same schedule again

    def agrees_with_python(self, args, sizes):
        """It is False if Python has no answer.

        Another answer than the interpreter's is a ValidationError.
        """
        key = sizes, *(array.tobytes() for array in args.values())
        if key not in self.answered:
            try:
                check_against_python(self.text, self.program, args, dict(sizes))
                self.answered[key] = True
            except NoAnswer:
                self.answered[key] = False
        return self.answered[key]


def check_schedule(subject, sch, target, rng, counts):
    """Whether there was a result to compare the kernel's with."""
    program = subject.program
    if rng.random() < REREAD_SHARE:
        assert tir.parse(str(sch.program)) == sch.program, "the printed program is another"
        Trace.from_json(sch.trace.to_json()).apply(again := Schedule(program))
        assert_same_executions(again.program, sch.program)
        counts["flows enumerated"] += assert_flows_agree(sch.program, subject.sizes[0])
    sanitize = rng.random() < SANITIZED_SHARE and has_sanitizers(os.environ.get("CC"))
    drawn, has_answer, args = {}, False, None
    inputs = random_inputs(sch.program, subject.has_specials, drawn)
    try:
        validate(
            sch.program,
            program,
            target,
            subject.sizes,
            inputs=inputs,
            sanitize=sanitize,
            emulate=True,
        )
        for sizes, args in drawn.items():
            has_answer |= subject.agrees_with_python(args, sizes)
    except tir.ValidationError as error:
        case = program, args or list(drawn.values())[-1], str(error)
        if not is_rounding_noise(*case) and not overflows_in_another_order(*case):
            raise
        counts["with no stable reference"] += 1
        return False
    counts.update({"sanitized": int(sanitize), "compared with Python": int(has_answer)})
    return True


def fuzz_schedule(subject, family, rng, counts):
    """Draws a schedule, and checks its kernel.

    `counts["schedules"]` goes up unless nothing could be run.
    """
    target = CUDA if rng.random() < CUDA_SHARE else "c"
    by_rules = rng.random() < RULES_SHARE and target not in subject.ruled_targets
    compiler = installed_compilers()[-1 if rng.random() < CLANG_SHARE else 0]
    sch = Schedule(subject.program)
    has_layers = family is FAMILIES.get("layers")
    is_large = has_layers or rng.random() < AS_LARGE_SHARE
    in_group = has_layers or (family is FAMILIES.get("nests") and rng.random() < GROUP_SHARE)
    sizing = as_large_program() if is_large else contextlib.nullcontext()
    try:
        with mock.patch.dict(os.environ, compiler), sizing:
            if by_rules:
                subject.ruled_targets.add(target)
                frozen = some_inputs(subject.program, rng)
                sch = auto_schedule(subject.program, target, frozen=frozen)
            else:
                if in_group and sch.program.body:
                    take_steps_in_group(sch, family, rng, target, counts)
                take_steps(sch, family, rng, target, counts)
            if (sch.trace or by_rules) and check_schedule(subject, sch, target, rng, counts):
                counts.update(["schedules", f"on {target}", f"with {os.environ.get('CC', 'cc')}"])
                counts["by rules"] += by_rules
    except Exception as error:
        # Steps do not know the target, so `build` may meet its limits. Rules know it, and must stay
        # within them.
        if not isinstance(error, TargetLimit) or by_rules:
            error.add_note(f"# {target=}, {compiler=}, {by_rules=}, {is_large=}\n{sch.trace}")
            raise
        counts["past a target's limit"] += 1


def fuzz_program(rng, counts, family=None):
    """Draws a program, and checks a few schedules of it."""
    family = (
        family or rng.choices(list(FAMILIES.values()), [one.share for one in FAMILIES.values()])[0]
    )
    text = family.draw(rng)
    try:
        try:
            subject = Subject(text, rng)
        except tir.ProgramError:
            counts["invalid programs"] += 1
            return
        with remembering_references():
            for _ in range(family.schedules):
                fuzz_schedule(subject, family, rng, counts)
    except Exception as error:
        error.add_note(text)
        raise


def some_inputs(program, rng):
    """Often none. The rules take other forms for frozen ones, which must be right unfrozen too."""
    inputs = [one.name for one in program.params if one.name in program.buffers]
    share = rng.choice([0, 0.7])
    return [name for name in inputs if name not in written(program.body) and rng.random() < share]


def run_seed(seed, family=None):
    """What was counted, and the finding if there is one."""
    counts = collections.Counter()
    try:
        fuzz_program(random.Random(seed), counts, FAMILIES.get(family))
    except Exception:
        return counts, traceback.format_exc(limit=-3)
    return counts, None


def warm_up():
    """Does once what the seeds' processes would do again: the lazy imports, the probes of the
    compilers, and the builds of the sandbox and the emulator.
    """
    size = sympy.Symbol("N")
    sympy.expand((size + 1) * size)
    program, sizes = tir.parse(MATMUL), {"M": 2, "N": 2, "K": 2}
    for compiler, target in itertools.product(installed_compilers(), ("c", CUDA)):
        with mock.patch.dict(os.environ, compiler):
            scheduled = auto_schedule(program, target).program
            for sanitize in {False, has_sanitizers(os.environ.get("CC"))}:
                validate(scheduled, program, target, sizes, sanitize=sanitize, emulate=True)
    gc.freeze()
    gc.set_threshold(50_000)


def run_seeds(first, schedules, jobs, kept_cache, family=None):
    """Prints findings and progress until there were so many schedules, and returns the counts."""
    total, run = collections.Counter(), functools.partial(run_seed, family=family)

    def is_done():
        return total["schedules"] + total["findings"] >= schedules

    with tempfile.TemporaryDirectory() as work:
        cache = os.environ["TIR_CACHE_DIR"] = kept_cache or str(Path(work, "kernels"))
        if not is_done():
            warm_up()
        shared = set(Path(cache).glob("*"))
        while not is_done():
            start = first + total["seeds"]
            seeds = range(start, start + SEEDS_PER_CACHE)
            wanted = itertools.takewhile(lambda _: not is_done(), seeds)
            for seed, result in workers.results(run, wanted, jobs):
                counts, finding = result or ({}, "Its process crashed or ran out of time.")
                total.update(counts)
                total.update(seeds=1, findings=int(bool(finding)))
                if finding:
                    print(f"=== seed {seed}\n{finding}", flush=True)
            print(
                f"seeds {first} to {first + total['seeds'] - 1}: {total['schedules']} schedules,"
                f" {total['findings']} findings",
                flush=True,
            )
            if not kept_cache:
                for path in filter(Path.is_file, set(Path(cache).glob("*")) - shared):
                    path.unlink()
    return total


def print_counts(total):
    print(", ".join(f"{count} {name}" for name, count in total.items() if isinstance(name, str)))
    for name in sorted({key[0] for key in total if isinstance(key, tuple)}):
        print(
            f"{name}: {total[name, 'accepted'] / total[name, 'tried']:.0%} of"
            f" {total[name, 'tried']}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "schedules", type=int, help="how many must be checked, at least; a finding counts as one"
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=0,
        help="the first; a seed gives one program and a few schedules of it",
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="worker processes")
    parser.add_argument(
        "--cache",
        help="a folder that keeps the kernels, so that the same seeds run faster the next time",
    )
    parser.add_argument("--family", choices=FAMILIES, help="draws only this kind of program")
    options = parser.parse_args()
    if options.jobs < 1 or options.seed < 0:
        parser.error("--jobs must be at least 1, and --seed at least 0")
    if os.environ.get("PYTHONHASHSEED") != "0":  # it decides the order of every set of names
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    os.environ["OMP_NUM_THREADS"], os.environ["OMP_WAIT_POLICY"] = "3", "passive"
    # A third of the usual time, so that a seed with a few steps past the limit still ends in time.
    limits.LEAST_OPERATIONS_PER_SECOND, limits.SPARE_SECONDS = 500_000, 2
    total = run_seeds(options.seed, options.schedules, options.jobs, options.cache, options.family)
    print_counts(total)
    raise SystemExit(bool(total["findings"]))


if __name__ == "__main__":
    main()
