"""New public names of this family."""

from rtkernels.ops.recycle.build_tree_from_table import build_tree_from_table
from rtkernels.ops.recycle.update_table import update_table_from_text, update_table_from_tree

__all__ = ["build_tree_from_table", "update_table_from_text", "update_table_from_tree"]
