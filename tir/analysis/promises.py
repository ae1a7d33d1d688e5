"""What a program's annotations promise. Parsing proves it, and so does every schedule step."""

from tir.analysis.bounds import out_of_bounds
from tir.analysis.dataflow import is_private, unsteady_instance, unwritten_read
from tir.analysis.facts import Facts, context
from tir.analysis.matching import matches
from tir.analysis.order import race
from tir.analysis.regions import collision
from tir.analysis.sites import nest_sites, sites
from tir.analysis.unravel import is_piece, unravel_fault
from tir.errors import ProgramError
from tir.ir.arith import is_affine, is_invariant
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Value, Var, dtype_of, op
from tir.ir.layouts import stored_shape
from tir.ir.limits import MOST_BLOCKS, check_size
from tir.ir.nodes import Stmt, per_node
from tir.ir.program import Buffer, Program
from tir.ir.stmt import BLOCK_AXES, THREAD_AXES, Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import Identity, Path, bound_by, changed_nests, holding, paths, touched, written

MAX_UNROLLED, MOST_LOOPS = 4096, 48


def broken_promise(program: Program, before: Program | None = None) -> str | None:
    """An annotation on a loop that does not hold, in words.

    Those of the program `before` a step are known to.

    A pipeline that cannot be, or a nest that differs from its intrinsic, raises a ProgramError
    instead: no execution shows that.
    """
    if fault := malformation(program):
        return fault
    nests = program.body
    if before is not None:
        # Whether a temporary is private to a loop depends on all its uses.
        changed = changed_nests(before, program) + changed_nests(program, before)
        temporaries = {name for name in touched(changed) if program.is_temporary(name)}
        if program.temporaries is not before.temporaries:
            temporaries |= {
                one.name for one in program.temporaries if one is not before.buffers.get(one.name)
            }
        nests = holding(program, *temporaries, *(Identity(id(nest)) for nest in changed))
    for loop in find(nests, For):
        if loop.stages > 1 and (fault := _pipeline_fault(program, loop)):
            raise ProgramError(fault)
    matches(program, nests)
    around = (
        loop
        for site in sites(program, (), *(Identity(id(nest)) for nest in nests))
        for loop in site.loops
    )
    annotated = {loop.id: loop for loop in around if loop.kind not in ("serial", "unrolled")}
    races = (
        race(program, loop, updates_commute=loop.kind in ("vectorized", *THREAD_AXES))
        for loop in annotated.values()
    )
    return next(filter(None, races), None)


def is_valid_alone(group: Program) -> bool:
    """Whether the promises of some nests of a valid program hold in a program of their own."""
    loops = find(group.body, For)
    if all(loop.kind in ("serial", "unrolled") and loop.stages == 1 for loop in loops):
        return True
    try:
        return broken_promise(group) is None
    except ProgramError:
        return False


def _pipeline_fault(program: Program, loop: For) -> str | None:
    """Why the first statement of a loop cannot run some iterations ahead of the rest, if it
    cannot.
    """
    if loop.kind not in ("serial", "unrolled") or is_piece(loop):
        return (
            f"loop {loop.var} has a pipeline, so it must be serial or unrolled, and no part of a"
            " symbolic fusion."
        )
    first, rest = loop.body[0], loop.body[1:]
    filled = written(first) & touched(rest)
    if not filled or any(program.buffers[name].scope != "shared" for name in filled):
        return (
            f"loop {loop.var} has a pipeline, but does not start with a copy to shared memory that"
            " the rest of it reads."
        )
    if changed := touched(first) & written(rest):
        return (
            f"the copy cannot run ahead: it uses {min(changed)}, which the rest of loop {loop.var}"
            " writes."
        )
    if carried := [
        name for name in sorted(written(first)) if not is_private(program, name, loop.id)
    ]:
        return (
            f"{carried[0]} carries values into, out of or between the iterations of loop"
            f" {loop.var}, which has a pipeline."
        )
    return None


@per_node
def malformation(program: Program) -> str | None:
    """What keeps the proofs from reading a program at all."""
    if fault := too_many_blocks(program):
        return fault
    known = context(program)
    for at, nest in enumerate(program.body):
        if known not in (checked := _checked_given(nest)):
            if fault := unravel_fault(program, nest) or _misplaced_loop(nest):
                return fault
            try:
                for block in find(nest, Block):
                    _check_block_size(block)
                nest_sites(program, at)
            except ProgramError as error:
                return str(error)
            checked.append(known)
    return None


def too_many_blocks(program: Program) -> str | None:
    if sum(map(_block_count, program.body)) > MOST_BLOCKS:
        return f"the program would have more than {MOST_BLOCKS:,} blocks, which is the limit."
    return None


@per_node
def _check_block_size(block: Block) -> None:
    check_size(block.target, block.value, *block.when, *block.where, *block.bindings.values())


@per_node
def _block_count(nest: Stmt) -> int:
    return len(list(find(nest, Block)))


@per_node
def _checked_given(nest: Stmt) -> list[tuple[Expr, ...]]:
    return []


