"""An operation, checked and made ready for one set of layouts. Calls with equal layouts share it."""

import dataclasses
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from rtkernels.dispatch.operation import ArraySpec, Call, Operand, Operation, Step, TensorMap
from rtkernels.runtime import memory, tensor_map
from rtkernels.runtime.arguments import pack_value
from rtkernels.runtime.array import DeviceArray, array_at
from rtkernels.runtime.device import Device
from rtkernels.runtime.launch import Launch
from rtkernels.runtime.layout import CONSTANT, Layout, layout_of
from rtkernels.runtime.observers import Access
from rtkernels.runtime.stream import Stream
from rtkernels.runtime.submit import Footprint, submit

ALIGNMENT = 256
_FOUR_WORDS = struct.Struct("4q")


class Checked:
    """The part that needs no GPU. `layouts` are the inputs', then the outputs' if the caller brought those."""

    def __init__(self, operation: Operation, options: Any, layouts: Sequence[Layout | None], ordinal: int) -> None:
        self.call = call = Call()
        for index, (name, element) in enumerate(operation.inputs.items()):
            operand = _operand(name, index, layouts[index], element)
            setattr(call, name.rpartition(".")[2], operand)
            call.inputs += (operand,)
            if element.written:
                _check_writable(operand)
        shapes = operation.output_shapes(call, options)

        brought = len(layouts) > len(operation.inputs)
        for (name, element), shape in zip(operation.outputs.items(), shapes, strict=True):
            index = len(call.inputs) + len(call.outputs)
            if dtype := operation.output_dtype(call, name, options):
                element = dataclasses.replace(element, dtypes=(dtype,))
            layout = layouts[index] if brought else layout_of(shape, None, np.dtype(element.dtypes[0]), ordinal)
            output = _operand(f"out.{name}", index, layout, element)
            output.expect(shape, operation.why_that_shape)
            _check_writable(output)
            call.outputs += (output,)
        self.outputs = [output.layout for output in call.outputs]
        self.output_offsets, self.output_bytes = pack_offsets(self.outputs)


def _operand(name: str, index: int, layout: Layout | None, element: ArraySpec) -> Operand:
    if layout is None or (layout is CONSTANT and not element.per_request):
        raise TypeError(f"{name} is {'an int' if layout else None}; it should be an array")
    if layout is not CONSTANT and layout.dtype.name not in element.dtypes:
        raise TypeError(f"{name} is {layout.dtype.name}; it should be {' or '.join(element.dtypes)}, so convert it")
    return Operand(name, index, layout, element)


def _check_writable(operand: Operand) -> None:
    name, layout = operand.name, operand.layout
    if layout.readonly:
        raise ValueError(f"{name} is read-only, as all JAX arrays are; pass one from rtkernels.empty")
    if layout.overlaps_itself:
        raise ValueError(f"{name} has strides {layout.strides}, so its elements overlap; pass a dense array")


