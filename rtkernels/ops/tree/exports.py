"""New public names of this family."""

from rtkernels.ops.tree.build_tree_from_pairs import build_tree_from_pairs

__all__ = ["build_tree_from_pairs"]
