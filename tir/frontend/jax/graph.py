"""A jaxpr as a graph of tensors. Calls are inlined."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tir.errors import ProgramError
from tir.frontend.jax.control import CONTROL
from tir.frontend.jax.primitives import PRIMITIVES
from tir.frontend.jax.values import Equation, element_type, shape_of
from tir.frontend.operators.graph import Tensor, named
from tir.frontend.operators.maps import constant
from tir.ir.stack import recursive

# These primitives only call a jaxpr.
CALLS = {
    "jit",
    "remat2",
    "closed_call",
    "eval_jaxpr",
    "custom_jvp_call",
    "custom_vjp_call",
    "xla_metadata_call",
}
# These give their operands back.
IDENTITIES = {
    "stop_gradient",
    "copy",
    "name",
    "optimization_barrier",
    "device_put",
    "sharding_constraint",
    "xla_metadata_value",
}
# A temporary is named after its primitive, unless that name is long or is a word of the language.
TEMPORARY_NAMES = {
    "dot_general": "dot",
    "conv_general_dilated": "conv",
    "convert_element_type": "cast",
    "select_n": "select",
    "layout_constraint": "laid_out",
    "and": "both",
    "or": "either",
    "not": "negation",
    "abs": "magnitude",
    "while": "loop",
}


class _Refusal(NamedTuple):
    reason: str
    place: str  # in the user's source
    primitive: str | None = None  # if the reason is that it is unknown


class _Refused(ProgramError):
    """It also stands for the values that it prevents, as only those that are needed count."""

    def __init__(self, *refusals: _Refusal) -> None:
        self.refusals = tuple(dict.fromkeys(refusals))
        unknown = sorted({one.primitive for one in refusals if one.primitive})
        lines = []
        if unknown:
            noun = "primitive" if len(unknown) == 1 else "primitives"
            lines.append(f"from_jax does not support the JAX {noun} {', '.join(unknown)}")
        for reason, place, primitive in self.refusals:
            where = f", at {place}" if place else ""
            if where or not primitive:
                lines.append(f"  {primitive}{where}" if primitive else reason + where)
        super().__init__("\n".join(lines))

    def placed(self, call: str) -> "_Refused":
        """Inside JAX's own functions there is no line of the user's, so that of the call serves."""
        return _Refused(*(one._replace(place=one.place or call) for one in self.refusals))


Value = Tensor | _Refused


def results(called: Any, arguments: Sequence[Tensor]) -> list[Tensor]:
    """The results of a jaxpr, closed or not."""
    return _all_tensors(_values(called, arguments))


def _all_tensors(values: Sequence[Value]) -> list[Tensor]:
    refusals = [one for value in values if isinstance(value, _Refused) for one in value.refusals]
    if refusals:
        raise _Refused(*refusals)
    return [value for value in values if isinstance(value, Tensor)]


@recursive
def _values(called: Any, arguments: Sequence[Value]) -> list[Value]:
    jaxpr = getattr(called, "jaxpr", called)
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    for var, array in zip(jaxpr.constvars, getattr(called, "consts", ()), strict=True):
        values[var] = _constant(var, array)

    def read(var: Any) -> Value:
        is_literal = hasattr(var, "val")
        return _constant(var, var.val) if is_literal else values[var]

    for equation in jaxpr.eqns:
        made = _equation(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, made, strict=True))
    return list(map(read, jaxpr.outvars))


def _constant(var: Any, array: Any) -> Value:
    try:
        dtype = element_type(var.aval.dtype, "a constant")
    except ProgramError as error:
        return _Refused(_Refusal(str(error), ""))
    return constant(np.asarray(array, dtype.dtype), dtype)


def _equation(equation: Any, inputs: Sequence[Value]) -> Sequence[Value]:
    """The results of one equation of a jaxpr."""
    name, params = equation.primitive.name, equation.params
    if name in CALLS:
        values = _values(params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"], inputs)
        return [x.placed(_place(equation)) if isinstance(x, _Refused) else x for x in values]
    if equation.effects and name not in CONTROL:
        reason = f"the JAX primitive {name} has a side effect, which a program cannot have"
        raise _Refused(_Refusal(reason, _place(equation)))
    if name in IDENTITIES:
        return inputs
    if name not in PRIMITIVES and name not in CONTROL:
        earlier = [one for x in inputs if isinstance(x, _Refused) for one in x.refusals]
        return [_Refused(*earlier, _Refusal("", _place(equation), name))] * len(equation.outvars)
    try:
        tensors = _lowered(equation, _all_tensors(inputs))
    except ProgramError as error:
        own = _Refusal(str(error), _place(equation))
        refused = error.placed(own.place) if isinstance(error, _Refused) else _Refused(own)
        if equation.effects:
            raise refused from None
        return [refused] * len(equation.outvars)
    named(TEMPORARY_NAMES.get(name, name.replace("-", "_")), tensors)
    return tensors


def _lowered(equation: Any, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    name, params = equation.primitive.name, equation.params
    if name in CONTROL:
        return CONTROL[name](results, params, inputs)
    if not equation.outvars:
        return []
    first = equation.outvars[0].aval
    dtype = element_type(first.dtype, f"the result of {name}")
    made = PRIMITIVES[name](Equation(name, params, shape_of(first.shape), dtype), *inputs)
    return [made] if isinstance(made, Tensor) else made


def _place(equation: Any) -> str:
    """The file and the line of the user's own code that led to an equation."""
    from jax.extend.source_info_util import summarize

    return str(summarize(equation.source_info))
