"""A call's layouts, checked against its operation's declaration. Nothing here needs a GPU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rtkernels.dispatch.operation import ArraySpec, Call, Operand, Operation, Shape, changed, input_specs
from rtkernels.runtime.layout import CONSTANT, Layout, layout_of

Layouts = Sequence[Layout | None]


class Output(NamedTuple):
    name: str
    shape: Shape
    spec: ArraySpec


def check_inputs(operation: Operation, options: Any, layouts: Layouts) -> tuple[Call, list[Output]]:
    """The call so far, and the outputs that it should have. The sizes may be symbolic."""
    call = Call(len(layouts))
    for index, ((name, spec), layout) in enumerate(zip(input_specs(operation, len(layouts)), layouts, strict=True)):
        operand = None if layout is None and spec.optional else _operand(name, index, layout, spec)
        if not spec.repeated:
            setattr(call, name.rpartition(".")[2], operand)
        if operand is not None:
            call.inputs.append(operand)
            if spec.repeated:
                call.repeated.append(operand)
            if spec.written:
                _check_writable(operand)
    outputs = []
    shapes = operation.output_shapes(call, options)
    for (name, spec), shape in zip(operation.outputs_for(options).items(), shapes, strict=True):
        if dtype := operation.output_dtype(call, name, options):
            spec = changed(spec, dtypes=(dtype,))
        outputs.append(Output(name, shape, spec))
    return call, outputs


def check(operation: Operation, options: Any, inputs: Layouts, out: Layouts, ordinal: int) -> Call:
    """The whole call. With no `out`, the outputs are dense arrays on the GPU `ordinal`."""
    call, outputs = check_inputs(operation, options, inputs)
    for index, (name, shape, spec) in enumerate(outputs):
        layout = out[index] if out else layout_of(shape, None, np.dtype(spec.dtypes[0]), ordinal)
        output = call.outputs[name] = _operand(f"out.{name}", len(inputs) + index, layout, spec)
        output.expect(shape, operation.why_that_shape)
        _check_writable(output)
    return call


def _operand(name: str, index: int, layout: Layout | None, spec: ArraySpec) -> Operand:
    if layout is None or (layout is CONSTANT and not spec.per_request):
        raise TypeError(f"{name} is {'an int' if layout else None}; it should be an array")
    if layout is not CONSTANT and layout.dtype_name not in spec.dtypes:
        raise TypeError(f"{name} is {layout.dtype_name}; it should be {' or '.join(spec.dtypes)}, so convert it")
    return Operand(name, index, layout, spec)


def _check_writable(operand: Operand) -> None:
    name, layout = operand.name, operand.layout
    if layout.readonly:
        raise ValueError(f"{name} is read-only, as all JAX arrays are; pass one from rtkernels.empty")
    if layout.overlaps_itself:
        raise ValueError(f"{name} has strides {layout.strides}, so its elements overlap; pass a dense array")
