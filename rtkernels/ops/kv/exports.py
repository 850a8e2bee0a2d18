"""New public names of this family."""

from rtkernels.ops.kv.trim_tree import trim_tree

__all__ = ["trim_tree"]
