"""Mutated programs, layouts and traces.

FUZZ_EXAMPLES sets how many of each, and makes them random.
"""

import ast
import json
import os
import re
from pathlib import Path

import pytest
from every_step import STEPS, TEXTS, text_of
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from plain_python import schedule

import tir
from tir.schedule import Trace

GOLDEN = Path(__file__).parent.parent / "schedule" / "golden"
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
fuzz = settings(
    max_examples=EXAMPLES or 300,
    derandomize=not EXAMPLES,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
pytestmark = pytest.mark.filterwarnings(
    "ignore::SyntaxWarning", "ignore::DeprecationWarning"
)  # Python's, on text like `1if`
PLAIN = """
def f(A: f16[N, 4].with_layout(lambda i, j: (j, i), pad_value=0), At: i64[N], x: f32, S: f32[()]):
    assert N % 2 == 0
    best = 0.5
    for i in range(0, N, 2):
        At[i] = tir.argmax(A[i, k] for k in range(4) if k != 1)
        if A[i, 0] > x and not i == 2:
            best = tir.maximum(best, -A[i, At[i]] ** 2)
        else:
            with tir.block("other"):
                S[()] += f32(i << 1) / len(A)
"""
PROGRAMS = [PLAIN, *TEXTS.values(), *((GOLDEN / f"{name}.txt").read_text() for name in STEPS)]
PARTS = """
0 1 -1 2 7 2**31 2**63 10**30 0.5 1e400 True None ... 1j b"" "" "local" "warp" () (1,) [] {} (i,j)
((0,8,4),) *A i j k N M A B A[0] A.shape A.dtype tir f32 i8 u64 boolean int float f32[2] tir.inf
tir.sum tir.exp tir.grid range len abs min i//2 i%3 i*j -i i<N i/2 N-1 i8(i) abs(i) min(i,3) i**2
i^j i<<70 i//0 é
""".split()
TOKENS = [
    *PARTS,
    *"( ) [ ] , : = += + - * // % ** < == . # \\ for in if else and not lambda def \0 \ud800".split(
        " "
    ),
    "\n",
    "\t",
    " ",
]
VALUES = [
    None,
    True,
    0,
    -1,
    2,
    2**70,
    0.5,
    float("nan"),
    "",
    "A",
    "C",
    "é\n",
    "shared",
    "+",
    "<",
    [],
    [[]],
    [None],
    [1, 2],
    {},
]
VALUES += [
    {"var": "i"},
    {"size": "Q"},
    {"size": "sch"},
    {"float": "nan"},
    {"loop": 0, "name": "i"},
    {"vars": [], "indices": []},
]


def mutated_text(text, random):
    """Most changes keep the syntax, so that they get past Python's own parser."""
    for _ in range(random.choice([1, 1, 2])):
        lines = text.split("\n")
        spans = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.expr)]
        node, other = random.choice(spans), ast.unparse(random.choice(spans))
        line, kind = lines[at := node.lineno - 1], random.randrange(8)
        if kind == 0:
            lines[at : at + 1] = random.choice(
                [[], [line, line], [random.choice(lines), line], [line[4:]]]
            )
        elif kind == 1:
            tokens = re.findall(r"\w+|.", line)
            tokens[random.randrange(len(tokens))] = random.choice(TOKENS)
            lines[at] = "".join(tokens)
        else:
            old, part = line[node.col_offset : node.end_col_offset], random.choice(PARTS)
            new = random.choice(
                [
                    part,
                    part,
                    other,
                    f"({old} {random.choice(['+', '*', '//', '%', '<', 'and'])} {part})",
                ]
            )
            lines[at] = line[: node.col_offset] + new + line[node.end_col_offset :]
        try:
            ast.parse(text := "\n".join(lines))
        except (SyntaxError, ValueError):
            break
    return text


