"""A CUBIN is an ELF file. This reads its kernels and variables, and points its code at another module's variables."""

import collections
import re
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rtkernels.jit.reflection import demangle

_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_SIZE_IN_SECTION = 32
_NO_BITS, _FUNCTION = 8, 2
_VARIABLE_SECTIONS = (".nv.global", ".nv.global.init", ".nv.constant3")
# A 64-bit address, as global or generic. From sm_100 on, the .nv.merc sections repeat each relocation.
_ADDRESS_RELOCATIONS = (2, 4, 0x10001, 0x10002)
_NOT_THE_USERS = re.compile(r"\$|^(__|rtkernels_probe_|(cuda|cub|thrust|cooperative_groups)::)")


class Variable(NamedTuple):
    name: str
    """As in C++, such as `counter`, `tables::sine` or `total<float>`."""
    symbol: str
    size: int
    constant: bool
    initial: bytes
    """Empty for zeros."""


class _Section(NamedTuple):
    name: str
    header: int
    kind: int
    offset: int
    size: int
    link: int
    info: int
    entry_size: int


class _Symbol(NamedTuple):
    name: str
    kind: int
    section: int
    value: int
    size: int


class _Relocation(NamedTuple):
    entry: bytes
    offset: int
    kind: int
    symbol: _Symbol
    addend: int | None


class Cubin:
    def __init__(self, data: bytes) -> None:
        self._data = data
        start, count, names = struct.unpack_from("<Q12xHH", data, 40)
        headers = [start + index * _SECTION.size for index in range(count)]
        names_at = _SECTION.unpack_from(data, headers[names])[4]
        self._sections = []
        for header in headers:
            name, kind, _, _, offset, size, link, info, _, entry_size = _SECTION.unpack_from(data, header)
            self._sections.append(
                _Section(self._string(names_at + name), header, kind, offset, size, link, info, entry_size)
            )
        self._symbols = self._read_symbols(next(section for section in self._sections if section.name == ".symtab"))

    def functions(self) -> set[str]:
        return {symbol.name for symbol in self._symbols if symbol.kind == _FUNCTION and symbol.section}

    def variables(self) -> list[Variable]:
        """The source's own __device__, __managed__ and __constant__ variables."""
        named = [
            (demangle(symbol.name), symbol)
            for symbol in self._symbols
            if symbol.size and symbol.section < len(self._sections)
            if self._sections[symbol.section].name in _VARIABLE_SECTIONS
        ]
        uses = collections.Counter(name for name, _ in named)
        return [
            self._variable(name if uses[name] == 1 else symbol.name, symbol)
            for name, symbol in named
            if not _NOT_THE_USERS.search(name)
        ]

    def redirected(self, addresses: Mapping[str, int]) -> bytes | None:
        """A CUBIN whose code finds these symbols at these addresses, or None if that can't be had.

        Code loads a __device__ variable's address from a table, which the driver fills in from the relocations as it
        loads the module. So fill in those slots here, and drop their relocations.
        """
        data = bytearray(self._data)
        for section, relocations in self._relocation_sections():
            kept = b""
            for relocation in relocations:
                if relocation.symbol.name not in addresses:
                    kept += relocation.entry
                    continue
                if relocation.kind not in _ADDRESS_RELOCATIONS:
                    return None
                slot = self._sections[section.info].offset + relocation.offset
                (addend,) = struct.unpack_from("<q", self._data, slot)
                addend = addend if relocation.addend is None else relocation.addend
                struct.pack_into("<Q", data, slot, addresses[relocation.symbol.name] + addend)
            data[section.offset : section.offset + len(kept)] = kept
            struct.pack_into("<Q", data, section.header + _SIZE_IN_SECTION, len(kept))
        return bytes(data)

    def _variable(self, name: str, symbol: _Symbol) -> Variable:
        section = self._sections[symbol.section]
        initial = b"" if section.kind == _NO_BITS else self._data[section.offset + symbol.value :][: symbol.size]
        return Variable(name, symbol.name, symbol.size, section.name == ".nv.constant3", initial)

    def _relocation_sections(self) -> Iterator[tuple[_Section, list[_Relocation]]]:
        for section in self._sections:
            if re.match(r"(\.nv\.merc)?\.rela?\.(?!.*debug)", section.name):
                symbols, relocations = self._read_symbols(self._sections[section.link]), []
                for start in range(section.offset, section.offset + section.size, section.entry_size):
                    entry = self._data[start : start + section.entry_size]
                    offset, kind, index = struct.unpack_from("<QII", entry)
                    addend = int.from_bytes(entry[16:], "little", signed=True) if entry[16:] else None
                    relocations.append(_Relocation(entry, offset, kind, symbols[index], addend))
                yield section, relocations

    def _read_symbols(self, table: _Section) -> list[_Symbol]:
        names_at = self._sections[table.link].offset
        return [
            _Symbol(self._string(names_at + name), info & 15, section, value, size)
            for name, info, _, section, value, size in _SYMBOL.iter_unpack(self._data[table.offset :][: table.size])
        ]

    def _string(self, start: int) -> str:
        return self._data[start : self._data.index(b"\0", start)].decode()
