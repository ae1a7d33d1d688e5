"""Leaves out the work that a mask makes void."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tir.analysis.skipping import finite_arguments, neutral_iterations
from tir.analysis.unravel import is_piece, visible_vars
from tir.errors import ScheduleError, unknown
from tir.ir.dtypes import boolean, index
from tir.ir.expr import Var, all_of, cast, negate, op
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Axis, Block, Body, For, plain_axes
from tir.ir.traversal import find
from tir.ir.tree import all_names, claim, nest, path_to, substitute, swap
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.nests import Cover, facts_at, guarded, loop_with_id
from tir.schedule.primitives.reductions import with_explicit_inits
from tir.schedule.proposals import Reordered, Skipped


def assuming_finite(program: Program, names: Sequence[str]) -> Program:
    """The program records the arguments that the buffers come from, for `validate`."""
    if not isinstance(names, tuple):
        raise ScheduleError(f'assume_finite is a list of buffers, such as ["V"], not {names!r}')
    for name in names:
        if not isinstance(name, str) or name not in program.buffers:
            raise ScheduleError(unknown("buffer", name, program.buffers))
        buffer = program.buffers[name]
        if not np.isfinite(np.frombuffer(buffer.data, buffer.dtype.dtype)).all():
            raise ScheduleError(f"the constant {name} is not finite")
    return replace(
        program, finite=tuple(sorted({*program.finite, *finite_arguments(program, names)}))
    )


@primitive(Reordered, Skipped)
def skip_neutral(program: Program, loop: For, assume_finite: Sequence[str] = ()) -> Proposing[None]:
    """Skips the iterations of a loop that add nothing, such as the tiles above a causal mask's
    diagonal.

    `0 * x` is only 0 if x is finite, so name the buffers for which you assume that: an inf or a NaN
    that a skipped iteration would have read no longer reaches the result. Where the fill is huge
    but finite, an iteration is skipped if a test at run time shows that its weights are exactly 0;
    its blocks can then no longer be moved, so take this step last.
    """
    path = (*path_to(program, loop), loop)
    if is_piece(loop) or loop.kind not in ("serial", "unrolled") or loop.intrinsic:
        raise ScheduleError(f"loop {loop.var} must be serial, and no part of a symbolic fusion")
    assumed = assuming_finite(program, assume_finite).finite
    program = yield from with_explicit_inits(program, loop, lambda reducing: loop.var in reducing)
    loop, outer, finite = loop_with_id(program, loop), visible_vars(path), tuple(assume_finite)
    facts_at(program, path)  # it refuses bounds that are not affine
    found = neutral_iterations(program, loop.id, finite)
    program = replace(program, finite=assumed)
    if not (live := found.live):
        advice = (
            f": {found.doubt}, and inf or NaN would change it; see assume_finite"
            if found.doubt
            else ""
        )
        raise ScheduleError(f"each iteration of loop {loop.var} may add something{advice}")
    if not found.checks:
        yield Skipped(
            swap(program, loop, replace(loop, body=guarded(loop.body, *live))), loop.id, finite
        )
        return
    if any(isinstance(one, For) and one.axis for one in (*path, *find(loop, For))):
        raise ScheduleError(
            "a finite fill needs a test at run time, on which the threads of a GPU could disagree"
        )

    taken = all_names(program)
    flag = Buffer(claim(f"{loop.var}_live", taken), boolean, ())
    tests: Body = (Block(flag.name, plain_axes(outer), flag[()], cast(all_of(live), boolean)),)
    for test, region in found.checks:
        cover = Cover(program, path)
        names = {var: claim(var[1:], taken) for var in region.names}
        for var, name in names.items():
            cover.add(var, name, region.window(var))
        cover.restrict(region)
        axes = (*plain_axes(outer), *(Axis(name, cover.values[var]) for var, name in names.items()))
        failure = negate(substitute(test, {var: Var(name) for var, name in names.items()}))
        tests += nest(
            cover.loops,
            (
                Block(
                    claim(flag.name, taken),
                    axes,
                    flag[()],
                    failure,
                    "any",
                    where=tuple(cover.guards),
                ),
            ),
        )
    once = For(
        claim(f"{loop.var}_once", taken), 0, op("minimum", cast(flag[()], index), 1), loop.body
    )
    program = replace(
        swap(program, loop, replace(loop, body=(*tests, once))),
        temporaries=(*program.temporaries, flag),
    )
    yield Skipped(program, loop.id, finite)
