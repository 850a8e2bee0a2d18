"""Trees in other engines' layouts."""
