"""The gradient of the log-likelihood, from one forward and one backward pass.

By Fisher's identity, its derivative with respect to the logarithm of any entry of δ, Γ or P is the
expected number of times that the path uses that entry. These counts are pulled back through each
term's function while their block is in cache.
"""

import dataclasses
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from jaxhmm.arithmetic import AbstractArithmetic, Log
from jaxhmm.idioms import stored
from jaxhmm.kernels.chain import Chain, Term, the_row
from jaxhmm.kernels.filtering import Filter
from jaxhmm.kernels.jobs import WITH_BACKWARD
from jaxhmm.kernels.lanes import Lanes, Outcome, over_groups
from jaxhmm.kernels.plan import Plan
from jaxhmm.kernels.smoothing import Posterior, smooth_group
from jaxhmm.kernels.solve import AbstractJob, Answer
from jaxhmm.operators.base import AbstractOperator, encode

TERMS = ("initial", "transition", "emissions")


class Gradient(AbstractJob):
    """Gives each sequence's log-likelihood, and a list with the gradient of each wanted leaf."""

    wanted: tuple[bool, ...] = eqx.field(static=True)
    """One flag for each leaf of the chain."""
    total: bool = eqx.field(static=True)
    """Whether to differentiate a batch's sum. Otherwise every gradient has an axis of sequences."""

    arithmetics = WITH_BACKWARD

    def axes(self, chain: Chain) -> PyTree:
        wanted = itertools.compress(jax.tree.leaves(chain.axes()), self.wanted)
        if self.total:
            return chain.per_sequence, list(wanted)
        each = [chain.per_sequence if x.rows is None else chain.per_row(x.rows) for x in wanted]
        return chain.per_sequence, each

    def __call__(self, chain: Chain, plan: Plan, arithmetic: AbstractArithmetic) -> Answer:
        # The terms' leaves come first. A device's part of a chain may have more after them.
        terms = jax.tree.structure([getattr(chain, name) for name in TERMS])
        flags = jax.tree.unflatten(terms, self.wanted[: terms.num_leaves])
        pullbacks = {
            name: _Pullback(getattr(chain, name), own)
            for name, own in zip(TERMS, flags, strict=True)
            if any(jax.tree.leaves(own))
        }
        varying = {name: pullback for name, pullback in pullbacks.items() if pullback.term.varies}
        pooled = self.total and not any(p.term.batched_params for p in pullbacks.values())

        def group(lanes: Lanes, buffers: dict[str, PyTree]) -> Outcome:
            def statistics(posterior: Posterior) -> tuple[PyTree, PyTree]:
                rows, sums = {}, {}
                for name, pullback in varying.items():
                    is_density = name == "emissions"
                    counts = (
                        stored(arithmetic.denoise(posterior.probs))
                        if is_density
                        else posterior.pairs()
                    )
                    sums[name], rows[name] = pullback.of_rows(lanes, posterior, name, counts)
                if "transition" in pullbacks and "transition" not in varying:
                    sums["transition"] = posterior.counts()
                if chain.weights is not None:
                    by_lane = lanes.spread(lanes.sequences)
                    rows = jax.tree.map(lambda x: chain.weighted(x.T, by_lane).T, rows)
                return rows, sums

            pools_lanes = pooled and chain.weights is None
            smoothed = smooth_group(
                Filter(lanes, arithmetic), statistics, buffers, pools_lanes, room
            )
            sums = smoothed.sums | {"initial": smoothed.first_probs}
            sums = jax.tree.map(lambda x: chain.weighted(x, lanes.sequences), sums)
            own, shared = (
                ({}, jax.tree.map(lambda x: x.sum(0, keepdims=True), sums))
                if pooled
                else (sums, {})
            )
            per_sequence = smoothed.log_likelihood, own, smoothed.gaps
            return Outcome(smoothed.buffers, per_sequence, smoothed.settled, shared)

        buffers = {name: pullback.row_buffers(chain) for name, pullback in varying.items()}
        by_rows = buffers.get("emissions")
        has_room = chain.emissions.function is the_row and isinstance(by_rows, jax.Array)
        room = "emissions" if has_room else None
        rows, (log_likelihood, own, gaps), settled, shared = over_groups(
            chain, plan, group, buffers
        )
        weighted = chain.weighted(log_likelihood)
        sums, possible = own | shared, weighted != -jnp.inf
        possible = possible.all(keepdims=True) if pooled else possible
        gradients = [
            pullback.finish(sums[name], rows.get(name), possible, self.total)
            for name, pullback in pullbacks.items()
        ]
        return Answer((weighted, jax.tree.leaves(gradients)), log_likelihood, settled, gaps)


@dataclasses.dataclass(frozen=True)
class _Pullback:
    """Turns the expected counts of one term's entries into gradients of its arrays."""

    term: Term
    wanted: Term

    def row_buffers(self, chain: Chain) -> PyTree:
        term, rows = self.term, eqx.filter(self.term.rows, self.wanted.rows)
        axes = 1 + term.batched_rows
        return jax.tree.map(lambda x: chain.row_buffer(*x.shape[axes:], n_rows=term.n_rows), rows)

    def _pull(self, params: PyTree, rows: PyTree, counts: PyTree, lanes: int) -> PyTree:
        """The gradients of the params, with this many lanes, and of the rows."""
        params = jax.tree.map(lambda x: jnp.broadcast_to(x, (*x.shape[:-1], lanes)), params)
        free, fixed = eqx.partition((params, rows), (self.wanted.params, self.wanted.rows))

        def logs(free: PyTree) -> PyTree:
            value = self.term.function(*eqx.combine(free, fixed))
            if isinstance(value, AbstractOperator):
                return encode(Log(), value, self.term.varies)
            return value if isinstance(value, jax.Array) else Log().encode(value)

        return jax.vjp(logs, free)[1](counts)[0]

    def of_rows(self, lanes: Lanes, posterior: Posterior, name: str, counts: PyTree) -> PyTree:
        """Some rows' share of the params' gradient, and their own gradient."""
        width = lanes.plan.lanes if posterior.parts > 1 else 1
        params, rows = self._pull(lanes.params(self.term), posterior.rows[name], counts, width)
        return jax.tree.map(lambda x: posterior.split(x).sum(-1), params), rows

    def finish(self, sums: PyTree, rows: PyTree, possible: Bool[Array, " b"], total: bool) -> Term:
        """The term's gradient, from sums and row buffers that have a first axis of sequences."""
        term, width = self.term, len(possible)
        if not term.varies:
            counts = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), sums)
            sums = self._pull(term.params_of(jnp.arange(width)), None, counts, width)[0]
            sums = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), sums)

        # Impossible data have counts of 0, but those may have met a density's infinite derivative.
        params = jax.tree.map(
            lambda x: jnp.where(jnp.expand_dims(possible, range(1, x.ndim)), x, 0), sums
        )
        gradient = term.with_arrays(params, rows)
        if not total:
            return gradient
        given = eqx.filter(term, self.wanted)
        return jax.tree.map(lambda x, like: x.sum(0) if x.ndim > like.ndim else x, gradient, given)
