"""What the engine asks of a transition operator."""

import abc
from typing import Self

import equinox as eqx
from jaxtyping import Array, Float, Int

from jaxhmm.arithmetic import AbstractArithmetic, Message


class AbstractOperator(eqx.Module):
    """One step's transition probabilities, in whatever structure suits them.

    An operator is built with its values as `Weights`. Before the engine calls a method it encodes
    them in the arithmetic at hand and appends an axis of lanes, of length 1 if all lanes share it.
    """

    @abc.abstractmethod
    def apply(self, arithmetic: AbstractArithmetic, message: Message) -> Message:
        """Move a message one step forwards: the row vector times Γ."""

    @abc.abstractmethod
    def transpose(self) -> Self:
        """The operator that moves messages backwards."""

    @abc.abstractmethod
    def into(self, states: Int[Array, " lanes"] | int) -> Float[Array, "*steps states lanes"]:
        """The weight of moving from each state into each lane's given state.

        Given one state for all lanes, the operator may have a first axis of steps.
        """

    @abc.abstractmethod
    def count(self, arithmetic: AbstractArithmetic, before: Array, after: Array) -> Self:
        """Expected transitions in this operator's structure, with a last axis of sequences.

        `before` and `after` are `[steps, states, sequences, chunks]`. Here the operator's values
        have a first axis of steps and last axes of sequences and chunks; each may have length 1.
        """
