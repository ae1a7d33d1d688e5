"""From a graph of tensors to a program."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from tir.analysis.facts import Facts
from tir.errors import ProgramError
from tir.frontend.operators.arranging import arranged, with_products_last, with_staged_results
from tir.frontend.operators.copies import without_copies
from tir.frontend.operators.indices import Shape, generic
from tir.frontend.operators.nests import Extents, write_reduction
from tir.frontend.operators.plan import Output, Plan
from tir.frontend.operators.splitting import with_split_axes
from tir.frontend.operators.stages import Stage, needed_for
from tir.frontend.operators.sums import Sum, write_long_sum
from tir.ir.expr import FALSE, Expr, Scalar, Size, Var, conjuncts, op
from tir.ir.limits import MOST_BLOCKS
from tir.ir.magnitudes import MOST_SIZE
from tir.ir.program import Buffer, Program
from tir.ir.traversal import size_names
from tir.ir.tree import substitute
from tir.text.draft import Draft
from tir.text.language import identifier


def program_for(
    name: str,
    params: Sequence[Buffer | Scalar],
    outputs: Sequence[Output],
    assumptions: Iterable[Expr] = (),
    most_size: int = MOST_SIZE,
    reshapable: Collection[str] = (),
    rearranges: bool = False,
) -> Program:
    """The program with these parameters that gives the outputs their values.

    It asserts the `assumptions`, `most_size`, and what else the graph needs of the sizes. The axes
    of the parameters that are `reshapable` may come out split; see `splitting`. If it `rearranges`,
    temporaries and loops follow the products, and not the shapes that the user wrote.
    """
    taken = [*(param.name for param in params), *size_names(params)]
    plan = Plan(outputs, taken, most_size, rearranges, recomputes=False)
    if len(plan.stages) > MOST_BLOCKS:
        plan = Plan(outputs, taken, most_size, rearranges, recomputes=True)
    stages = needed_for([output.buffer.name for output in outputs], plan.stages)
    if rearranges:
        stages = with_products_last(stages)
    stages = without_copies(stages, plan.temporaries)
    shapes = {name: of.shape for name, of in plan.temporaries.items() if name not in plan.laid_out}
    shapes |= {p.name: p.shape for p in params if isinstance(p, Buffer) and p.name in reshapable}
    stages, shapes = with_split_axes(stages, shapes, also_fixed=rearranges)
    if rearranges:
        free = {name: shapes[name] for name in plan.temporaries if name in shapes}
        stages, free = arranged(stages, free)
        shapes |= free
        stages, added = with_staged_results(stages, free, plan.names)
        plan.temporaries |= added

    draft = Draft(name)
    for param in params:
        if isinstance(param, Buffer):
            draft.arg(param.name, param.dtype[shapes.get(param.name, param.shape)])
        else:
            draft.arg(param.name, param.dtype)
    sizes = map(Size, size_names(params)) if most_size < MOST_SIZE else ()
    _assume(draft, [*assumptions, *(op("<=", size, most_size) for size in sizes), *plan.needs])
    used = set().union(*(stage.buffers for stage in stages))
    for constant, array in plan.constants.items():
        if constant in used:
            draft.constant(constant, array)
    for temporary, of in plan.temporaries.items():
        if temporary in used:
            draft.alloc(temporary, of.dtype[shapes[temporary]] if temporary in shapes else of)
    _write_stages(draft, stages, {})
    return draft.finish()


def _assume(draft: Draft, tests: Sequence[Expr]) -> None:
    """Asserts the tests that do not follow from earlier ones."""
    facts = Facts().given(op(">=", Size(name), 0) for name in size_names(tests))
    for test in conjuncts(*tests):
        if not facts.proves(test):
            draft.assume(test)
            facts = facts.given([test])


def _write_stages(draft: Draft, stages: Iterable[Stage], counters: Mapping[str, Expr]) -> None:
    """`counters` has the variables of the open loops."""
    depth = len(counters)
    for loops, group in itertools.groupby(stages, lambda stage: stage.around[depth : depth + 1]):
        if not loops:
            for stage in group:
                _write_stage(draft, stage, counters)
            continue
        with draft.loop("t", 0, substitute(loops[0].extent, counters)) as var:
            _write_stages(draft, group, {**counters, loops[0].var: var})


def _write_stage(draft: Draft, stage: Stage, counters: Mapping[str, Expr]) -> None:
    outer, outer_vars = _loops(stage.shape, "i")
    reduced, reduced_vars = _loops(stage.over, "k")
    parts = stage.target, stage.value, stage.guard
    target, value, guard = substitute(parts, {**counters, **outer_vars, **reduced_vars})
    whole = Sum(target, value, outer, reduced)
    if stage.reducer is None:
        if guard != FALSE:
            with draft.grid(outer) as own_vars, draft.guarded(substitute(guard, own_vars)):
                draft.add(None, substitute(target, own_vars), substitute(value, own_vars))
    elif whole.is_long(stage.most_plain_terms):
        write_long_sum(draft, whole)
    else:
        write_reduction(draft, target, stage.reducer, value, outer, reduced)


def _loops(shape: Shape, stem: str) -> tuple[Extents, dict[str, Expr]]:
    """The loops over a shape, and for each generic index, the variable of its loop."""
    extents: dict[str, Expr] = {}
    loop_vars: dict[str, Expr] = {}
    for axis, generic_index in enumerate(generic(shape, stem)):
        if isinstance(generic_index, Var):  # a dimension of extent 1 has no loop
            name = f"{stem}{axis}" if len(shape) > 1 else stem
            extents[name] = shape[axis]
            loop_vars[generic_index.name] = Var(name)
    return extents, loop_vars


def name_from(text: str, fallback: str) -> str:
    """`params['w']` becomes `params_w`."""
    try:
        return identifier("_".join(re.findall(r"\w+", text)))
    except ProgramError:
        return fallback
