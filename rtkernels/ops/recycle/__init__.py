"""Drafting from a table of the target's own earlier predictions."""
