"""What `Schedule.attempt` keeps for `Schedule.explain`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tir.errors import ScheduleError
from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.ir.traversal import find
from tir.ir.tree import changed_nests

UNNAMED = "steps"  # stands for an attempt that was given no name


@dataclass(frozen=True, slots=True)
class Note:
    """An attempt changed some blocks, or was refused for them.

    It holds names only, so it can move to another Schedule.
    """

    blocks: tuple[str, ...]
    names: tuple[str, ...]  # of the attempts around it and then its own: a rule, then its parts
    refusal: str | None = None

    def renamed(self, new_names: Mapping[str, str]) -> "Note":
        """The note for an equal nest, whose blocks and buffers have other names."""
        blocks = tuple(new_names.get(block, block) for block in self.blocks)
        if self.refusal is None:
            return Note(blocks, self.names)
        refusal = re.sub(r"\w+", lambda word: new_names.get(word[0], word[0]), self.refusal)
        return Note(blocks, self.names, refusal)


Notes = tuple[Note, ...]


def reason_of(refusal: ScheduleError) -> str:
    """Its message, without the listing of the program."""
    return str(refusal).partition("\n")[0]


def notes_of_refusal(
    name: str, blocks: tuple[str, ...], inner: Notes, refusal: ScheduleError
) -> Notes:
    """What a refused attempt leaves, given the notes of the attempts inside it.

    Their steps are taken back with it, so only their refusals are still of interest.
    """
    name, reason = name or UNNAMED, reason_of(refusal)
    notes = [_as_part(note, name, blocks) for note in inner if note.refusal]
    is_passed_on = bool(notes) and notes[-1].refusal == reason  # a part's refusal, raised again
    if not is_passed_on:
        notes.append(Note(blocks, (name,), reason))
    return tuple(notes)


def notes_of_success(
    name: str, blocks: tuple[str, ...], inner: Notes, before: Program, after: Program
) -> Notes:
    """What an attempt leaves that was not refused, given the notes of the attempts inside it."""
    if not name:
        return inner
    changed = _changed_blocks(before, after)
    parts = tuple(_as_part(note, name, blocks or changed) for note in inner)
    if after is before:
        return parts
    # The blocks that it was given may be gone, as after inlining.
    return (Note(tuple(dict.fromkeys((*blocks, *changed))), (name,)), *parts)


def _as_part(note: Note, name: str, blocks: tuple[str, ...]) -> Note:
    """An inner attempt's note, as a part of the outer attempt with this name and these blocks."""
    return replace(note, names=(name, *note.names), blocks=blocks or note.blocks)


def _changed_blocks(before: Program, after: Program) -> tuple[str, ...]:
    """The blocks that are new or rewritten or, if only loops changed, those in the loops."""
    old = set(find(changed_nests(after, before), Block))
    blocks = list(find(changed_nests(before, after), Block))
    changed = [block for block in blocks if block not in old]
    return tuple(block.name for block in changed or blocks)
