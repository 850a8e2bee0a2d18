"""Runs an operation where its arrays are."""

import functools
from collections.abc import Sequence
from types import NoneType
from typing import Any

import numpy as np

from rtkernels.dispatch import host
from rtkernels.dispatch.operation import Operation, input_specs
from rtkernels.dispatch.plan import Plan
from rtkernels.dispatch.workspace import Workspace
from rtkernels.runtime import memory
from rtkernels.runtime.device import get_device, parse_device
from rtkernels.runtime.layout import CONSTANT, Layout
from rtkernels.runtime.operands import Operands
from rtkernels.runtime.stream import Stream
from rtkernels.runtime.submit import captures

_PLAIN_HOST_TYPES = {np.ndarray, int, NoneType}


class Frontend:
    """Passed as `device=`, it takes the call over. That is how rtkernels.torch reuses the public functions."""

    def run(
        self, operation: Operation, inputs: tuple[Any, ...], options: Any, out: tuple[Any, ...] | None, stream: Any
    ) -> Sequence[Any]:
        raise NotImplementedError


def run(
    operation: Operation,
    inputs: tuple[Any, ...],
    options: Any,
    out: Any,
    stream: Any,
    device: Any,
    workspace: Workspace | None = None,
) -> Sequence[Any]:
    """The outputs, in order. `inputs` follow the declaration, and the rest are as the caller gave them."""
    if workspace is not None and not isinstance(workspace, Workspace):
        raise TypeError(f"workspace is a {type(workspace).__name__}; it should be a Workspace, as in Workspace(buffer)")
    if out is not None:
        out = out._arrays() if type(out) is operation.result else _out_arrays(operation, options, out)
    if device is not None and isinstance(device, Frontend):
        return device.run(operation, inputs, options, out, stream)
    if operation.sees_addresses:
        inputs, options = operation.resolve_aliases(inputs, options, out)
    return _run(operation, inputs, options, out, stream, device, workspace)


def _out_arrays(operation: Operation, options: Any, out: Any) -> tuple[Any, ...]:
    names, result = operation.outputs_for(options), operation.result
    if result is not None and isinstance(out, result):
        return tuple(out._arrays())
    arrays = tuple(out) if isinstance(out, (tuple, list)) else (out,)
    if len(arrays) != len(names):
        wanted = "one array" if len(names) == 1 else f"a tuple of {', '.join(names)}"
        also = f"a {result.__name__}, or " if result else ""
        raise TypeError(f"out is a {type(out).__name__}; it should be {also}{wanted}")
    return arrays


def _run(
    operation: Operation,
    inputs: tuple[Any, ...],
    options: Any,
    out: tuple[Any, ...] | None,
    stream: Any,
    device: Any,
    workspace: Workspace | None = None,
) -> Sequence[Any]:
    if out is None and _PLAIN_HOST_TYPES.issuperset(map(type, inputs)):
        return host.run(operation, inputs, options, out, stream, device, _run)
    arrays = inputs if out is None else inputs + out
    operands = Operands(arrays, written_flags(operation, len(inputs)), True)
    if not (operands.borrowed or operands.reads or operands.writes):
        return host.run(operation, inputs, options, out, stream, device, _run)
    if None in operands.layouts:
        refuse_host_data(operation, len(inputs), operands, arrays)

    plan = plan_for(operation, options, device, len(inputs), *operands.layouts)
    on = operands.stream(stream, plan.device)
    if plan.clusters:
        plan = plan.for_stream(on)
    if out is None:
        out = _allocate_outputs(operation, plan, operands, on) if plan.outputs else ()
    if operands.stream_owner is not None:
        operands.pass_on_stream_owner()
    if plan.scratch_bytes:
        _find_scratch(operation, plan, operands, on, workspace)
    plan.run(operands.pointers, operands, on)
    return out


@functools.lru_cache(maxsize=256)
def written_flags(operation: Operation, input_count: int) -> list[bool]:
    return [spec.written for _, spec in input_specs(operation, input_count)] + [True] * len(operation.outputs)


@functools.lru_cache(maxsize=2048)
def plan_for(operation: Operation, options: Any, device: Any, input_count: int, *layouts: Layout | None) -> Plan:
    """`layouts` are the inputs', then the outputs' if the caller brought those."""
    names = _names(operation, input_count)
    places = {layout.ordinal: name for name, layout in zip(names, layouts, strict=False) if layout}
    places.pop(CONSTANT.ordinal, None)
    (ordinal, name), *others = places.items()
    if others:
        raise ValueError(f"{name} is on cuda:{ordinal} and {others[0][1]} on cuda:{others[0][0]}; move them to one GPU")
    if device is not None and parse_device(device) not in (("cuda", None), ("cuda", ordinal)):
        raise ValueError(
            f"device is {device!r}, but {name} is on cuda:{ordinal}; leave device= out, or move the arrays"
        )
    return Plan(operation, options, layouts[:input_count], layouts[input_count:], get_device(ordinal))


def _names(operation: Operation, input_count: int) -> list[str]:
    return [*(name for name, _ in input_specs(operation, input_count)), *(f"out.{name}" for name in operation.outputs)]


def refuse_host_data(operation: Operation, input_count: int, operands: Operands, arrays: Sequence[Any]) -> None:
    """Beside device arrays, a NumPy integer counts as a Python one, and other host data is refused."""
    for index, (layout, value) in enumerate(zip(operands.layouts, arrays, strict=True)):
        if layout is not None or value is None:
            continue
        if isinstance(value, np.integer):
            operands.pointers[index], operands.layouts[index] = int(value), CONSTANT
            continue
        names = _names(operation, input_count)
        there = next(name for name, one in zip(names, operands.layouts, strict=False) if one and one is not CONSTANT)
        raise TypeError(
            f"{names[index]} is on the host (a {type(value).__name__}) and {there} on the GPU; they should be in one "
            f"place. Move {names[index]} with rtkernels.to_device"
        )


def _allocate_outputs(operation: Operation, plan: Plan, operands: Operands, stream: Stream) -> tuple[Any, ...]:
    results = plan.allocate_outputs(_allocation_stream(operation, stream, "out=", "pass that result as out="))
    operands.pointers += [result.ptr for result in results]
    operands.add(results[0]._buffer, True)
    return tuple(results)


def _find_scratch(
    operation: Operation, plan: Plan, operands: Operands, stream: Stream, workspace: Workspace | None
) -> None:
    if workspace is None:
        where = _allocation_stream(operation, stream, "workspace=", "give both calls the same Workspace()")
        buffer = memory.allocate(plan.device, plan.scratch_bytes, where)
        base = buffer.ptr
    else:
        if not workspace._holds(plan.scratch_bytes, plan.device):
            _allocation_stream(operation, stream, "a workspace= that has grown", "give both calls the same one")
            workspace._grow(plan.scratch_bytes, plan.device)
        buffer, base = workspace._buffers[-1], workspace._ptr
    operands.pointers += [base + offset for offset in plan.scratch_offsets]
    operands.add(buffer, True)


def _allocation_stream(operation: Operation, stream: Stream, needs: str, mend: str) -> Stream | None:
    """A graph's memory is allocated once, outside it, so that it keeps its address from replay to replay."""
    capture = stream._capture_id()
    if capture is not None and capture not in captures:
        raise ValueError(
            f"{operation.name} needs {needs} inside another library's graph capture, as we can't tell how long that "
            f"graph lives. Call it once before the capture, and {mend}"
        )
    return stream if capture is None else None
