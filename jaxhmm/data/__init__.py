"""Users' data as validated sequences."""

from jaxhmm.data.sequences import Sequences, read_sequences

__all__ = ["Sequences", "read_sequences"]
