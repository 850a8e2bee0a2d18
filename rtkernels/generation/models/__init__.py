"""Running a transformers model over our paged cache."""
