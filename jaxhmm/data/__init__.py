"""Users' data as validated sequences, and the way back to their rows."""

from jaxhmm.data.reading import DataOptions, read_table
from jaxhmm.data.sequences import Sequences
from jaxhmm.data.table import VALUES, Table

__all__ = ["VALUES", "DataOptions", "Sequences", "Table", "read_table"]