class Plan(Checked):
    def __init__(self, operation: Operation, options: Any, layouts: Sequence[Layout | None], device: Device) -> None:
        super().__init__(operation, options, layouts, device.ordinal)
        self.name, self.device = operation.name, device
        self._pointers: Sequence[int] = ()
        steps = operation.steps(self.call, options, device) if self.call.batch else ()
        self.scratch_offsets, self.scratch_bytes = pack_offsets([scratch.layout for scratch in self.call.scratches])
        self._aligned = {one.index: one for one in self.call.inputs + self.call.outputs if one.element.alignment > 1}
        self._launches = [self._launch(step) for step in steps]
        self._lock = threading.Lock()

    def allocate_outputs(self, stream: Stream | None) -> list[DeviceArray]:
        buffer = memory.allocate(self.device, self.output_bytes, stream)
        return [
            array_at(buffer, buffer.ptr + at, layout)
            for at, layout in zip(self.output_offsets, self.outputs, strict=True)
        ]

    def run(self, pointers: Sequence[int], footprint: Footprint, stream: Stream) -> None:
        """`pointers` are the inputs', the outputs' and the scratch arrays'."""
        for operand in self._aligned.values():
            if pointers[operand.index] % operand.element.alignment:
                raise _misaligned(operand)
        if self._launches:
            with self._lock:  # the driver copies the arguments during a launch, after which they are free again
                self._pointers = pointers
                submit(self, footprint, stream)

    def issue(self, stream: Stream) -> None:
        pointers = self._pointers
        for launch, slots, maps in self._launches:
            words = launch.words
            try:
                for word, index in slots:
                    words[word] = pointers[index]
            except ValueError:
                raise ValueError(f"{self.call.inputs[index].name} is {pointers[index]}; it should fit int64") from None
            for word, wanted in maps:
                encoded = tensor_map.encode(
                    self.device, pointers[wanted.operand.index], wanted.shape, wanted.strides, wanted.box
                )
                words[word : word + tensor_map.BYTES // 8] = memoryview(encoded).cast("q")
            launch.issue(stream)

    def accesses(self) -> list[Access]:
        first_output, first_scratch = len(self.call.inputs), len(self.call.inputs) + len(self.call.outputs)
        return [
            Access(
                one.name, ptr, one.layout, one.element.written or one.index >= first_output, one.index >= first_scratch
            )
            for one, ptr in zip(self.call.inputs + self.call.outputs + self.call.scratches, self._pointers, strict=True)
            if one.layout is not CONSTANT
        ]

    def _launch(self, step: Step) -> tuple[Launch, list[tuple[int, int]], list[tuple[int, TensorMap]]]:
        """The launch with null addresses, and the words at which each operand's address and each tensor map go."""
        function = step.variant.kernel._function(self.device)
        packed, slots, maps = [], [], []
        word = 0
        for parameter, value in zip(function.binary.parameters, step.args, strict=True):
            if isinstance(value, TensorMap):
                maps.append((word, value))
                value = bytes(tensor_map.BYTES)
            elif isinstance(value, Operand | tuple):
                fields, value = value if isinstance(value, tuple) else (value,), b""
                for field in fields:
                    if isinstance(field, Operand):
                        slots.append((word + len(value) // 8, field.index))
                    value += self._describe(field) if isinstance(field, Operand) else field
                value += bytes(-len(value) % 8)
            packed.append(pack_value(parameter, value))
            word += -(-len(packed[-1]) // 8)
        variant = step.variant
        return (
            Launch(function, step.grid, variant.threads, packed, variant.shared_bytes, step.cluster, pdl=True),
            slots,
            maps,
        )

    def _describe(self, operand: Operand) -> bytes:
        """An Array or an Indices of common/types.cuh."""
        layout, element = operand.layout, operand.element
        if element.alignment > 1:  # a step may ask for more than the operation does
            self._aligned[operand.index] = operand
        strides = tuple(
            0 if length == 1 else stride for length, stride in zip(layout.shape, layout.strides, strict=True)
        )
        if not layout.shape or (element.batched and not self.call.batch_shape):
            strides = (0, *strides)
        if len(strides) > 1:
            operand.expect_dense_rows()
            strides = strides[:-1]
            if any(stride * layout.dtype.itemsize % element.alignment for stride in strides):
                raise _misaligned(operand)
        words = [0, *strides, 0, 0][:4]
        if "int64" in element.dtypes:
            words[3] = 0 if layout is CONSTANT else layout.dtype.itemsize
        return _FOUR_WORDS.pack(*words)


def _misaligned(operand: Operand) -> ValueError:
    return ValueError(
        f"{operand.name} has rows that don't start on {operand.element.alignment}-byte boundaries (its strides are "
        f"{operand.layout.strides} elements). Pass a contiguous copy, such as tensor.clone()"
    )


def pack_offsets(layouts: Sequence[Layout]) -> tuple[list[int], int]:
    """Where each dense array starts in one block, and the block's size."""
    offsets, end = [], 0
    for layout in layouts:
        offsets.append(end)
        end += -(-layout.nbytes // ALIGNMENT) * ALIGNMENT
    return offsets, end
