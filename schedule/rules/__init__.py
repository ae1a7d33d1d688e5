"""Automatic schedules, written with the public primitives alone."""

from dataclasses import replace

from tir.analysis.limits import proof_budget
from tir.codegen.build import architecture_of
from tir.codegen.c.host import host
from tir.errors import ScheduleError
from tir.ir.program import Program
from tir.ir.stmt import For
from tir.ir.traversal import find
from tir.schedule.records import RecordsPath, recorded_schedule
from tir.schedule.rules.attention import Chain
from tir.schedule.rules.attention_search import Attention, candidates
from tir.schedule.rules.cpu import attention as cpu_attention
from tir.schedule.rules.cpu import loops as cpu_loops
from tir.schedule.rules.cpu import matmul as cpu_matmul
from tir.schedule.rules.fusion import inline_elementwise, join_nests
from tir.schedule.rules.gpu import attention as gpu_attention
from tir.schedule.rules.gpu import loops as gpu_loops
from tir.schedule.rules.gpu import matmul as gpu_matmul
from tir.schedule.rules.grouping import kinds_of_groups
from tir.schedule.rules.matmul import as_matmul, collapse_short_rows
from tir.schedule.rules.steps import blocks_in, untouched_nests
from tir.schedule.rules.sums import sum_in_blocks
from tir.schedule.schedule import Schedule

__all__ = ["auto_schedule", "find_attention"]


def auto_schedule(
    program: Program,
    target: str = "c",
    *,
    records: RecordsPath | None = None,
    skip_neutral: bool = True,
) -> Schedule:
    """A schedule by rules alone, for this machine's CPU or for a GPU.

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


def find_attention(program: Program, target: str = "c") -> list[Attention]:
    """What `auto_schedule` takes for attention in a program, and for each near miss, why it is not
    fused.
    """
    return _fuse_attention(Schedule(program), architecture_of(target, program), skip_neutral=False)


def _fuse_attention(sch: Schedule, architecture: str | None, skip_neutral: bool) -> list[Attention]:
    found = list(candidates(sch.program))
    for at, one in enumerate(found):
        with sch.attempt():
            try:
                if architecture:
                    gpu_attention.schedule(Chain(sch, one), architecture, skip_neutral)
                else:
                    cpu_attention.schedule(Chain(sch, one), skip_neutral)
            except ScheduleError as error:
                found[at] = replace(one, refusal=str(error).partition("\n")[0])
                raise
    return found


def apply_rules(sch: Schedule, target: str, skip_neutral: bool = True) -> None:
    """The rules' choices are the space that `tune` searches by default."""
    # On a GPU, what an instruction may load depends on where in its buffer a tile lies.
    kinds = kinds_of_groups(sch.program, by_parts=architecture_of(target, sch.program) is None)
    is_done = bool(kinds)
    for first, *others in kinds:
        blocks, repeats = first.form.blocks, [other.form.blocks[0] for other in others]
        with sch.attempt() as tried, sch.group(blocks[0], blocks[-1], repeats) as part:
            _apply_to_all(part, target, skip_neutral)
        is_done &= tried.refusal is None
    if not is_done:
        _apply_to_all(sch, target, skip_neutral)


def _apply_to_all(sch: Schedule, target: str, skip_neutral: bool) -> None:
    architecture = architecture_of(target, sch.program)
    _fuse_attention(sch, architecture, skip_neutral)
    inline_elementwise(sch, recompute=architecture is not None)
    sum_in_blocks(sch, on_gpu=architecture is not None)
    for name in blocks_in(untouched_nests(sch)):
        with sch.attempt():
            if architecture is None and name in blocks_in(untouched_nests(sch)):
                collapse_short_rows(
                    sch, name, host().vector_bytes // max(sch.get(name).target.dtype.bytes, 4)
                )
            if name in blocks_in(untouched_nests(sch)) and (job := as_matmul(sch, name)):
                gpu_matmul.schedule(job, architecture) if architecture else cpu_matmul.schedule(job)
    join_nests(sch, windows=architecture is None)
    for nest in untouched_nests(sch):
        with (
            sch.attempt(),
            proof_budget(ScheduleError, len(list(find(nest, For))), (nest,)),
        ):  # one for all the nest's steps
            (gpu_loops if architecture else cpu_loops).schedule(sch, nest)
