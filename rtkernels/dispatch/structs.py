"""The structs that kernels take, with their fields by name.

Offsets follow C's rules. The tests have the compiler confirm the offset, size and kind of every field of every Struct.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Union

import numpy as np

from rtkernels.dispatch.operation import Operand

ARRAY, INDICES = "Array", "Indices"
"""The two forms of an operand, in common/types.cuh. Both are four words, of which the first is its address."""

FieldType = Union[str, "Struct", tuple["FieldType", int]]
"""ARRAY, INDICES, a number type by its NumPy name, another Struct, or (type, length) for a C array."""

structs: list["Struct"] = []

_OPERAND = np.dtype((np.int64, 4))


class Struct:
    """The type `name`, of the namespace of `file`'s folder in cuda_src/. Calling it gives an argument for a Step."""

    def __init__(self, file: str, name: str, /, **fields: FieldType) -> None:
        self.file, self.name, self.fields = file, name, fields
        self.dtype = np.dtype([(field, dtype_of(kind)) for field, kind in fields.items()], align=True)
        self.offsets: dict[str, int] = {field: place[1] for field, place in (self.dtype.fields or {}).items()}
        structs.append(self)

    def __call__(self, **values: Any) -> "Filled":
        """An absent operand is None. A C array may be given fewer items than it holds, and the rest are zeros."""
        if values.keys() != self.fields.keys():
            raise TypeError(f"{self.name} has the fields {list(self.fields)}, and was given {list(values)}")
        return Filled(self, values)


class Filled(NamedTuple):
    struct: Struct
    values: Mapping[str, Any]

    def __bytes__(self) -> bytes:
        """Of a struct that holds only numbers. A plan packs the others, as only it knows the operands' addresses."""
        packed = bytearray(self.struct.dtype.itemsize)
        for offset, leaf in leaves(self.struct, self):
            if not isinstance(leaf, bytes):
                raise TypeError(f"a {self.struct.name} holds the operand {leaf.name}")
            packed[offset : offset + len(leaf)] = leaf
        return bytes(packed)


def dtype_of(kind: FieldType) -> np.dtype[Any]:
    if isinstance(kind, Struct):
        return kind.dtype
    if isinstance(kind, tuple):
        return np.dtype((dtype_of(kind[0]), kind[1]))
    return _OPERAND if kind in (ARRAY, INDICES) else np.dtype(kind)


def leaves(kind: FieldType, value: Any, offset: int = 0) -> Iterator[tuple[int, Operand | bytes]]:
    """Each operand and each number of `value`, at its offset in bytes."""
    if isinstance(kind, Struct):
        if value.struct is not kind:
            raise TypeError(f"a {value.struct.name} was given for a {kind.name}")
        for name, field in kind.fields.items():
            yield from leaves(field, value.values[name], offset + kind.offsets[name])
    elif isinstance(kind, tuple):
        item, length = kind
        for index, each in zip(range(length)[: len(value)], value, strict=True):
            yield from leaves(item, each, offset + index * dtype_of(item).itemsize)
    elif kind not in (ARRAY, INDICES):
        yield offset, np.array(value, kind).tobytes()
    elif value is not None:
        yield offset, value
