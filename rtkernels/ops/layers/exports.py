"""New public names of this family."""

from rtkernels.ops.layers.add_rms_norm import add_rms_norm
from rtkernels.ops.layers.gated_activation import gated_activation
from rtkernels.ops.layers.rope_store_kv import rope_store_kv

__all__ = ["add_rms_norm", "gated_activation", "rope_store_kv"]
