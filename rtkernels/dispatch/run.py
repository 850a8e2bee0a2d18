"""Runs an operation where its arrays are."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rtkernels.dispatch import host
from rtkernels.dispatch.operation import Operation
from rtkernels.dispatch.plan import Plan
from rtkernels.dispatch.workspace import Workspace
from rtkernels.runtime import memory
from rtkernels.runtime.device import get_device, parse_device
from rtkernels.runtime.layout import CONSTANT, Layout
from rtkernels.runtime.operands import Operands
from rtkernels.runtime.stream import Stream
from rtkernels.runtime.submit import captures

_PLAIN_HOST_TYPES = {np.ndarray, int}


def run(
    operation: Operation,
    inputs: tuple[Any, ...],
    options: Any,
    out: tuple[Any, ...] | None,
    stream: Any,
    device: Any,
    workspace: Workspace | None = None,
) -> Sequence[Any]:
    if workspace is not None and not isinstance(workspace, Workspace):
        raise TypeError(f"workspace is a {type(workspace).__name__}; it should be a Workspace, as in Workspace(buffer)")
    if out is None and _PLAIN_HOST_TYPES.issuperset(map(type, inputs)):
        return host.run(operation, inputs, options, out, stream, device, run)
    arrays = inputs if out is None else inputs + out
    operands = Operands(arrays, _written(operation))
    if not (operands.borrowed or operands.reads or operands.writes):
        return host.run(operation, inputs, options, out, stream, device, run)
    if None in operands.layouts:
        _settle_host_data(operation, operands, arrays)

    plan = _plan(operation, options, device, *operands.layouts)
    on = operands.stream(stream, plan.device)
    if out is None:
        out = _allocate_outputs(operation, plan, operands, on) if plan.outputs else ()
    if operands.stream_owner is not None:
        operands.pass_on_stream_owner()
    if plan.scratch_bytes:
        _find_scratch(operation, plan, operands, on, workspace)
    plan.run(operands.pointers, operands, on)
    return out


@functools.cache
def _written(operation: Operation) -> list[bool]:
    return [element.written for element in operation.inputs.values()] + [True] * len(operation.outputs)


@functools.lru_cache(maxsize=2048)
def _plan(operation: Operation, options: Any, device: Any, *layouts: Layout | None) -> Plan:
    places = {layout.ordinal: name for name, layout in zip(_names(operation), layouts, strict=False) if layout}
    places.pop(CONSTANT.ordinal, None)
    (ordinal, name), *others = places.items()
    if others:
        raise ValueError(f"{name} is on cuda:{ordinal} and {others[0][1]} on cuda:{others[0][0]}; move them to one GPU")
    if device is not None and parse_device(device) not in (("cuda", None), ("cuda", ordinal)):
        raise ValueError(
            f"device is {device!r}, but {name} is on cuda:{ordinal}; leave device= out, or move the arrays"
        )
    return Plan(operation, options, layouts, get_device(ordinal))


def _names(operation: Operation) -> list[str]:
    return [*operation.inputs, *(f"out.{name}" for name in operation.outputs)]


def _settle_host_data(operation: Operation, operands: Operands, arrays: Sequence[Any]) -> None:
    """Beside device arrays, a NumPy integer counts as a Python one, and other host data is refused."""
    named = list(zip(_names(operation), operands.layouts, strict=False))
    there = next(name for name, layout in named if layout and layout is not CONSTANT)
    for index, ((name, layout), value) in enumerate(zip(named, arrays, strict=True)):
        if isinstance(value, np.integer):
            operands.pointers[index], operands.layouts[index] = int(value), CONSTANT
        elif layout is None and value is not None:
            raise TypeError(
                f"{name} is on the host (a {type(value).__name__}) and {there} on the GPU; they should be in one "
                f"place. Move {name} with rtkernels.to_device"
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
