"""Trees in other engines' layouts, made where the tree is."""

from rtkernels.ops.formats.masks import additive_mask, dense_mask
from rtkernels.ops.formats.sglang import SglangAccepted, SglangTree, accepted_to_sglang, to_sglang

__all__ = ["SglangAccepted", "SglangTree", "accepted_to_sglang", "additive_mask", "dense_mask", "to_sglang"]
