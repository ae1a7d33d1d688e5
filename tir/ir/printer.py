"""Programs as text that `tir.parse` reads back."""

import base64
import json
import math
from collections.abc import Collection, Iterable
from typing import Any

from tir.ir.arith import interval, is_affine
from tir.ir.deferred import TEXT_OF
from tir.ir.dtypes import boolean, i64, index
from tir.ir.expr import (
    Const,
    Expr,
    Load,
    Op,
    Scalar,
    Size,
    Value,
    Var,
    const,
    dtype_of,
    is_const,
    is_held_by,
)
from tir.ir.nodes import Stmt
from tir.ir.operators import COMPARISONS, LOGIC, REDUCERS
from tir.ir.program import Buffer, IndexMap, Program
from tir.ir.stack import recursive
from tir.ir.stmt import Block, Body, For, Unravel, plain_axes
from tir.ir.traversal import variables
from tir.ir.tree import fresh, touched

_LEVELS = [("select",), ("or",), ("and",), ("not",), tuple(COMPARISONS), ("|",), ("^",), ("&",),
           ("<<", ">>"), ("+", "-"), ("*", "/", "//", "%"), ("neg", "~"), ("**",)]  # fmt: skip
PRECEDENCE = {name: level for level, names in enumerate(_LEVELS) for name in names}
ATOM = len(_LEVELS)


def expression(expr: Expr, least: int = 0) -> str:
    """The text, in parentheses if it binds less tightly than `least`."""
    return _bare(expr, least) if dtype_of(expr).kind == "b" else _operand(expr, least)


def _operand(expr: Expr, least: int = 0) -> str:
    return f"{dtype_of(expr)}({_bare(expr)})" if _needs_cast(expr) else _bare(expr, least)


def _stored(expr: Expr, least: int = 0) -> str:
    """A store does not care which type a number has, so long as that holds it."""
    return _bare(expr, least) if _only_literals_differ(expr) else expression(expr, least)


@recursive
def _needs_cast(expr: Expr) -> bool:
    """Whether in Python the text could have another type than the expression has."""
    match expr:
        case Op("select", (_, *arms), dtype) if any(dtype_of(arm) is not dtype for arm in arms):
            is_absorbing = not dtype.weak and (dtype.is_float or dtype is i64)
            return not (is_absorbing and _only_literals_differ(expr))
        case Op("**", (_, exponent), dtype) if dtype is index:
            return bool(interval(exponent)[0] < 0)
        case Op("not" | "and" | "or" as name, args, dtype) if dtype is boolean:
            return name == "not" or any(
                dtype_of(arg) is not boolean or _needs_cast(arg) for arg in args
            )
    return False


def _only_literals_differ(expr: Expr) -> bool:
    """Whether this is a selection whose arms have its type, or are Python's constants that its type
    holds.
    """
    if not isinstance(expr, Op) or expr.name != "select":
        return False
    others = [arm for arm in expr.args[1:] if dtype_of(arm) is not expr.dtype]
    return len(others) < 2 and all(
        is_const(arm) and dtype_of(arm).weak and is_held_by(arm, expr.dtype) for arm in others
    )


@recursive
def _bare(expr: Expr, least: int = 0) -> str:
    level, inner = (
        ATOM,
        expression if isinstance(expr, Op) and expr.name in (*LOGIC, "cast") else _operand,
    )
    match expr:
        case int() | Const():
            text = _constant(expr)
            level = PRECEDENCE["neg"] if text.startswith("-") else ATOM
        case Var(name) | Size(name) | Scalar(name):
            text = name
        case Load(buffer, indices):
            text = f"{buffer}[{_indices(indices) or '()'}]"
        case Op("select", (test, then, otherwise)):
            text, level = f"{inner(then, 1)} if {expression(test, 1)} else {inner(otherwise)}", 0
        case Op("neg" | "~" | "not" as name, (operand,)):
            level = PRECEDENCE[name]
            text = {"neg": "-", "~": "~", "not": "not "}[name] + inner(operand, level)
        case Op(name, (left, right)) if name in PRECEDENCE:
            level = PRECEDENCE[name]
            first, second = level + (name == "**" or name in COMPARISONS), level + (name != "**")
            text = f"{inner(left, first)} {name} {inner(right, second)}"
        case Op(name, args, dtype):
            text = f"{dtype if name == 'cast' else name if name == 'abs' else f'tir.{name}'}({', '.join(map(inner, args))})"
    return f"({text})" if level < least else text


