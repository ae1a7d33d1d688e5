"""The two proofs for a step that keeps the blocks and changes their loops."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

from tir.analysis.dataflow import changed_dataflow, new_instance, unsteady_instance
from tir.analysis.executions import changed_executions
from tir.analysis.initial_values import unwritten_read
from tir.analysis.order import changed_order, keeps_order
from tir.analysis.origins import Origins, Pairing, changed_sites, paired
from tir.analysis.statements import changed_statement, keeps_instances, same_statement
from tir.analysis.witness import WORST
from tir.ir.program import Program
from tir.ir.stmt import Block


def reordering_fault(before: Program, after: Program, origins: Origins) -> str | None:
    """None if the same executions run once, store the same, and keep each order that matters."""
    old, new = changed_sites(before, after)
    pairings, strangers = paired(old, new, origins)
    if strangers:
        return f"block {strangers[0].name} is new."
    if fault := changed_executions(old, pairings):
        return _instance_without_origin(pairings) or fault
    for pairing in pairings:
        if fault := changed_statement(pairing):
            return fault

    # The blocks whose executions now have other values of their axes.
    relabelled = [
        one.new.block_name for one in pairings if not one.is_unchanged and not keeps_instances(one)
    ]
    has_same_instances = not relabelled and all(one.old.name == one.new.name for one in pairings)

    def is_excused(buffer: str) -> bool:
        """A temporary may be reused in another order, if each read still gets the same value."""
        if not has_same_instances or not before.is_temporary(buffer):
            return False
        return not changed_dataflow(before, after, [buffer]) and not unwritten_read(after, buffer)

    if fault := changed_order(pairings, is_excused):
        return fault
    if relabelled and (fault := unsteady_instance(after, *relabelled)):
        return f"the runs of one instance would differ from each other: {fault}"
    return None


def _instance_without_origin(pairings: Sequence[Pairing]) -> str | None:
    """A guessed origin says nothing true of an instance that is new, so report that instead."""
    for pairing in pairings:
        old, new = pairing.old.model, pairing.new.model
        if same_statement(old.block, new.block) and (fault := new_instance(old, new)):
            return fault
    return None


def recomputing_fault(
    before: Program, after: Program, restored: Callable[[Block], Block] | None = None
) -> str | None:
    """None if each instance that is needed runs, perhaps more than once, and each read gets its
    value from the same ones.

    `restored` gives an old block as it is spelled once a temporary's storage is reused.
    """
    old, new = changed_sites(before, after)
    pairings, strangers = paired(old, new, {})
    if strangers:
        return f"block {strangers[0].name} is new."
    for one in pairings:
        block = one.old.model.block
        if not same_statement(restored(block) if restored else block, one.new.model.block):
            return f"block {block.name} would store something else."
        if not (one.old.model.exact and one.new.model.exact) and not _has_same_loops(one):
            return f"block {block.name} would run in other loops.{WORST}"
    kept = {one.old.name for one in pairings}
    dropped = {name for site in old if site.name not in kept for name in site.model.shapes}
    return changed_dataflow(before, after, disturbed_buffers(pairings) | dropped)


def _has_same_loops(pairing: Pairing) -> bool:
    old, new = pairing.old.model, pairing.new.model
    has_same_guards = old.block.where == new.block.where
    return old.ranges == new.ranges and has_same_guards and old.block.bindings == new.block.bindings


def disturbed_buffers(pairings: Sequence[Pairing]) -> set[str]:
    """The buffers whose dataflow may differ: those of a block that changed, or of two whose order
    may have.
    """
    found: set[str] = set()
    users: dict[str, list[Pairing]] = defaultdict(list)
    for one in pairings:
        if not one.is_unchanged:
            found |= {*one.old.model.shapes, *one.new.model.shapes}
        for buffer in one.old.model.shapes:
            users[buffer].append(one)
    for buffer in users.keys() - found:
        if not all(keeps_order(*two) for two in itertools.combinations(users[buffer], 2)):
            found.add(buffer)
    return found
