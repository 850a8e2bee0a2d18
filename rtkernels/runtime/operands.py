"""The arrays of one call, whoever made them: their addresses, layouts and footprint."""

from collections.abc import Iterable
from typing import Any

from rtkernels.runtime.array import DeviceArray
from rtkernels.runtime.frameworks import framework_of
from rtkernels.runtime.layout import CONSTANT, Layout
from rtkernels.runtime.submit import Footprint


class Operands(Footprint):
    """This runs in every eager call, so it is one flat loop."""

    __slots__ = ("layouts", "pointers")

    def __init__(self, arrays: Iterable[Any], written: Iterable[bool], surely: bool = False) -> None:
        """Unless `surely`, the `written` arrays may only be read."""
        self.reads, self.writes, self.frameworks = [], [], []
        self.stream_owner = self.noted = None
        borrowed = self.borrowed = []
        pointers: list[int] = []
        layouts: list[Layout | None] = []
        self.pointers, self.layouts = pointers, layouts
        """A layout is None for host data, and for None."""
        layout: Layout | None
        last_kind = last_buffer = None
        for array, writes in zip(arrays, written):  # noqa: B905  (`written` may be longer)
            kind = type(array)
            if kind is DeviceArray:
                pointer, layout, buffer = array.ptr, array._layout, array._buffer
                if buffer is not last_buffer:  # a result's fields share one
                    if buffer.framework is None:
                        (self.writes if writes else self.reads).append(buffer)
                        self.stream_owner = self.stream_owner or buffer.stream_owner
                    else:
                        self.add(buffer, writes)
                    last_buffer = buffer if writes else None
            elif kind is int:
                pointer, layout = array, CONSTANT
            elif array is None:
                pointer, layout = 0, None
            else:
                if kind is not last_kind:
                    last_kind, framework = kind, framework_of(kind)
                pointer, layout, owner = framework.read(array)
                if writes and surely:
                    framework.note_write(array)
                if layout is not None:
                    borrowed.append(owner)
                    if framework not in self.frameworks:
                        self.frameworks.append(framework)
                        self.stream_owner = framework if framework.has_current_stream else self.stream_owner
            pointers.append(pointer)
            layouts.append(layout)
