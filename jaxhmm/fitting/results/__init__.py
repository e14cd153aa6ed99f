"""A `Fit`, and all that it can tell."""
