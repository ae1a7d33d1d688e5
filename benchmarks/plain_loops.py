"""A program's text as plain C loops, for compilers to compete on and for results to be checked by.

Only Python's `ast` reads the text, so a mistake in our own parser cannot reach both sides. Buffers
become arrays of several dimensions with constant extents, which is the form that Polly can analyse.

The arithmetic is C's. So a program must widen bytes itself, give `/` a float, keep the operands
of `//` and `%` from being negative, and use one type of float throughout.
"""

import ast
import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

C_TYPES = {
    "f32": "float",
    "f64": "double",
    **{f"i{bits}": f"int{bits}_t" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}_t" for bits in (8, 16, 32, 64)},
}
SYMBOLS = {
    "Add": "+",
    "Sub": "-",
    "Mult": "*",
    "Div": "/",
    "FloorDiv": "/",
    "Mod": "%",
    "LShift": "<<",
    "RShift": ">>",
    "BitAnd": "&",
    "BitOr": "|",
    "BitXor": "^",
    "Eq": "==",
    "NotEq": "!=",
    "Lt": "<",
    "LtE": "<=",
    "Gt": ">",
    "GtE": ">=",
    "And": "&&",
    "Or": "||",
    "Not": "!",
    "USub": "-",
}
FUNCTIONS = {
    "tir.minimum": "MIN",
    "tir.maximum": "MAX",
    **{f"tir.{name}": name for name in "sqrt exp exp2 log tanh sin cos floor".split()},
}
HEADER = [
    "#include <stdint.h>",
    "#include <tgmath.h>",
    "#undef I",  # the imaginary unit, which is also a likely name for an image
    "#define MIN(a, b) ((a) < (b) ? (a) : (b))",
    "#define MAX(a, b) ((a) > (b) ? (a) : (b))",
]

Lines = Iterable[str]


def untranslatable(node: ast.AST) -> ValueError:
    return ValueError(f"no plain C for `{ast.unparse(node) or type(node).__name__}`")


def elements(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]


def symbol(operator: ast.AST) -> str:
    if type(operator).__name__ not in SYMBOLS:
        raise untranslatable(operator)
    return SYMBOLS[type(operator).__name__]


def braced(head: str, body: Lines) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in body), "}"]


