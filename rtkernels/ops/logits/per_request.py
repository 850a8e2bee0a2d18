"""Settings that are one number for all requests, or a float32 array of one for each."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from rtkernels.dispatch.operation import Array, ArraySpec, Operand, optional, refuse_where
from rtkernels.dispatch.structs import ARRAY, Filled, Struct

PER_REQUEST = Struct("logits/rows.cuh", "PerRequest", each=ARRAY, all="float32")
FLOATS = optional(ArraySpec(("float32",), per_request=True))


class Setting(NamedTuple):
    """An operation takes it twice: as an optional input for the array, and as an option for the number."""

    name: str
    least: float
    most: float
    off: float | None = None
    """What None stands for, if it may be None."""

    def split(self, given: Any) -> tuple[Any, float | None]:
        """The input and the option: an array and None, or None and the number."""
        if given is None and self.off is not None:
            return None, self.off
        if type(given) is not float:
            if given is None or isinstance(given, (bool, str)):
                raise TypeError(f"{self.name} is {given!r}; it should be a number, or an array of one a request")
            if not isinstance(given, (numbers.Real, np.generic)):
                return given, None
        number = float(given)
        if not self.least <= number <= self.most:
            raise ValueError(f"{self.name} is {given}; {self._range()}")
        return None, number

    def check(self, array: Array | None) -> None:
        if array is not None:
            good = (array >= np.float32(self.least)) & (array <= np.float32(self.most))
            refuse_where(self.name, array, ~good, self._range())

    def _range(self) -> str:
        return f"it should be from {self.least:g} to {self.most:g}".replace("e+", "e")


def for_kernel(operand: Operand | None, number: float | None) -> Filled:
    return PER_REQUEST(each=operand, all=number or 0)


def for_reference(logits: Array, array: Array | None, number: float | None) -> Array:
    return np.full(len(logits), number, np.float32) if array is None else array
