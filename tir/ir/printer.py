"""Programs as text that `tir.parse` reads back."""

import base64
import json
import math
from collections.abc import Collection, Iterable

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
from tir.ir.operators import COMPARISONS, LOGIC, OPERATORS, REDUCERS, Precedence
from tir.ir.program import Buffer, IndexMap, Program
from tir.ir.stack import recursive
from tir.ir.stmt import Block, Body, For, Unravel, plain_axes
from tir.ir.traversal import variables
from tir.ir.tree import fresh, touched

# Of what is not written as a call. Lowering adds operators of its own, which are shown as calls.
PRECEDENCE = {row.name: row.precedence for row in OPERATORS.values() if row.precedence is not None}
PRECEDENCE["select"] = Precedence.CONDITIONAL
_PREFIXES = {"neg": "-", "~": "~", "not": "not "}
LOOSEST, ATOM = Precedence.CONDITIONAL, Precedence.ATOM
ABOVE_CONDITIONAL = Precedence.OR


def expression(expr: Expr, least: int = LOOSEST) -> str:
    """The text, in parentheses if it binds less tightly than `least`."""
    return _bare(expr, least) if dtype_of(expr).kind == "b" else _operand(expr, least)


def _operand(expr: Expr, least: int = LOOSEST) -> str:
    """The text for a place where the expression's type matters."""
    return f"{dtype_of(expr)}({_bare(expr)})" if _needs_cast(expr) else _bare(expr, least)


def _stored(expr: Expr, least: int = LOOSEST) -> str:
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
        case Op("not", _, dtype):
            return dtype is boolean
        case Op("and" | "or", args, dtype) if dtype is boolean:
            return any(dtype_of(arg) is not boolean or _needs_cast(arg) for arg in args)
    return False


def _only_literals_differ(expr: Expr) -> bool:
    """Whether it is a selection whose type is that of one arm, and holds the other's literal."""
    if not isinstance(expr, Op) or expr.name != "select":
        return False
    others = [arm for arm in expr.args[1:] if dtype_of(arm) is not expr.dtype]
    if len(others) == 2:
        return False
    return all(
        is_const(arm) and dtype_of(arm).weak and is_held_by(arm, expr.dtype) for arm in others
    )


@recursive
def _bare(expr: Expr, least: int = LOOSEST) -> str:
    """The text, with no cast around it."""
    text, precedence = _text_and_precedence(expr)
    return f"({text})" if precedence < least else text


def _text_and_precedence(expr: Expr) -> tuple[str, int]:
    match expr:
        case int() | Const():
            text = _constant(expr)
            return text, Precedence.UNARY if text.startswith("-") else ATOM
        case Var(name) | Size(name) | Scalar(name):
            return name, ATOM
        case Load(buffer, indices):
            return f"{buffer}[{_indices(indices) or '()'}]", ATOM
        case Op("select", (test, then, otherwise)):
            first = _operand(then, ABOVE_CONDITIONAL)
            condition = expression(test, ABOVE_CONDITIONAL)
            return f"{first} if {condition} else {_operand(otherwise)}", Precedence.CONDITIONAL
        case Op("cast", (operand,), dtype):
            return f"{dtype}({expression(operand)})", ATOM
        case Op("bitcast", (operand,), dtype):
            # A buffer may be named as the type is, and would hide the bare name here.
            return f"tir.bitcast({_operand(operand)}, tir.{dtype})", ATOM
    assert isinstance(expr, Op)
    return _operator(expr.name, expr.args)


def _operator(name: str, args: tuple[Expr, ...]) -> tuple[str, int]:
    precedence = PRECEDENCE.get(name)
    if precedence is None:
        function = name if name == "abs" else f"tir.{name}"
        return f"{function}({', '.join(map(_operand, args))})", ATOM
    text_of = expression if name in LOGIC else _operand
    if len(args) == 1:
        return _PREFIXES[name] + text_of(args[0], precedence), precedence
    # Comparisons would form a chain, and ** groups from the right. All others group from the left.
    left = text_of(args[0], precedence + 1 if name == "**" or name in COMPARISONS else precedence)
    right = text_of(args[1], precedence if name == "**" else precedence + 1)
    return f"{left} {name} {right}", precedence


def _constant(constant: Const | int) -> str:
    if isinstance(constant, int):
        return str(constant)
    value, dtype, text = constant.value, constant.dtype, constant.text
    if dtype.is_float and not math.isfinite(value):
        text = 'float("nan")' if math.isnan(value) else text.replace("inf", "tir.inf")
    elif dtype.is_float:
        shortest = float(str(dtype.dtype.type(value)))
        if const(shortest, dtype) == constant:
            text = repr(shortest)
    return text if dtype.weak else f"{dtype}({text})"


