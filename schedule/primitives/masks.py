"""The two spellings of a mask: a selection and an addition."""

from collections.abc import Sequence

from tir.analysis.masks import NO_MASKED_ROW, MaskChange, remasked
from tir.errors import ScheduleError, unknown
from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.skipping import assuming_finite
from tir.schedule.proposals import Remasked


@primitive(Remasked)
def rewrite_mask(
    program: Program,
    block: Block,
    form: str,
    assume_finite: Sequence[str] = (),
    assume: Sequence[str] = (),
) -> Proposing[None]:
    """Turns `x if keep else fill` into `x + (0 if keep else fill)` for the form "add", and back for
    "select".

    They are equal if `x + fill` is `fill` for every x that can occur. For -inf that needs x to be
    finite: name its buffers in `assume_finite`. For a finite fill that does not swallow x, also
    pass `assume=["no_masked_row"]`: that each row of the softmax that follows has a kept score so
    far above the masked ones that their weights are 0 in both forms.
    """
    if form not in ("add", "select"):
        raise ScheduleError(unknown("form", form, ("add", "select")))
    if not isinstance(assume, tuple) or not set(assume) <= {NO_MASKED_ROW}:
        raise ScheduleError(
            f'assume is a list, and the only assumption is "{NO_MASKED_ROW}", not {assume!r}'
        )
    assuming = assuming_finite(program, assume_finite)
    change = MaskChange(block.name, form, tuple(assume_finite), has_kept_score=bool(assume))
    changed, masks = remasked(assuming, change)
    if not masks:
        old = (
            "a selection of a score or a negative constant"
            if form == "add"
            else "the sum of a score and 0 or a negative constant"
        )
        raise ScheduleError(f"block {block.name} has no mask that is {old}")
    yield Remasked(changed, change)
