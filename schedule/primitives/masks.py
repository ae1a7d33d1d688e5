"""The primitive that turns a mask from a selection into an addition, and back."""

from collections.abc import Sequence

from tir.analysis.masks import NO_MASKED_ROW, MaskChange, remasked
from tir.errors import ScheduleError, unknown
from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.skipping import assuming_finite
from tir.schedule.proposals import Remasked

# For each form, what a mask must be to be turned into it.
OTHER_FORM = {
    "add": "a selection of a score or a negative constant",
    "select": "the sum of a score and 0 or a negative constant",
}


@primitive(Remasked)
def rewrite_mask(
    program: Program,
    block: Block,
    form: str,
    assume_finite: Sequence[str] = (),
    assume: Sequence[str] = (),
) -> Proposing[None]:
    """Gives each mask in a block the form "add" or "select".

        x if keep else fill    <=>    x + (0 if keep else fill)

    They are equal if `x + fill` is `fill` for every x that can occur. For -inf that needs x to be
    finite: name its buffers in `assume_finite`. For a finite fill that does not swallow x, also
    pass `assume=["no_masked_row"]`: that each row of the softmax that follows has a kept score so
    far above the masked ones that their weights are 0 in both forms.
    """
    if form not in ("add", "select"):
        raise ScheduleError(unknown("form", form, ("add", "select")))
    if not isinstance(assume, tuple) or any(one != NO_MASKED_ROW for one in assume):
        raise ScheduleError(
            f'assume is a list, and the only assumption is "{NO_MASKED_ROW}", not {assume!r}'
        )
    assuming = assuming_finite(program, assume_finite)
    change = MaskChange(block.name, form, tuple(assume_finite), has_kept_score=bool(assume))
    changed, masks = remasked(assuming, change)
    if not masks:
        raise ScheduleError(f"block {block.name} has no mask that is {OTHER_FORM[form]}")
    yield Remasked(changed, change)
