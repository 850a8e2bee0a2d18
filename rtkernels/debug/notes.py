"""A table in device memory in which check kernels leave their findings, a row for each place that is checked."""

import warnings
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from rtkernels.debug import kernels
from rtkernels.dispatch.structs import Struct
from rtkernels.errors import RtkernelsWarning
from rtkernels.runtime import memory
from rtkernels.runtime.device import Device
from rtkernels.runtime.driver import call, cu
from rtkernels.runtime.memory import Buffer
from rtkernels.runtime.stream import Stream, private_stream
from rtkernels.runtime.submit import captures

Subject = TypeVar("Subject", bound=Hashable)

_ROWS = 16384
_NOTE = Struct(
    "debug/watch_values.cuh",
    "Note",
    **dict.fromkeys(("seen_before", "seen_after", "order", "before", "after"), "uint64"),
).dtype

_kept_for_good: set[Buffer] = set()


def keep_for_graph(buffer: Buffer, capture: int) -> None:
    """A graph of ours holds what its check kernels use. We can't tell when another library's dies."""
    if ours := captures.get(capture):
        ours.footprint.writes.append(buffer)
    else:
        _kept_for_good.add(buffer)


class Place(NamedTuple):
    argument: int
    element: int
    poison: bool


class Notes(Generic[Subject]):
    """The table of one GPU. A subject is what the check needs to word a finding."""

    def __init__(self, device: Device) -> None:
        self._stream = private_stream(device, "notes")
        self._table = memory.allocate(device, _ROWS * _NOTE.itemsize, observed=False)
        self._rows: dict[tuple[Subject, int, int | None], int] = {}
        self._taken: set[int] = set()
        self._now(cu.cuMemsetD8Async, self._table.ptr, 0xFF, _ROWS * _NOTE.itemsize)

    def row(self, subject: Subject, stream: Stream) -> int | None:
        """Work that may run at the same time gets different rows."""
        key = (subject, stream.handle, stream._capture_id())
        if key[2] is None:
            self._table.note_write(stream)
        else:
            keep_for_graph(self._table, key[2])
        if key not in self._rows and len(self._rows) + 1 == _ROWS:
            warnings.warn(
                f"over {_ROWS:,} different launches; further ones aren't checked", RtkernelsWarning, stacklevel=1
            )
            return None
        return self._rows.setdefault(key, len(self._rows) + 1)

    def address(self, row: int) -> int:
        return self._table.ptr + row * _NOTE.itemsize

    def close(self, row: int, stream: Stream) -> None:
        kernels.launch("close_note", stream, 1, self._table.ptr, row)

    def take(self) -> list[tuple[Subject, Place | None, Place]]:
        """The findings since the last call, in the order in which the GPU made them: before the launch, and after."""
        table = np.empty(len(self._rows) + 1, _NOTE)
        self._now(cu.cuMemcpyDtoHAsync, table.ctypes.data, self._table.ptr, table.nbytes)
        rows = np.flatnonzero(table["after"] != kernels.NONE)
        subjects, found = [subject for subject, _, _ in self._rows] if rows.size else [], []
        for row in rows[np.argsort(table["order"][rows])]:
            order, before, after = (int(table[name][row]) for name in ("order", "before", "after"))
            if order not in self._taken:
                self._taken.add(order)
                found.append((subjects[row - 1], None if before == kernels.NONE else _place(before), _place(after)))
        return found

    def _now(self, function: object, *args: int) -> None:
        with self._stream._device:
            call(function, *args, self._stream._raw)  # type: ignore[arg-type]
            call(cu.cuStreamSynchronize, self._stream._raw)


def _place(packed: int) -> Place:
    return Place(packed >> 56 & 127, packed % (1 << 56), bool(packed >> 63))
