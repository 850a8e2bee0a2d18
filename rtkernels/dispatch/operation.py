"""What an operation says about itself. It holds no address and launches nothing.

Everything else follows from this declaration: its calls on the host and the device, its torch custom op, its share of
the warm-up and its compile tests.
"""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rtkernels import settings
from rtkernels.runtime.device import Device
from rtkernels.runtime.kernel import Kernel
from rtkernels.runtime.layout import Layout, layout_of

MAX_BATCH = 65535

Array = NDArray[Any]
Shape = tuple[int, ...]

operations: dict[str, "Operation"] = {}
"""By name. An operation enters when it is made."""


class ArraySpec(NamedTuple):
    """What an operation accepts as one of its arrays."""

    dtypes: tuple[str, ...]
    """Host integers are converted to the first. Host floats of another type become float32, if that is listed."""
    per_request: bool = False
    """Whether one Python integer may stand for the whole array."""
    batched: bool = True
    """False for what requests share, such as a cache: it keeps its shape in a call with no batch axis."""
    written: bool = False
    """For an input that is updated in place."""
    alignment: int = 1
    """In bytes, of the first element and of every row."""
    optional: bool = False
    """Whether it may be None. It is then None in the Call and for the reference, and all zeros for a kernel."""
    repeated: bool = False
    """For the last input: any number of arrays, which a Call holds as `repeated`."""


def optional(spec: ArraySpec) -> ArraySpec:
    return spec._replace(optional=True)


FLOAT32 = ArraySpec(("float32",))
INT32 = ArraySpec(("int32",))
BITS = ArraySpec(("uint32", "int32"))
INDEX = ArraySpec(("int32", "int64"))
COUNT = ArraySpec(("int32", "int64"), per_request=True)


class Serves(NamedTuple):
    """Which models need a kernel, for a narrowed warm-up. None is any."""

    dtype: str | None = None
    head_size: int | None = None
    fp8_cache: bool | None = None


@dataclass(frozen=True)
class Variant:
    """One compiled kernel. Sizes are arguments or fall into a few buckets, so all variants can be listed."""

    file: str
    """In cuda_src/. Its folder names the kernel's namespace."""
    entry: str
    threads: int
    shared_bytes: int = 0
    only_arch: str | None = None
    serves: Serves = dataclasses.field(default=Serves(), compare=False)

    @functools.cached_property
    def kernel(self) -> Kernel:
        return Kernel(settings.CUDA_SRC / self.file, f"rtkernels::{Path(self.file).parent.name}::{self.entry}")


class Operand:
    """An argument or a result, as a step sees it. Passed to a kernel it becomes an Array or an Indices."""

    __slots__ = ("index", "layout", "name", "shape", "spec")

    def __init__(self, name: str, index: int, layout: Layout, spec: ArraySpec) -> None:
        self.name, self.layout, self.spec, self.shape = name, layout, spec, layout.shape
        self.index = index
        """Its place among the call's addresses: the inputs', the outputs', then the scratch arrays'."""

    def seen_as(self, layout: Layout | None = None, spec: ArraySpec | None = None) -> "Operand":
        """The same address."""
        return Operand(self.name, self.index, layout or self.layout, spec or self.spec)

    def expect(self, shape: Shape, why: str) -> None:
        if self.shape != shape:
            raise ValueError(f"{self.name} has shape {list(self.shape)}; it should be {list(shape)}, {why}")

    def expect_dtype_of(self, other: "Operand") -> None:
        if self.layout.dtype != other.layout.dtype:
            raise TypeError(f"{self.name} is {self.layout.dtype}; it should be {other.layout.dtype}, like {other.name}")

    def expect_dense_rows(self) -> None:
        if not self.layout.dense_rows:
            raise ValueError(
                f"{self.name} has strides {self.layout.strides} (in elements), but its last axis should be dense. "
                "Pass a contiguous copy, such as tensor.contiguous()"
            )


class Call:
    """The operands of one call. Each input is an attribute, so "tree.sizes" is `sizes`, and None if it is absent."""

    def __init__(self, input_count: int) -> None:
        self.batch_shape: Shape = ()
        """(B,), or () where the arrays have no batch axis."""
        self.inputs: list[Operand] = []
        """Those that are present."""
        self.repeated: list[Operand] = []
        self.outputs: dict[str, Operand] = {}
        self.scratches: list[Operand] = []
        self.input_count = input_count

    def __getattr__(self, name: str) -> Operand:
        raise AttributeError(name)

    def __getitem__(self, name: str) -> Operand:
        """An input by its whole name, for when two end alike."""
        return next(operand for operand in self.inputs if operand.name == name)

    @property
    def batch(self) -> int:
        return self.batch_shape[0] if self.batch_shape else 1

    def split_batch(self, operand: Operand, axes: str) -> Shape:
        """Take the batch from `operand`, which is [B, *axes] or just [*axes], and return the other lengths."""
        rank = len(axes.split(","))
        if len(operand.shape) not in (rank, rank + 1):
            raise ValueError(f"{operand.name} has shape {list(operand.shape)}; it should be [B, {axes}] or [{axes}]")
        self.batch_shape = operand.shape[:-rank]
        if self.batch > MAX_BATCH:
            raise ValueError(f"{operand.name} holds a batch of {self.batch}; it should be at most {MAX_BATCH}")
        return operand.shape[-rank:]

    def scratch(self, shape: Shape, dtype: str) -> Operand:
        """Part of the workspace, for `steps` to use. It holds garbage."""
        index = self.input_count + len(self.outputs) + len(self.scratches)
        self.scratches.append(Operand("workspace", index, *_scratch(shape, dtype)))
        return self.scratches[-1]

    def expect_per_request(self, *operands: Operand | None) -> None:
        for operand in operands:
            if operand is not None and operand.shape != ():
                operand.expect((self.batch,), "one value a request")


