"""Automatic schedules, written with the public primitives alone. docs/rules.md describes them."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from tir.analysis.frozen import frozen_arguments
from tir.codegen.targets import as_target
from tir.errors import ScheduleError
from tir.ir.program import Program
from tir.schedule.explanation.notes import reason_of
from tir.schedule.records import RecordsPath, recorded_schedule
from tir.schedule.rules import cpu, gpu
from tir.schedule.rules.attention_search import Attention, each_attention
from tir.schedule.rules.grouping import kinds_of_groups
from tir.schedule.rules.nests import blocks_in
from tir.schedule.schedule import Schedule
from tir.targets.target import Target

__all__ = ["auto_schedule", "find_attention"]


def auto_schedule(
    program: Program,
    target: Target | str = "c",
    *,
    records: RecordsPath | None = None,
    skip_neutral: bool = True,
    frozen: Iterable[str] = (),
) -> Schedule:
    """A schedule by rules alone, for a CPU or a GPU. Its `explain()` says what they did.

    Loops that no rule fits are left as they are, and so are nests that have been scheduled before.
    With `records`, a file that `tune` wrote, it is the best schedule there for this program and
    hardware, if there is one, and likewise for each group of a large program. Attention skips the
    tiles that its mask hides, which assumes finite values, unless `skip_neutral` is False. The
    arguments named in `frozen` are packed in nests of their own, which `build` can run once.
    """
    sch = Schedule(program)
    sch._frozen = frozen_arguments(program, frozen, ScheduleError)
    machine = as_target(target, program)

    def is_tuned(part: Schedule) -> bool:
        return records is not None and apply_recorded(part, records, machine, skip_neutral)

    def schedule(part: Schedule) -> None:
        if part is sch or not is_tuned(part):
            apply_to_all(part, machine, skip_neutral)

    if not is_tuned(sch):
        for_each_group(sch, machine, schedule, has_records=records is not None)
    return sch


def apply_recorded(sch: Schedule, records: RecordsPath, target: Target, skip_neutral: bool) -> bool:
    """Takes the steps that `tune` found best for this program, and says whether there are any."""
    tuned = recorded_schedule(records, sch.program, target)
    if not tuned or (not skip_neutral and any(step.name == "skip_neutral" for step in tuned.trace)):
        return False
    tuned.trace.apply(sch)
    return True


def apply_rules(sch: Schedule, target: Target | str, skip_neutral: bool = True) -> None:
    """The rules' choices are the space that `tune` searches by default."""
    machine = as_target(target, sch.program)
    for_each_group(sch, machine, lambda part: apply_to_all(part, machine, skip_neutral))


def for_each_group(
    sch: Schedule,
    target: Target,
    schedule: Callable[[Schedule], None],
    watched: Callable[[list[Any]], Iterable[Any]] = iter,
    has_records: bool = False,
) -> None:
    """Calls `schedule` for each distinct group of a large program, or else for the whole.

    The list of those groups is run through by way of `watched`, which may show progress.
    `tune` knows nothing of frozen arguments, so with records, those do not change the groups.
    """
    sch._target = target
    has_chains = bool(sch._frozen) and not target.is_gpu and not has_records
    largest_image = target.cache_bytes[1] if has_chains else math.inf
    # On a GPU, what an instruction may load depends on where in its buffer a tile lies.
    kinds = kinds_of_groups(sch.program, not target.is_gpu, largest_image)
    is_done = bool(kinds)
    for first, *others in watched(kinds):
        blocks, repeats = first.form.blocks, [other.form.blocks[0] for other in others]
        with sch.attempt() as tried, sch.group(blocks[0], blocks[-1], repeats) as part:
            schedule(part)
        is_done &= tried.refusal is None
    if not is_done:
        schedule(sch)


def apply_to_all(sch: Schedule, target: Target, skip_neutral: bool) -> None:
    rules = gpu.rules(skip_neutral) if target.is_gpu else cpu.rules(skip_neutral)
    for rule in rules:
        rule.apply(sch, target)


def find_attention(program: Program, target: Target | str = "c") -> list[Attention]:
    """What `auto_schedule` takes for attention, and for each near miss, why it is not fused."""
    sch, machine = Schedule(program), as_target(target, program)
    schedule = gpu.attention.schedule if machine.is_gpu else cpu.attention.schedule
    found = []
    for blocks in each_attention(sch):
        with sch.attempt() as tried:
            schedule(sch, machine, blocks, skip_neutral=False)
        scores, *normalisers, output = blocks_in(blocks)
        refusal = reason_of(tried.refusal) if tried.refusal else None
        found.append(Attention(scores, tuple(normalisers), output, refusal))
    return found
