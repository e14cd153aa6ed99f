"""Models of marked animals."""
