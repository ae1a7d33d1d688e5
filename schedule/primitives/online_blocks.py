"""The blocks that `fuse_reductions` puts before, into and after a loop."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from tir.analysis.definitions import opened, upstream
from tir.analysis.factors import Extreme, Factors, Rate, Tests, base_of, repair_of
from tir.analysis.facts import Facts
from tir.analysis.fills import writers
from tir.analysis.online import unfinished_in
from tir.analysis.regions import footprint, inverse, somewhere, writes_once
from tir.analysis.sites import element_vars, site_of, sites
from tir.analysis.unravel import is_piece
from tir.errors import ScheduleError
from tir.ir.arith import is_affine, is_invariant, simplify
from tir.ir.dtypes import DType, boolean, promote
from tir.ir.expr import Expr, Load, Op, Var, all_of, cast, const, dtype_of, op, select
from tir.ir.inits import init_name, init_of, reduction_vars
from tir.ir.nodes import Stmt
from tir.ir.operators import identity
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Axis, Block, Body, For
from tir.ir.traversal import find, variables
from tir.ir.tree import (
    all_names,
    claim,
    copies,
    fresh,
    global_names,
    hull,
    nest,
    path_to,
    reads,
    substitute,
    swap,
    touched,
)
from tir.schedule.primitives.nests import isolated, loop_with_id
from tir.text.draft import of_sizes


def leader_of(program: Program, block: Block, loop: For) -> tuple[Block, set[str]]:
    """The reduction over the loop that the block follows, and the buffers that are not final inside
    the loop.
    """
    carried, unfinished = unfinished_in(program, loop)
    sources = upstream(program, touched(reads(block)))
    found = [one for one in carried if one.over and one.target.buffer in sources]
    if not found:
        raise ScheduleError(
            f"block {block.name} uses no result of a whole reduction over loop {loop.var}; try"
            " merge"
        )
    leader = min(found, key=lambda one: one.reducer not in ("max", "min"))
    path = path_to(program, leader)
    if (
        any(not isinstance(one, For) or is_piece(one) for one in path)
        or not site_of(program, leader.name).model.exact
        or len(writers(program, leader.target.buffer)) > 1
        or leader.target.buffer in touched(reads(leader))
        or not writes_once(program, init_name(leader.name))
    ):
        raise ScheduleError(
            f"block {leader.name} must have affine loops, and compute each element of its buffer"
            " once and alone"
        )
    return leader, unfinished


class Fusion:
    """New blocks in the loop speak of the leader's axes, and run in copies of its loops."""

    def __init__(self, program: Program, block: Block, loop: For, base_two: bool) -> None:
        self.program, self.block, self.loop, self.taken = program, block, loop, all_names(program)
        self.leader, self.late = leader_of(program, block, loop)
        self.running, self.path = self.leader.target, path_to(program, self.leader)
        self.depth = next(at for at, one in enumerate(self.path) if one is loop) + 1
        self.reducing = reduction_vars(self.leader, self.path)
        self.loops = _plain_loops(program, block)
        self.theirs = self._matched()  # the block's axis for each of the leader's
        self.mine: dict[str, Expr] = {axis: Var(name) for name, axis in self.theirs.items()}
        self.extra = {axis: claim(axis, self.taken) for axis in self.loops if axis not in self.mine}
        self.mine |= {axis: Var(name) for axis, name in self.extra.items()}
        for axis in self.extra:
            if self.loops[axis].start != 0 or not is_invariant(self.loops[axis].stop):
                raise ScheduleError(f"loop {self.loops[axis].var} must run from 0 to a fixed end")
        axes = {one.var: Var(axis) for axis, one in self.loops.items()}
        bounds = [
            (op(">=", Var(one.var), one.start), op("<", Var(one.var), one.stop))
            for one in self.loops.values()
        ]
        self.domain = substitute((*(test for pair in bounds for test in pair), *block.where), axes)
        self.facts = Facts.of(program).given(self.domain)
        steps = [
            one
            for one in self.path[: self.depth]
            if isinstance(one, For) and one.var in self.reducing
        ]
        known = {
            *global_names(program),
            *self.leader.bindings,
            *self.extra.values(),
        }  # the same for each fusion, which share blocks
        self.steps = tuple(Axis(fresh(f"{one.var}_step", known), Var(one.var)) for one in steps)
        self.taken |= {axis.name for axis in self.steps}

        self.buffers: list[Buffer] = []
        self.starts: Body = ()  # before the leader's reduction loops
        self.before: Body = ()  # in the loop, before the leader and at its end
        self.after: Body = ()
        self.stored_term: Load | None = None
        self.weights: dict[Rate, Load] = {}
        self.finish = claim(f"{block.name}_finish", self.taken)
        self.factors = Factors(
            program,
            self.facts,
            self._wanted(),
            set(block.over),
            self.late,
            self._extreme(),
            base_two,
        )

    @property
    def own(self) -> set[str]:
        return {buffer.name for buffer in self.buffers}

    def _matched(self) -> dict[str, str]:
        """Rows go by how the block indexes the leader's result, or else by their loops' names;
        terms by their order.
        """
        leader, block = self.leader, self.block
        uses = [
            load
            for load in find(opened(self.program, block.value), Load)
            if load.buffer == self.running.buffer
        ]
        found = {axis: axis for axis in leader.bindings} | dict(
            zip(leader.over, block.over, strict=False)
        )
        if uses:
            found |= {
                str(own): str(index)
                for own, index in zip(self.running.indices, uses[0].indices, strict=True)
            }
        found = {axis: found[axis] for axis in leader.bindings}
        if (
            len(set(found.values()) & block.bindings.keys()) < len(found)
            or {found[axis] for axis in leader.over} != set(block.over)
            or not all(
                Var(axis) in self.running.indices for axis in found if axis not in leader.over
            )
        ):
            raise ScheduleError(
                f"block {block.name} does not reduce along the rows that block {leader.name} does"
            )
        return found

    def _wanted(self) -> Tests:
        target = self.block.target
        uses = [
            one
            for site in sites(self.program, target.buffer)
            for one in site.accesses(target.buffer)
            if one.kind == "read"
        ]
        if (
            not uses
            or not self.program.is_temporary(target.buffer)
            or not all(map(is_affine, target.indices))
        ):
            return ()
        region = footprint(uses, [])
        tests = substitute(
            region.guards(Facts.of(self.program)),
            dict(zip(region.names, target.indices, strict=True)),
        )
        return tuple(test for test in tests if not self.facts.proves(test))

    def _as_block(self, expr: Expr) -> Expr:
        return substitute(expr, {name: Var(axis) for name, axis in self.theirs.items()})

    def _extreme(self) -> Extreme | None:
        leader, dtype = self.leader, self.running.dtype
        if leader.reducer not in ("max", "min") or not dtype.is_float:
            return None
        term = select(
            all_of(leader.when),
            leader.value,
            const(identity(leader.reducer, dtype), dtype_of(leader.value).strong),
        )
        while (
            isinstance(term, Op)
            and term.name == "cast"
            and promote(inner := dtype_of(term.args[0]), term.dtype) is term.dtype
        ):
            if not inner.is_float:
                break
            term = term.args[0]

        def weight(rate: Rate) -> Load:
            if (
                not isinstance(term, Load) and self.stored_term is None
            ):  # evaluated twice, it might round in two ways
                self.stored_term = self._temporary("term", term, per_term=True, is_early=True)
            if rate not in self.weights:
                stored = term if self.stored_term is None else self.stored_term
                base = self._temporary("base", base_of(self.running))
                self.weights[rate] = self._temporary("weight", rate.of(stored, base), per_term=True)
            return replace(
                self.weights[rate], indices=tuple(map(self._as_block, self.weights[rate].indices))
            )

        result = replace(self.running, indices=tuple(map(self._as_block, self.running.indices)))
        has_more = bool(variables(self._guards()) & self.reducing)
        return Extreme(
            self._as_block(term), result, 1 if leader.reducer == "max" else -1, has_more, weight
        )

    def _buffer(
        self, name: str, dtype: DType, axes: Sequence[Axis], extra: Sequence[str] = ()
    ) -> Load:
        """An element of a new temporary: for the leader's row, some more of its axes, and some of
        the block's own.
        """
        indices, shape = (
            list(self.running.indices),
            list(self.program.buffers[self.running.buffer].shape),
        )
        for axis in axes:
            least, greatest = (hull(axis.value, self.path, greatest=side) for side in (False, True))
            if least is None or greatest is None or not of_sizes((least, greatest)):
                raise ScheduleError(f"the range of `{axis.value}` has no plain bound")
            indices.append(simplify(Var(axis.name) - least))
            shape.append(simplify(op("maximum", greatest - least + 1, 0)))
        indices += [Var(self.extra[axis]) for axis in extra]
        shape += [simplify(op("maximum", self.loops[axis].stop, 0)) for axis in extra]
        self.buffers.append(Buffer(claim(name, self.taken), dtype, tuple(shape)))
        return self.buffers[-1][tuple(indices)]

    def _nest(
        self, block: Block, per_term: bool, extra: Sequence[str] = (), start: int | None = None
    ) -> Stmt:
        """A block in copies of the leader's loops from depth `start` on, with or without those over
        its terms.
        """
        inner = self.path[self.depth if start is None else start :]
        dropped = (
            set()
            if per_term
            else self.reducing & {one.var for one in inner if isinstance(one, For)}
        )
        loops = copies(
            tuple(
                replace(one, kind="serial")
                for one in inner
                if isinstance(one, For) and one.var not in dropped
            )
        )
        loops += tuple(For(self.extra[axis], 0, self.loops[axis].stop, ()) for axis in extra)
        axes = [axis for axis in self.leader.axes if per_term or axis.name not in self.leader.over]
        axes += [
            axis
            for axis in self.steps
            if axis.name in variables(block.value) or (not per_term and start is None)
        ]
        axes += [Axis(self.extra[axis], Var(self.extra[axis])) for axis in extra]
        where = (
            *(test for test in self.leader.where if not variables(test) & dropped),
            *block.where,
        )
        return nest(loops, (replace(block, axes=tuple(axes), where=where),))[0]

    def _temporary(
        self,
        role: str,
        value: Expr,
        per_term: bool = False,
        is_early: bool = False,
        where: Tests = (),
    ) -> Load:
        """Stores a value for each term, or for each row and iteration.

        An earlier fusion's block is used again.
        """
        axes = (
            [axis for axis in self.leader.axes if axis.name in self.leader.over]
            if per_term
            else self.steps
        )
        target = self._buffer(f"{self.running.buffer}_{role}", dtype_of(value).strong, axes)
        at = self._place()
        for stmt in (
            (*self.loop.body[:at], *self.before)
            if is_early
            else (*self.loop.body[at + 1 :], *self.after)
        ):
            other = next(find(stmt, Block))
            same = replace(target, buffer=other.target.buffer)
            if stmt == self._nest(Block(other.name, (), same, value, where=where), per_term):
                if same.buffer in self.own or len(writers(self.program, same.buffer)) == 1:
                    self.taken.remove(self.buffers.pop().name)
                    return same
        new = (self._nest(Block(target.buffer, (), target, value, where=where), per_term),)
        self.before, self.after = (
            (self.before + new, self.after) if is_early else (self.before, self.after + new)
        )
        return target

    def _place(self) -> int:
        return next(
            at
            for at, stmt in enumerate(self.loop.body)
            if any(one is self.leader for one in find(stmt, Block))
        )

    def _guards(self) -> Tests:
        """What keeps the leader's loops to the block's own terms."""
        names = list(self.leader.bindings)
        found = inverse(self.program, self.leader, [Var(name) for name in names])
        own = {
            var: Var(self.theirs[name])
            for var, name in zip(element_vars(len(names)), names, strict=True)
        }
        if found is None or not self.facts.proves(all_of(substitute(found[1], own))):
            raise ScheduleError(
                f"block {self.block.name} has terms where block {self.leader.name} has none"
            )
        facts = Facts.of(self.program, self.path).given(self.leader.where)
        for axis, name in self.extra.items():
            facts = facts.over(name, 0, self.loops[axis].stop)
        tests = simplify(substitute(substitute(self.domain, self.mine), self.leader.bindings))
        return tuple(test for test in tests if not facts.proves(test))

    def _running(
        self,
        name: str,
        stem: str,
        reducer: str,
        term: Expr,
        extra: Sequence[str],
        rate: Rate | None = None,
    ) -> Load:
        """Reduces one of the block's expressions in the loop.

        Gives the result as the block would read it.
        """
        dtype, guards = boolean if reducer == "any" else self.block.target.dtype, self._guards()
        if variables(guards) & {self.extra[axis] for axis in self.extra if axis not in extra}:
            raise ScheduleError(
                f"which terms block {self.block.name} has depends on more than its row"
            )
        total, first = self._buffer(stem, dtype, (), extra), const(identity(reducer, dtype), dtype)
        init = Block(claim(f"{name}_init", self.taken), (), total, first)
        self.starts += (self._nest(init, False, extra, init_of(self.leader, self.path)[0]),)
        if rate:
            old, base = (
                self._temporary("old", self.running, is_early=True),
                self._temporary("base", base_of(self.running)),
            )
            repair = self._temporary("repair", repair_of(rate, old, base))
            self.after += (
                self._nest(
                    Block(claim(f"{name}_repair", self.taken), (), total, repair, "prod"),
                    False,
                    extra,
                ),
            )
        self.after += (
            self._nest(
                Block(name, (), total, substitute(term, self.mine), reducer, where=guards),
                True,
                extra,
            ),
        )
        return substitute(total, self._back())

    def _has_term(self, tests: Tests) -> Expr:
        """Whether a row has a term for which the tests hold.

        If not, a factor that is inf or NaN must not reach its sum.
        """
        rows = Facts.of(self.program).given(
            test for test in self.domain if not variables(test) & set(self.block.over)
        )
        possible = all_of(
            somewhere(rows, [*self.domain, *filter(is_affine, tests)], self.block.over)
        )
        if all(map(is_affine, tests)):
            return possible
        name, extra = (
            fresh(f"{self.block.name}_any", self.taken),
            [axis for axis in self.extra if axis in variables(tests)],
        )
        return op("and", possible, self._running(name, name, "any", all_of(tests), extra))

    def _inside(self) -> Expr:
        """The term in the loop.

        What the block's own loops would compute again and again is stored first.
        """
        block, dtype = self.block, self.block.target.dtype
        term = self.factors.inside(
            select(all_of(block.when), cast(block.value, dtype), const(0, dtype))
        )
        if not self.factors.rates and len(self.factors.after) > 1:
            raise ScheduleError(
                "without the factors that must wait for the end, the running sum could overflow"
            )
        match term:
            case Op("*", args) if self.extra and not variables(guards := self._guards()) & set(
                self.extra.values()
            ):
                parts = []
                for part in args:
                    core = part.args[0] if isinstance(part, Op) and part.name == "cast" else part
                    if (
                        isinstance(core, Op)
                        and not core.dtype.weak
                        and not variables(core) & self.extra.keys()
                    ):
                        stored = self._temporary(
                            "operand", substitute(core, self.mine), per_term=True, where=guards
                        )
                        part = cast(self._as_block(stored), dtype_of(part))
                    parts.append(part)
                return op("*", *parts)
        return term

    def finished(self) -> Program:
        block, dtype, term = self.block, self.block.target.dtype, self._inside()
        rate = functools.reduce(Rate.times, self.factors.rates) if self.factors.rates else None
        total = self._running(
            block.name, f"{block.target.buffer}_run", "sum", term, list(self.extra), rate
        )
        applies = {
            tests: self._has_term(tests)
            for tests in dict.fromkeys(tests for _, _, tests in self.factors.after)
        }
        factors = [
            (how, select(applies[tests], cast(one, dtype), const(1, dtype)))
            for how, one, tests in self.factors.after
        ]
        (first, scale), *others = sorted(factors, key=lambda pair: pair[0] == "/") or [
            ("*", const(1, dtype))
        ]
        for how, factor in others:  # a lone divisor stays one, as its reciprocal might overflow
            scale = op(how, scale, factor)
        return self._assembled(self._with_finish(total, first, scale))

    def _with_finish(self, total: Load, how: str, scale: Expr) -> Program:
        """The block gives way to one that stores its result, and if many elements share a scale, to
        one that computes that.
        """
        block, path = self.block, path_to(self.program, self.block)
        init = init_of(block, path)[2]
        used = {self.loops[axis].var for axis in self.loops if axis not in block.over}
        needs = used - {self.loops[axis].var for axis in self.extra if axis not in variables(scale)}
        needs = (
            used
            if variables((init.where, [(one.start, one.stop) for one in self.loops.values()]))
            & used - needs
            else needs
        )
        depth = next(
            at for at, one in enumerate(path) if isinstance(one, For) and one.var not in needs
        )
        program = isolated(self.program, block, path[depth])
        loops = [one for one in path_to(program, block)[depth:] if isinstance(one, For)]
        new: Body = ()
        if needs != used:
            extra = [axis for axis in self.extra if axis in variables(scale)]
            held = substitute(
                self._buffer(f"{block.name}_scale", scale.dtype, (), extra), self._back()
            )  # type: ignore[union-attr]
            axes = tuple(axis for axis in init.axes if variables(axis) <= needs)
            new = nest(
                copies(tuple(one for one in loops if one.var in needs)),
                (Block(held.buffer, axes, held, scale, where=init.where),),
            )
            scale = held
        new += nest(
            [one for one in loops if one.var in used],
            (replace(init, name=self.finish, value=op(how, total, scale)),),
        )
        return swap(program, loops[0], new)

    def _back(self) -> dict[str, Expr]:
        return {str(name): Var(axis) for axis, name in self.mine.items()}

    def _assembled(self, program: Program) -> Program:
        loop, at = loop_with_id(program, self.loop), self._place()
        body = (*loop.body[:at], *self.before, *loop.body[at:], *self.after)
        if self.stored_term is not None:
            body = swap(body, self.leader, replace(self.leader, value=self.stored_term, when=()))
        program = swap(program, loop, replace(loop, body=body))
        first = self.path[init_of(self.leader, self.path)[0]]
        assert isinstance(first, For)
        first = loop_with_id(program, first)
        return replace(
            swap(program, first, (*self.starts, first)),
            temporaries=(*program.temporaries, *self.buffers),
        )


def _plain_loops(program: Program, block: Block) -> dict[str, For]:
    path = path_to(program, block)
    loops = {Var(loop.var): loop for loop in path if isinstance(loop, For) and not is_piece(loop)}
    found = {
        axis: loops[value]
        for axis, value in block.bindings.items()
        if isinstance(value, Var) and value in loops
    }
    is_plain = len(path) == len({loop.id for loop in found.values()}) == len(block.axes)
    if (
        not is_plain
        or not site_of(program, block.name).model.exact
        or block.target.buffer in touched(reads(block))
    ):
        raise ScheduleError(
            f"each axis of block {block.name} must be one affine loop; fuse it before reshaping its"
            " loops"
        )
    return found
