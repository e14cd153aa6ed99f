"""Cutting sequences into windows whose log-likelihoods add up to that of the whole.

A window counts by its probability given the buffer of rows before it: the log-likelihood of both,
less that of the buffer. This is exact as far as the chain forgets within the buffer.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxhmm.data import Sequences


@dataclasses.dataclass(frozen=True)
class Windows:
    data: Sequences
    width: int
    buffer: int
    sequences: np.ndarray
    begins: np.ndarray

    @classmethod
    def of(cls, data: Sequences, width: int, buffer: int) -> "Windows":
        counts = -(-data.sequence_lengths() // width)
        sequences = np.repeat(np.arange(len(counts)), counts)
        places = np.arange(len(sequences)) - np.repeat(np.cumsum(counts) - counts, counts)
        return cls(data, width, buffer, sequences, width * places)

    def __len__(self) -> int:
        return len(self.sequences)

    @property
    def are_whole(self) -> bool:
        return not self.begins.any()

    def take(self, chosen: np.ndarray) -> Sequences:
        sequences, begins = self.sequences[chosen], self.begins[chosen]
        lengths = np.minimum(self.width, self.data.sequence_lengths()[sequences] - begins)
        if self.are_whole:
            return self.data.take(sequences, begins, lengths)
        buffers = np.minimum(begins, self.buffer)
        both = self.data.take(
            np.tile(sequences, 2), np.tile(begins - buffers, 2), np.r_[buffers + lengths, buffers]
        )
        signs = np.repeat([1.0, -1.0], len(chosen))
        return dataclasses.replace(
            both, weights=signs * (1 if both.weights is None else both.weights)
        )

    def shuffled(self, size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Batches of this size without end, in which every window comes once in each epoch."""
        waiting = np.zeros(0, int)
        while True:
            while len(waiting) < size:
                waiting = np.r_[waiting, rng.permutation(len(self))]
            chosen, waiting = waiting[:size], waiting[size:]
            yield chosen
