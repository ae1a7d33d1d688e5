"""The primitive that leaves out the work that a mask makes void."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tir.analysis.neutral import Neutrality
from tir.analysis.regions import Region
from tir.analysis.skipping import finite_arguments, neutral_iterations
from tir.analysis.unravel import is_piece, visible_vars
from tir.errors import ScheduleError, unknown
from tir.ir.dtypes import boolean, index
from tir.ir.expr import Expr, Load, Var, all_of, cast, negate, op
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Axis, Block, Body, For, plain_axes
from tir.ir.traversal import find
from tir.ir.tree import Path, all_names, claim, loop_with_id, nest, path_to, substitute, swap
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.nests import Cover, guarded, require_affine_bounds, with_temporaries
from tir.schedule.primitives.reductions import with_explicit_inits
from tir.schedule.proposals import Reordered, Skipped


def assuming_finite(program: Program, names: Sequence[str]) -> Program:
    """The program, assuming that these buffers are finite.

    It records the arguments that they come from, for `validate`.
    """
    if not isinstance(names, tuple):
        raise ScheduleError(f'assume_finite is a list of buffers, such as ["V"], not {names!r}')
    for name in names:
        if not isinstance(name, str) or name not in program.buffers:
            raise ScheduleError(unknown("buffer", name, program.buffers))
        buffer = program.buffers[name]
        if not np.isfinite(np.frombuffer(buffer.data, buffer.dtype.dtype)).all():
            raise ScheduleError(f"the constant {name} is not finite")
    finite = {*program.finite, *finite_arguments(program, names)}
    return replace(program, finite=tuple(sorted(finite)))


@primitive(Reordered, Skipped)
def skip_neutral(
    program: Program, loop: For, assume_finite: Sequence[str] = (), *, by_data: bool = False
) -> Proposing[None]:
    """Skips the iterations of a serial loop that add nothing, as under a causal mask.

    `0 * x` is only 0 if x is finite, so name the buffers for which you assume that: an inf or a NaN
    that a skipped iteration would have read no longer reaches the result. Where the fill is huge
    but finite, an iteration is skipped if a test at run time shows that its weights are exactly 0;
    its blocks can then no longer be moved, so take this step last. With `by_data`, each iteration
    also tests the masks that are data.

        for k in range(8):                                    for k in range(8):
            B[i] += (A[i, k] if k <= i else 0) * V[k]   =>        if k <= i:
                                                                      B[i] += ...
    """
    path = (*path_to(program, loop), loop)
    if is_piece(loop) or loop.kind not in ("serial", "unrolled") or loop.intrinsic:
        raise ScheduleError(f"loop {loop.var} must be serial, and no part of a symbolic fusion")
    assumed = assuming_finite(program, assume_finite).finite
    program = yield from with_explicit_inits(program, loop, lambda reducing: loop.var in reducing)
    require_affine_bounds(path)
    loop, finite = loop_with_id(program, loop.id), tuple(assume_finite)
    neutral = neutral_iterations(program, loop.id, finite, by_data)
    if not neutral.live:
        reason = f"each iteration of loop {loop.var} may add something"
        if neutral.doubt:
            reason += f": {neutral.doubt}, and inf or NaN would change it; see assume_finite"
        raise ScheduleError(reason)

    program = replace(program, finite=assumed)
    if neutral.checks:
        program = _tested_at_run_time(program, loop, path, neutral)
    else:
        program = swap(program, loop, guarded(loop, *neutral.live))
    yield Skipped(program, loop.id, finite, by_data)


def _tested_at_run_time(program: Program, loop: For, path: Path, neutral: Neutrality) -> Program:
    """Each iteration first sets a flag if it is live or a check fails, and runs only then.

    The old body goes in a loop that has one iteration if the flag is set, and none otherwise.
    """
    if any(isinstance(one, For) and one.axis for one in (*path, *find(loop, For))):
        raise ScheduleError(
            "a finite fill or a mask of data needs a test at run time, on which the threads of a"
            " GPU could disagree"
        )
    taken = all_names(program)
    buffer = Buffer(claim(f"{loop.var}_live", taken), boolean, ())
    flag, is_live = buffer[()], cast(all_of(neutral.live), boolean)
    body: Body = (Block(buffer.name, plain_axes(visible_vars(path)), flag, is_live),)
    for test, region in neutral.checks:
        body += _check_nest(program, path, flag, test, region, taken)
    once = For(claim(f"{loop.var}_once", taken), 0, op("minimum", cast(flag, index), 1), loop.body)
    return with_temporaries(swap(program, loop, replace(loop, body=(*body, once))), buffer)


def _check_nest(
    program: Program, path: Path, flag: Load, test: Expr, region: Region, taken: set[str]
) -> Body:
    """A nest that sets the flag if a test fails anywhere in a region."""
    axis_names = {var: claim(var.removeprefix("#"), taken) for var in region.names}
    cover = Cover(program, path)
    for var, name in axis_names.items():
        cover.add(var, name, region.window(var))
    cover.restrict(region)
    own_axes = [Axis(name, cover.values[var]) for var, name in axis_names.items()]
    axes = (*plain_axes(visible_vars(path)), *own_axes)
    fails = negate(substitute(test, {var: Var(name) for var, name in axis_names.items()}))
    block = Block(claim(flag.buffer, taken), axes, flag, fails, "any", where=tuple(cover.guards))
    return nest(cover.loops, (block,))
