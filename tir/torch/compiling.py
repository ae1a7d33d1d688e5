"""Schedules and builds a segment, or finds it in the cache."""

import functools
import hashlib
import pickle
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

import tir
from tir.analysis.frozen import split_frozen
from tir.codegen import Kernel, Target, build
from tir.codegen.c.runner import CRunner
from tir.codegen.cache import cached
from tir.frontend.torch.lowering import example_of
from tir.frontend.torch.segments import Port, Segment
from tir.ir.expr import Scalar
from tir.ir.program import Buffer, Program
from tir.ir.stmt import For
from tir.ir.traversal import find
from tir.schedule import Schedule, Trace
from tir.schedule.rules import apply_recorded, apply_to_all, for_each_group
from tir.targets.registry import intrinsic_named
from tir.torch.options import Options
from tir.torch.report import Group

QUIET_SECONDS = 3  # before a progress bar appears


class Compiled(NamedTuple):
    """A segment, ready to run."""

    params: tuple[Buffer | Scalar, ...]  # the inputs, perhaps `sizes`, and the outputs
    frozen: list[str]  # the names of some inputs
    once: Kernel | None  # it takes some of those, and then its results
    kernel: Kernel  # it takes those results, and the parameters that it still needs
    inputs: list[Port]
    outputs: list[Port]
    groups: list[Group]


def device_of(segment: Segment) -> torch.device:
    examples = tree_leaves(example_of(next(iter(segment.nodes))))
    return next(one.device for one in examples if isinstance(one, torch.Tensor))


def compiled(
    name: str, segment: Segment, results: Sequence[Node], frozen: Collection[str], options: Options
) -> Compiled:
    """`frozen` has names of nodes."""
    target = options.target_for(device_of(segment).type)
    made: list[Compiled] = []

    def make(path: Path) -> None:
        made.append(_built(name, segment, results, frozen, target, options))
        with path.open("wb") as file:
            _Pickler(file).dump(made[0])

    graph = name, segment.description(), [node.name for node in results], sorted(frozen)
    schedules = list(map(_described, options.schedules))
    records = Path(options.records).expanduser() if options.records else None
    tuned = _digest([records]) if records and records.is_file() else records
    settings = target, options.emulate, schedules, tuned
    path = cached((graph, settings, torch.__version__, _package_digest()), make)
    result: Compiled = made[0] if made else pickle.loads(path.read_bytes())
    return result


def _built(
    name: str,
    segment: Segment,
    results: Sequence[Node],
    frozen: Collection[str],
    target: Target,
    options: Options,
) -> Compiled:
    program, inputs, outputs = segment.finish(name, ((x, f"{x.name}_out") for x in results))
    weights = frozenset(port.param.name for port in inputs if port.node in frozen)
    scheduled, groups = _scheduled(program, weights, target, options)
    once = None
    if weights:
        early, scheduled, results_of_early = split_frozen(scheduled, weights)
        once = build(early, target, options.emulate) if results_of_early else None
    kernel = build(scheduled, target, options.emulate)
    return Compiled(program.params, sorted(weights), once, kernel, inputs, outputs, groups)


def _scheduled(
    program: Program, weights: frozenset[str], target: Target, options: Options
) -> tuple[Program, list[Group]]:
    groups = []

    def schedule(part: Schedule) -> None:
        before, done = part.program, len(part.trace)
        by_hand = [one for one in options.schedules if one._original == before]
        if by_hand:
            origin = "hand"
            by_hand[-1].trace.apply(part)
        elif options.records and apply_recorded(part, options.records, target, skip_neutral=True):
            origin = "records"
        else:
            origin = "rules"
            apply_to_all(part, target, skip_neutral=True)
        groups.append(Group(before, Trace(part.trace.steps[done:]), origin))

    def watched(kinds: list[Any]) -> Iterable[Any]:
        label = f"tir: scheduling the {program.name} graph"
        return tqdm(kinds, label, unit="group", delay=QUIET_SECONDS, disable=not options.progress)

    sch = Schedule(program)
    sch._frozen = weights
    for_each_group(sch, target, schedule, watched, has_records=bool(options.records))
    return sch.program, groups


def _described(sch: Schedule) -> object:
    """A trace has only the names of intrinsics, which a user may define anew."""
    used = [intrinsic_named(x.intrinsic) for x in find(sch.program.body, For) if x.intrinsic]
    return str(sch._original), sch.trace.to_json(), [(one.code, one.support) for one in used]


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """The key names the CPU, so its source can be kept, which is slow to make."""
        if isinstance(thing, CRunner):
            return CRunner, (thing.program, thing.target, thing.source)
        return NotImplemented


@functools.cache
def _package_digest() -> str:
    """Any change to this package may change a program or its schedule."""
    folder = Path(tir.__file__).parent
    folders = [folder, folder / "schedule", folder / "codegen"]  # the last two may be links
    return _digest(sorted({file for one in folders for file in one.rglob("*.py")}))


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