def _indices(indices: Iterable[Expr]) -> str:
    return ", ".join(map(_index, indices))


def _index(expr: Expr) -> str:
    """Where an integer is due, its cast to an index goes without saying."""
    match expr:
        case Op("cast", (operand,)) if dtype_of(operand).is_integer:
            return expression(operand)
    return expression(expr)


def _tuple(items: Collection[object]) -> str:
    text = ", ".join(map(str, items))
    return f"({text},)" if len(items) == 1 else f"({text})"


def _type(of: Buffer | Scalar) -> str:
    if isinstance(of, Scalar):
        return str(of.dtype)
    text = f"{of.dtype}[{', '.join(map(expression, of.shape)) or '()'}]"
    if of.layout is None:
        return text
    fill = "" if of.layout.pad_value is None else f", pad_value={of.layout.pad_value}"
    return f"{text}.with_layout({layout_text(of.layout)}{fill})"


def layout_text(layout: IndexMap) -> str:
    if layout.xla:
        return f'"{layout.xla}"'
    return f"lambda {', '.join(layout.vars)}: {_tuple(layout.indices)}"


def _all(tests: Iterable[Expr]) -> str:
    return " and ".join(expression(test, Precedence.AND + 1) for test in tests)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _under(tests: tuple[Expr, ...], lines: list[str]) -> list[str]:
    if not tests:
        return lines
    condition = _all(tests) if len(tests) > 1 else tests[0]
    return [f"if {condition}:", *_indented(lines)]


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
            case For():
                found = self.generator(stmt, names)
                lines = self.block(found[0], names, found[1]) if found else self.loop(stmt, names)
            case Unravel(pieces, own, extents, body):
                kept = [name for name in names if name not in pieces]
                head = f"for {', '.join(own)} in tir.unravel({_tuple(pieces)}, {_tuple(extents)}):"
                lines = [head, *_indented(self.body(body, (*kept, *own)))]
            case _:
                lines = [object.__repr__(stmt)]
        if id(stmt) in self.marked:
            return [f"{lines[0]}  # <--", *lines[1:]]
        return lines

    def is_plain(self, loop: For) -> bool:
        return loop.kind == "serial" and not _annotations(loop) and id(loop) not in self.marked

    def chain(self, loop: For) -> list[For]:
        """The plain loops that stand directly in one another, from this one on."""
        loops: list[For] = []
        body: Body = (loop,)
        while len(body) == 1 and isinstance(body[0], For) and self.is_plain(body[0]):
            loops.append(body[0])
            body = body[0].body
        return loops

    def generator(self, loop: For, names: tuple[str, ...]) -> tuple[Block, list[For]] | None:
        """The block and its loops, if they can be written as one reduction over a generator."""
        loops = self.chain(loop)
        match loops[-1].body if loops else ():
            case [Block() as block] if id(block) not in self.marked:
                if _is_generator(block, loops, names):
                    return block, loops
        return None

    def grid(self, loop: For, names: tuple[str, ...]) -> list[For]:
        """The loops, from this one on, that one `tir.grid` can stand for."""
        loops: list[For] = []
        for one in self.chain(loop):
            outer = tuple(other.var for other in loops)
            is_rectangular = one.start == 0 and not variables(one.stop) & set(outer)
            if not is_rectangular or self.generator(one, (*names, *outer)):
                break
            loops.append(one)
        return loops

    def loop(self, loop: For, names: tuple[str, ...]) -> list[str]:
        loops = self.grid(loop, names) or [loop]
        own = tuple(one.var for one in loops)
        over = _range(loop)
        if len(loops) > 1:
            over = f"tir.grid({_indices(one.stop for one in loops)})"
        body = _annotations(loop) + self.body(loops[-1].body, (*names, *own))
        return [f"for {', '.join(own)} in {over}:", *_indented(body)]

    def block(self, block: Block, names: tuple[str, ...], reduction: list[For]) -> list[str]:
        """`reduction` has the loops that become its generator, if it is written with one."""
        has_default_name = block.name == fresh(block.target.buffer, self.blocks)
        self.blocks.add(block.name)
        name = json.dumps(block.name, ensure_ascii=False)
        if reduction:
            line, guards = _reduction(block, reduction), block.where
        elif _is_bare(block, names):
            line, guards = _assignment(block), block.where + block.when
        else:
            axes = ", ".join(f"{axis.name}={axis.value}" for axis in block.axes) or "()"
            inside = _under(block.when, [_assignment(block)])
            return _under(block.where, [f"with tir.block({name}, {axes}):", *_indented(inside)])
        if has_default_name:
            return _under(guards, [line])
        return _under(guards, [f"with tir.block({name}):", *_indented([line])])


