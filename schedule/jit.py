"""The short way in: a function on arrays that schedules and builds when it is first called."""

import threading
from collections.abc import Callable
from typing import Any

from tir.codegen import Kernel, build
from tir.codegen.cuda.arrays import ON_CARD
from tir.errors import CallError, ProgramError
from tir.frontend import einsum
from tir.ir.dtypes import STRONG, DType
from tir.ir.layouts import BufferType
from tir.ir.program import Program
from tir.ir.traversal import size_names
from tir.running.arguments import Signature
from tir.schedule.records import RecordsPath, recorded_schedule
from tir.schedule.rules import auto_schedule


def jit(
    what: Program | str, *, out_dtype: DType | None = None, records: RecordsPath | None = None
) -> Callable[..., Any]:
    """Wraps a program, or an einsum string.

    Each new combination of shapes, types and device gets a kernel of its own.

    It is called as a kernel is, and as a decorator it goes above `@tir.program`. `out_dtype` is for
    an einsum. With `records`, a file that `tune` wrote, shapes that were tuned on this hardware get
    the schedule that won.
    """
    if not isinstance(what, Program | str) or (isinstance(what, Program) and out_dtype is not None):
        raise ProgramError(
            "jit takes a program, or an einsum string and its out_dtype;"
            " put @tir.program under @jit"
        )
    return _Jitted(what, out_dtype, records)


class _Jitted:
    """What `jit` returns.

    It is pickled without its kernels, which are scheduled again for the machine that unpickles it.
    """

    def __init__(
        self, what: Program | str, out_dtype: DType | None, records: RecordsPath | None
    ) -> None:
        self._what, self._out_dtype, self._records = what, out_dtype, records
        self._kernels: dict[object, Kernel] = {}
        self._lock = threading.Lock()  # isl's context serves one thread at a time
        self.__name__ = what.name if isinstance(what, Program) else "einsum"

    def __call__(self, /, *args: Any, **sizes: int) -> Any:
        on_card, forms = False, []
        for arg in args:
            if hasattr(arg, "__dlpack_device__") and arg.__dlpack_device__()[0] in ON_CARD:
                on_card = True
            forms.append((getattr(arg, "shape", None), getattr(arg, "dtype", None)))
        key = on_card, tuple(sizes.items()), *forms
        if key not in self._kernels:
            with self._lock:
                self._kernels[key] = self._build(args, sizes, "cuda" if on_card else "c")
        return self._kernels[key](*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Jitted, (self._what, self._out_dtype, self._records)

    def _build(self, args: tuple[Any, ...], sizes: dict[str, int], target: str) -> Kernel:
        what, records = self._what, self._records
        if isinstance(what, str):
            product = _einsum_for(what, args, self._out_dtype)
            program = auto_schedule(product, target, records=records).program
        else:
            program = _scheduled(what, _sizes(what, args, sizes), target, records)
        return build(program, target)


def _scheduled(
    program: Program, sizes: dict[str, int], target: str, records: RecordsPath | None
) -> Program:
    """The program may have been tuned with its sizes fixed, or symbolic and timed at these."""
    fixed = program.specialize(**sizes)
    if records is not None:
        if tuned := recorded_schedule(records, fixed, target):
            return tuned.program
        if tuned := recorded_schedule(records, program, target, sizes):
            remaining = {name: sizes[name] for name in size_names(tuned.program.params)}
            return tuned.program.specialize(**remaining)
    return auto_schedule(fixed, target).program


def _sizes(program: Program, args: tuple[Any, ...], sizes: dict[str, int]) -> dict[str, int]:
    """All the sizes of a call."""
    signature = Signature(program)
    pairs = zip(program.params, args, strict=False)
    arrays = {param.name: arg for param, arg in pairs if param.name in signature.shapes}
    have_ranks = all(
        hasattr(array, "shape") and len(array.shape) == len(signature.shapes[name])
        for name, array in arrays.items()
    )
    if len(args) > len(program.params) or not have_ranks:
        signature.bind(args, sizes)  # it says what is wrong
    return signature.solve({name: tuple(array.shape) for name, array in arrays.items()}, sizes)


def _einsum_for(spec: str, args: tuple[Any, ...], out_dtype: DType | None) -> Program:
    """An array after the operands is the output."""
    operand_count = spec.partition("->")[0].count(",") + 1
    types = [_type_of(at, arg) for at, arg in enumerate(args)]
    if out_dtype is None and len(types) > operand_count:
        out_dtype = types[operand_count].dtype
    try:
        return einsum(spec, *types[:operand_count], out_dtype=out_dtype)
    except ProgramError as error:
        raise CallError(str(error)) from None


def _type_of(at: int, arg: Any) -> BufferType:
    dtype = getattr(arg, "dtype", None)
    name = getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")
    for known in STRONG:
        if known.numpy_name == name and hasattr(arg, "shape"):
            buffer_type: BufferType = known[tuple(arg.shape)]
            return buffer_type
    found = f"one of {name}" if dtype else f"a {type(arg).__name__}"
    raise CallError(f"operand {at} must be an array of real numbers, not {found}")