def _constant(constant: Const | int) -> str:
    if isinstance(constant, int):
        return str(constant)
    value, dtype, text = constant.value, constant.dtype, constant.text
    if dtype.is_float and not math.isfinite(value):
        text = 'float("nan")' if math.isnan(value) else text.replace("inf", "tir.inf")
    elif dtype.is_float and const(short := float(str(dtype.dtype.type(value))), dtype) == constant:
        text = repr(short)
    return text if dtype.weak else f"{dtype}({text})"


def _indices(indices: Iterable[Expr]) -> str:
    """Where an integer is due, its cast to an index goes without saying."""
    bare = [
        (
            one.args[0]
            if isinstance(one, Op) and one.name == "cast" and dtype_of(one.args[0]).is_integer
            else one
        )
        for one in indices
    ]
    return ", ".join(map(expression, bare))


def _tuple(items: Collection[object]) -> str:
    return f"({', '.join(map(str, items))}{',' * (len(items) == 1)})"


def _type(of: Buffer | Scalar) -> str:
    if isinstance(of, Scalar):
        return str(of.dtype)
    text = f"{of.dtype}[{', '.join(map(expression, of.shape)) or '()'}]"
    if of.layout is None:
        return text
    fill = "" if of.layout.pad_value is None else f", pad_value={of.layout.pad_value}"
    return f"{text}.with_layout({layout_text(of.layout)}{fill})"


def layout_text(layout: IndexMap) -> str:
    return (
        f'"{layout.xla}"'
        if layout.xla
        else f"lambda {', '.join(layout.vars)}: {_tuple(layout.indices)}"
    )


def _all(tests: Iterable[Expr]) -> str:
    return " and ".join(expression(test, PRECEDENCE["and"] + 1) for test in tests)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _under(tests: tuple[Expr, ...], lines: list[str]) -> list[str]:
    return (
        [f"if {_all(tests) if len(tests) > 1 else tests[0]}:", *_indented(lines)]
        if tests
        else lines
    )


class _Printer:
    def __init__(self, marked: Collection[Stmt] = ()) -> None:
        self.marked = {id(stmt) for stmt in marked}
        self.blocks: set[str] = set()

    def body(self, body: Body, names: tuple[str, ...]) -> list[str]:
        return [line for stmt in body for line in self.statement(stmt, names)]

    def statement(self, stmt: Stmt, names: tuple[str, ...]) -> list[str]:
        """`names` are the variables that a block written here gets as its axes."""
        match stmt:
            case Block():
                lines = self.block(stmt, names, [])
            case For() if found := self.generator(stmt, names):
                lines = self.block(found[0], names, found[1])
            case For():
                lines = self.loop(stmt, names)
            case Unravel(pieces, own, extents, body):
                inner = self.body(body, (*(name for name in names if name not in pieces), *own))
                lines = [
                    f"for {', '.join(own)} in tir.unravel({_tuple(pieces)}, {_tuple(extents)}):",
                    *_indented(inner),
                ]
            case _:
                lines = [object.__repr__(stmt)]
        return [f"{lines[0]}  # <--", *lines[1:]] if id(stmt) in self.marked else lines

    def is_plain(self, loop: Stmt) -> bool:
        return (
            isinstance(loop, For)
            and loop.kind == "serial"
            and not _annotations(loop)
            and id(loop) not in self.marked
        )

    def chain(self, loop: For) -> list[For]:
        """The plain loops that stand directly in one another, from this one on."""
        loops: list[Any] = [loop] if self.is_plain(loop) else []
        while loops and len(loops[-1].body) == 1 and self.is_plain(loops[-1].body[0]):
            loops.append(loops[-1].body[0])
        return loops

    def generator(self, loop: For, names: tuple[str, ...]) -> tuple[Block, list[For]] | None:
        """The block and its loops, if they can be written as one reduction."""
        loops = self.chain(loop)
        own = tuple(one.var for one in loops)
        match loops and loops[-1].body:
            case [Block() as block] if (
                block.over == own
                and block.axes == plain_axes((*names, *own))
                and id(block) not in self.marked
            ):
                reads = touched((block.value, block.when, [(one.start, one.stop) for one in loops]))
                is_plain = (
                    block.target.buffer not in reads
                    and not touched(block.target.indices)
                    and not set(block.when) & set(block.where)
                )
                if (
                    is_plain
                    and all(map(is_affine, block.where))
                    and not variables(block.where) & set(own)
                ):
                    return block, loops
        return None

    def loop(self, loop: For, names: tuple[str, ...]) -> list[str]:
        grid: list[For] = []
        for one in self.chain(loop):
            own = tuple(outer.var for outer in grid)
            if (
                one.start != 0
                or variables(one.stop) & set(own)
                or self.generator(one, (*names, *own))
            ):
                break
            grid.append(one)
        own = tuple(one.var for one in grid) if len(grid) > 1 else (loop.var,)
        over = f"tir.grid({_indices(one.stop for one in grid)})" if len(grid) > 1 else _range(loop)
        body = self.body((grid or [loop])[-1].body, (*names, *own))
        return [f"for {', '.join(own)} in {over}:", *_indented(_annotations(loop) + body)]

    def block(self, block: Block, names: tuple[str, ...], reduction: list[For]) -> list[str]:
        is_named = block.name != fresh(block.target.buffer, self.blocks)
        self.blocks.add(block.name)
        opening, target = (
            f"with tir.block({json.dumps(block.name, ensure_ascii=False)}",
            block.target,
        )
        if reduction:
            clauses = "".join(f" for {loop.var} in {_range(loop)}" for loop in reduction) + (
                f" if {_all(block.when)}" if block.when else ""
            )
            line = f"{target} = tir.{block.reducer}({_stored(block.value, 1)}{clauses})"
        elif block.over:
            over = block.over[0] if len(block.over) == 1 else _tuple(block.over)
            line = f"{target} = tir.{block.reducer}({_stored(block.value)}, over={over})"
        elif block.reducer in ("max", "min"):
            line = f"{target} = tir.{REDUCERS[block.reducer]}({target}, {_stored(block.value)})"
        elif block.reducer:
            line = f"{target} {REDUCERS[block.reducer]}= {_stored(block.value)}"
        else:  # a store to the value's own type is all the cast that it needs
            line = (
                f"{target} ="
                f" {_bare(block.value) if dtype_of(block.value) is target.dtype else _stored(block.value)}"
            )
        # Written bare, a block gets the loops as its axes, and its guards are sorted by whether
        # they are affine.
        is_bare = (
            not block.over
            and block.axes == plain_axes(names)
            and all(map(is_affine, block.where))
            and not any(map(is_affine, block.when))
        )
        if reduction or is_bare:
            return _under(
                block.where + (() if reduction else block.when),
                [f"{opening}):", f"    {line}"] if is_named else [line],
            )
        axes = ", ".join(f"{axis.name}={axis.value}" for axis in block.axes) or "()"
        return _under(block.where, [f"{opening}, {axes}):", *_indented(_under(block.when, [line]))])


