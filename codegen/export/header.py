"""The header of an exported kernel: its two declarations, and the comments that document them."""

from collections.abc import Iterable

from tir.codegen.cuda.arrays import ALIGNMENT
from tir.codegen.export.interface import Interface
from tir.ir.expr import Scalar
from tir.ir.printer import layout_text
from tir.ir.program import Buffer


def header_lines(interface: Interface, has_checks: bool, advice: Iterable[str]) -> list[str]:
    """`advice` says how to compile the source. `has_checks` says that it checks indices."""
    guard = f"TIR_EXPORTED_{interface.stem}_H"
    return [
        *(f"// {line}" for line in advice),
        f"#ifndef {guard}",
        f"#define {guard}",
        "",
        "#include <stdint.h>",
        "",
        "// A parameter's name may be a macro where this file is included.",
        "// Such macros are set aside until its end.",
        *(f'#pragma push_macro("{name}")' for name in interface.parameter_names),
        *interface.undefine_parameters(),
        *("#ifdef __cplusplus", 'extern "C" {', "#endif", ""),
        "// The scratch memory that a call needs, or -1 if the sizes are not allowed.",
        f"{interface.scratch_bytes_prototype};",
        "",
        *(f"// {line}" for line in _about_arguments(interface, has_checks)),
        *(f"// {line}" for line in _about_statuses(interface, has_checks)),
        f"{interface.run_prototype};",
        "",
        *("#ifdef __cplusplus", "}", "#endif", ""),
        *(f'#pragma pop_macro("{name}")' for name in interface.parameter_names),
        "",
        "#endif",
    ]


def _about_arguments(interface: Interface, has_checks: bool) -> list[str]:
    program, memory = interface.program, "device" if interface.is_cuda else "main"
    lines = [f"Arrays are dense and row-major, in {memory} memory."]
    lines += [f"  {_described(interface, param)}" for param in program.params]
    if interface.sizes:
        lines.append(f"Each size is at least 0 and less than 2^{interface.size_bits}.")
    lines += [f"It must hold that {interface.code(test)}." for test in program.assumptions]
    lines.append(
        f"`{interface.scratch}` is memory for this call alone, with any contents and alignment."
        " It may be null if none is needed."
    )
    if interface.is_cuda:
        waits = "waits" if has_checks else "does not wait"
        lines.append(f"`{interface.stream}` is a cudaStream_t. The call {waits} for it.")
        if program.constants:
            lines.append("The first call on each card copies the constants there, and waits.")
    return lines


def _about_statuses(interface: Interface, has_checks: bool) -> list[str]:
    is_cuda = interface.is_cuda
    alignment = f"{ALIGNMENT} bytes" if is_cuda else "its type"
    meanings = {
        0: "the work is on the stream" if is_cuda and not has_checks else "done",
        -1: "the sizes are not allowed",
        -2: "the scratch memory is missing or too small",
        -3: f"an array is null or not aligned to {alignment},"
        " or one that is written overlaps another",
    }
    if is_cuda:
        meanings[-4] = (
            "a CUDA call failed; cudaGetLastError() says why,"
            " unless the driver refused a tensor map"
        )
    meanings[-5] = "an integer needs more than 128 bits, or a loop's variable more than 64"
    if has_checks:
        for status, name in enumerate(interface.program.buffers, 1):
            meanings[status] = f"an index of {interface.names[name]} is out of bounds"
    return [
        "It returns:",
        *(f"  {status:>2}  {meaning}" for status, meaning in meanings.items()),
        "After -1, -2 and -3 nothing has been written."
        " After another failure the outputs hold nothing meaningful.",
    ]


def _described(interface: Interface, param: Buffer | Scalar) -> str:
    """Such as "A: f32[M, K], read"."""
    signature, notes = interface.signature, []
    declared = f"{interface.names[param.name]}: {param.dtype}"
    if param.dtype.is_half:
        notes.append("as its bits")
    if param.dtype.kind == "b":
        notes.append("0 or 1")
    if param.name in interface.program.finite:
        notes.append("with no inf and no NaN")
    if isinstance(param, Buffer):
        shape = ", ".join(map(interface.code, signature.shapes[param.name]))
        declared += f"[{shape or '()'}]"
        if param.name not in signature.written:
            notes.append("read")
        else:
            notes.append("written" if signature.pure_outputs.get(param.name) else "updated")
        if layout := param.layout:
            notes.append(f"which holds {list(param.shape)} in the layout {layout_text(layout)}")
            if layout.pad_value is not None:
                notes.append(f"with {layout.pad_value} in its holes")
    return ", ".join([declared, *notes])