class PlainLoops:
    """One program at fixed sizes."""

    def __init__(self, text: str, sizes: Mapping[str, int]) -> None:
        self._function = ast.parse(text).body[0]
        self._sizes = dict(sizes)
        self._types = {arg.arg: arg.annotation for arg in self._function.args.args}
        # A literal with no suffix would make C compute a program of floats in doubles.
        has_doubles = any(kind.value.id == "f64" for kind in self._types.values())
        self._float_suffix = "" if has_doubles else "f"

    def parameters(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        """The type and the shape of each argument, by name."""
        return {name: (self._dtype(kind), self._shape(kind)) for name, kind in self._types.items()}

    def source(self) -> str:
        """A C file that defines `nest`."""
        arrays = [self._array(name, kind, "restrict ") for name, kind in self._types.items()]
        function = braced(f"void nest({', '.join(arrays)})", self._body(self._function.body))
        return "\n".join([*HEADER, "", *function, ""])

    def compile(self, command: Sequence[str]) -> Callable[..., None]:
        """A function of contiguous NumPy arrays, built by a compiler with its flags."""
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(folder, "nest.c"), Path(folder, "nest.so")
            source.write_text(self.source(), encoding="utf-8")
            subprocess.run([*command, "-fPIC", "-shared", "-o", library, source, "-lm"], check=True)
            function = ctypes.CDLL(str(library)).nest
        function.restype = None
        function.argtypes = [
            np.ctypeslib.ndpointer(dtype, shape=shape, flags="C_CONTIGUOUS")
            for dtype, shape in self.parameters().values()
        ]
        return function

    def _dtype(self, kind: ast.Subscript) -> np.dtype:
        letter, bits = kind.value.id[0], int(kind.value.id[1:])
        return np.dtype(f"{letter}{bits // 8}")

    def _shape(self, kind: ast.Subscript) -> tuple[int, ...]:
        return tuple(eval(ast.unparse(extent), {}, self._sizes) for extent in elements(kind.slice))

    def _array(self, name: str, kind: ast.Subscript, qualifier: str = "") -> str:
        extents = "][".join(map(str, self._shape(kind)))
        return f"{C_TYPES[kind.value.id]} {name}[{qualifier}{extents}]"

    def _body(self, statements: list[ast.stmt]) -> Iterator[str]:
        for statement in statements:
            yield from self._statement(statement)

    def _statement(self, node: ast.stmt) -> Lines:
        if isinstance(node, ast.For):
            return self._loops(node, self._body(node.body))
        if isinstance(node, ast.If):
            taken = braced(f"if ({self._expression(node.test)})", self._body(node.body))
            return taken + braced("else", self._body(node.orelse)) if node.orelse else taken
        if isinstance(node, ast.AugAssign):
            return [self._store(node.target, f"{symbol(node.op)}=", node.value)]
        if isinstance(node, ast.Assign) and len(node.targets) == 1:
            return self._assignment(node.targets[0], node.value)
        raise untranslatable(node)

    def _assignment(self, target: ast.expr, value: ast.expr) -> Lines:
        called = ast.unparse(value.func) if isinstance(value, ast.Call) else None
        if called == "tir.alloc":
            # Too large for the stack, and malloc would charge the compilers for page faults.
            return [f"static {self._array(target.id, value.args[0])};"]
        if isinstance(target, ast.Name):
            # Each `=` declares its name anew, so a running value needs `+=` and the like.
            return [f"__auto_type {self._store(target, '=', value)}"]
        if called == "tir.sum":
            return self._sum(target, value.args[0])
        return [self._store(target, "=", value)]

    def _sum(self, target: ast.expr, terms: ast.GeneratorExp) -> Lines:
        lines = [self._store(target, "+=", terms.elt)]
        for clause in reversed(terms.generators):
            for test in reversed(clause.ifs):
                lines = braced(f"if ({self._expression(test)})", lines)
            lines = self._loops(clause, lines)
        return [f"{self._expression(target)} = 0;", *lines]

    def _store(self, target: ast.expr, operator: str, value: ast.expr) -> str:
        return f"{self._expression(target)} {operator} {self._expression(value)};"

    def _loops(self, loop: ast.For | ast.comprehension, body: Lines) -> Lines:
        called, bounds = ast.unparse(loop.iter.func), loop.iter.args
        if called == "range":
            return braced(self._loop_head(loop.target.id, bounds), body)
        if called != "tir.grid":
            raise untranslatable(loop.iter)
        for variable, extent in reversed(list(zip(elements(loop.target), bounds, strict=True))):
            body = braced(self._loop_head(variable.id, [extent]), body)
        return body

    def _loop_head(self, name: str, bounds: list[ast.expr]) -> str:
        texts = [self._expression(bound) for bound in bounds[:2]]
        start, stop = texts if len(texts) == 2 else ("0", texts[0])
        step = ast.literal_eval(bounds[2]) if len(bounds) == 3 else 1
        before = "<" if step > 0 else ">"
        return f"for (int64_t {name} = {start}; {name} {before} {stop}; {name} += {step})"

    def _expression(self, node: ast.expr) -> str:
        text = self._expression
        match node:
            case ast.Name(id=name):
                return str(self._sizes[name]) if name in self._sizes else name
            case ast.Constant(value=float()):
                return repr(node.value) + self._float_suffix
            case ast.Constant(value=int()):
                return str(int(node.value))
            case ast.Subscript():
                return f"{text(node.value)}[{']['.join(map(text, elements(node.slice)))}]"
            case ast.UnaryOp():
                return f"({symbol(node.op)}{text(node.operand)})"
            case ast.BinOp():
                return self._joined(node.op, [node.left, node.right])
            case ast.BoolOp():
                return self._joined(node.op, node.values)
            case ast.Compare(ops=[operator]):
                return self._joined(operator, [node.left, *node.comparators])
            case ast.IfExp():
                return f"({text(node.test)} ? {text(node.body)} : {text(node.orelse)})"
            case ast.Call(func=ast.Name(id=name), args=[operand]) if name in C_TYPES:
                return f"({C_TYPES[name]})({text(operand)})"
            case ast.Call() if ast.unparse(node.func) in FUNCTIONS:
                return f"{FUNCTIONS[ast.unparse(node.func)]}({', '.join(map(text, node.args))})"
        raise untranslatable(node)

    def _joined(self, operator: ast.AST, operands: list[ast.expr]) -> str:
        return "(" + f" {symbol(operator)} ".join(map(self._expression, operands)) + ")"
