"""Models of repeated visits to sites."""
