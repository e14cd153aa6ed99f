"""Chains that move at the same time, each by the states that it and others are in."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.arithmetic import Weights
from jaxhmm.data import Sequences
from jaxhmm.data.ordering import as_list
from jaxhmm.idioms import UNROLLED_STATES
from jaxhmm.kernels.stationary import log_stationary
from jaxhmm.limits import check_count, check_size
from jaxhmm.models.digits import Digits
from jaxhmm.models.extensions.expansion import AbstractExpansion, Columns
from jaxhmm.models.extensions.factored import AbstractFactoredHMM
from jaxhmm.models.extensions.matrices import one_for_each, sticky_matrices
from jaxhmm.operators import AbstractOperator, Dense, Kronecker
from jaxhmm.parameters import Parameter, parameters_of
from jaxhmm.parameters.links import SIMPLEX

MOST_COUPLED, MOST_INDEPENDENT = 256, 2**16  # whole states
MOST_MATRICES = 64


def _product(logs: Sequence[Array]) -> Array:
    """The joint log-probabilities of independent choices along the last axis."""
    joint, *others = map(jnp.asarray, logs)
    for own in others:
        joint = (joint[..., None] + own[..., None, :]).reshape(*own.shape[:-1], -1)
    return joint


class Coupled(AbstractExpansion):
    transitions: tuple[tuple[Parameter, ...], ...]
    """For each chain, a matrix for each state of the chains that it depends on."""
    initials: tuple[Parameter, ...]
    parents: tuple[Digits, ...] = eqx.field(static=True)
    is_stationary: bool = eqx.field(static=True)

    @property
    def can_reorder(self) -> bool:
        return False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parents[0].shape

    @property
    def are_independent(self) -> bool:
        return not any(own.kept for own in self.parents)

    @property
    def moving(self) -> list[Parameter]:
        return parameters_of(self.transitions)

    @property
    def starting(self) -> list[Parameter]:
        return list(self.initials)

    @property
    def n_values(self) -> int | None:
        is_large = self.are_independent and math.prod(self.shape) > UNROLLED_STATES
        return sum(n * n for n in self.shape) if is_large else None

    def _log_matrix(self) -> Array:
        moves = []
        for k, (own, parents) in enumerate(zip(self.transitions, self.parents, strict=True)):
            matrices = jnp.stack([matrix.working for matrix in own])
            moves.append(matrices[parents.parts, Digits(self.shape, (k,)).parts])
        return _product(moves)

    def operator(self, columns: Columns) -> AbstractOperator:
        if self.n_values is None:
            return Dense(Weights(self._log_matrix(), is_log=True))
        return Kronecker(*(own.working for (own,) in self.transitions), log=True)

    def log_initial(self, columns: Columns) -> Array:
        return _product([own.working for own in self.initials])

    def log_stationary(self) -> Array:
        if self.are_independent:
            return _product(
                [log_stationary(jnp.asarray(own.working)) for (own,) in self.transitions]
            )
        return log_stationary(self._log_matrix())

    def transition_value(self) -> Any:
        if self.n_values is None:
            return self.in_own_precision(lambda own: jnp.exp(own._log_matrix()))
        return Kronecker(*(own.value for (own,) in self.transitions))

    def guesses(
        self, matrices: np.ndarray, sample: Sequences, rng: np.random.Generator
    ) -> dict[str, Any]:
        each = [sticky_matrices(len(matrices), n, rng) for n in self.shape]
        return {p.name: x for own, x in zip(self.transitions, each, strict=True) for p in own}


class CoupledHMM(AbstractFactoredHMM):
    """Several chains, each of which moves by its own last state and those of others.

    States are numbered as by `np.ravel_multi_index`; `split` and `marginals` take them apart.

    Args:
        n_states: By the name of each chain.
        emissions: By chain, or by tuple of chains, the families by column that depend on it.
        depends: By chain, the others that its moves depend on. By default that is all of them;
            `{}` makes a factorial model.
        transition: By chain, one parameter `[N, N]` for every state of those others, a list of
            them, or numbers with a first axis for each of the others.
        initial: By chain; or `"stationary"`.
    """

    process: Coupled

    def __init__(
        self,
        n_states: Mapping[str, int],
        emissions: Mapping[str | tuple[str, ...], Any],
        depends: Mapping[str, str | Sequence[str]] | None = None,
        transition: Mapping[str, Any] | None = None,
        initial: Mapping[str, Any] | str | None = None,
    ):
        if not isinstance(n_states, Mapping) or not n_states:
            raise TypeError('n_states must be a dict by chain, such as {"mother": 2, "calf": 2}.')
        chains = {name: check_count(f"n_states of {name!r}", n) for name, n in n_states.items()}
        is_stationary = isinstance(initial, str) and initial == "stationary"
        moves = _by_chain("transition", transition, chains)
        firsts = _by_chain("initial", None if is_stationary else initial, chains)
        parents = _parents(chains, depends)
        limit = MOST_COUPLED if any(own.kept for own in parents) else MOST_INDEPENDENT
        check_size("states", math.prod(chains.values()), limit, "Use fewer chains or states.")
        n_matrices = sum(own.size for own in parents)
        check_size("transition matrices", n_matrices, MOST_MATRICES, "List fewer in depends.")

        transitions = tuple(
            _matrices(name, chains, own, moves.get(name))
            for name, own in zip(chains, parents, strict=True)
        )
        initials = tuple(
            Parameter.described(f"{name}.initial", SIMPLEX, firsts.get(name)).sized((n,))
            for name, n in ({} if is_stationary else chains).items()
        )
        keyed = {tuple(as_list(key)): own for key, own in emissions.items()}
        process = Coupled(
            transitions=transitions, initials=initials, parents=parents, is_stationary=is_stationary
        )
        self._assemble_chains(chains, keyed, process)


def _by_chain(option: str, given: Any, chains: Mapping[str, int]) -> Mapping[str, Any]:
    if given is not None and not (isinstance(given, Mapping) and given.keys() <= chains.keys()):
        raise ValueError(
            f"{option} must be a dict by the chains {list(chains)}, not {given!r:.60}."
        )
    return given or {}


def _parents(chains: Mapping[str, int], depends: Any) -> tuple[Digits, ...]:
    names, parents = list(chains), []
    listed = (
        dict.fromkeys(names, names) if depends is None else _by_chain("depends", depends, chains)
    )
    for name in names:
        others = as_list(listed.get(name))
        if others != [other for other in names if other in others]:
            raise ValueError(f"{name!r} depends on {others}; the chains are {names}, in order.")
        kept = tuple(k for k, other in enumerate(names) if other in others and other != name)
        parents.append(Digits(tuple(chains.values()), kept))
    return tuple(parents)


def _matrices(
    name: str, chains: Mapping[str, int], parents: Digits, description: Any
) -> tuple[Parameter, ...]:
    """Named like `calf.transition(mother=1)`."""
    others, n = [list(chains)[k] for k in parents.kept], chains[name]
    shape, matrices = tuple(chains[other] for other in others), []
    for states, given in zip(np.ndindex(shape), one_for_each(description, shape, 2), strict=True):
        condition = ", ".join(f"{other}={k}" for other, k in zip(others, states, strict=True))
        label = f"{name}.transition({condition})" if others else f"{name}.transition"
        matrices.append(Parameter.described(label, SIMPLEX, given, 2).sized((n, n)))
    return tuple(matrices)
