"""The two public functions of an exported kernel, which check and then call `tir_entry`."""

import re

from tir.analysis.facts import context
from tir.codegen.c.code import UNARY
from tir.codegen.c.scalars import Scalars
from tir.codegen.c.statements import braced
from tir.codegen.cuda.arrays import ALIGNMENT
from tir.codegen.cuda.scalars import CudaNames
from tir.codegen.export.constants import Constants
from tir.ir.dtypes import DType
from tir.ir.expr import Expr, Op, Scalar, Size, is_const, op
from tir.ir.program import Buffer
from tir.ir.stack import recursive
from tir.ir.traversal import find
from tir.ir.tree import claim
from tir.running.arguments import Signature

# A parameter with such a name would hide the type from the parameters after it.
STANDARD_TYPE = re.compile(r"u?int\d+_t")


class PublicNames(CudaNames):
    """Names that C, C++ and CUDA all allow."""

    def __getitem__(self, name: str) -> str:
        if STANDARD_TYPE.fullmatch(name):
            self.taken.add(name)
        return super().__getitem__(name)


class Interface:
    """`<stem>_scratch_bytes` and `<stem>_run`."""

    def __init__(self, signature: Signature, stem: str, is_cuda: bool) -> None:
        self.signature, self.program = signature, signature.program
        self.stem, self.is_cuda = stem, is_cuda
        self.names = names = PublicNames()
        names.taken.add(f"{stem}_scratch_bytes")

        types = {names[param.name]: self._type(param) for param in self.program.params}
        self.sizes = [names[size] for size in signature.sizes]
        self.scratch = claim("scratch", names.taken)
        self.scratch_bytes = claim("scratch_bytes", names.taken)
        self.stream = claim("stream", names.taken)
        types |= dict.fromkeys(self.sizes, "int64_t")
        types |= {self.scratch: "void*", self.scratch_bytes: "int64_t"}
        if is_cuda:
            types[self.stream] = "void*"
        self.parameter_names = list(types)
        parameters = ", ".join(f"{of} {name}" for name, of in types.items())
        sizes = ", ".join(f"int64_t {size}" for size in self.sizes)
        self.run_prototype = f"int {stem}_run({parameters})"
        self.scratch_bytes_prototype = f"int64_t {stem}_scratch_bytes({sizes or 'void'})"

        self.size_tests = [test for test in context(self.program) if not is_const(test)]
        shapes = [buffer.shape for buffer in self.program.buffers.values()]
        on_sizes = self.size_tests, list(signature.shapes.values()), shapes
        self.size_bits = _safe_bits(list(find(on_sizes, Op)))

    def definitions(self, constants: Constants) -> list[str]:
        return [
            *self.undefine_parameters(),
            *braced(self.scratch_bytes_prototype, self._measure()),
            "",
            *braced(self.run_prototype, [*self._check(), *self._run(constants)]),
        ]

    def undefine_parameters(self) -> list[str]:
        return [*(f"#undef {name}" for name in self.parameter_names), ""]

    def code(self, expr: Expr, level: int = 0) -> str:
        """An expression of the sizes, in C."""
        return Scalars(self.names, {}, ()).code(expr).within(level)

    def _measure(self) -> list[str]:
        refusals = []
        if self.sizes:
            refusals.append(" || ".join(f"(u64){size} >> {self.size_bits}" for size in self.sizes))
        already_tested = [op(">=", Size(size), 0) for size in self.signature.sizes]
        refusals += [f"!({self.code(one)})" for one in self.size_tests if one not in already_tested]
        return [
            *(f"if ({refusal}) return TIR_BAD_SIZES;" for refusal in refusals),
            self._size_array(),
            "return tir_with_slack(tir_scratch_bytes(tir_sizes));",
        ]

    def _check(self) -> list[str]:
        arrays = [self._array(param) for param in self.program.params if isinstance(param, Buffer)]
        arrays.append(f"{{{self.scratch}, (f64)tir_needed, 1, 1}}")
        available = f"{self.scratch} ? {self.scratch_bytes} : 0"
        return [
            f"const i64 tir_needed = {self.stem}_scratch_bytes({', '.join(self.sizes)});",
            "if (tir_needed < 0) return TIR_BAD_SIZES;",
            f"if (tir_needed > ({available})) return TIR_BAD_SCRATCH;",
            "const tir_Array tir_arrays[] = {",
            *(f"  {array}," for array in arrays),
            "};",
            f"const int tir_refusal = tir_check_arrays(tir_arrays, {len(arrays)});",
            "if (tir_refusal) return tir_refusal;",
        ]

    def _run(self, constants: Constants) -> list[str]:
        lines, addresses = [self._size_array()], []
        for at, param in enumerate(self.program.params):
            name = self.names[param.name]
            if isinstance(param, Scalar):
                # It is read back as the generated code's own type, which int64_t need not be.
                lines.append(f"{param.dtype} tir_scalar_{at} = {name};")
                addresses.append(f"&tir_scalar_{at}")
            else:
                addresses.append(f"(void*){name}")
        start = constants.symbol
        if self.is_cuda:
            lines.append(f"tir_call = {{(cudaStream_t){self.stream}, false}};")
        if self.is_cuda and constants.offsets:
            start, size = "tir_constants", len(constants.data)
            lines.append(f"const char* const {start} = tir_on_card({constants.symbol}, {size});")
        addresses += [f"(void*)({start} + {offset})" for offset in constants.offsets]
        lines.append(f"void* const tir_arguments[] = {{{', '.join(addresses) or 0}}};")
        call = f"tir_entry(tir_arguments, tir_sizes, tir_aligned({self.scratch}))"
        if not self.is_cuda:
            return [*lines, f"return {call};"]
        return [
            *lines,
            f"const int tir_status = {call};",
            "return tir_call.has_failed ? (int)TIR_CUDA_FAILED : tir_status;",
        ]

    def _size_array(self) -> str:
        return f"const i64 tir_sizes[] = {{{', '.join(self.sizes) or 0}}};"

    def _type(self, param: Buffer | Scalar) -> str:
        element = _standard_type(param.dtype)
        if isinstance(param, Scalar):
            return element
        return f"{element}*" if param.name in self.signature.written else f"const {element}*"

    def _array(self, param: Buffer) -> str:
        """The `tir_Array` of checks.h that describes an argument."""
        extents = [self.code(extent, UNARY) for extent in self.signature.shapes[param.name]]
        size = " * ".join([f"{param.dtype.bytes}.0", *extents])
        alignment = ALIGNMENT if self.is_cuda else param.dtype.bytes
        is_written = int(param.name in self.signature.written)
        return f"{{{self.names[param.name]}, {size}, {alignment}, {is_written}}}"


def _standard_type(dtype: DType) -> str:
    if dtype.is_float and not dtype.is_half:
        return "float" if dtype.bytes == 4 else "double"
    return f"int{8 * dtype.bytes}_t" if dtype.kind == "i" else f"uint{8 * dtype.bytes}_t"


def _safe_bits(nodes: list[Op]) -> int:
    """How many bits the sizes may have, so that none of these operations on them overflows."""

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

    for bits in range(62, 0, -1):
        if all(bound(node, 2**bits - 1) < 2**63 for node in nodes):
            return bits
    return 62  # the overflow does not depend on the sizes
