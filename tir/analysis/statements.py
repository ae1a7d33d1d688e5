"""Whether two blocks store the same thing, given that their loads see the same values."""

from collections.abc import Callable
from dataclasses import replace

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
        if dtype_of(a) is not dtype_of(b):
            return False
        if dtype_of(a) is index:
            return facts.proves(op("==", a, b))
        return facts.given([a]).proves(b) and facts.given([b]).proves(a)
    if _has_same_parts(facts, a, b):
        return True
    for one, other in ((a, b), (b, a)):
        if isinstance(one, Op) and one.name == "select" and is_affine(one.args[0]):
            test, then, otherwise = one.args
            return all(
                same_value(facts.given([case]), cast(arm, one.dtype), other)
                for case, arm in ((test, then), (negate(test), otherwise))
                if facts.allow([case])
            )
    decided = facts.decide((a, b))
    return decided != (a, b) and same_value(facts, *decided)


def _has_same_parts(facts: Facts, a: Expr, b: Expr) -> bool:
    pairs = matching_parts(a, b)
    if pairs is None or dtype_of(a) is not dtype_of(b):
        return False
    return all(same_value(facts, *pair) for pair in pairs)


def matching_parts(a: Expr, b: Expr) -> list[tuple[Expr, Expr]] | None:
    """The indices of two loads of one buffer, or the operands of one operator, side by side."""
    match a, b:
        case (Load(name, parts), Load(other, others)) | (Op(name, parts), Op(other, others)):
            if name == other and len(parts) == len(others):
                return list(zip(parts, others, strict=True))
    return None


def same_statement(old: Block, new: Block) -> bool:
    """Whether two blocks are spelled alike, with the same axes in order, wherever they run."""
    has_same_store = (old.target, old.value, old.reducer) == (new.target, new.value, new.reducer)
    return has_same_store and old.when == new.when and list(old.bindings) == list(new.bindings)


def as_sum(block: Block) -> Block | None:
    """`target = target - term` as the update `target += -term`, which rounds and wraps alike."""
    dtype = block.target.dtype
    match block.value:
        case Op("-", (minuend, term)) if minuend == block.target and not block.reducer:
            if dtype_of(block.value) is dtype and not dtype.is_half:
                return replace(block, value=op("neg", cast(term, dtype)), reducer="sum")
    return None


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
    if new.reducer:
        old = as_sum(old) or old
    if pairing.is_unchanged or (same_statement(old, new) and keeps_instances(pairing)):
        return None

    def before(expr: Expr) -> Expr:
        return simplify(pairing.in_new_loops(substitute(expr, old.bindings)))

    def after(expr: Expr) -> Expr:
        in_loops = substitute(expr, new.bindings)
        return simplify(in_old_buffers(in_loops) if in_old_buffers else in_loops)

    facts = Facts(pairing.new.model.domain)
    if not facts.allow(()):
        return None
    old_target, new_target = before(old.target), after(new.target)
    old_guards, new_guards = conjuncts(*map(before, old.when)), conjuncts(*map(after, new.when))
    old_value = before(cast(old.value, old.target.dtype))
    new_value = after(cast(new.value, new.target.dtype))
    if old.reducer and not new.reducer and is_partial:
        nothing = const(identity(old.reducer, old.target.dtype), old.target.dtype)
        old_value, old_guards = select(all_of(old_guards), old_value, nothing), ()
    elif new.reducer and not old.reducer:
        # A block that adds to its own target is held as an update, on whichever side that stands.
        combine, term = REDUCERS[new.reducer], after(new.value)
        new_value, mirrored = op(combine, new_target, term), op(combine, term, new_target)
        guarded = facts.given(old_guards)
        if not same_value(guarded, old_value, new_value):
            new_value = mirrored if same_value(guarded, old_value, mirrored) else new_value
    elif old.reducer != new.reducer:
        return f"block {new.name} would combine its terms by {new.reducer}, not by {old.reducer}."

    old_test = all_of(test for test in old_guards if not facts.proves(test))
    new_test = all_of(test for test in new_guards if not facts.proves(test))
    if not same_value(facts, old_test, new_test):
        return f"block {new.name} would store if `{new_test}`, not if `{old_test}`."
    facts = facts.given(old_guards)
    if not same_value(facts, old_target, new_target):
        return f"block {new.name} would store to `{new_target}`, not to `{old_target}`."
    if not same_value(facts, old_value, new_value) and facts.allow(()):
        return f"block {new.name} would compute `{new_value}`, not `{old_value}`."
    return None
