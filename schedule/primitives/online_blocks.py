"""The blocks that `fuse_reductions` puts before, into and after a loop.

`online_axes.py` explains leaders, rows and extra axes. A step is one iteration of the loop.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from tir.analysis.factors import Extreme, Factors, Rate, Tests, base_of, repair_of
from tir.analysis.facts import Facts
from tir.analysis.fills import writers
from tir.analysis.folding import identity_term
from tir.analysis.regions import somewhere
from tir.errors import ScheduleError
from tir.ir.arith import is_affine, simplify
from tir.ir.dtypes import DType, boolean, promote
from tir.ir.expr import Expr, Load, Op, Var, all_of, cast, const, dtype_of, op, select
from tir.ir.inits import init_of, reduction_vars
from tir.ir.nodes import Stmt
from tir.ir.operators import identity
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Axis, Block, Body, For
from tir.ir.traversal import find, variables
from tir.ir.tree import claim, copies, fresh, global_names, hull, loop_with_id, nest, path_to, swap
from tir.schedule.primitives.nests import is_among, isolated, position_of, with_temporaries
from tir.schedule.primitives.online_axes import Follower
from tir.text.draft import of_sizes


class LeaderLoop:
    """New blocks and temporaries in and before the leader's loop.

    The blocks are written in the leader's axes, and run in copies of its loops.
    """

    def __init__(self, follower: Follower) -> None:
        self.follower, self.program = follower, follower.program
        self.leader, self.loop = follower.leader, follower.loop
        path = path_to(self.program, self.leader)
        self.path = tuple(loop for loop in path if isinstance(loop, For))  # it has no Unravel
        self.reducing = reduction_vars(self.leader, path)
        self.depth = position_of(self.loop, path) + 1  # how many loops are around its body
        self.init_depth, _, _ = init_of(self.leader, path)
        self.leader_position = next(
            at
            for at, stmt in enumerate(self.loop.body)
            if is_among(self.leader, list(find(stmt, Block)))
        )

        # The axes that number the steps. Their names ignore what earlier fusions made, so that
        # those fusions' blocks come out equal to this one's and can be shared.
        reserved = {*global_names(self.program), *self.leader.bindings, *follower.new_axes.values()}
        self.step_axes = tuple(
            Axis(fresh(f"{loop.var}_step", reserved), Var(loop.var))
            for loop in self.path[: self.depth]
            if loop.var in self.reducing
        )
        self.taken = follower.taken | {axis.name for axis in self.step_axes}

        self.buffers: list[Buffer] = []
        self.inits: list[Stmt] = []  # before the leader's reduction loops
        self.before: list[Stmt] = []  # in the loop, just before the leader
        self.after: list[Stmt] = []  # at the loop's end

    def element(
        self, name: str, dtype: DType, axes: Sequence[Axis] = (), extra: Sequence[str] = ()
    ) -> Load:
        """Makes a temporary, and gives its element for the current instance.

        Its dimensions are the leader's row, then `axes`, then these of the sum's extra axes.
        """
        result = self.leader.target
        indices, shape = list(result.indices), list(self.program.buffers[result.buffer].shape)
        for axis in axes:
            least = hull(axis.value, self.path, greatest=False)
            greatest = hull(axis.value, self.path, greatest=True)
            if least is None or greatest is None or not of_sizes((least, greatest)):
                raise ScheduleError(f"the range of `{axis.value}` has no plain bound")
            indices.append(simplify(Var(axis.name) - least))
            shape.append(simplify(op("maximum", greatest - least + 1, 0)))
        for loop in self._extra_loops(extra):
            indices.append(Var(loop.var))
            shape.append(simplify(op("maximum", loop.stop, 0)))
        buffer = Buffer(claim(name, self.taken), dtype, tuple(shape))
        self.buffers.append(buffer)
        return buffer[tuple(indices)]

    def term_nest(self, block: Block, extra: Sequence[str] = ()) -> Stmt:
        """A block, which has no axes yet, in loops that run it for each term of a step."""
        steps = [axis for axis in self.step_axes if axis.name in variables(block.value)]
        axes = [*self.leader.axes, *steps]
        return self._nest(block, self.path[self.depth :], axes, self.leader.where, extra)

    def row_nest(self, block: Block, extra: Sequence[str] = ()) -> Stmt:
        """The same, for each row of a step."""
        return self._nest_over_rows(block, self.depth, self.step_axes, extra)

    def init_nest(self, block: Block, extra: Sequence[str]) -> Stmt:
        """The same, for each row, where the leader's init runs."""
        return self._nest_over_rows(block, self.init_depth, (), extra)

    def _nest_over_rows(
        self, block: Block, depth: int, steps: Sequence[Axis], extra: Sequence[str]
    ) -> Stmt:
        inner = self.path[depth:]
        dropped = self.reducing & {loop.var for loop in inner}
        loops = [loop for loop in inner if loop.var not in dropped]
        row_axes = [axis for axis in self.leader.axes if axis.name not in self.leader.over]
        where = [test for test in self.leader.where if not variables(test) & dropped]
        return self._nest(block, loops, [*row_axes, *steps], where, extra)

    def _nest(
        self,
        block: Block,
        loops: Sequence[For],
        axes: Sequence[Axis],
        where: Sequence[Expr],
        extra: Sequence[str],
    ) -> Stmt:
        serial = copies(tuple(replace(loop, kind="serial") for loop in loops))
        extra_loops = self._extra_loops(extra)
        extra_axes = [Axis(loop.var, Var(loop.var)) for loop in extra_loops]
        placed = replace(block, axes=(*axes, *extra_axes), where=(*where, *block.where))
        return nest((*serial, *extra_loops), (placed,))[0]

    def _extra_loops(self, extra: Sequence[str]) -> list[For]:
        follower = self.follower
        return [For(follower.new_axes[axis], 0, follower.loops[axis].stop, ()) for axis in extra]

    def stored(
        self,
        role: str,
        value: Expr,
        per_term: bool = False,
        is_early: bool = False,
        where: Tests = (),
    ) -> Load:
        """Stores a value for each term, or else for each row and step, and gives that element.

        The store comes at the loop's end, or if it `is_early`, before the leader. If an equal one
        stands there already, from this fusion or an earlier, that is used.
        """
        leader, at = self.leader, self.leader_position
        term_axes = [axis for axis in leader.axes if axis.name in leader.over]
        axes = term_axes if per_term else self.step_axes
        target = self.element(f"{leader.target.buffer}_{role}", dtype_of(value).strong, axes)
        nested = self.term_nest if per_term else self.row_nest
        old_nests = self.loop.body[:at] if is_early else self.loop.body[at + 1 :]
        new_nests = self.before if is_early else self.after
        for stmt in (*old_nests, *new_nests):
            other = next(find(stmt, Block))
            element = replace(target, buffer=other.target.buffer)
            is_equal = stmt == nested(Block(other.name, (), element, value, where=where))
            if is_equal and self._has_one_writer(element.buffer):
                self.taken.remove(self.buffers.pop().name)
                return element
        new_nests.append(nested(Block(target.buffer, (), target, value, where=where)))
        return target

    def _has_one_writer(self, name: str) -> bool:
        is_new = any(buffer.name == name for buffer in self.buffers)
        return is_new or len(writers(self.program, name)) == 1

    def inserted(self, program: Program, stored_term: Load | None) -> Program:
        """A program with all that was made. The leader reads `stored_term`, if there is one."""
        loop, at = loop_with_id(program, self.loop.id), self.leader_position
        body = (*loop.body[:at], *self.before, *loop.body[at:], *self.after)
        if stored_term is not None:
            body = swap(body, self.leader, replace(self.leader, value=stored_term, when=()))
        program = swap(program, loop, replace(loop, body=body))
        outermost = loop_with_id(program, self.path[self.init_depth].id)
        program = swap(program, outermost, (*self.inits, outermost))
        return with_temporaries(program, *self.buffers)


