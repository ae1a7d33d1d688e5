"""The proof that a step keeps the executions: the new ones are the old ones, one for one."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from tir.analysis.dataflow import new_instance
from tir.analysis.formula import Formula, Relation, all_hold, equal, isl, named, relation
from tir.analysis.origins import Pairing, primed_names
from tir.analysis.sites import Model, Site
from tir.analysis.statements import keeps_instances
from tir.analysis.witness import WORST, Witness
from tir.ir.arith import in_range, is_affine, simplify
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Op, Var, dtype_of, op
from tir.ir.stack import recursive
from tir.ir.traversal import variables


def changed_executions(old: Sequence[Site], pairings: Sequence[Pairing]) -> str | None:
    """An execution that is lost, gained or repeated, in words."""
    parts: dict[str, list[Pairing]] = {site.name: [] for site in old}
    for pairing in pairings:
        parts[pairing.old.name].append(pairing)
    for name, own in parts.items():
        if not own:
            return f"block {name} would be gone."
        if len(own) == 1 and own[0].is_unchanged:
            continue
        for part in own:
            used = variables(part.in_new_loops(tuple(map(Var, part.old.model.vars))))
            if missing := used - set(part.new.model.vars):
                return (
                    f"block {part.new.name} would no longer run in loop {min(missing)}, nor in any"
                    " that stands for it."
                )
        if len(own) == 1 and _is_plainly_one_for_one(own[0]):
            continue
        if fault := _unmatched_execution(own):
            # An instance that had several executions may lose one, and still run.
            return fault if _runs_each_instance_once(own[0].old.model) else _unmatched(own[0])
    return None


def _runs_each_instance_once(model: Model) -> bool:
    return not model.exact or bool(model.instances.is_injective())


def _is_judged_by_axes(part: Pairing, is_exact: bool) -> bool:
    """Whether only a new instance is a counterexample, as an old one may run at another time."""
    old, new = part.old.model.block, part.new.model.block
    return list(old.bindings) == list(new.bindings) and (is_exact or not keeps_instances(part))


def _unmatched(part: Pairing) -> str:
    """For where the origins may be a wrong guess, so that no execution is a counterexample."""
    return (
        f"block {part.new.block_name} cannot be matched with its old executions one for one. If you"
        " wrote its loops, keep its axes with tir.block, and change one thing at a time."
    )


def _kept_vars(part: Pairing) -> set[str]:
    return set(part.old.model.vars) - set(part.loops)


def _is_plainly_one_for_one(part: Pairing) -> bool:
    """A quick proof, which leaves out the conditions that the step only carried over.

    What remains is small, and the same for all blocks in a loop, so its answer can be cached.
    """
    old, new, kept = part.old.model, part.new.model, _kept_vars(part)
    kept_loops = [loop for loop in old.ranges if loop.var in kept]
    carried = [test for var, start, stop in kept_loops for test in in_range(Var(var), start, stop)]
    spelled = {test: simplify(part.in_new_loops(test)) for test in (*carried, *old.block.where)}
    common = set(spelled.values()) & set(simplify(new.conditions))
    old_tests = tuple(test for test in old.conditions if spelled.get(test) not in common)
    new_tests = tuple(test for test in new.conditions if simplify(test) not in common)
    own = tuple(var for var in new.vars if var not in kept)
    if not (old_tests or new_tests or own or part.loops):
        return True
    if not all(map(is_affine, (*old_tests, *new_tests))):
        return False
    return _is_bijection(old_tests, new_tests, own, tuple(part.loops.items()), old.known)


@functools.lru_cache(maxsize=1024)
def _is_bijection(
    old: tuple[Expr, ...],
    new: tuple[Expr, ...],
    own: tuple[str, ...],
    loops: tuple[tuple[str, Expr], ...],
    known: tuple[Expr, ...],
) -> bool:
    values = dict(loops)
    if not all(map(is_affine, values.values())):
        return False
    mapping = _mapping((*known, *new), own, values)
    wanted = _points((*known, *old), list(values))
    return bool(mapping.is_injective() and mapping.range().is_equal(wanted))


def _mapping(tests: Iterable[Expr], own: Sequence[str], values: Mapping[str, Expr]) -> Relation:
    primed = primed_names(values)
    return relation(all_hold((*tests, *equal(primed, values.values()))), own, primed)


def _points(tests: Iterable[Expr], names: Sequence[str]) -> Relation:
    return relation(all_hold(tests), [], names).range()


def _unmatched_execution(parts: Sequence[Pairing]) -> str | None:
    """The full proof, for the new blocks that one old block became.

    What isl cannot express, such as a bound `Start[i]`, is an unknown. It must be spelled alike
    before and after.
    """
    old, kept = parts[0].old.model, set.intersection(*map(_kept_vars, parts))
    moved = [var for var in old.vars if var not in kept]
    unknowns: dict[Expr, Var] = {}

    def name_for(unknown: Expr) -> Var:
        return unknowns.setdefault(unknown, Var(f"(unknown {len(unknowns)})"))

    old_tests = [_abstracted(test, name_for) for test in old.conditions]
    caveat = WORST if unknowns else ""
    wanted = left = _points((*old.known, *old_tests), moved)  # `left` has no new execution yet
    for part in parts:
        new = part.new.model
        new_tests, strays = _in_unknowns(part, unknowns)
        values = {var: part.loops.get(var, Var(var)) for var in moved}
        strays += [value for value in values.values() if not is_affine(value)]
        if strays:
            deciding = f"`{strays[0]}` would decide where block {new.block.name} runs"
            return f"{deciding}, which it did not.{WORST}"

        own = [var for var in new.vars if var not in kept]
        to_old = _mapping((*old.known, *new_tests), own, values)
        extra = to_old.subtract_range(wanted)
        if not extra.is_empty() and _is_judged_by_axes(part, is_exact=not unknowns):
            return new_instance(old, new) or _unmatched(part)
        if not extra.is_empty():
            who = _one_of(named(extra, own, primed_names(moved)), new)
            return f"{who} would run, which it did not.{caveat}"
        twins = to_old.apply_range(to_old.reverse())
        in_this_part = twins.intersect(isl.Map.lex_gt(twins.get_space().domain())).domain()
        in_earlier_parts = to_old.subtract_range(left).domain()
        repeats = in_this_part.union(in_earlier_parts)
        if not repeats.is_empty():
            who = _one_of(named(isl.Map.from_range(repeats), [], own), new)
            return f"{who} would run twice.{caveat}" if keeps_instances(part) else _unmatched(part)
        left = left.subtract(to_old.range())
    if left.is_empty():
        return None
    who = _one_of(named(isl.Map.from_range(left), [], moved), old)
    return f"{who} would no longer run.{caveat}"


def _in_unknowns(part: Pairing, unknowns: Mapping[Expr, Var]) -> tuple[list[Expr], list[Expr]]:
    """A new block's conditions with the old block's unknowns, and the unknowns that are new."""
    names = {simplify(part.in_new_loops(unknown)): name for unknown, name in unknowns.items()}
    strays: list[Expr] = []

    def name_of(unknown: Expr) -> Expr:
        if simplify(unknown) not in names:
            strays.append(unknown)
        return names.get(simplify(unknown), 0)

    return [_abstracted(test, name_of) for test in part.new.model.conditions], strays


def _one_of(executions: Formula, model: Model) -> str:
    witness = Witness(executions)
    return f"{witness.sizes()}{witness.execution(model)}"


@recursive
def _abstracted(expr: Expr, name_of: Callable[[Expr], Expr]) -> Expr:
    """An index or a test made affine, by a name for each smallest part that is not."""
    if is_affine(expr):
        return expr
    if isinstance(expr, Op) and expr.name != "cast" and all(map(_is_index_or_test, expr.args)):
        unknown = Var("(unknown)")
        operands = [arg if is_affine(arg) else _stand_in(arg, unknown) for arg in expr.args]
        if is_affine(op(expr.name, *operands)):
            return op(expr.name, *(_abstracted(arg, name_of) for arg in expr.args))
    return _stand_in(expr, name_of(expr))


def _is_index_or_test(expr: Expr) -> bool:
    return dtype_of(expr) is index or dtype_of(expr).kind == "b"


def _stand_in(expr: Expr, name: Expr) -> Expr:
    return op(">", name, 0) if dtype_of(expr).kind == "b" else name
