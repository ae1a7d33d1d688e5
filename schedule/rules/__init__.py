"""Automatic schedules, written with the public primitives alone. docs/rules.md describes them."""

from tir.codegen.targets import as_target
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
) -> Schedule:
    """A schedule by rules alone, for a CPU or a GPU. Its `explain()` says what they did.

    Loops that no rule fits are left as they are, and so are nests that have been scheduled before.
    With `records`, a file that `tune` wrote, it is the best schedule there for this program and
    hardware, if there is one. Attention skips the tiles that its mask hides, which assumes finite
    values, unless `skip_neutral` is False.
    """
    sch = Schedule(program)
    if records is not None and (tuned := recorded_schedule(records, program, target)):
        if skip_neutral or all(step.name != "skip_neutral" for step in tuned.trace):
            return tuned
    apply_rules(sch, target, skip_neutral)
    return sch


def apply_rules(sch: Schedule, target: Target | str, skip_neutral: bool = True) -> None:
    """The rules' choices are the space that `tune` searches by default."""
    sch._target = machine = as_target(target, sch.program)
    # On a GPU, what an instruction may load depends on where in its buffer a tile lies.
    kinds = kinds_of_groups(sch.program, by_parts=not machine.is_gpu)
    is_done = bool(kinds)
    for first, *others in kinds:
        blocks, repeats = first.form.blocks, [other.form.blocks[0] for other in others]
        with sch.attempt() as tried, sch.group(blocks[0], blocks[-1], repeats) as part:
            _apply_to_all(part, machine, skip_neutral)
        is_done &= tried.refusal is None
    if not is_done:
        _apply_to_all(sch, machine, skip_neutral)


def _apply_to_all(sch: Schedule, target: Target, skip_neutral: bool) -> None:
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
