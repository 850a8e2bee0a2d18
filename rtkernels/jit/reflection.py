"""What a compiled kernel is like: its parameters, its resources and whether it holds a PDL wait.

Parameter types come from the compiler, not from parsing C++. PROBE turns a kernel's type into a list of integers, and
the mangled name of a variable template instantiated on that list spells them out. That sees through typedefs and
templates, and works for `extern "C"` kernels, whose own names tell nothing.
"""

import collections
import ctypes
import re
from typing import NamedTuple

# This follows the user's source, where any short name may be a macro. So each $ becomes a long prefix.
PROBE = b"""
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
using $u64 = unsigned long long;
template <class $T, class = void> constexpr $u64 $extent = 1 << 8;
template <class $T>
constexpr $u64 $extent<$T, decltype(void(sizeof($T)))> = $u64(sizeof($T)) << 24 | $u64(alignof($T)) << 8;
template <class $T> constexpr $u64 $kind = __is_enum($T) ? 1 : 0;
#define $KIND($T, $k) template <> constexpr $u64 $kind<$T> = $k;
#define $INTEGER($T) $KIND(signed $T, 1) $KIND(unsigned $T, 2)
$INTEGER(char) $INTEGER(short) $INTEGER(int) $INTEGER(long) $INTEGER(long long) $KIND(char, 1)
$KIND(float, 3) $KIND(double, 3) $KIND(__half, 3) $KIND(bool, 4)
$KIND(__nv_bfloat16, 5) $KIND(__nv_fp8_e4m3, 6) $KIND(__nv_fp8_e5m2, 7)
template <class $T> constexpr $u64 $value = $extent<$T> | $kind<$T>;
template <class $T> constexpr $u64 $value<volatile $T> = $value<$T>;
template <class $T> constexpr $u64 $parameter = $value<$T>;
template <class $T> constexpr $u64 $parameter<$T*> = $value<$T> | 16;
template <class $T> constexpr $u64 $parameter<const $T*> = $value<$T> | 32;
template <$u64...> struct $Codes {};
template <class... $A> __device__ $Codes<$parameter<$A>...> $codes(void (*)($A...));
template <class> __device__ char $signature;
""".replace(b"$", b"rtkernels_probe_")

# By PROBE's kind: the NumPy name, with the width in bits to be filled in.
_DTYPES = ("", "int{}", "uint{}", "float{}", "bool", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_PASSING = ("value", "pointer", "const pointer")


class Parameter(NamedTuple):
    """A kernel parameter. For a pointer, the other fields describe what it points to."""

    passing: str
    dtype: str
    """Empty for void, structs and vector types."""
    size: int
    alignment: int

    def is_well_formed(self) -> bool:
        return self.passing in _PASSING and list(map(type, self)) == [str, str, int, int]

    def __str__(self) -> str:
        name = self.dtype or (f"struct[{self.size} bytes]" if self.size else "void")
        return {"value": name, "pointer": f"{name}*", "const pointer": f"const {name}*"}[self.passing]


class Resources(NamedTuple):
    registers: int
    stack_bytes: int
    spill_bytes: int
    static_shared_bytes: int


def probe_expression(entry: str) -> str:
    return f"&rtkernels_probe_signature<decltype(rtkernels_probe_codes({entry}))>"


def parameters(lowered_probe: str) -> tuple[Parameter, ...]:
    def decode(code: int) -> Parameter:
        size = code >> 24
        return Parameter(_PASSING[code >> 4 & 3], _DTYPES[code & 15].format(8 * size), size, code >> 8 & 0xFFFF)

    return tuple(decode(int(code)) for code in re.findall(r"Ly(\d+)E", lowered_probe))


def resources(log: str, symbol: str) -> Resources:
    """From the report that `ptxas -v` prints."""
    report = log.partition(f"Compiling entry function '{symbol}'")[2].partition("Compiling entry function")[0]

    def number(pattern: str) -> int:
        found = re.search(pattern, report)
        return int(found[1]) if found else 0

    patterns = (r"Used (\d+) registers", r"(\d+) bytes stack frame", r"(\d+) bytes spill stores", r"(\d+) bytes smem")
    return Resources(*map(number, patterns))


def holds_pdl_wait(ptx: str, symbol: str) -> bool:
    """Whether the kernel, or a function that it calls, holds `griddepcontrol.wait`."""
    bodies: dict[str, str] = {}
    for part in re.split(r"(?m)^(?=(?:\.\w+ )*\.(?:entry|func)\b)", re.sub(r"//.*", "", ptx))[1:]:
        if name := re.search(r"\.(?:entry|func)\s*(?:\([^)]*\))?\s*([\w$]+)", part):
            bodies[name[1]] = bodies.get(name[1], "") + part
    pending = [symbol]
    while pending:
        body = bodies.pop(pending.pop(), "")
        if "griddepcontrol.wait" in body:
            return True
        pending += re.findall(r"\bcall(?:\.uni)?\s*(?:\([^)]*\),)?\s*([\w$]+)", body)
    return False


def kernel_names(ptx: str) -> tuple[str, ...]:
    """The kernels that a file defines or instantiates, named as C++ names them: `scale`, `blas::axpy<float>`."""
    named = [spellings(symbol) for symbol in dict.fromkeys(re.findall(r"\.entry\s+([\w$]+)", ptx))]
    uses = collections.Counter(names[0] for names in named)
    return tuple(names[0] if uses[names[0]] == 1 else names[-1] for names in named)


def spellings(symbol: str) -> list[str]:
    """A kernel's name, then the cast that picks it among overloads."""
    name, parameters = _demangled(symbol)
    return [name, f"(void(*){parameters}){name}"] if parameters else [name]


def demangle(symbol: str) -> str:
    return _demangled(symbol)[0]


def _demangled(symbol: str) -> tuple[str, str]:
    """The C++ name, and for a function its parameter list."""
    if not symbol.startswith("_Z"):
        return symbol, ""
    cxa_demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    cxa_demangle.restype = ctypes.c_void_p
    address = cxa_demangle(symbol.encode(), None, None, None)
    if not address:
        return symbol, ""
    text = re.sub(r"\(anonymous namespace\)::|\b_INTERNAL_\w+::", "", ctypes.string_at(address).decode())
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    if not text.endswith(")"):
        return text, ""
    # Backwards, past the parameter list and then the name, to the space after a template's return type.
    parentheses = angles = end = 0
    for index in reversed(range(len(text))):
        parentheses += (text[index] == ")") - (text[index] == "(")
        if not parentheses:
            angles += (text[index] == ">") - (text[index] == "<")
            end = end or index
            if text[index] == " " and not angles:
                return text[index + 1 : end], text[end:]
    return text[:end], text[end:]
