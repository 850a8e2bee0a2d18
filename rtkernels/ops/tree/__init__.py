"""Building trees, and accepting a path."""
