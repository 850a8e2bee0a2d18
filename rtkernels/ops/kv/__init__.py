"""The paged cache: slots, stores and compaction."""
