"""Trees in other engines' layouts, made where the tree is."""

from rtkernels.ops.formats.masks import additive_mask, dense_mask
from rtkernels.ops.formats.sglang import SglangAccepted, SglangTree, accepted_to_sglang, to_sglang
from rtkernels.ops.formats.tree_from_mask import tree_from_mask

__all__ = [
    "SglangAccepted",
    "SglangTree",
    "accepted_to_sglang",
    "additive_mask",
    "dense_mask",
    "to_sglang",
    "tree_from_mask",
]