def mutated_trace(text, random):
    def slots(item):
        for key, one in (
            item.items()
            if isinstance(item, dict)
            else enumerate(item)
            if isinstance(item, list)
            else ()
        ):
            yield item, key
            yield from slots(one)

    document = json.loads(text)
    for _ in range(random.choice([1, 1, 2])):
        found = list(slots(document["steps"]))
        (holder, key), (other, its) = random.choice(found), random.choice(found)
        if random.randrange(6):
            holder[key] = json.loads(
                json.dumps(
                    random.choice([other[its], random.choice(VALUES), random.choice(VALUES)])
                )
            )
        else:
            del holder[key]
    return json.dumps(document)


def check_text(text):
    try:
        program = tir.parse(text)
    except tir.Error:
        return
    assert tir.parse(str(program)) == program


def check_trace(name, text):
    try:
        trace = Trace.from_json(text)
    except tir.Error:
        return
    ast.parse(str(trace))
    assert str(Trace.from_json(trace.to_json())) == str(trace)
    try:
        trace.apply(sch := schedule(text_of(name)))
    except tir.Error:
        return
    assert tir.parse(str(sch.program)) == sch.program


def mutants(mutate, text):
    return st.randoms(use_true_random=True).map(lambda random: mutate(text, random))


INDICES = st.recursive(
    st.sampled_from(["i", "j", "N", "2", "4"]) | st.sampled_from(PARTS),
    lambda inner: st.builds(
        "({} {} {})".format, inner, st.sampled_from("+ - * // % ^ << >> & <".split()), inner
    ),
    max_leaves=4,
)
LAYOUT = "def f(A: f32[N, 4].with_layout(lambda {}: ({}){})):\n for i in range(N):\n  A[i, 0] = 1"
LAYOUTS = st.builds(
    LAYOUT.format,
    st.just("i, j") | st.sampled_from(["i", "i, i", "N, j", "i, j, k", "*i", "i, j=0", ""]),
    st.builds(str.format, st.sampled_from(["{}, i, j", "j, {}", "{}"]), INDICES),
    st.just("") | st.sampled_from(PARTS).map(", pad_value={}".format),
)


@fuzz
@given(st.one_of([mutants(mutated_text, text) for text in PROGRAMS]))
def test_programs(text):
    check_text(text)


@fuzz
@given(LAYOUTS)
def test_layouts(text):
    check_text(text)


@fuzz
@given(
    st.one_of(
        [
            st.tuples(st.just(name), mutants(mutated_trace, (GOLDEN / f"{name}.json").read_text()))
            for name in STEPS
        ]
    )
)
def test_traces(case):
    check_trace(*case)


@pytest.mark.parametrize(
    "line", ["A[0] = f32(1" + "0" * 400 + ")", "A[0x" + "f" * 5000 + "] = 1"], ids=["cast", "index"]
)
def test_a_huge_literal(line):
    with pytest.raises(tir.ProgramError, match="this constant is too large"):
        tir.parse(f"def f(A: f32[4]):\n {line}")


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ('{"vars": ["i", "i"], "indices": []}', "", "a name is repeated"),
        ("0", '"\\ufb01": 1, "fi": 2', "a name is repeated"),
        ("0", '"__debug__": 1', "not a name that Python allows"),
        ("[" * 400 + "]" * 400, "", "nests more than 100 deep"),
        (
            '{"vars": ["i", "j"], "indices": [{"var": "i"}, {"var": "j"}]}',
            f'"pad_value": {10**400}',
            "constant is too large",
        ),
    ],
    ids=["variables", "keywords", "debug", "deep", "huge"],
)
def test_odd_traces(args, keywords, message):
    step = (
        f'{{"step": "transform_layout", "args": ["A", {args}], "keywords": {{{keywords}}}, "loops":'
        " []}"
    )
    with pytest.raises(tir.ScheduleError, match=message):
        Trace.from_json(f'{{"format": "tir-trace", "version": 1, "steps": [{step}]}}').apply(
            schedule(TEXTS["copy"])
        )
