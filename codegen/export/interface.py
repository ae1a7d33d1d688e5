"""The two public functions of an exported kernel: their header, and their definitions."""

import re
from collections.abc import Iterable

from tir.analysis.facts import context
from tir.codegen.c.scalars import UNARY, Scalars
from tir.codegen.c.statements import braced
from tir.codegen.cuda.arrays import ALIGNMENT
from tir.codegen.cuda.scalars import CudaNames
from tir.ir.dtypes import DType
from tir.ir.expr import Expr, Op, Scalar, Size, is_const, op
from tir.ir.printer import layout_text
from tir.ir.program import Buffer
from tir.ir.stack import recursive
from tir.ir.traversal import find
from tir.ir.tree import claim
from tir.running.arguments import Signature

STANDARD_TYPE = re.compile(
    r"u?int\d+_t"
)  # a parameter with such a name would hide the type from those after it


class PublicNames(CudaNames):
    """Names that C, C++ and CUDA all allow."""

    def __getitem__(self, name: str) -> str:
        self.taken |= {name} if STANDARD_TYPE.fullmatch(name) else set()
        return super().__getitem__(name)


class Interface:
    """`inner` is the generated function that does the work."""

    def __init__(self, signature: Signature, stem: str, inner: str, is_cuda: bool) -> None:
        self.signature, self.program, self.stem, self.inner, self.is_cuda = (
            signature,
            signature.program,
            stem,
            inner,
            is_cuda,
        )
        self.names = names = PublicNames()
        names.taken |= {inner, f"{stem}_scratch_bytes"}
        params = [
            f"{self._pointer(one, _standard(one.dtype))} {names[one.name]}"
            for one in self.program.params
        ]
        self.sizes = [names[size] for size in signature.sizes]
        sizes = [f"int64_t {size}" for size in self.sizes]
        self.scratch, self.room, self.stream = (
            claim(own, names.taken) for own in ("scratch", "scratch_bytes", "stream")
        )
        last = [
            f"void* {self.scratch}",
            f"int64_t {self.room}",
            *[f"void* {self.stream}"] * is_cuda,
        ]
        self.parameters = [
            *(names[one.name] for one in self.program.params),
            *self.sizes,
            self.scratch,
            self.room,
        ]
        if is_cuda:
            self.parameters.append(self.stream)
        self.measure = f"int64_t {stem}_scratch_bytes({', '.join(sizes) or 'void'})"
        self.run = f"int {stem}_run({', '.join([*params, *sizes, *last])})"
        self.tests = [test for test in context(self.program) if not is_const(test)]
        extents = [
            *signature.shapes.values(),
            *(buffer.shape for buffer in self.program.buffers.values()),
        ]
        self.size_bits = _safe_bits(list(find((self.tests, extents), Op)))

    def header(self, has_checks: bool, compiling: Iterable[str]) -> list[str]:
        faults = [
            (str(at), f"an index of {self.names[name]} is out of bounds")
            for at, name in enumerate(self.program.buffers, 1)
        ]
        alignment = f"{ALIGNMENT} bytes" if self.is_cuda else "its type"
        codes = [
            ("0", "the work is on the stream" if self.is_cuda and not has_checks else "done"),
            ("-1", "the sizes are not allowed"),
            ("-2", "the scratch memory is missing or too small"),
            (
                "-3",
                (
                    f"an array is null or not aligned to {alignment}, or one that is written"
                    " overlaps another"
                ),
            ),
            *[
                (
                    "-4",
                    (
                        "a CUDA call failed; cudaGetLastError() says why, unless the driver refused a"
                        " tensor map"
                    ),
                )
            ]
            * self.is_cuda,
            ("-5", "an integer needs more than 128 bits, or a loop's variable more than 64"),
            *faults * has_checks,
        ]
        about = [
            f"Arrays are dense and row-major, in {'device' if self.is_cuda else 'main'} memory.",
            *(f"  {self._described(param)}" for param in self.program.params),
            *[f"Each size is at least 0 and less than 2^{self.size_bits}."] * bool(self.sizes),
            *(f"It must hold that {self._code(test)}." for test in self.program.assumptions),
            (
                f"`{self.scratch}` is memory for this call alone, with any contents and alignment."
                " It may be null if none is needed."
            ),
            *[
                f"`{self.stream}` is a cudaStream_t. The call"
                f" {'waits' if has_checks else 'does not wait'} for it."
            ]
            * self.is_cuda,
            "It returns:",
            *(f"  {code:>2}  {meaning}" for code, meaning in codes),
            (
                "After -1, -2 and -3 nothing has been written. After another failure the outputs"
                " hold nothing meaningful."
            ),
        ]
        guard = f"TIR_EXPORTED_{self.stem}_H"
        return [
            *(f"// {line}" for line in compiling),
            *(f"#ifndef {guard}", f"#define {guard}", "", "#include <stdint.h>", ""),
            (
                "// A parameter's name may be a macro where this file is included. Such macros are"
                " set aside until its end."
            ),
            *(f'#pragma push_macro("{name}")' for name in self.parameters),
            *self._undefine_parameters(),
            *("#ifdef __cplusplus", 'extern "C" {', "#endif", ""),
            "// The scratch memory that a call needs, or -1 if the sizes are not allowed.",
            *(f"{self.measure};", ""),
            *(f"// {line}" for line in about),
            *(f"{self.run};", ""),
            *("#ifdef __cplusplus", "}", "#endif", ""),
            *(f'#pragma pop_macro("{name}")' for name in self.parameters),
            *("", "#endif"),
        ]

    def definitions(self) -> list[str]:
        ranges = [f"(u64){size} >> {self.size_bits}" for size in self.sizes]
        unsigned = [op(">=", Size(size), 0) for size in self.signature.sizes]
        refusals = [
            *[" || ".join(ranges)] * bool(ranges),
            *(f"!({self._code(one)})" for one in self.tests if one not in unsigned),
        ]
        measure = [
            *(f"if ({test}) return TIR_BAD_SIZES;" for test in refusals),
            f"const i64 tir_sizes[] = {{{', '.join(self.sizes) or 0}}};",
            "return tir_with_slack(tir_scratch_bytes(tir_sizes));",
        ]
        arrays = [self._array(param) for param in self.program.params if isinstance(param, Buffer)]
        arrays.append(f"{{{self.scratch}, (f64)tir_needed, 1, 1}},")
        # The generated code's 64-bit integers are `long long`, which the standard ones need not be.
        passed = [
            f"({self._pointer(one, str(one.dtype))})"
            * (one.dtype.bytes == 8 and one.dtype.is_integer)
            + self.names[one.name]
            for one in self.program.params
        ]
        call = f"{self.inner}({', '.join([*passed, *self.sizes, f'tir_aligned({self.scratch})'])})"
        on_stream = [
            f"tir_call = {{(cudaStream_t){self.stream}, false}};",
            f"const int tir_status = {call};",
            "return tir_call.has_failed ? (int)TIR_CUDA_FAILED : tir_status;",
        ]
        run = [
            f"const i64 tir_needed = {self.stem}_scratch_bytes({', '.join(self.sizes)});",
            "if (tir_needed < 0) return TIR_BAD_SIZES;",
            f"if (tir_needed > ({self.scratch} ? {self.room} : 0)) return TIR_BAD_SCRATCH;",
            *("const tir_Array tir_arrays[] = {", *(f"  {one}" for one in arrays), "};"),
            f"const int tir_refusal = tir_check_arrays(tir_arrays, {len(arrays)});",
            "if (tir_refusal) return tir_refusal;",
            *(on_stream if self.is_cuda else [f"return {call};"]),
        ]
        return [
            *self._undefine_parameters(),
            *braced(self.measure, measure),
            "",
            *braced(self.run, run),
        ]

    def _undefine_parameters(self) -> list[str]:
        return [*(f"#undef {name}" for name in self.parameters), ""]

    def _code(self, expr: Expr, level: int = 0) -> str:
        return Scalars(self.names, {}, ()).code(expr).within(level)

    def _pointer(self, param: Buffer | Scalar, element: str) -> str:
        return (
            element
            if isinstance(param, Scalar)
            else f"{'const ' * (param.name not in self.signature.written)}{element}*"
        )

    def _array(self, param: Buffer) -> str:
        size = " * ".join(
            [
                f"{param.dtype.bytes}.0",
                *(self._code(extent, UNARY) for extent in self.signature.shapes[param.name]),
            ]
        )
        alignment = ALIGNMENT if self.is_cuda else param.dtype.bytes
        return (
            f"{{{self.names[param.name]}, {size}, {alignment},"
            f" {int(param.name in self.signature.written)}}},"
        )

    def _described(self, param: Buffer | Scalar) -> str:
        name, dtype, signature = self.names[param.name], param.dtype, self.signature
        notes = ["as its bits"] * dtype.is_half + ["0 or 1"] * (dtype.kind == "b")
        notes += ["with no inf and no NaN"] * (param.name in self.program.finite)
        if isinstance(param, Scalar):
            return ", ".join([f"{name}: {dtype}", *notes])
        if param.name not in signature.written:
            notes.append("read")
        else:
            notes.append("written" if signature.pure_outputs.get(param.name) else "updated")
        if layout := param.layout:
            notes.append(f"which holds {list(param.shape)} in the layout {layout_text(layout)}")
            notes += [f"with {layout.pad_value} in its holes"] * (layout.pad_value is not None)
        return ", ".join(
            [
                f"{name}: {dtype}[{', '.join(map(self._code, signature.shapes[param.name])) or '()'}]",
                *notes,
            ]
        )


def _standard(dtype: DType) -> str:
    if dtype.is_float and not dtype.is_half:
        return "float" if dtype.bytes == 4 else "double"
    return f"{'u' * (dtype.kind != 'i')}int{8 * dtype.bytes}_t"


def _safe_bits(nodes: list[Op]) -> int:
    """How many bits the sizes may have, so that no arithmetic on them in a shape or an assert
    overflows.
    """

    @recursive
    def bound(expr: Expr, limit: int) -> int:
        match expr:
            case Op("**" | "<<" as name, (a, b)):
                base, count = bound(a, limit), min(bound(b, limit), 64)
                return int(base**count) if name == "**" else base << count
            case Op("+" | "-" | "|" | "^", (a, b)):
                return bound(a, limit) + bound(b, limit)
            case Op("*", (a, b)):
                return bound(a, limit) * bound(b, limit)
            case Op(_, args):
                return max(bound(arg, limit) for arg in args)
        return abs(expr) if isinstance(expr, int) else limit

    return next(
        (
            bits
            for bits in range(62, 0, -1)
            if all(bound(node, 2**bits - 1) < 2**63 for node in nodes)
        ),
        62,
    )
