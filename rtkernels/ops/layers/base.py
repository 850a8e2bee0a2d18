"""What the layer operations share."""

from rtkernels.dispatch.operation import ArraySpec, Operand
from rtkernels.ops.kv.layouts import HALF_TYPES

PIECE = 8
"""The values in 16 bytes: what a thread loads at once."""

VALUES = ArraySpec((*HALF_TYPES, "float32"), batched=False, alignment=16)
"""Activations and weights. Only the CPU takes float32."""


def check_width(operand: Operand, axes: str, multiple: int, most: int) -> int:
    """Returns the length of the last of `axes`, which may follow any others."""
    shape, (*_, last) = operand.shape, axes.split(", ")
    if len(shape) <= axes.count(",") or shape[-1] % multiple or not 0 < shape[-1] <= most:
        raise ValueError(
            f"{operand.name} has shape {list(shape)}; it should be [..., {axes}], with {last} a multiple of {multiple} "
            f"from {multiple} to {most}"
        )
    return shape[-1]
