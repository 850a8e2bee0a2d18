"""An operation's declaration as a torch.library op: its schema, and its CUDA, CPU and fake kernels.

The schema lists the inputs, then the options. An input that one integer may stand for takes two places: a tensor or
None, and that integer or None. The op returns every declared output, and one that the call leaves out is empty.
"""

import functools
import itertools
import numbers
import re
import types
import typing
from collections.abc import Sequence
from typing import Any

import torch

from rtkernels.dispatch.checks import check_inputs
from rtkernels.dispatch.convert import as_array
from rtkernels.dispatch.operation import Operation
from rtkernels.dispatch.plan import Plan
from rtkernels.dispatch.run import plan_for, refuse_host_data, run, written_flags
from rtkernels.runtime.frameworks import framework_of
from rtkernels.runtime.layout import CONSTANT, Layout, as_dtype
from rtkernels.runtime.operands import Operands

_LIBRARY = torch.library.Library("rtkernels", "DEF")
_SCHEMA_TYPES = {int: "SymInt", float: "float", bool: "bool", str: "str"}


class CustomOp:
    def __init__(self, operation: Operation) -> None:
        self.operation, name = operation, operation.name
        self.names, self.specs = list(operation.inputs), list(operation.inputs.values())
        _LIBRARY.define(_schema(operation), tags=[torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, self._cuda, "CUDA")
        _LIBRARY.impl(name, self._cpu, "CPU")
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # results carry no gradient
        torch.library.register_fake(f"rtkernels::{name}", self._fake, lib=_LIBRARY)
        self.overload = getattr(torch.ops.rtkernels, name).default

    def call(self, inputs: Sequence[Any], options: Any) -> Sequence[Any]:
        """The outputs that the call has. torch.compile traces this."""
        args: list[Any] = []
        for index, spec in enumerate(self.specs):
            if spec.repeated:
                args.append([_tensor(f"{self.names[index]}[{i}]", one) for i, one in enumerate(inputs[index:])])
            elif isinstance(value := inputs[index], torch.Tensor) or (value is None and spec.optional):
                args += [value, None] if spec.per_request else [value]
            elif spec.per_request and isinstance(value, (int, torch.SymInt, numbers.Integral)):
                args += [None, value]
            else:
                _tensor(self.names[index], value)
        results = self.overload(*args, *options)
        if len(self.operation.outputs) < 2:
            return () if results is None else (results,)
        return tuple(results[: len(self.operation.outputs_for(options))])

    def _cuda(self, *args: Any) -> Any:
        operation = self.operation
        inputs, options = self._unpack(args)
        if operation.sees_addresses:
            inputs, options = operation.resolve_aliases(inputs, options, None)
        operands = Operands(inputs, written_flags(operation, len(inputs)), True)
        if None in operands.layouts:
            refuse_host_data(operation, len(inputs), operands, inputs)
        plan = plan_for(operation, options, None, len(inputs), *operands.layouts)
        stream = framework_of(torch.Tensor).stream(plan.device)
        if plan.clusters:
            plan = plan.for_stream(stream)
        device, outputs = _allocations(plan)
        results = [torch.empty(*shape, dtype=dtype, device=device) for shape, dtype in outputs]
        operands.pointers += [result.data_ptr() for result in results]
        if plan.scratch_bytes:  # torch takes it back at once, for the work that follows on this stream
            scratch = torch.empty(plan.scratch_bytes, dtype=torch.uint8, device=device)
            operands.pointers += [scratch.data_ptr() + offset for offset in plan.scratch_offsets]
        plan.run(operands.pointers, operands, stream)
        return self._returned(results, device)

    def _cpu(self, *args: Any) -> Any:
        inputs, options = self._unpack(args)
        results, device = self._empty_outputs(inputs, options)
        for tensor in itertools.compress(inputs, written_flags(self.operation, len(inputs))):
            framework_of(type(tensor)).note_write(tensor)
        arrays = tuple(as_array("", one) if isinstance(one, torch.Tensor) else one for one in inputs)
        for result, values in zip(results, run(self.operation, arrays, options, None, None, "cpu"), strict=True):
            target = as_array("", result)
            target[...] = values.view(target.dtype)
        return self._returned(results, device)

    def _fake(self, *args: Any) -> Any:
        return self._returned(*self._empty_outputs(*self._unpack(args)))

    def _unpack(self, args: Sequence[Any]) -> tuple[tuple[Any, ...], Any]:
        inputs: list[Any] = []
        each = iter(args)
        for spec in self.specs:
            value = next(each)
            if spec.per_request and (number := next(each)) is not None:
                value = number
            inputs += value if spec.repeated else [value]
        return tuple(inputs), self.operation.options(*[tuple(one) if type(one) is list else one for one in each])

    def _empty_outputs(self, inputs: Sequence[Any], options: Any) -> tuple[list[Any], Any]:
        """Checks the call as the GPU would, whether the sizes are real or symbolic."""
        _, outputs = check_inputs(self.operation, options, [_layout(one) for one in inputs])
        device = next(one.device for one in inputs if isinstance(one, torch.Tensor))
        return [torch.empty(shape, dtype=_dtype(spec.dtypes[0]), device=device) for _, shape, spec in outputs], device

    def _returned(self, results: list[Any], device: Any) -> Any:
        while len(results) < len(self.operation.outputs):
            results.append(torch.empty(0, device=device))
        return tuple(results) if len(results) > 1 else results[0] if results else None


def _tensor(name: str, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; rtkernels.torch takes tensors")
    return value


def _layout(value: Any) -> Layout | None:
    if not isinstance(value, torch.Tensor):
        return None if value is None else CONSTANT
    return Layout(tuple(value.shape), value.stride(), as_dtype(value.dtype), -1, False)


def _dtype(name: str) -> Any:
    """torch can do little with uint32, so bits come as int32."""
    return torch.int32 if name == "uint32" else getattr(torch, name)


@functools.lru_cache(maxsize=2048)
def _allocations(plan: Plan) -> tuple[Any, list[tuple[Any, Any]]]:
    """torch.empty parses lengths faster than a tuple of them."""
    outputs = [(layout.shape or ((),), _dtype(layout.dtype_name)) for layout in plan.outputs]
    return torch.device("cuda", plan.device.ordinal), outputs


def _schema(operation: Operation) -> str:
    parameters = []
    for index, (name, spec) in enumerate(operation.inputs.items()):
        name, kind = "_".join(re.findall(r"\w+", name)), f"Tensor(a{index}!)" if spec.written else "Tensor"
        parameters.append(f"{kind}{'[]' if spec.repeated else '?' * (spec.optional or spec.per_request)} {name}")
        if spec.per_request:
            parameters.append(f"SymInt? {name}_for_all")
    parameters += [f"{_schema_type(hint)} {name}" for name, hint in typing.get_type_hints(operation.options).items()]
    returns = ", ".join(f"Tensor {name}" for name in operation.outputs)
    return f"{operation.name}({', '.join(parameters)}) -> ({returns})"


def _schema_type(hint: Any) -> str:
    if isinstance(hint, types.UnionType):
        return f"{_schema_type(hint.__args__[0])}?"
    return f"{_schema_type(hint.__args__[0])}[]" if typing.get_origin(hint) is tuple else _SCHEMA_TYPES[hint]
