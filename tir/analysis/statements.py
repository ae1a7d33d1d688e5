"""Whether two blocks store the same thing, given that their loads see the same values."""

from collections.abc import Callable

from tir.analysis.facts import Facts
from tir.analysis.origins import Pairing
from tir.ir.arith import is_affine, simplify
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Load, Op, all_of, cast, conjuncts, const, dtype_of, negate, op, select
from tir.ir.operators import REDUCERS, identity
from tir.ir.stack import recursive
from tir.ir.stmt import Block
from tir.ir.tree import substitute


@recursive
def same_value(facts: Facts, a: Expr, b: Expr) -> bool:
    """Indices and tests are compared by isl, and arithmetic on data only by its spelling."""
    if a == b:
        return True
    if is_affine(a) and is_affine(b):
        if dtype_of(a) is dtype_of(b) is index:
            return facts.proves(op("==", a, b))
        return (
            dtype_of(a) is dtype_of(b) and facts.given([a]).proves(b) and facts.given([b]).proves(a)
        )
    if _has_same_parts(facts, a, b):
        return True
    for one, other in ((a, b), (b, a)):
        if isinstance(one, Op) and one.name == "select" and is_affine(one.args[0]):
            test, then, otherwise = one.args
            arms = [
                (case, arm)
                for case, arm in ((test, then), (negate(test), otherwise))
                if facts.allow([case])
            ]
            return all(
                same_value(facts.given([case]), cast(arm, one.dtype), other) for case, arm in arms
            )
    decided = facts.decide((a, b))
    return decided != (a, b) and same_value(facts, *decided)


def _has_same_parts(facts: Facts, a: Expr, b: Expr) -> bool:
    match a, b:
        case (Load(name, parts, dtype), Load(other, others)) | (
            Op(name, parts, dtype),
            Op(other, others),
        ):
            is_alike = name == other and dtype is dtype_of(b) and len(parts) == len(others)
            return is_alike and all(
                same_value(facts, *pair) for pair in zip(parts, others, strict=True)
            )
    return False


def same_statement(old: Block, new: Block) -> bool:
    """Whether two blocks are spelled alike and have the same axes in the same order, wherever they
    run.
    """
    is_alike = (old.target, old.value, old.reducer, old.when) == (
        new.target,
        new.value,
        new.reducer,
        new.when,
    )
    return is_alike and list(old.bindings) == list(new.bindings)


def keeps_instances(pairing: Pairing) -> bool:
    """Whether each execution has the same axes as its origin."""
    old, new = pairing.old.model.block.bindings, pairing.new.model.block.bindings
    if list(old) != list(new):
        return False
    values = [(simplify(pairing.in_new_loops(old[axis])), simplify(new[axis])) for axis in old]
    return all(a == b or same_value(Facts(pairing.new.model.domain), a, b) for a, b in values)


def changed_statement(
    pairing: Pairing, in_old_buffers: Callable[[Expr], Expr] | None = None, is_partial: bool = False
) -> str | None:
    """How a block's store differs from its origin's, in words, or None.

    Where the target `is_partial`, it is later combined into the origin's, so a plain store of a
    term may stand for an update.
    """
    old, new = pairing.old.model.block, pairing.new.model.block
    if pairing.is_unchanged or (same_statement(old, new) and keeps_instances(pairing)):
        return None

    def before(expr: Expr) -> Expr:
        return simplify(pairing.in_new_loops(substitute(expr, old.bindings)))

    def after(expr: Expr) -> Expr:
        return simplify(substitute(in_old_buffers(expr) if in_old_buffers else expr, new.bindings))

    facts = Facts(pairing.new.model.domain)
    if not facts.allow(()):
        return None
    target = before(old.target), after(new.target)
    guards = [conjuncts(*map(before, old.when)), conjuncts(*map(after, new.when))]
    values = [before(cast(old.value, old.target.dtype)), after(cast(new.value, new.target.dtype))]
    if old.reducer and not new.reducer and is_partial:
        values[0] = select(
            all_of(guards[0]),
            values[0],
            const(identity(old.reducer, old.target.dtype), old.target.dtype),
        )
        guards[0] = ()
    elif (
        new.reducer and not old.reducer
    ):  # a block that adds to its own target, on either side, is always held as an update
        operands = target[1], after(new.value)
        spellings = [op(REDUCERS[new.reducer], *both) for both in (operands, operands[::-1])]
        values[1] = next(
            (one for one in spellings if same_value(facts.given(guards[0]), values[0], one)),
            spellings[0],
        )
    elif old.reducer != new.reducer:
        return f"block {new.name} would combine its terms by {new.reducer}, not by {old.reducer}."

    tests = [all_of(test for test in own if not facts.proves(test)) for own in guards]
    if not same_value(facts, *tests):
        return f"block {new.name} would store if `{tests[1]}`, not if `{tests[0]}`."
    facts = facts.given(guards[0])
    if not same_value(facts, *target):
        return f"block {new.name} would store to `{target[1]}`, not to `{target[0]}`."
    if not same_value(facts, *values) and facts.allow(()):
        return f"block {new.name} would compute `{values[1]}`, not `{values[0]}`."
    return None
