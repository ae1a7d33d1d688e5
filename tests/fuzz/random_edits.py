"""Edits a printed program as a careless user might.

Most edits change its result, and `rewrite` must refuse just those.
"""

import re

REPLACEMENTS = [
    (r"(?<![.\w])\d+\b(?!\.)", lambda found: str(int(found[0]) + 1)),
    (r"(?<![.\w])[1-9]\d*\b(?!\.)", lambda found: str(int(found[0]) - 1)),
    (r" < ", " <= "),
    (r" >= ", " > "),
    (r" == ", " != "),
    (r" and ", " or "),
    (r" \+ ", " - "),
    (r" // ", " % "),
    (r"for (\w+), (\w+)", r"for \2, \1"),
    (r"for (\w+), (\w+) in tir\.grid\(([^,()]+), ([^,()]+)\)", r"for \2, \1 in tir.grid(\4, \3)"),
    (r"(\w+)=([^,()]+), (\w+)=([^,()]+)", r"\1=\4, \3=\2"),
    (r"\brange\(", "range(1, "),
    (r"\brange\(", "tir.parallel("),
    (r"\brange\(", "tir.vectorized("),
    (r"\brange\(", "tir.unrolled("),
    (r"\btir\.(parallel|vectorized|unrolled)\(", "range("),
    (r"^if .*:", "if True:"),
]


def _indent(line):
    return len(line) - len(line.lstrip())


def _end_of_statement(lines, at):
    return next(
        (end for end in range(at + 1, len(lines)) if _indent(lines[end]) <= _indent(lines[at])),
        len(lines),
    )


def _with_replacement(lines, at, rng):
    text = lines[at].lstrip()
    places = [(found, new) for old, new in REPLACEMENTS for found in re.finditer(old, text)]
    if not places:
        return None
    found, new = rng.choice(places)
    text = (
        text[: found.start()]
        + (new(found) if callable(new) else found.expand(new))
        + text[found.end() :]
    )
    return [*lines[:at], " " * _indent(lines[at]) + text, *lines[at + 1 :]]


def _with_heads_exchanged(lines, at, rng):
    """A loop or a guard changes places with the one directly inside it."""
    outer, inner = lines[at : at + 2]
    if not re.match(r" *(for|if) ", inner):
        return None
    return [
        *lines[:at],
        " " * _indent(outer) + inner.lstrip(),
        " " * _indent(inner) + outer.lstrip(),
        *lines[at + 2 :],
    ]


def _with_statements_exchanged(lines, at, rng):
    second = _end_of_statement(lines, at)
    if second == len(lines) or _indent(lines[second]) != _indent(lines[at]):
        return None
    end = _end_of_statement(lines, second)
    return [*lines[:at], *lines[second:end], *lines[at:second], *lines[end:]]


def _with_fission(lines, at, rng):
    """The head of a loop or a guard is repeated after the first statement inside it."""
    second = _end_of_statement(lines, at + 1)
    return (
        [*lines[:second], lines[at], *lines[second:]]
        if second < _end_of_statement(lines, at)
        else None
    )


EDITS = [*[_with_replacement] * 3, _with_heads_exchanged, _with_statements_exchanged, _with_fission]


def edited(text, rng):
    """The text with one edit at a loop, a guard or a block's bindings.

    It is unchanged if no edit was found to apply.
    """
    lines = text.splitlines()
    heads = [at for at, line in enumerate(lines[:-1]) if re.match(r" +(for|if|with) ", line)]
    for _ in range(20 if heads else 0):
        if changed := rng.choice(EDITS)(lines, rng.choice(heads), rng):
            return "\n".join(changed)
    return text
