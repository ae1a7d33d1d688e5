"""The names of a C file: those of the user's program, and those that the headers' macros define."""

import re

from tir.ir.dtypes import STRONG, DType, f32, i32
from tir.ir.tree import claim

# Those of C++ and C23 are among them, as an exported file may be compiled as either.
KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool boolean break case catch char char16_t
    char32_t char8_t class co_await co_return co_yield compl concept const const_cast consteval
    constexpr constinit continue contract_assert decltype default defined delete do double
    dynamic_cast else enum explicit export extern false float for friend goto if inline int linux
    long main mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected
    pthread_atfork public register reinterpret_cast requires restrict return short signed sizeof
    static static_assert static_cast struct switch template this thread_local throw true try
    typedef typeid typename typeof typeof_unqual union unix unsigned using virtual void volatile
    wchar_t while xor xor_eq
""".split()
# How the names of the headers start. Many are a type's name and a suffix, as in f32x8_load.
_TYPES = "|".join(dtype.name for dtype in STRONG if dtype.kind != "b")
RESERVED = re.compile(rf"_|tir_|TIR_|omp_|({_TYPES})[x_]")


class Names:
    """Keeps users' names where C allows them."""

    def __init__(self) -> None:
        self.given: dict[str, str] = {}
        self.taken = set(KEYWORDS)
        self.support: dict[str, None] = {}  # the lines that must follow the header, in order
        # The operators that some vector computes, each with the type in which it does.
        self.in_vectors: set[tuple[str, DType]] = set()

    def __getitem__(self, name: str) -> str:
        if name not in self.given:
            plain = "".join(map(_in_ascii, name))
            if RESERVED.match(f"{plain}_"):  # `claim` may append such a suffix
                plain = f"v{plain}"
            self.given[name] = claim(plain, self.taken)
        return self.given[name]

    def need(self, macro: str, *args: object) -> None:
        """Has the file expand one of the headers' macros."""
        self.support[f"{macro}({', '.join(map(str, args))})"] = None

    # Each of the following gives the name of a type or a function, which the file now defines.

    def vector(self, dtype: DType, lanes: int) -> str:
        self.need("TIR_TYPE", dtype.signed, lanes)
        self.need("TIR_TYPE", dtype, lanes)
        self.need("TIR_VECTOR", dtype, dtype.signed, lanes)
        return f"{dtype}x{lanes}"

    def small_float(self, way: str, dtype: DType, lanes: int) -> str:
        """A conversion of halves.h: "widen" or "narrow"."""
        for needed in (f32, i32, dtype.held_as):
            self.vector(needed, lanes)
        self.need(f"TIR_CONVERSIONS_{dtype}", lanes)
        return f"{dtype}x{lanes}_{way}"

    def fused(self, function: str, dtype: DType, lanes: int) -> str:
        """A function of vector_fma.h."""
        vector = self.vector(dtype, lanes)
        self.need("TIR_FUSING", dtype, lanes)
        return f"{vector}_{function}"

    def function(self, name: str, dtype: DType, lanes: int) -> str:
        """A function of vector_math.h."""
        self.fused("fma", dtype, lanes)
        self.vector(dtype.signed, lanes)
        self.need(f"TIR_FUNCTIONS_{dtype}", lanes)
        return f"{dtype}x{lanes}_{name}"


def _in_ascii(letter: str) -> str:
    return letter if letter.isascii() else f"u{ord(letter):04x}"
