"""This family's parts of the sanitizers' workload."""

PARTS = ()
