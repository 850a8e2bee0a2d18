"""New public names of this family."""

from rtkernels.ops.attention.block_attention import block_attention

__all__ = ["block_attention"]
