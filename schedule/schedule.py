"""The Schedule: a program, the steps that made it, and the primitives as methods."""

from __future__ import annotations

import copy
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, overload

from tir.analysis.dataflow import feeds
from tir.analysis.frozen import frozen_in_all
from tir.analysis.limits import proof_budget
from tir.analysis.statements import as_sum
from tir.codegen.targets import as_target
from tir.errors import ProgramError, ScheduleError, unknown
from tir.ir import printer
from tir.ir.layouts import stored_shape, trace_layout
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, IndexMap, Program
from tir.ir.stack import on_one_chunk
from tir.ir.stmt import Block, Body, For
from tir.ir.traversal import find
from tir.ir.tree import Identity, block_named, changed_nests, claim, holding, path_to, touched
from tir.schedule import primitives
from tir.schedule.arguments import (
    Extents,
    Given,
    Parameters,
    Times,
    as_extents,
    as_handles,
    as_plain,
    as_times,
    as_traced,
    by_position_and_name,
    nests_named,
)
from tir.schedule.choices import UNSET, Choice, Decisions, tile_sizes
from tir.schedule.explanation.notes import Notes, notes_of_refusal, notes_of_success
from tir.schedule.explanation.text import explanation
from tir.schedule.gate import Counterexample, Primitive, Proposing, primitive, prove_regrouped
from tir.schedule.groups import groups_named, with_copies
from tir.schedule.handles import BlockHandle, LoopHandle, loops_among
from tir.schedule.primitives import loops, reductions
from tir.schedule.primitives.counts import whole_number
from tir.schedule.proposals import Reordered
from tir.schedule.trace import END_OF_GROUP, GROUP, STEP_NAMES, Step, Trace
from tir.targets.target import Target


def method_for(declared: Primitive) -> Callable[..., Any]:
    """Turns a primitive into a method of Schedule.

    A parameter annotated For, Block, Buffer or IndexMap takes a handle, a name or a lambda. The
    caller gets the loops or blocks that the primitive returns as handles.
    """
    if not isinstance(declared, Primitive):
        raise TypeError("a step must be declared with @primitive, which proves it")
    function = declared.propose
    parameters = Parameters(function)
    STEP_NAMES.add(function.__name__)

    @functools.wraps(function)
    def method(self: Schedule, /, *args: Any, **keywords: Any) -> Any:
        given, named = parameters.bind(args, keywords)
        return self._step(declared, given, named)

    method.kinds = declared.kinds  # type: ignore[attr-defined]
    return method


def _respelled(program: Program, nests: Body) -> Proposing[None]:
    """What a refused step gets a second try on.

    A fusion may have kept its original loops only because that is cheaper, and a subtraction's
    terms change their order only once it is written as a sum.
    """
    for name in [block.name for block in find(nests, Block) if as_sum(block)]:
        program = yield from reductions.subtraction_as_sum(program, block_named(program, name))
    yield from loops.with_remainders(program)


_RESPELL = primitive(Reordered)(_respelled)


@dataclass
class Attempt:
    """How the steps inside `with sch.attempt()` fared."""

    refusal: ScheduleError | None = None