def _misplaced_loop(nest: Stmt) -> str | None:
    for loop, path in paths((nest,)):
        if len(path) > MOST_LOOPS:
            return f"loops are nested more than {MOST_LOOPS} deep, which is the limit."
        if stray := _used_outside(loop, path):
            return f"{min(stray)} would be used outside its loop."
        if not isinstance(loop, For):
            continue
        outer = [one for one in path if isinstance(one, For)]
        if changing := touched((loop.start, loop.stop)) and touched(
            (loop.start, loop.stop)
        ) & written(loop):
            return (
                f"the bounds of loop {loop.var} would read {min(changing)}, which its body writes."
            )
        if loop.kind in ("parallel", "vectorized") and (
            vector := next((one for one in outer if one.kind == "vectorized"), None)
        ):
            return (
                f"loop {loop.var} cannot be {loop.kind} inside loop {vector.var}, which is"
                " vectorized; fuse or reorder them."
            )
        if (loop.axis or loop.intrinsic) and any(one.kind == "vectorized" for one in outer):
            return f"loop {loop.var} cannot be bound or tensorized inside a vectorized loop."
        for one in (one for one in outer if loop.axis and one.axis == loop.axis):
            inside = [
                (block, (*path, *own)) for block, own in paths((loop,)) if isinstance(block, Block)
            ]
            if one.axis in BLOCK_AXES or not all(is_same_throughout(one, *pair) for pair in inside):
                return (
                    f"loop {loop.var} is inside loop {one.var}, which runs along {one.axis} too."
                    " That is only for a copy to shared memory that is the same for all threads:"
                    " set the scope before compute_at."
                )
        if loop.kind == "unrolled":
            count = 1
            for one in (*outer, loop):
                if one.kind == "unrolled":
                    if not isinstance(extent := one.extent, int):
                        return (
                            f"loop {one.var} cannot be unrolled, as its extent {extent} is not"
                            " constant; split it first."
                        )
                    count *= extent
            if count > MAX_UNROLLED:
                return (
                    f"unrolling would make {count} copies of loop {loop.var}'s body, past the limit"
                    f" of {MAX_UNROLLED}."
                )
    return None


def _used_outside(stmt: Stmt, path: Path) -> set[str]:
    """The variables that a statement itself uses, and that nothing around it gives a value."""
    if isinstance(stmt, Block):
        own = variables((stmt.target, stmt.value, stmt.when)) - stmt.bindings.keys()
        return own | variables((stmt.axes, stmt.where)) - set(bound_by(path))
    return (
        variables((stmt.start, stmt.stop)) - set(bound_by(path)) if isinstance(stmt, For) else set()
    )


def is_same_throughout(loop: For, block: Block, path: Path) -> bool:
    """Whether each iteration of a loop, of which there are surely some, runs just the same
    instances of a block.
    """
    inner = path[[one.id for one in path].index(loop.id) + 1 :]
    used = variables(
        (block.axes, block.where, [(one.start, one.stop) for one in inner if isinstance(one, For)])
    )
    return (
        isinstance(loop.extent, int)
        and loop.extent > 0
        and loop.var not in used
        and not is_piece(loop)
    )


def storage_fault(buffer: Buffer) -> str | None:
    """What is wrong with a buffer's alignments or its swizzle."""
    real = buffer.real if isinstance(buffer.real, tuple) else (None,)
    is_shape = all(
        isinstance(one, int | Value) and dtype_of(one) is index and is_invariant(one)
        for one in real
    )
    if real and (not is_shape or len(real) != len(buffer.shape)):
        return (
            f"the real shape of {buffer.name} needs a number or a size for each dimension, not"
            f" {buffer.real!r}."
        )
    if buffer.swizzle not in (0, 32, 64, 128):
        return f"a swizzle spans 32, 64 or 128 bytes, not {buffer.swizzle!r}."
    for one in buffer.align if isinstance(buffer.align, tuple) else [buffer.align]:
        match one:
            case (int(axis), int(factor), int(offset)) if (
                0 <= axis < len(stored_shape(buffer)) - 1 and 0 <= offset < factor < 2**31
            ):
                continue
        return (
            f"an alignment of {buffer.name} takes an axis other than its last, a factor, and an"
            f" offset under that, not {one!r}."
        )
    return None


def layout_fault(program: Program, buffer: Buffer) -> str | None:
    """Why a buffer's layout does not give each element a place of its own, if it does not."""
    if (layout := buffer.layout) is None:
        return storage_fault(buffer)
    if len(layout.vars) != len(buffer.shape):
        return (
            f"{buffer.name} has {len(buffer.shape)} dimensions, but its layout takes"
            f" {len(layout.vars)} indices."
        )
    facts = Facts.of(program)
    for var, extent in zip(layout.vars, buffer.shape, strict=True):
        facts = facts.over(var, 0, extent)
    for place in layout.indices:
        if not is_affine(place) or variables(place) - set(layout.vars):
            return (
                f"the layout of {buffer.name} has the index `{place}`; it may only add, and"
                " multiply or divide by constants."
            )
        if (point := facts.counterexample(op(">=", place, 0))) is not None:
            return (
                "the layout would put"
                f" {buffer.name}{[point.get(Var(var), 0) for var in layout.vars]} at a negative"
                " index."
            )
    if pair := collision(facts, layout.vars, layout.indices):
        return (
            f"the layout would put {buffer.name}{pair[0]} and {buffer.name}{pair[1]} in one place."
        )
    try:
        stored_shape(buffer)
    except ProgramError as error:
        return str(error)
    return storage_fault(buffer)


def verify(program: Program) -> Program:
    """Raises a ProgramError unless a program that was written, not derived by proved steps, is
    valid.
    """
    if fault := broken_promise(program) or out_of_bounds(program):
        raise ProgramError(fault)
    for buffer in program.buffers.values():
        if fault := layout_fault(program, buffer):
            raise ProgramError(fault)
        if program.is_temporary(buffer.name) and (fault := unwritten_read(program, buffer.name)):
            raise ProgramError(fault)
    if fault := unsteady_instance(program):
        raise ProgramError(
            f"a block runs more than once with the same axes, but not on the same values: {fault}"
        )
    return program
