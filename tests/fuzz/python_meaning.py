"""Runs a drawn program's text as Python on NumPy scalars, with none of the project's code.

It adds only what docs/language.md adds to Python: a store casts as `astype` does, a reduction has a
type and an identity, and a Python number that is chosen in place of a float or an i64 has that
type.
"""

import ast
import functools
import operator
from types import SimpleNamespace

import numpy as np
from plain_python import TYPES, WORDS

MOST_ACCESSES = 20_000
SKIPPED = object()  # a term that an `if` leaves out. argmax and argmin count it.
COMBINE = {"sum": operator.add, "prod": operator.mul, "max": np.maximum, "min": np.minimum}
REDUCERS = {*COMBINE, "any", "all", "argmax", "argmin"}


class NoAnswer(Exception):
    """Python gives this program no meaning on this data, or would take too long."""


def is_float(dtype):
    return np.dtype(dtype).kind not in "biu"


def limits(dtype):
    if is_float(dtype):
        return -np.inf, np.inf
    return (
        (False, True) if np.dtype(dtype).kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )


def cast(value, dtype):
    if type(value) is dtype:
        return value
    array = np.asarray(value)
    if array.dtype == object:
        raise NoAnswer("an integer beyond 64 bits")
    if is_float(array.dtype) and np.dtype(dtype).kind in "iu":
        least, greatest = limits(dtype)
        if not least - 1 < float(value) < greatest + 1:
            raise NoAnswer("a float that its integer type cannot hold")
    return array.astype(dtype)[()]


class Type:
    def __init__(self, dtype, shape=()):
        self.dtype, self.shape = dtype, shape

    def __getitem__(self, shape):
        return Type(self.dtype, shape if isinstance(shape, tuple) else (shape,))

    def __call__(self, value):
        return cast(value, self.dtype)


class Buffer:
    def __init__(self, array, budget):
        self.array, self.dtype, self.budget = array, array.dtype.type, budget

    def checked(self, indices):
        if next(self.budget, None) is None:
            raise NoAnswer("too long")
        if min(indices if isinstance(indices, tuple) else [indices], default=0) < 0:
            raise IndexError(f"the negative index {indices}")
        return indices

    def __getitem__(self, indices):
        return self.array[self.checked(indices)]

    def __setitem__(self, indices, value):
        self.array[self.checked(indices)] = cast(value, self.dtype)


def reduce(choices, reducer, terms, dtype=None):
    """`dtype` is that of the element that takes the result, if the reduction is all of a store's
    value.
    """
    places = {at: term for at, term in enumerate(terms) if term is not SKIPPED}
    terms = list(places.values())
    if reducer in ("any", "all"):
        return any(terms) if reducer == "any" else all(terms)
    if reducer in ("argmax", "argmin"):
        # An array of a u64 and a signed integer would hold floats, in which large ones are equal.
        are_whole = not any(is_float(type(term)) for term in terms)
        array = np.array(list(map(int, terms)), object) if are_whole else np.array(terms)
        return np.int64(list(places)[getattr(np, reducer)(array)] if terms else limits(np.int64)[1])
    if dtype is None:
        if not terms or choices.have_differed:
            raise NoAnswer("a reduction whose terms do not show its type")
        dtype = np.result_type(*terms).type
        if dtype is np.bool_ and reducer in ("sum", "prod"):
            dtype = np.int64
    if is_float(dtype) and np.dtype(dtype).itemsize == 2:
        dtype = np.float32
    least, greatest = limits(dtype)
    identity = {"sum": 0, "prod": 1, "max": least, "min": greatest}[reducer]
    return functools.reduce(
        COMBINE[reducer], (cast(term, dtype) for term in terms), dtype(identity)
    )


class Choices:
    """Evaluates conditional expressions.

    The arm that is not chosen is evaluated too, only for its type.
    """

    def __init__(self):
        self.have_differed = False  # in the types of their arms

    def __call__(self, test, first, second):
        chosen = first() if test else second()
        try:
            other = second() if test else first()
        except IndexError:
            self.have_differed = True
            return chosen
        if (
            type(chosen) in (bool, int, float)
            and isinstance(other, np.generic)
            and (is_float(other.dtype) or type(other) is np.int64)
        ):
            return cast(chosen, type(other))
        self.have_differed |= type(chosen) is not type(other)
        return chosen


def of_python_numbers(plain, from_numpy):
    """NumPy would make an i64 of two Python integers."""
    return lambda a, b: plain(a, b) if {type(a), type(b)} <= {int, bool} else from_numpy(a, b)


class Calls(ast.NodeTransformer):
    """Turns reductions and conditionals into calls of the functions above."""

    def visit_Call(self, node):
        self.generic_visit(node)
        if getattr(node.func, "attr", None) not in REDUCERS:
            return node
        (terms,) = node.args
        last = terms.generators[-1]
        while last.ifs:
            terms.elt = ast.IfExp(last.ifs.pop(), terms.elt, ast.Name("SKIPPED", ast.Load()))
        return ast.Call(ast.Name("reduce", ast.Load()), [ast.Constant(node.func.attr), terms], [])

    def visit_Assign(self, node):
        self.generic_visit(node)
        match node:
            case ast.Assign([ast.Subscript(buffer)], ast.Call(ast.Name("reduce"), args)):
                args.append(ast.Attribute(buffer, "dtype", ast.Load()))
        return node

    def visit_IfExp(self, node):
        self.generic_visit(node)
        arms = [
            ast.Lambda(ast.arguments([], [], None, [], [], None, []), arm)
            for arm in (node.body, node.orelse)
        ]
        return ast.Call(ast.Name("choose", ast.Load()), [node.test, *arms], [])


def run_as_python(text, args, sizes):
    """What the arguments hold afterwards, by name."""
    budget, choices = iter(range(MOST_ACCESSES)), Choices()
    words = vars(WORDS) | {
        "alloc": lambda of: Buffer(np.zeros(of.shape, of.dtype), budget),
        "bitcast": lambda x, to: x.view(to.dtype),
        "maximum": of_python_numbers(max, np.maximum),
        "minimum": of_python_numbers(min, np.minimum),
    }
    scope = {name: Type(dtype) for name, dtype in TYPES.items()} | sizes
    scope |= {
        "tir": SimpleNamespace(**words),
        "reduce": functools.partial(reduce, choices),
        "choose": choices,
        "SKIPPED": SKIPPED,
    }
    module = ast.fix_missing_locations(Calls().visit(ast.parse(text)))
    exec(compile(module, "<program>", "exec"), scope)
    (definition,) = module.body
    scalars = {
        param.arg for param in definition.args.args if isinstance(param.annotation, ast.Name)
    }
    arrays = {name: array.copy() for name, array in args.items()}
    try:
        with np.errstate(all="ignore"):
            scope[definition.name](
                *(
                    one[()] if name in scalars else Buffer(one, budget)
                    for name, one in arrays.items()
                )
            )
    except (OverflowError, ZeroDivisionError) as error:
        raise NoAnswer(str(error)) from None
    except TypeError as error:
        # In the program, a choice between a boolean and a number is a number in both cases.
        if "numpy boolean" in str(error):
            raise NoAnswer(str(error)) from None
        raise
    return arrays
