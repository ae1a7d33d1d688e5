"""The proof for a sum that moves into the loop of its leader.

The leader is the reduction whose result the sum's terms use. The lemma, which is trusted, is in
`factors.py`: exp(x - new) is exp(x - old) * exp(old - new), and a factor that all terms share can
wait until the end. It gives the values of the new blocks. What is proved here is where they run.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from tir.analysis.dataflow import is_private
from tir.analysis.definitions import downstream, upstream
from tir.analysis.fills import writers
from tir.analysis.formula import all_hold, equal, only, relation
from tir.analysis.order import early_read
from tir.analysis.origins import Origin
from tir.analysis.rearrangement import reordering_fault
from tir.analysis.regions import all_instances, footprint, writes_once
from tir.analysis.sites import Site, conflicts, element_vars, runs_before, site_of, sites
from tir.ir.expr import Load
from tir.ir.inits import expand, init_name, init_of, reduction_vars
from tir.ir.program import Program
from tir.ir.stmt import Block, For
from tir.ir.traversal import find
from tir.ir.tree import block_named, holding, loop_with_id, path_to, paths, reads, swap, touched


@dataclass(frozen=True)
class OnlineSum:
    block: str  # it keeps its name, and adds to a running total
    leader: str
    loop_id: int
    finish: str  # the block that stores the result
    axes: Mapping[str, str]  # for each old axis of the sum, the new one
    opened: Collection[str]  # the temporaries whose definitions the lemma read


def unfinished_in(program: Program, loop: For) -> tuple[list[Block], set[str]]:
    """The reductions that a loop carries, and the buffers that are therefore not final in it."""
    carried = []
    for stmt, path in paths((loop,), path_to(program, loop)):
        if isinstance(stmt, Block) and stmt.reducer:
            if not stmt.over or loop.var in reduction_vars(stmt, path):
                carried.append(stmt)
    return carried, downstream(program, {block.target.buffer for block in carried})


def online_fault(before: Program, after: Program, fusion: OnlineSum) -> str | None:
    """None if the blocks that the lemma gave run where it needs them, and nothing else changes."""
    return next(filter(None, _Proof(before, after, fusion).faults()), None)


def _target(site: Site) -> str:
    return site.model.block.target.buffer


class _Proof:
    """In the loop, a `sum` adds terms to a running total, and a `prod` repairs a total."""

    def __init__(self, before: Program, after: Program, fusion: OnlineSum) -> None:
        self.before, self.after, self.fusion = before, after, fusion
        self.old_sum = block_named(before, fusion.block)
        self.loop = loop_with_id(before, fusion.loop_id)
        self.new_buffers = after.buffers.keys() - before.buffers.keys()
        # The key `()` matches no nest. With no key at all, `sites` would give every block.
        nearby = sites(after, (), *self.new_buffers)
        self.new_sites = [site for site in nearby if _target(site) in self.new_buffers]
        self.in_loop = [site for site in self.new_sites if site.depth_of(self.loop.id) is not None]

    def faults(self) -> Iterator[str | None]:
        """The verdict of each check. Each may rely on those before it having passed."""
        yield self._form_fault()
        yield self._others_fault()
        yield from self._early_reads()
        leader = site_of(self.after, self.fusion.leader)
        totals = {_target(site) for site in self.in_loop if site.model.block.reducer}
        for site in self.in_loop:
            yield self._place_fault(site, leader, totals)
            if site.model.block.reducer == "prod":
                yield self._repair_fault(site, leader)
            elif site.model.block.reducer:
                yield self._terms_fault(site)
        yield from map(self._start_fault, sorted(totals))
        yield self._unrepaired_fault(leader)

    def _form_fault(self) -> str | None:
        fusion = self.fusion
        names = {block.name for block in find(self.after.body, Block)}
        is_in_loop = any(site.name == fusion.block for site in self.in_loop)
        if not {fusion.leader, fusion.finish} <= names or not is_in_loop:
            return (
                f"block {fusion.block} would not run beside block {fusion.leader}, with a block"
                " that finishes it."
            )
        if not all(site.model.exact for site in self.new_sites):
            return "the loops of the new blocks would not be affine."
        if block_named(self.after, fusion.block).reducer != "sum":
            return f"block {fusion.block} would no longer be a sum."
        return None

    def _others_fault(self) -> str | None:
        """Without the sum's terms, each program is a reordering of the other.

        The block that finishes the sum takes the place of its init.
        """
        name, path = self.old_sum.name, path_to(self.before, self.old_sum)
        _, _, init = init_of(self.old_sum, path)
        old = swap(self.before, path[0], expand(path[:1], {name: init.name}))
        old = swap(old, block_named(old, name), ())

        new = self.after
        for added in dict.fromkeys(site.block_name for site in self.new_sites):
            new = swap(new, block_named(new, added), ())
        finish = block_named(new, self.fusion.finish)
        new = swap(new, finish, replace(finish, value=init.value))
        leader = block_named(new, self.fusion.leader)
        if isinstance(leader.value, Load) and leader.value.buffer in self.new_buffers:
            # The leader reads back a term that a new block stored for it.
            old_leader = block_named(self.before, self.fusion.leader)
            new = swap(new, leader, replace(leader, value=old_leader.value, when=old_leader.when))
        return reordering_fault(old, new, {finish.name: Origin(init_name(name))})

    def _early_reads(self) -> Iterator[str | None]:
        """The terms are the same as long as all that they are made of is final when it is read."""
        before, after, old_sum = self.before, self.after, self.old_sum
        opened = set(self.fusion.opened)
        _, unfinished = unfinished_in(before, self.loop)
        in_loop = [site.model.block for site in self.in_loop]
        read_in_loop = touched([reads(block) for block in in_loop])
        inputs = upstream(after, read_in_loop) - unfinished - self.new_buffers

        for name in sorted(opened):
            writer = writers(before, name)[0]
            yield _early(before, writer, touched(reads(writer)))
        yield _early(before, old_sum, opened | (touched(reads(old_sum)) - unfinished))
        for block in (*in_loop, block_named(after, self.fusion.leader)):
            yield _early(after, block, inputs)
        # The old partial sums are gone, so nothing may have read them.
        for block in find(holding(before, old_sum.target.buffer), Block):
            yield _early(before, block, {old_sum.target.buffer})
        running = block_named(before, self.fusion.leader).target.buffer
        for site in (*self.new_sites, site_of(after, self.fusion.finish)):
            if site not in self.in_loop:
                yield _early(after, site.model.block, {running, *self.new_buffers})

    def _place_fault(self, site: Site, leader: Site, totals: Collection[str]) -> str | None:
        """What depends on the leader's running result is computed and used in one iteration.

        The block that saves the old result runs before the leader's updates, and the others after.
        """
        block, running = site.model.block, leader.model.block.target
        depth = site.depth_of(self.loop.id)
        if depth is None or site.shared_loops(leader) != depth + 1:
            return f"block {site.name} would not stand beside the nest of block {leader.name}."
        saves_old = block.value == running and not block.reducer
        runs_first = site.position < leader.position
        if running.buffer in touched(reads(block)) and saves_old != runs_first:
            return (
                f"block {site.name} would read {running.buffer} on the wrong side of its updates."
            )
        for name in sorted(touched(block) & (self.new_buffers - set(totals))):
            if not is_private(self.after, name, self.loop.id):
                return (
                    f"block {site.name} would use a value of {name} from another iteration of loop"
                    f" {self.loop.var}."
                )
        return None

    def _terms_fault(self, site: Site) -> str | None:
        """A running total takes each of the old sum's terms once.

        One that lacks some axes takes their projection.
        """
        model, old = site.model, site_of(self.before, self.old_sum.name).model
        bindings = model.block.bindings
        axes = {
            f"#{old_axis}": bindings[new_axis]
            for old_axis, new_axis in self.fusion.axes.items()
            if new_axis in bindings
        }
        terms = relation(all_hold(equal(axes, axes.values()), model.domain), model.vars, list(axes))
        old_terms = only(all_instances(self.before, old.block.name), axes)
        wanted = relation(old_terms, [], list(axes)).range()
        if site.name == self.old_sum.name:
            has_all_axes = len(axes) == len(old.axis_vars)
            is_whole = has_all_axes and terms.is_injective() and terms.range().is_equal(wanted)
        else:
            # This block notes whether a row has a term. It may note rows that the sum lacks too.
            is_whole = wanted.is_subset(terms.range())
        if is_whole:
            return None
        return f"block {site.name} would not take each term of the sum just once."

    def _repair_fault(self, site: Site, leader: Site) -> str | None:
        """Each element of a total is repaired once in each iteration that updates its extreme.

        The repair comes before that iteration's terms.
        """
        write, depth = site.model.accesses[-1], site.shared_loops(leader)
        outer, element = site.model.vars[:depth], element_vars(len(write.indices))
        adding = next(one for one in self.in_loop if one.name == self.old_sum.name)
        updated = footprint([leader.model.accesses[-1]], outer).formula
        summed = footprint([adding.model.accesses[-1]], []).formula
        repaired = only(write.formula, [*outer, *element])
        repairs_all = updated.intersect(summed).is_subset(repaired)
        is_before_terms = site.position <= adding.position
        if repairs_all and is_before_terms and writes_once(self.after, site.name, depth):
            return None
        return (
            f"block {site.name} would not repair each total once in an iteration, before its terms."
        )

    def _start_fault(self, total: str) -> str | None:
        """A total is set once, before its updates. The gate checks that none finds it unset."""
        users = [site for site in self.new_sites if _target(site) == total]
        starts = [site for site in users if not site.model.block.reducer]
        if len(starts) != 1 or not writes_once(self.after, starts[0].name):
            return f"{total} would not be set just once."
        (start,) = starts
        for site in users:
            if site is start:
                continue
            same_element = conflicts(site.model.accesses[-1], start.model.accesses[-1])
            if not same_element.intersect(runs_before(site, start)).is_empty():
                return f"block {site.name} would update {total} before it is set."
        return None

    def _unrepaired_fault(self, leader: Site) -> str | None:
        """A sum whose terms depend on the leader's running result has a repair."""
        repaired = {_target(site) for site in self.in_loop if site.model.block.reducer == "prod"}
        from_leader = downstream(self.after, {_target(leader)})
        for site in self.in_loop:
            block = site.model.block
            needs_repair = block.reducer == "sum" and touched(reads(block)) & from_leader
            if needs_repair and _target(site) not in repaired:
                return (
                    f"{_target(site)} would not be repaired when the result of block {leader.name}"
                    " changes."
                )
        return None


def _early(program: Program, block: Block, buffers: set[str]) -> str | None:
    """A block's read of one of these buffers before its last write, in words."""
    fault = early_read(program, block.name, touched(reads(block)) & buffers)
    return fault and f"it needs values that are final when they are read, but {fault}"
