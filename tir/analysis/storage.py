"""Whether a buffer's layout, alignments and swizzle give each element a place of its own."""

from tir.analysis.facts import Facts
from tir.analysis.regions import collision
from tir.errors import ProgramError
from tir.ir.arith import is_affine, is_invariant
from tir.ir.dtypes import index
from tir.ir.expr import Value, Var, dtype_of, op
from tir.ir.layouts import stored_shape
from tir.ir.program import Buffer, Program
from tir.ir.traversal import variables


def _option_fault(buffer: Buffer) -> str | None:
    """Program text can give these options any value, so even their types are checked."""
    if buffer.real != () and not _is_shape(buffer.real, len(buffer.shape)):
        return (
            f"the real shape of {buffer.name} needs a number or a size for each dimension, not"
            f" {buffer.real!r}."
        )
    if buffer.swizzle not in (0, 32, 64, 128):
        return f"a swizzle spans 32, 64 or 128 bytes, not {buffer.swizzle!r}."
    for alignment in buffer.align if isinstance(buffer.align, tuple) else [buffer.align]:
        if not _is_alignment(alignment, len(stored_shape(buffer))):
            return (
                f"an alignment of {buffer.name} takes an axis other than its last, a factor, and an"
                f" offset under that, not {alignment!r}."
            )
    return None


def _is_shape(shape: object, rank: int) -> bool:
    if not isinstance(shape, tuple) or len(shape) != rank:
        return False
    if not all(isinstance(extent, int | Value) for extent in shape):
        return False
    return all(dtype_of(extent) is index and is_invariant(extent) for extent in shape)


def _is_alignment(alignment: object, rank: int) -> bool:
    match alignment:
        case (int(axis), int(factor), int(offset)):
            return 0 <= axis < rank - 1 and 0 <= offset < factor < 2**31
    return False


def layout_fault(program: Program, buffer: Buffer) -> str | None:
    """Why a buffer's layout does not give each element a place of its own, if it does not."""
    if (layout := buffer.layout) is None:
        return _option_fault(buffer)
    if len(layout.vars) != len(buffer.shape):
        return (
            f"{buffer.name} has {len(buffer.shape)} dimensions, but its layout takes"
            f" {len(layout.vars)} indices."
        )
    facts = Facts.of(program)
    for var, extent in zip(layout.vars, buffer.shape, strict=True):
        facts = facts.over(var, 0, extent)
    for place in layout.indices:
        if not is_affine(place) or variables(place) - set(layout.vars):
            return (
                f"the layout of {buffer.name} has the index `{place}`; it may only add, and"
                " multiply or divide by constants."
            )
        point = facts.counterexample(op(">=", place, 0))
        if point is not None:
            element = [point.get(Var(var), 0) for var in layout.vars]
            return f"the layout would put {buffer.name}{element} at a negative index."
    if pair := collision(facts, layout.vars, layout.indices):
        first, second = (f"{buffer.name}{indices}" for indices in pair)
        return f"the layout would put {first} and {second} in one place."
    try:
        stored_shape(buffer)
    except ProgramError as error:
        return str(error)
    return _option_fault(buffer)