def _annotations(loop: For) -> list[str]:
    lines = [f'tir.bind("{loop.kind}")'] * bool(loop.axis) + [
        f"tir.pipeline(stages={loop.stages})"
    ] * (loop.stages > 1)
    lines += [f"tir.prefetch({buffer}, ahead={ahead})" for buffer, ahead in loop.prefetches]
    return lines + [f'tir.tensorize("{loop.intrinsic}")'] * bool(loop.intrinsic)


def _range(loop: For) -> str:
    bounds = _indices([loop.stop] if loop.start == 0 else [loop.start, loop.stop])
    return (
        f"range({bounds})" if loop.kind == "serial" or loop.axis else f"tir.{loop.kind}({bounds})"
    )


def statement(stmt: Stmt) -> str:
    return "\n".join(_Printer().statement(stmt, ()))


def program(of: Program, marked: Collection[Stmt] | None = None) -> str:
    """The program's text.

    With `marked`, it is for a reader: an arrow is beside each of those, and constants are left out.
    """
    lines = [f"assert {test}" for test in of.assumptions] + [
        f"tir.assume_finite({', '.join(of.finite)})"
    ] * bool(of.finite)
    for buffer in of.constants:
        data = f'"{base64.b64encode(buffer.data).decode()}"' if marked is None else "..."
        lines.append(f"{buffer.name} = tir.constant({_type(buffer)}, {data})")
    for buffer in of.temporaries:
        scope = "" if buffer.scope == "global" else f', "{buffer.scope}"'
        storage = "".join(
            f", {key}={value}"
            for key, value in (
                ("real", buffer.real),
                ("align", buffer.align),
                ("swizzle", buffer.swizzle),
            )
            if value
        )
        lines.append(f"{buffer.name} = tir.alloc({_type(buffer)}{scope}{storage})")
    lines += _Printer(marked or ()).body(of.body, ())
    signature = ", ".join(f"{param.name}: {_type(param)}" for param in of.params)
    return "\n".join([f"def {of.name}({signature}):", *_indented(lines or ["pass"])])


@TEXT_OF.define
def _text_of(node: Value | Stmt | Program, marked: Collection[Stmt] | None = None) -> str:
    if isinstance(node, Program):
        return program(node, marked)
    return statement(node) if isinstance(node, Stmt) else expression(node)
