"""The proof for a sum that moves into the loop of its leader, the reduction whose result its terms
use.

The lemma, which is trusted, is in `factors.py`: exp(x - new) is exp(x - old) * exp(old - new), and
a factor that all terms share can wait until the end. It gives the values of the new blocks. What is
proved here is where they run.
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
from tir.ir.tree import block_named, holding, path_to, paths, reads, swap, touched


@dataclass(frozen=True)
class OnlineSum:
    block: str  # it keeps its name, and adds to a running total
    leader: str
    loop_id: int
    finish: str  # the block that stores the result
    axes: Mapping[str, str]  # for each old axis of the sum, the new one
    opened: Collection[str]  # the temporaries whose definitions the lemma read


def unfinished_in(program: Program, loop: For) -> tuple[list[Block], set[str]]:
    """The reductions that go on through a loop's iterations, and the buffers that are therefore not
    final inside it.
    """
    updates = [
        (one, path)
        for one, path in paths((loop,), path_to(program, loop))
        if isinstance(one, Block) and one.reducer
    ]
    carried = [
        one for one, path in updates if not one.over or loop.var in reduction_vars(one, path)
    ]
    return carried, downstream(program, {one.target.buffer for one in carried})


def online_fault(before: Program, after: Program, fusion: OnlineSum) -> str | None:
    return next(filter(None, _Proof(before, after, fusion).faults()), None)


class _Proof:
    def __init__(self, before: Program, after: Program, fusion: OnlineSum) -> None:
        self.before, self.after, self.fusion = before, after, fusion
        self.block = block_named(before, fusion.block)
        self.loop = next(
            loop for loop in find(holding(before, fusion.loop_id), For) if loop.id == fusion.loop_id
        )
        self.own = after.buffers.keys() - before.buffers.keys()
        self.made = [
            site
            for site in sites(after, (), *self.own)
            if site.model.block.target.buffer in self.own
        ]
        self.inside = [site for site in self.made if site.depth_of(fusion.loop_id) is not None]

    def faults(self) -> Iterator[str | None]:
        """Each check may rely on those before it."""
        names = {block.name for block in find(self.after.body, Block)}
        if not {self.fusion.leader, self.fusion.finish} <= names or self.fusion.block not in {
            site.name for site in self.inside
        }:
            yield (
                f"block {self.fusion.block} would not run beside block {self.fusion.leader}, with a"
                " block that finishes it."
            )
        if not all(site.model.exact for site in self.made):
            yield "the loops of the new blocks would not be affine."
        if block_named(self.after, self.fusion.block).reducer != "sum":
            yield f"block {self.fusion.block} would no longer be a sum."
        yield self._others_fault()
        yield from self._early_reads()
        leader = site_of(self.after, self.fusion.leader)
        totals = {
            site.model.block.target.buffer for site in self.inside if site.model.block.reducer
        }
        for site in self.inside:
            block = site.model.block
            yield self._place_fault(site, leader, totals)
            if block.reducer == "prod":
                yield self._repair_fault(site, leader)
            elif block.reducer:
                yield self._terms_fault(site)
        yield from map(self._start_fault, sorted(totals))
        repaired = {
            site.model.block.target.buffer
            for site in self.inside
            if site.model.block.reducer == "prod"
        }
        uses_leader = downstream(self.after, {leader.model.block.target.buffer})
        for site in self.inside:
            block = site.model.block
            if (
                block.reducer == "sum"
                and touched(reads(block)) & uses_leader
                and block.target.buffer not in repaired
            ):
                yield (
                    f"{block.target.buffer} would not be repaired when the result of block"
                    f" {leader.name} changes."
                )

    def _others_fault(self) -> str | None:
        """Without the sum's terms, the programs are one another's reorderings, and the finish runs
        where the init did.
        """
        before, after, block = self.before, self.after, self.block
        path = path_to(before, block)
        init = init_of(block, path)[2]
        old = swap(before, path[0], expand(path[:1], {block.name: init.name}))
        old = swap(old, block_named(old, block.name), ())
        new = after
        for name in dict.fromkeys(site.block_name for site in self.made):
            new = swap(new, block_named(new, name), ())
        finish = block_named(new, self.fusion.finish)
        new = swap(new, finish, replace(finish, value=init.value))
        leader, was = block_named(new, self.fusion.leader), block_named(before, self.fusion.leader)
        if (
            isinstance(leader.value, Load) and leader.value.buffer in self.own
        ):  # it reads back the term that was stored for it
            new = swap(new, leader, replace(leader, value=was.value, when=was.when))
        return reordering_fault(old, new, {finish.name: Origin(init_name(block.name))})

    def _early_reads(self) -> Iterator[str | None]:
        """The terms are the same as long as all that they are made of is final wherever it is
        read.
        """
        before, after, block, opened = self.before, self.after, self.block, set(self.fusion.opened)
        late = unfinished_in(before, self.loop)[1]
        inside = [site.model.block for site in self.inside]
        needed = upstream(after, touched([reads(one) for one in inside])) - late - self.own
        for name in sorted(opened):
            yield _early(before, writers(before, name)[0], None)
        yield _early(before, block, opened | (touched(reads(block)) - late))
        for one in (*inside, block_named(after, self.fusion.leader)):
            yield _early(after, one, needed)
        for other in find(holding(before, block.target.buffer), Block):
            yield _early(before, other, {block.target.buffer})
        running = block_named(before, self.fusion.leader).target.buffer
        for site in (*self.made, site_of(after, self.fusion.finish)):
            if site not in self.inside:
                yield _early(after, site.model.block, {running, *self.own})

    def _place_fault(self, site: Site, leader: Site, totals: Collection[str]) -> str | None:
        """What depends on the leader's running result is computed and used in one iteration, on the
        right side of its updates.
        """
        block, running = site.model.block, leader.model.block.target
        depth = site.depth_of(self.loop.id)
        if depth is None or site.shared_loops(leader) != depth + 1:
            return f"block {site.name} would not stand beside the nest of block {leader.name}."
        keeps_old = block.value == running and not block.reducer
        if running.buffer in touched(reads(block)) and keeps_old != (
            site.position < leader.position
        ):
            return (
                f"block {site.name} would read {running.buffer} on the wrong side of its updates."
            )
        for name in sorted(touched(block) & self.own - set(totals)):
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
        model, old = site.model, site_of(self.before, self.block.name).model
        axes = {
            f"#{axis}": model.block.bindings[new]
            for axis, new in self.fusion.axes.items()
            if new in model.block.bindings
        }
        terms = relation(all_hold(equal(axes, axes.values()), model.domain), model.vars, list(axes))
        wanted = relation(
            only(all_instances(self.before, old.block.name), axes), [], list(axes)
        ).range()
        if site.name == self.block.name:
            is_whole = (
                len(axes) == len(old.axis_vars)
                and terms.is_injective()
                and terms.range().is_equal(wanted)
            )
        # it notes whether a row has a term, so a row that the sum does not have may be noted too
        else:
            is_whole = wanted.is_subset(terms.range())
        return (
            None
            if is_whole
            else f"block {site.name} would not take each term of the sum just once."
        )

    def _repair_fault(self, site: Site, leader: Site) -> str | None:
        """Each element of a total is repaired once in each iteration that updates its row's
        extreme, before it takes terms.
        """
        write, depth = site.model.accesses[-1], site.shared_loops(leader)
        outer, names = site.model.vars[:depth], element_vars(len(write.indices))
        adding = next(one for one in self.inside if one.name == self.block.name)
        updated = footprint([leader.model.accesses[-1]], outer).formula
        summed = footprint([adding.model.accesses[-1]], []).formula
        is_everywhere = updated.intersect(summed).is_subset(only(write.formula, [*outer, *names]))
        if (
            not is_everywhere
            or not writes_once(self.after, site.name, depth)
            or site.position > adding.position
        ):
            return (
                f"block {site.name} would not repair each total once in an iteration, before its"
                " terms."
            )
        return None

    def _start_fault(self, total: str) -> str | None:
        """A total is set once, before its updates. The gate checks that none comes without that."""
        users = [site for site in self.made if site.model.block.target.buffer == total]
        starts = [site for site in users if not site.model.block.reducer]
        if len(starts) != 1 or not writes_once(self.after, starts[0].name):
            return f"{total} would not be set just once."
        for site in users:
            pairs = conflicts(site.model.accesses[-1], starts[0].model.accesses[-1])
            if (
                site is not starts[0]
                and not pairs.intersect(runs_before(site, starts[0])).is_empty()
            ):
                return f"block {site.name} would update {total} before it is set."
        return None


def _early(program: Program, block: Block, buffers: set[str] | None) -> str | None:
    read = touched(reads(block))
    fault = early_read(program, block.name, read if buffers is None else read & buffers)
    return fault and f"it needs values that are final when they are read, but {fault}"
