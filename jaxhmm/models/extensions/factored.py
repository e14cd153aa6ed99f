"""Models whose state is that of several chains, where a stream may depend on only some."""

import math
from collections.abc import Mapping
from typing import Any, Self, cast

import equinox as eqx
import numpy as np

from jaxhmm.data import Sequences, Table
from jaxhmm.distributions.streams import Streams
from jaxhmm.host import replace
from jaxhmm.models.digits import Digits
from jaxhmm.models.hmm import HMM
from jaxhmm.models.process import AbstractProcess
from jaxhmm.models.reporting import renamed
from jaxhmm.parameters import parameters_of


class AbstractFactoredHMM(HMM):
    """Its states are numbered as by `np.ravel_multi_index` over the chains' states."""

    chains: tuple[tuple[str, int], ...] = eqx.field(static=True)
    """Each one's name and number of states."""
    seen: tuple[Digits, ...] = eqx.field(static=True)
    """The part of the state that each stream depends on."""

    def _assemble_chains(
        self,
        chains: Mapping[str, int],
        emissions: Mapping[tuple[str, ...], Any],
        process: AbstractProcess,
    ) -> None:
        self.chains, shape, order = tuple(chains.items()), tuple(chains.values()), list(chains)
        names, families, seen = [], [], []
        for key, own in emissions.items():
            if list(key) != [name for name in order if name in key]:
                raise ValueError(
                    f"emissions has the key {key!r}; the chains are {order}, in order."
                )
            if not isinstance(own, Mapping):
                raise TypeError(f"The emissions of {key!r} must be a dict of families by column.")
            part = Digits(shape, tuple(map(order.index, key)))
            streams = Streams.of(own, part.size, None)
            names, families = [*names, *streams.names], [*families, *streams.families]
            seen += [part] * len(streams)
        if not names:
            raise ValueError("The model needs at least one stream of observations.")
        self.seen = tuple(seen)
        self._assemble(math.prod(shape), None, Streams(tuple(names), tuple(families)), process)

    def stream_digits(self, stream: int) -> Digits:
        return self.seen[stream]

    def encode(self, table: Table) -> tuple[Self, Sequences]:
        families = list(self.streams.families)
        for k, (name, family) in enumerate(self.streams.items()):
            if any(parameter.spec.layout is None for parameter in parameters_of(family)):
                family, x = family.read(table, family.columns_read(name))
                families[k] = family.sized(self.seen[k].size, None, x.shape[-1])
        sized = replace(self, streams=replace(self.streams, families=tuple(families)))
        model, data = HMM.encode(sized, table)
        return cast(Self, model), data

    def _digits(self) -> dict[str, Digits]:
        shape = tuple(n for _, n in self.chains)
        return {name: Digits(shape, (k,)) for k, (name, _) in enumerate(self.chains)}

    def split(self, states: Any) -> dict[str, Any]:
        """Each chain's own state, from the numbers that decoding and simulation give."""
        return {
            name: renamed(np.asarray(states), own.parts) for name, own in self._digits().items()
        }

    def marginals(self, probs: Any) -> dict[str, Any]:
        """Each chain's own probabilities, from a last axis of those of the whole states."""
        return {name: own.fold(np.asarray(probs)) for name, own in self._digits().items()}
