"""Drafters: what proposes the trees that a Generator verifies."""