class Schedule:
    """Transforms a program step by step.

    A step either keeps the result or raises ScheduleError and changes nothing.
    """

    def __init__(self, program: Program) -> None:
        if not isinstance(program, Program):
            advice = (
                "pass its .program"
                if hasattr(program, "program")
                else "make one with @tir.program or tir.parse"
            )
            raise ScheduleError(
                f"a Schedule takes a program, not a {type(program).__name__}; {advice}"
            )
        self._original, self._program, self._trace = program, program, Trace()
        self._gone: Mapping[int | str, str] = {}  # the step that consumed each loop or block
        self._search: Decisions | None = None
        self._whole: Schedule | None = None  # if this is the part of a group
        self._notes: Notes = ()  # how the attempts so far have fared
        self._target: Target | None = None  # that rules have scheduled it for
        self._frozen: frozenset[str] = frozenset()  # the arguments that are the same in every call

    @property
    def program(self) -> Program:
        return self._program

    @property
    def trace(self) -> Trace:
        return self._trace

    def copy(self) -> Schedule:
        """A schedule that goes on from here on its own. Handles work in both."""
        return copy.copy(self)

    @contextmanager
    def attempt(self, name: str = "", /, *blocks: BlockHandle | str) -> Iterator[Attempt]:
        """Takes back all the steps inside if one is refused, and keeps the error as `refusal`.

        `explain` reports the attempt by its name, under the nests of `blocks`. An attempt inside
        another is a part of that one, and has its blocks.
        """
        if not isinstance(name, str):
            raise ScheduleError(f"an attempt's name is a string, not {name!r}")
        about = tuple(self._block(block).name for block in blocks)
        before, tried = self.copy(), Attempt()
        try:
            yield tried
        except ScheduleError as refusal:
            tried.refusal = refusal
        inner = self._notes[len(before._notes) :]
        if tried.refusal is None:
            notes = notes_of_success(name, about, inner, before._program, self._program)
        else:
            notes = notes_of_refusal(name, about, inner, tried.refusal)
            vars(self).update(vars(before))
        self._notes = before._notes + notes

    def explain(
        self, block: BlockHandle | str | None = None, *, target: Target | str | None = None
    ) -> str:
        """For each nest: the rules that took it, those refused and why, and what limits it now.

        With `block`, it is about that block's nest alone. The target is by default the one that the
        rules were given; else a GPU if a loop is bound, and this machine's CPU if none is.
        """
        program, nests = self._program, self._program.body
        if block is not None:
            nests = holding(program, Identity(id(self._block(block))))
        if target is None:
            is_bound = any(loop.axis for loop in find(program.body, For))
            target = self._target or ("cuda" if is_bound else "c")
        return explanation(program, nests, self._notes, as_target(target, program))

    @contextmanager
    def group(
        self,
        first: BlockHandle | str,
        last: BlockHandle | str,
        repeats: Iterable[BlockHandle | str] = (),
    ) -> Iterator[Schedule]:
        """Gives a schedule of just the nests from block `first` to block `last`, and puts its
        result in their place when the `with` ends.

        Each of the `repeats` is a block in the first nest of a later group that is equal but for
        names and constant offsets, such as a network's next layer. Those get copies of the result.
        The part's arguments are the buffers that the group shares with the rest of the program.
        """
        before = self._program
        with self._refusing(Step(GROUP, as_plain((first, last)))):
            if self._whole is not None:
                raise ScheduleError("groups do not nest")
            if isinstance(repeats, str) or not isinstance(repeats, Iterable):
                raise ScheduleError(f"repeats is a list of blocks, not {repeats!r}")
            ends = self._block(first).name, self._block(last).name
            later = tuple(self._block(one).name for one in repeats)
            groups = groups_named(before, *ends, later)
        step = Step(GROUP, ends, (("repeats", later),) if later else ())
        part = Schedule(groups[0].program)
        part._whole, part._search = self, self._search
        part._frozen = frozen_in_all(groups, self._frozen)
        yield part

        with self._refusing(step):
            after, copies = with_copies(groups, part.program)
            if part.trace:
                if self._program is not before:
                    raise ScheduleError(
                        "the whole program changed meanwhile; take steps on the part"
                    )
                prove_regrouped(after, groups, part.program)
        if part.trace:
            self._advance(after, step, (*self._trace, step, *part.trace, Step(END_OF_GROUP, ())))
        renamings = [{**names.data, **names.blocks} for names in copies]
        self._notes += tuple(note.renamed(new) for new in renamings for note in part._notes)

    @contextmanager
    def _refusing(self, step: Step) -> Iterator[None]:
        try:
            with proof_budget(ScheduleError, len(self._program.body)):
                yield
        except (ScheduleError, ProgramError) as error:
            raise ScheduleError(f"{step.summary()} is refused: {error}") from None

    def __repr__(self) -> str:
        return str(self._program)

    def _repr_html_(self) -> str:
        return self._program._repr_html_()

    def get_block(self, name: str) -> BlockHandle:
        return BlockHandle(self._block(name).name)

    def get_loops(self, block: BlockHandle | str) -> list[LoopHandle]:
        """The loops around a block, outermost first."""
        return [
            LoopHandle(loop.var, loop.id)
            for loop in path_to(self._program, self._block(block))
            if isinstance(loop, For)
        ]

    def get_producers(self, block: BlockHandle | str) -> list[BlockHandle]:
        """The other blocks whose results a block reads."""
        name = self._block(block).name
        return [
            BlockHandle(writer)
            for writer, reader in feeds(self._program, touched(self._block(name)))
            if reader == name
        ]

    def get_consumers(self, block: BlockHandle | str) -> list[BlockHandle]:
        """The other blocks that read a block's results."""
        found = self._block(block)
        return [
            BlockHandle(reader)
            for writer, reader in feeds(self._program, [found.target.buffer])
            if writer == found.name
        ]

    @overload
    def get(self, handle: LoopHandle) -> For: ...
    @overload
    def get(self, handle: BlockHandle | str) -> Block: ...
    def get(self, handle: LoopHandle | BlockHandle | str) -> For | Block:
        """The loop (`.extent`, `.kind`) or the block (`.name`) as it is now."""
        return self._loop(handle) if isinstance(handle, LoopHandle) else self._block(handle)

    def sample_categorical(
        self,
        candidates: Iterable[Any],
        *,
        default: Any = UNSET,
        name: str = "choice",
        decision: Any = UNSET,
    ) -> Any:
        """One of some numbers, strings or lists of them, which come back as tuples.

        `tune` tries them; otherwise it is `default`.

        The default is the first candidate unless it is given, and counts as one. `decision` fixes
        the result, as a trace does.
        """
        is_listed = isinstance(candidates, Iterable) and not isinstance(
            candidates, str | set | frozenset
        )  # sets have no order
        choice = Choice.among(
            as_plain(list(candidates)) if is_listed else candidates, as_plain(default)
        )
        name, decision = self._decided(choice, name, as_plain(decision))
        step = Step(
            "sample_categorical", (choice.candidates,), (("name", name), ("decision", decision))
        )
        self._trace = Trace((*self._trace.steps, step))
        return decision

    def sample_tile(
        self,
        loop: LoopHandle,
        *,
        least: int = 1,
        most: int = 64,
        multiple: int = 1,
        default: int = UNSET,
        name: str | None = None,
        decision: int = UNSET,
    ) -> int:
        """A size to split or pad a loop by, which need not divide its extent.

        `tune` tries many; otherwise it is `default`.

        The default is the largest size unless it is given. `decision` fixes the result, as a trace
        does.
        """
        found, limits = (
            self._loop(loop),
            {"least": as_plain(least), "most": as_plain(most), "multiple": as_plain(multiple)},
        )
        sizes = tile_sizes(found.extent, **limits)
        given = [
            whole_number(one, "a tile's size") for one in (default, decision) if one is not UNSET
        ]
        choice = Choice.among(
            tuple(sorted({*sizes, *given})), sizes[-1] if default is UNSET else given[0]
        )
        name, size = self._decided(
            choice,
            found.var if name is None else name,
            decision if decision is UNSET else given[-1],
        )
        step = Step("sample_tile", (loop,), (*limits.items(), ("name", name), ("decision", size)))
        self._trace = Trace((*self._traced([found]), step))
        return int(size)

    if TYPE_CHECKING:
        # The primitives become methods below the class. Editors and mypy know those that are
        # spelled out here; one that is left out works all the same.
        _method: Any = ...
        reschedule = as_reduction = blocked_scan = fold_storage = privatize = merge_branches = (
            _method
        )
        split = fuse = reorder = add_unit_loop = rewrite = _method
        loop_partition = merge = fission = skew = reverse = _method
        parallel = vectorize = unroll = bind = pipeline = tensorize = prefetch = _method
        cache_read = cache_write = reindex = compute_at = reverse_compute_at = _method
        compute_inline = reverse_compute_inline = decompose_reduction = rfactor = _method
        fuse_reductions = skip_neutral = rewrite_mask = precompute = accumulate_at = _method
        transform_layout = storage_align = swizzle = rolling_buffer = set_scope = _method
        set_dtype = _method
        pad_einsum = pad_for_divisibility = ensure_padding = decompose_padding = _method

    def _decided(self, choice: Choice, name: str, decision: Any) -> tuple[str, Any]:
        """A choice's name, with a suffix if it is taken, and its value."""
        if not isinstance(name, str):
            raise ScheduleError(f"a choice's name is a string, not {name!r}")
        earlier = self._whole.trace.decisions if self._whole else {}
        name = claim(name, {*earlier, *self._trace.decisions})
        if decision is UNSET:
            return name, self._search.decide(name, choice) if self._search else choice.default
        if not choice.has(decision):
            raise ScheduleError(
                f"the decision {decision!r} for {name} is not among its candidates,"
                f" {list(choice.candidates)}"
            )
        return name, decision

    def _loop(self, handle: Any) -> For:
        if not isinstance(handle, LoopHandle):
            raise ScheduleError(
                f"expected a loop, from get_loops or from an earlier step, not {handle!r}"
            )
        for loop in find(holding(self._program, handle.id), For):
            if loop.id == handle.id:
                return loop
        if handle.id in self._gone:
            raise ScheduleError(f"loop {handle.name} is gone: {self._gone[handle.id]} consumed it")
        raise ScheduleError(f"loop {handle.name} belongs to another schedule")

    def _block(self, handle: Any) -> Block:
        if not isinstance(name := handle.name if isinstance(handle, BlockHandle) else handle, str):
            raise ScheduleError(
                "expected a block or its name, not"
                f" {'loop ' * isinstance(handle, LoopHandle)}{handle!r}"
            )
        blocks = {block.name: block for block in find(holding(self._program, name), Block)}
        if name not in blocks:
            blocks = {block.name: block for block in find(self._program.body, Block)}
            raise ScheduleError(
                f"block {name} is gone: {self._gone[name]} consumed it"
                if name in self._gone
                else unknown("block", name, blocks)
            )
        return blocks[name]

    def _buffer(self, handle: Any) -> Buffer:
        name = self._block(handle).target.buffer if isinstance(handle, BlockHandle) else handle
        if not isinstance(name, str) or name not in self._program.buffers:
            raise ScheduleError(unknown("buffer", name, self._program.buffers))
        return self._program.buffers[name]

    def _resolve(self, kind: Any, value: Any, earlier: list[Any]) -> Any:
        if kind is IndexMap:
            if isinstance(value, IndexMap):
                return value
            buffer = earlier[-1]
            return trace_layout(value, buffer.dtype[stored_shape(buffer)], None)
        finders: dict[Any, Any] = {
            For: self._loop,
            Block | For: self.get,
            Block: self._block,
            Buffer: self._buffer,
            Times: lambda times: as_times(times, self._block),
            Extents: as_extents,
        }
        return finders.get(kind, as_plain)(value)

    @on_one_chunk
    def _step(self, declared: Primitive, given: Given, named: set[str]) -> Any:
        name = declared.propose.__name__
        values: list[Any] = []
        shown = [as_plain(value) for _, _, value in given]
        try:
            for at, (_, kind, value) in enumerate(given):
                values.append(self._resolve(kind, value, values))
                shown[at] = as_traced(kind, values[-1], shown[at])
            with proof_budget(ScheduleError, about=nests_named(self._program, values)):
                program, made = self._proved(declared, given, values, named)
        except (ScheduleError, ProgramError) as error:
            verdict = (
                "would change the result" if isinstance(error, Counterexample) else "is refused"
            )
            listing = printer.program(
                self._program, [value for value in values if isinstance(value, Stmt)]
            )
            call = Step(name, *by_position_and_name(given, shown, named)).summary()
            raise ScheduleError(f"{call} {verdict}: {error}\n\n{listing}") from None

        result = as_handles(made)
        new_loops = result if isinstance(result, LoopHandle) else loops_among(result)
        step = Step(name, *by_position_and_name(given, shown, named), new_loops)
        used = [value for value in values if isinstance(value, For)]
        self._advance(program, step, (*self._traced(used), step))
        return result

    def _advance(self, program: Program, step: Step, steps: tuple[Step, ...]) -> None:
        """Takes on a program that has been proved, and the whole trace that leads to it."""
        old, new = changed_nests(program, self._program), changed_nests(self._program, program)
        gone = dict.fromkeys(_identities(old) - _identities(new), step.summary())
        self._program, self._trace, self._gone = program, Trace(steps), {**self._gone, **gone}

    def _proved(
        self, declared: Primitive, given: Given, values: list[Any], named: set[str]
    ) -> tuple[Program, Any]:
        positional, keywords = by_position_and_name(given, values, named)
        try:
            return declared.apply(self._program, *positional, **dict(keywords))
        except (ScheduleError, ProgramError):
            respelled = self.copy()
            named_nests = nests_named(self._program, values)
            respelled._program, _ = _RESPELL.apply(self._program, named_nests)
            if not changed_nests(self._program, respelled._program):
                raise
            again = [
                respelled._current(old) if isinstance(old, For | Block) else old for old in values
            ]
            return respelled._proved(declared, given, again, named)

    def _current(self, old: For | Block) -> For | Block:
        return self.get(LoopHandle(old.var, old.id) if isinstance(old, For) else old.name)

    def _traced(self, used: Iterable[For]) -> tuple[Step, ...]:
        """The steps so far, and a `get_loops` for each loop that none of them gave."""
        steps = self._trace.steps
        for loop in used:
            if not any(handle.id == loop.id for step in steps for handle in step.loops_made):
                block = next(find(loop, Block)).name
                steps += (Step("get_loops", (block,), (), tuple(self.get_loops(block))),)
        return steps


def _add_primitives() -> None:
    """Makes a method of every primitive that a file of `primitives/` declares."""
    for family in pkgutil.iter_modules(primitives.__path__):
        module = importlib.import_module(f"{primitives.__name__}.{family.name}")
        for name, value in vars(module).items():
            if isinstance(value, Primitive) and value.propose.__module__ == module.__name__:
                if hasattr(Schedule, name):
                    raise TypeError(f"{module.__name__} declares {name}, which Schedule has")
                setattr(Schedule, name, method_for(value))


_add_primitives()


def _identities(body: Body) -> set[int | str]:
    return {loop.id for loop in find(body, For)} | {block.name for block in find(body, Block)}