def _is_generator(block: Block, loops: list[For], names: tuple[str, ...]) -> bool:
    """Whether a reduction over a generator would read back as this block in these loops."""
    own = tuple(loop.var for loop in loops)
    if block.over != own or block.axes != plain_axes((*names, *own)):
        return False
    read = touched((block.value, block.when, [(loop.start, loop.stop) for loop in loops]))
    if block.target.buffer in read or touched(block.target.indices):
        return False
    # `where` goes around the statement, and `when` into the generator.
    if set(block.when) & set(block.where) or variables(block.where) & set(own):
        return False
    return all(map(is_affine, block.where))


def _is_bare(block: Block, names: tuple[str, ...]) -> bool:
    """Whether a block would read back from its assignment alone.

    The parser gives such a block the loops as its axes, and puts just its affine guards in `where`.
    """
    has_plain_axes = not block.over and block.axes == plain_axes(names)
    has_sorted_guards = all(map(is_affine, block.where)) and not any(map(is_affine, block.when))
    return has_plain_axes and has_sorted_guards


def _reduction(block: Block, loops: list[For]) -> str:
    parts = [_stored(block.value, ABOVE_CONDITIONAL)]
    parts += [f"for {loop.var} in {_range(loop)}" for loop in loops]
    if block.when:
        parts.append(f"if {_all(block.when)}")
    return f"{block.target} = tir.{block.reducer}({' '.join(parts)})"


def _assignment(block: Block) -> str:
    target, value = block.target, block.value
    if block.over:
        over = block.over[0] if len(block.over) == 1 else _tuple(block.over)
        return f"{target} = tir.{block.reducer}({_stored(value)}, over={over})"
    if block.reducer in ("max", "min"):
        return f"{target} = tir.{REDUCERS[block.reducer]}({target}, {_stored(value)})"
    if block.reducer:
        return f"{target} {REDUCERS[block.reducer]}= {_stored(value)}"
    if dtype_of(value) is target.dtype:  # the store is all the cast that the value needs
        return f"{target} = {_bare(value)}"
    return f"{target} = {_stored(value)}"


def _annotations(loop: For) -> list[str]:
    lines = []
    if loop.axis:
        lines.append(f'tir.bind("{loop.kind}")')
    if loop.stages > 1:
        lines.append(f"tir.pipeline(stages={loop.stages})")
    for buffer, ahead in loop.prefetches:
        lines.append(f"tir.prefetch({buffer}, ahead={ahead})")
    if loop.intrinsic:
        lines.append(f'tir.tensorize("{loop.intrinsic}")')
    return lines


def _range(loop: For) -> str:
    bounds = _indices([loop.stop] if loop.start == 0 else [loop.start, loop.stop])
    function = "range" if loop.kind == "serial" or loop.axis else f"tir.{loop.kind}"
    return f"{function}({bounds})"


def _allocation(buffer: Buffer) -> str:
    args = [_type(buffer)]
    if buffer.scope != "global":
        args.append(f'"{buffer.scope}"')
    keywords = {"real": buffer.real, "align": buffer.align, "swizzle": buffer.swizzle}
    args += [f"{key}={value}" for key, value in keywords.items() if value]
    return f"{buffer.name} = tir.alloc({', '.join(args)})"


def statement(stmt: Stmt) -> str:
    return "\n".join(_Printer().statement(stmt, ()))


def program(of: Program, marked: Collection[Stmt] | None = None) -> str:
    """The program's text.

    With `marked`, it is for a reader: an arrow is beside each of those, and constants are left out.
    """
    lines = [f"assert {test}" for test in of.assumptions]
    if of.finite:
        lines.append(f"tir.assume_finite({', '.join(of.finite)})")
    for buffer in of.constants:
        data = f'"{base64.b64encode(buffer.data).decode()}"' if marked is None else "..."
        lines.append(f"{buffer.name} = tir.constant({_type(buffer)}, {data})")
    lines += map(_allocation, of.temporaries)
    lines += _Printer(marked or ()).body(of.body, ())
    signature = ", ".join(f"{param.name}: {_type(param)}" for param in of.params)
    return "\n".join([f"def {of.name}({signature}):", *_indented(lines or ["pass"])])


@TEXT_OF.define
def _text_of(node: Value | Stmt | Program, marked: Collection[Stmt] | None = None) -> str:
    if isinstance(node, Program):
        return program(node, marked)
    return statement(node) if isinstance(node, Stmt) else expression(node)
