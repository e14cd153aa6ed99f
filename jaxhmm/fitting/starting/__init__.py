"""Start values for a search."""
