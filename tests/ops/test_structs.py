"""Python's picture of each kernel struct is the compiler's."""

from pathlib import Path

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.dispatch import structs
from rtkernels.dispatch.structs import ARRAY, INDICES, Struct
from rtkernels.settings import CUDA_SRC

KINDS = """
enum Kind { kOther, kFloat, kArray, kIndices };
template <class T, class = void> constexpr Kind kind = kOther;
template <> constexpr Kind kind<float> = kFloat;
template <> constexpr Kind kind<double> = kFloat;
template <class T> constexpr Kind kind<rtkernels::Array<T>> = kArray;
template <class T> constexpr Kind kind<T, decltype(void(T::stride), void(T::bytes))> = kIndices;
__global__ void nothing() {}
"""


def kind_of(field):
    if not isinstance(field, str):
        return "kOther"
    return {ARRAY: "kArray", INDICES: "kIndices"}.get(field) or ("kFloat" if np.dtype(field).kind == "f" else "kOther")


def confirm(some, folder):
    lines = [*(f'#include "{file}"' for file in sorted({struct.file for struct in some})), KINDS]
    for number, struct in enumerate(some):
        lines.append(f"namespace rtkernels::{Path(struct.file).parent} {{ using S{number} = {struct.name};")
        lines.append(f'static_assert(sizeof(S{number}) == {struct.dtype.itemsize}, "{struct.name} has another size");')
        for name, field in struct.fields.items():
            member, size = f"S{number}::{name}", structs.dtype_of(field).itemsize
            facts = f"__INTADDR__(&((S{number}*)0)->{name}) == {struct.offsets[name]} && sizeof({member}) == {size}"
            lines.append(
                f'static_assert({facts} && ::kind<decltype({member})> == ::{kind_of(field)}, "{name} differs");'
            )
        lines.append("}")
    (folder / "structs.cuh").write_text("\n".join(lines))
    return rk.Kernel(folder / "structs.cuh", "nothing", include_dirs=[CUDA_SRC]).compile("sm_90a")


def family(struct):
    return Path(struct.file).parent.name


@pytest.mark.parametrize("name", sorted({family(struct) for struct in structs.structs}))
def test_every_field_lies_where_the_compiler_puts_it(name, tmp_path):
    assert confirm([struct for struct in structs.structs if family(struct) == name], tmp_path)


@pytest.mark.parametrize(
    "fields",
    [
        {"pages": INDICES, "page_bits": "int32", "max_pages": "int32"},
        {"pages": INDICES, "max_pages": "int32", "page_bits": "float32"},
        {"pages": ARRAY, "max_pages": "int32", "page_bits": "int32"},
    ],
)
def test_a_wrong_picture_of_the_right_size_is_caught(fields, tmp_path, monkeypatch):
    monkeypatch.setattr(structs, "structs", [])
    with pytest.raises(rk.CompileError, match="differs"):
        confirm([Struct("kv/pages.cuh", "BlockTable", **fields)], tmp_path)


def test_every_field_must_be_given(monkeypatch):
    monkeypatch.setattr(structs, "structs", [])
    with pytest.raises(TypeError, match=r"has the fields \['a', 'b'\], and was given \['a'\]"):
        Struct("kv/pages.cuh", "Pair", a="int32", b="int32")(a=1)