class Fusion:
    """Turns a sum into running reductions in its leader's loop, and a block that finishes it."""

    def __init__(self, follower: Follower, base_two: bool) -> None:
        self.follower, self.block, self.leader = follower, follower.block, follower.leader
        self.loop = LeaderLoop(follower)
        self.finish_name = claim(f"{self.block.name}_finish", self.loop.taken)
        self.stored_term: Load | None = None  # the leader's term, if it had to be stored
        self.weights: dict[Rate, Load] = {}
        self.factors = Factors(
            follower.program,
            follower.facts,
            read_rows=follower.read_rows(),
            summed_axes=set(self.block.over),
            unfinished=follower.unfinished,
            extreme=self._extreme(),
            base_two=base_two,
        )

    def fused_program(self) -> Program:
        block, term = self.block, self._running_term()
        rates = self.factors.rates
        rate = functools.reduce(Rate.times, rates) if rates else None
        buffer, extra = f"{block.target.buffer}_run", self.follower.extra_axes
        total = self._running_reduction(block.name, buffer, "sum", term, extra, rate)
        program = self._with_finish(total, *self._scale())
        return self.loop.inserted(program, self.stored_term)

    def _extreme(self) -> Extreme | None:
        """The leader as a running maximum or minimum of floats, if it is one."""
        leader, follower = self.leader, self.follower
        if leader.reducer not in ("max", "min") or not leader.target.dtype.is_float:
            return None
        fill = const(identity(leader.reducer, leader.target.dtype), dtype_of(leader.value).strong)
        term = _without_widening(select(all_of(leader.when), leader.value, fill))
        return Extreme(
            term=follower.in_old_axes(term),
            result=follower.in_old_axes(leader.target),
            sign=1 if leader.reducer == "max" else -1,
            has_extra_terms=bool(variables(follower.term_guards()) & self.loop.reducing),
            weight=functools.partial(self._weight, term),
        )

    def _weight(self, term: Expr, rate: Rate) -> Load:
        """The element, as the sum would read it, with the exponential of the leader's term."""
        if not isinstance(term, Load):
            # Evaluated twice, the term might round in two ways, and so exceed its own maximum.
            if self.stored_term is None:
                self.stored_term = self.loop.stored("term", term, per_term=True, is_early=True)
            term = self.stored_term
        if rate not in self.weights:
            weight = rate.of(term, self._base())
            self.weights[rate] = self.loop.stored("weight", weight, per_term=True)
        return self.follower.in_old_axes(self.weights[rate])

    def _base(self) -> Load:
        return self.loop.stored("base", base_of(self.leader.target))

    def _running_term(self) -> Expr:
        """What the sum adds in the loop, in its old axes."""
        block, dtype = self.block, self.block.target.dtype
        whole = select(all_of(block.when), cast(block.value, dtype), const(0, dtype))
        term = self.factors.running_part(whole)
        if not self.factors.rates and len(self.factors.deferred) > 1:
            raise ScheduleError(
                "without the factors that must wait for the end, the running sum could overflow"
            )
        extra = self.follower.extra_axes
        if not extra or not isinstance(term, Op) or term.name != "*":
            return term
        guards = self.follower.term_guards()
        if self._uses_extra_loops(guards, extra):
            return term
        return op("*", *(self._stored_if_repeated(factor, guards) for factor in term.args))

    def _uses_extra_loops(self, guards: Tests, extra: Sequence[str]) -> bool:
        return any(self.follower.new_axes[axis] in variables(guards) for axis in extra)

    def _stored_if_repeated(self, factor: Expr, guards: Tests) -> Expr:
        """A factor that the loops of the extra axes would compute again and again is stored."""
        follower = self.follower
        core = factor.args[0] if isinstance(factor, Op) and factor.name == "cast" else factor
        is_repeated = variables(core).isdisjoint(follower.extra_axes)
        if not isinstance(core, Op) or core.dtype.weak or not is_repeated:
            return factor
        value = follower.in_new_axes(core)
        element = self.loop.stored("operand", value, per_term=True, where=guards)
        return cast(follower.in_old_axes(element), dtype_of(factor))

    def _running_reduction(
        self,
        name: str,
        buffer: str,
        reducer: str,
        term: Expr,
        extra: Sequence[str],
        rate: Rate | None = None,
    ) -> Load:
        """Reduces an expression of the sum in the loop, for each row and these extra axes.

        With a `rate`, the running result is repaired in each step. It gives the result's element,
        in the sum's old axes.
        """
        follower, loop = self.follower, self.loop
        guards = follower.term_guards()
        if self._uses_extra_loops(guards, [one for one in follower.extra_axes if one not in extra]):
            raise ScheduleError(
                f"which terms block {self.block.name} has depends on more than its row"
            )
        dtype = boolean if reducer == "any" else self.block.target.dtype
        total = loop.element(buffer, dtype, extra=extra)
        init = Block(claim(f"{name}_init", loop.taken), (), total, identity_term(reducer, dtype))
        loop.inits.append(loop.init_nest(init, extra))
        if rate:
            old = loop.stored("old", self.leader.target, is_early=True)
            factor = loop.stored("repair", repair_of(rate, old, self._base()))
            repair = Block(claim(f"{name}_repair", loop.taken), (), total, factor, "prod")
            loop.after.append(loop.row_nest(repair, extra))
        update = Block(name, (), total, follower.in_new_axes(term), reducer, where=guards)
        loop.after.append(loop.term_nest(update, extra))
        return follower.in_old_axes(total)

    def _scale(self) -> tuple[str, Expr]:
        """The deferred factors as one, and whether the total is multiplied or divided by it."""
        dtype, deferred = self.block.target.dtype, self.factors.deferred
        one = const(1, dtype)
        if not deferred:
            return "*", one
        distinct_tests = dict.fromkeys(factor.tests for factor in deferred)
        applies = {tests: self._has_term(tests) for tests in distinct_tests}
        # Multipliers come first. A lone divisor stays one, as its reciprocal might overflow.
        ordered = sorted(deferred, key=lambda factor: factor.operator == "/")
        values = [select(applies[each.tests], cast(each.value, dtype), one) for each in ordered]
        scale = values[0]
        for factor, value in zip(ordered[1:], values[1:], strict=True):
            scale = op(factor.operator, scale, value)
        return ordered[0].operator, scale

    def _has_term(self, tests: Tests) -> Expr:
        """Whether a row has a term for which the tests hold.

        If it has none, a factor that is inf or NaN must not reach its sum.
        """
        follower, summed = self.follower, self.block.over
        row_domain = [test for test in follower.domain if not variables(test) & set(summed)]
        facts = Facts.of(follower.program).given(row_domain)
        by_indices = all_of(somewhere(facts, [*follower.domain, *filter(is_affine, tests)], summed))
        if all(map(is_affine, tests)):
            return by_indices
        name = fresh(f"{self.block.name}_any", self.loop.taken)
        extra = [axis for axis in follower.extra_axes if axis in variables(tests)]
        by_data = self._running_reduction(name, name, "any", all_of(tests), extra)
        return op("and", by_indices, by_data)

    def _with_finish(self, total: Load, operator: str, scale: Expr) -> Program:
        """The sum gives way to a block that stores `total` times, or divided by, `scale`.

        If the elements along some extra axes share a scale, another block computes that first.
        """
        follower, block = self.follower, self.block
        path = path_to(follower.program, block)
        _, _, init = init_of(block, path)
        result_vars = {loop.var for axis, loop in follower.loops.items() if axis not in block.over}
        varying = [axis for axis in follower.extra_axes if axis in variables(scale)]
        sharing_vars = {
            follower.loops[axis].var for axis in follower.extra_axes if axis not in varying
        }
        bounds = [(loop.start, loop.stop) for loop in follower.loops.values()]
        if variables((init.where, bounds)) & sharing_vars:
            sharing_vars = set()  # the scale's block could not do without those loops
        scale_vars = result_vars - sharing_vars

        # The sum is replaced from the first loop on that the scale's block does not share.
        depth = [isinstance(one, For) and one.var in scale_vars for one in path].index(False)
        program = isolated(follower.program, block, path[depth])
        inner = path_to(program, block)[depth:]
        loops = [one for one in inner if isinstance(one, For)]
        nests: Body = ()
        if sharing_vars:
            element = self.loop.element(f"{block.name}_scale", dtype_of(scale), extra=varying)
            element = follower.in_old_axes(element)
            axes = tuple(axis for axis in init.axes if variables(axis) <= scale_vars)
            store = Block(element.buffer, axes, element, scale, where=init.where)
            nests = nest(copies(tuple(one for one in loops if one.var in scale_vars)), (store,))
            scale = element
        finish = replace(init, name=self.finish_name, value=op(operator, total, scale))
        nests += nest([one for one in loops if one.var in result_vars], (finish,))
        return swap(program, loops[0], nests)


def _without_widening(value: Expr) -> Expr:
    """A value without its outer casts from narrower floats, which change nothing."""
    while isinstance(value, Op) and value.name == "cast":
        source = dtype_of(value.args[0])
        if not source.is_float or promote(source, value.dtype) is not value.dtype:
            break
        value = value.args[0]
    return value
