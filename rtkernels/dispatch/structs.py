"""The structs that kernels take, with their fields by name.

Offsets follow C's rules. The tests have the compiler confirm the offset, size and kind of every field of every Struct.
"""

import struct
from typing import Any, Union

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

        # A new shape fills several structs, so all that can be is worked out here.
        self._numbers = [name for name, kind in fields.items() if _is_number(kind)]
        self._others = [(name, kind, self.offsets[name]) for name, kind in fields.items() if not _is_number(kind)]
        layout = ""
        for name in self._numbers:
            layout += f"{self.offsets[name] - struct.calcsize(layout)}x{self.dtype[name].char}"
        self._pack = struct.Struct(f"{layout}{self.dtype.itemsize - struct.calcsize(layout)}x").pack

    def __call__(self, **values: Any) -> "Filled":
        """An absent operand is None. A C array may be given fewer items than it holds, and the rest are zeros."""
        if values.keys() != self.fields.keys():
            raise TypeError(f"{self.name} has the fields {list(self.fields)}, and was given {list(values)}")
        filled = Filled(self, self._pack(*[values[name] for name in self._numbers]))
        for name, kind, offset in self._others:
            if type(value := values[name]) is Operand:
                filled.operands.append((offset, value))
            elif value is not None:
                filled.put(kind, value, offset)
        return filled


class Filled:
    """A struct's numbers, and where its operands go. A plan packs those, as only it knows their addresses."""

    __slots__ = ("numbers", "operands", "struct")

    def __init__(self, kind: Struct, numbers: bytes) -> None:
        self.struct, self.numbers = kind, bytearray(numbers)
        self.operands: list[tuple[int, Operand]] = []

    def put(self, kind: FieldType, value: Any, offset: int) -> None:
        if isinstance(kind, Struct):
            if value.struct is not kind:
                raise TypeError(f"a {value.struct.name} was given for a {kind.name}")
            self.numbers[offset : offset + len(value.numbers)] = value.numbers
            if value.operands:
                self.operands += [(offset + at, operand) for at, operand in value.operands]
        elif isinstance(kind, tuple):
            item, length = kind
            for index, each in zip(range(length)[: len(value)], value, strict=True):
                self.put(item, each, offset + index * dtype_of(item).itemsize)
        elif _is_number(kind):
            struct.pack_into(np.dtype(kind).char, self.numbers, offset, value)
        elif value is not None:
            self.operands.append((offset, value))

    def __bytes__(self) -> bytes:
        if self.operands:
            raise TypeError(f"a {self.struct.name} holds the operand {self.operands[0][1].name}")
        return bytes(self.numbers)


def _is_number(kind: FieldType) -> bool:
    return isinstance(kind, str) and kind not in (ARRAY, INDICES)


def dtype_of(kind: FieldType) -> np.dtype[Any]:
    if isinstance(kind, Struct):
        return kind.dtype
    if isinstance(kind, tuple):
        return np.dtype((dtype_of(kind[0]), kind[1]))
    return _OPERAND if kind in (ARRAY, INDICES) else np.dtype(kind)