@functools.lru_cache(maxsize=256)
def _scratch(shape: Shape, dtype: str) -> tuple[Layout, ArraySpec]:
    return layout_of(shape, None, np.dtype(dtype), -1), ArraySpec((dtype,), batched=False)


@functools.cache
def changed(spec: ArraySpec, **fields: Any) -> ArraySpec:
    """`_replace`, for code that runs for every new shape."""
    return spec._replace(**fields)


@dataclass(frozen=True)
class TensorMap:
    """A step's argument that becomes a TMA descriptor of `operand`. runtime/tensor_map.py explains the fields."""

    operand: Operand
    shape: Shape
    strides: Shape
    box: Shape


class Step(NamedTuple):
    """One launch. An argument is a number, an Operand, a TensorMap, a filled Struct, or None for an absent array."""

    variant: Variant
    grid: int | tuple[int, ...]
    args: Sequence[Any]
    cluster: int | tuple[int, ...] | None = None


class NoOptions(NamedTuple):
    pass


class Operation:
    """Make one of a subclass, named as its public function is. That function checks its numbers and calls `run`.

    torch.compile traces the public function, so it touches no address and calls no NumPy. `output_shapes` then gets
    symbolic sizes, which bear arithmetic and comparison, but not hashing or the methods of an int.
    """

    name: str
    inputs: Mapping[str, ArraySpec]
    outputs: Mapping[str, ArraySpec] = {}
    options: type[tuple[Any, ...]] = NoOptions
    """A NamedTuple of the arguments that aren't arrays, which with the layouts decide the launches. A field is an int,
    float, bool or str, a tuple of one of those, or any of these or None."""
    variants: Sequence[Variant]
    result: type[Any] | None = None
    """The class that holds the outputs, if any. Unless it is a tuple, `_arrays()` gives them in order."""
    why_that_shape = "to hold this call's result"
    status_output: int | None = None
    """The output in which the kernel flags all that `check_values` would, so that clean calls can skip that."""
    sees_addresses = False
    """Whether it has a `resolve_aliases`."""

    def __init__(self) -> None:
        if operations.setdefault(self.name, self) is not self:
            raise ValueError(f"there is an operation named {self.name} already")

    def outputs_for(self, options: Any) -> Mapping[str, ArraySpec]:
        """The outputs that this call has, if the options can leave out the last ones."""
        return self.outputs

    def output_shapes(self, call: Call, options: Any) -> Sequence[Shape]:
        """Check the inputs' shapes, and say what the results' are."""
        raise NotImplementedError

    def output_dtype(self, call: Call, name: str, options: Any) -> str | None:
        """Where it follows the inputs. By default the first that the output's ArraySpec lists."""
        return None

    def resolve_aliases(
        self, inputs: tuple[Any, ...], options: Any, out: tuple[Any, ...] | None
    ) -> tuple[tuple[Any, ...], Any]:
        """The inputs and options to go on with, where those depend on which of the caller's arrays share memory."""
        raise NotImplementedError

    def steps(self, call: Call, options: Any, device: Device) -> Sequence[Step]:
        raise NotImplementedError

    def check_values(self, arrays: Sequence[Array], options: Any) -> None:
        """Raise for bad values in host arrays, which are as the caller shaped them."""

    def reference(self, arrays: Sequence[Array], options: Any) -> Sequence[Array]:
        """The results for arrays that have a batch axis. Written inputs are updated in place."""
        raise NotImplementedError


@functools.lru_cache(maxsize=256)
def input_specs(operation: Operation, count: int) -> list[tuple[str, ArraySpec]]:
    """The name and spec of each of a call's `count` inputs."""
    *fixed, (name, last) = specs = list(operation.inputs.items())
    return [*fixed, *((f"{name}[{i}]", last) for i in range(count - len(fixed)))] if last.repeated else specs


def integer(name: str, value: Any, low: int, high: int) -> int:
    if type(value) is int and low <= value <= high:
        return value
    try:
        if isinstance(value, bool):
            raise TypeError
        number: int = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, a {type(value).__name__}; it should be an integer") from None
    if not low <= number <= high:
        raise ValueError(f"{name} is {number}; it should be from {low} to {high}")
    return number


def refuse_where(name: str, array: Array, bad: Array, should: str) -> None:
    """Raise for the first element of `array` that `bad` marks."""
    if bad.any():
        at = np.unravel_index(bad.argmax(), bad.shape)
        place = f"[{', '.join(map(str, at))}]" if at else ""
        raise ValueError(f"{name}{place} is {array[at]!s}; {should}")
