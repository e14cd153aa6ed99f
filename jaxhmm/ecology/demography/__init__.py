"""Stage-structured counts, and models that join several kinds of data."""
