"""The text of `Schedule.explain`."""

import re
import textwrap
from collections import defaultdict
from dataclasses import dataclass

from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import Block, Body
from tir.ir.traversal import find
from tir.ir.tree import touched
from tir.schedule.estimates import likely_work
from tir.schedule.explanation.bottlenecks import bottlenecks
from tir.schedule.explanation.notes import Note, Notes
from tir.targets.target import Target

WIDTH = 100
MOST_ENTRIES = 20  # past this, the nests with the least work are only counted
MOST_NAMES = 4  # in one list of blocks


class Explanation(str):
    """Text that a prompt or a notebook shows as it prints, without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


@dataclass
class _Entry:
    """What is said of one nest, and of the later ones of which the same holds."""

    nests: list[Stmt]
    lines: list[tuple[str, str]]  # a label and its text

    @property
    def work(self) -> int:
        return sum(map(likely_work, self.nests))


def explanation(program: Program, nests: Body, notes: Notes, target: Target) -> Explanation:
    """An entry for each kind of nest among `nests`, in the program's order."""
    entries = _entries(program, nests, notes, target)
    hidden = sorted(entries, key=lambda entry: -entry.work)[MOST_ENTRIES:]
    hidden_ids = set(map(id, hidden))
    paragraphs = [_paragraph(entry) for entry in entries if id(entry) not in hidden_ids]
    if hidden:
        count = sum(len(entry.nests) for entry in hidden)
        paragraphs.append(f"{count} more with less work; explain(block) shows any block's nest")
    if nests == program.body:
        paragraphs += _refusals_of_no_nest(program, notes)
    return Explanation("\n".join(paragraphs) or "the program has no statements")


def _entries(program: Program, nests: Body, notes: Notes, target: Target) -> list[_Entry]:
    positions = defaultdict(list)
    for position, note in enumerate(notes):
        for block in note.blocks:
            positions[block].append(position)

    entries: dict[str, _Entry] = {}
    for nest in nests:
        own_positions = {position for block in _blocks(nest) for position in positions[block]}
        own_notes = [notes[position] for position in sorted(own_positions)]
        refusals = _refusals(own_notes)
        limits = [_shortened(limit, refusals) for limit in bottlenecks(program, nest, target)]
        lines = [("rules", _rules_taken(own_notes))]
        lines += [("refused", refusal) for refusal in refusals]
        lines += [("limit", limit) for limit in limits]

        names = {*_blocks(nest), *touched(nest)}
        names.update(block for note in own_notes for block in note.blocks)
        entries.setdefault(_pattern(lines, names), _Entry([], lines)).nests.append(nest)
    return list(entries.values())


def _blocks(root: object) -> list[str]:
    return [block.name for block in find(root, Block)]


def _rules_taken(notes: list[Note]) -> str:
    """Such as "inlining, then loops (threads, vectors)"."""
    parts_by_rule: dict[str, list[str]] = {}
    for note in notes:
        if note.refusal is None:
            rule, *parts = note.names
            parts_by_rule.setdefault(rule, []).extend(parts)
    taken = [
        f"{rule} ({', '.join(dict.fromkeys(parts))})" if parts else rule
        for rule, parts in parts_by_rule.items()
    ]
    return ", then ".join(taken) or "none"


def _refusals(notes: list[Note]) -> list[str]:
    texts = [f"{', '.join(note.names)}: {note.refusal}" for note in notes if note.refusal]
    return list(dict.fromkeys(texts))


def _shortened(limit: str, refusals: list[str]) -> str:
    """A limit without its reason, if a refusal has just given that."""
    what, _, reason = limit.partition(": ")
    if reason and any(refusal.endswith(reason) for refusal in refusals):
        return f"{what}, for the reason above"
    return limit


def _refusals_of_no_nest(program: Program, notes: Notes) -> list[str]:
    """Lines for the refused attempts that named no block, or whose blocks are gone."""
    present = set(_blocks(program.body))
    refusals = _refusals([note for note in notes if present.isdisjoint(note.blocks)])
    if not refusals:
        return []
    return ["other attempts", *(_line("refused", refusal) for refusal in refusals)]


def _pattern(lines: list[tuple[str, str]], names: set[str]) -> str:
    """The text with the names blanked, so that the layers of a network are one entry."""
    text = "\n".join(text for _, text in lines)
    return re.sub(r"\w+", lambda word: "_" if word[0] in names else word[0], text)


def _paragraph(entry: _Entry) -> str:
    first, *alike = entry.nests
    title = f"nest of {_listed(_blocks(first))}"
    if alike:
        title += f" (and {len(alike)} alike: {_listed([_blocks(nest)[0] for nest in alike])})"
    return "\n".join([title, *(_line(label, text) for label, text in entry.lines)])


def _listed(names: list[str]) -> str:
    return ", ".join(names if len(names) <= MOST_NAMES else [*names[:MOST_NAMES], "..."])


def _line(label: str, text: str) -> str:
    margin = f"  {label:<9}"
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=margin,
        subsequent_indent=" " * len(margin),
        break_long_words=False,
        break_on_hyphens=False,
    )
