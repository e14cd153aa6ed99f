"""A few rounds of a search in every lane, as one program on one device or several."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.kernels.meshes import cut_along, sharding
from jaxhmm.kernels.platforms import with_wide_vectors
from jaxhmm.optimizers.lbfgs import Climb, select
from jaxhmm.optimizers.objective import AbstractObjective, Scalar, Status

Step = Callable[[AbstractObjective, Climb, bool], tuple[Climb, Scalar]]
Advanced = tuple[Climb, Float[Array, "lanes rounds"], Bool[Array, "*devices"]]


class Placement(NamedTuple):
    mesh: Mesh | None = None
    """None is the default device."""
    shares_data: bool = False
    """Whether the objective spreads its data over the mesh. Otherwise the lanes are spread."""

    @property
    def width(self) -> int:
        """How many devices have lanes of their own."""
        return 1 if self.mesh is None or self.shares_data else self.mesh.size

    def entered(self) -> Any:
        """A context in which no mesh that the caller has set is in force."""
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def put(self, objective: AbstractObjective) -> AbstractObjective:
        if self.mesh is None:  # named, so that threads use the caller's default device too
            return jax.device_put(objective, jax.device_put(0).device)
        everywhere = sharding(self.mesh, None)

        def put(x: Any) -> Array:
            is_spread = (
                self.shares_data and isinstance(x, jax.Array) and len(x.sharding.device_set) > 1
            )
            return x if is_spread else jax.device_put(x, everywhere)

        return jax.tree.map(put, objective)


@with_wide_vectors(static_argnames=("step", "rounds", "carefully", "placement"))
def advance(
    objective: AbstractObjective,
    climbs: Climb,
    problems: Int[Array, " lanes"],
    budgets: Int[Array, " lanes"],
    step: Step,
    rounds: int,
    carefully: bool,
    placement: Placement,
) -> Advanced:
    """The climbs some rounds on, the value after each that they ran, and whether one gave NaN."""
    run = functools.partial(_advance, step, rounds, carefully)
    arguments, mesh = (objective, climbs, problems, budgets), placement.mesh
    if mesh is None:
        return run(*arguments)
    if placement.shares_data:  # every host needs all of the result
        return lax.with_sharding_constraint(run(*arguments), sharding(mesh, None))

    def own_lanes(*arguments: Any) -> Advanced:
        climbs, values, failed = run(*arguments)
        return climbs, values, failed[None]

    lanes = cut_along(0)
    specs = cut_along(None), lanes, lanes, lanes
    spread = jax.shard_map(own_lanes, mesh=mesh, in_specs=specs, out_specs=lanes, check_vma=False)
    return spread(*arguments)


def _advance(
    step: Step,
    rounds: int,
    carefully: bool,
    objective: AbstractObjective,
    climbs: Climb,
    problems: Int[Array, " lanes"],
    budgets: Int[Array, " lanes"],
) -> Advanced:
    def each_lane(function: Callable[..., Any], *arguments: Any) -> Any:
        if len(budgets) > 1:
            return jax.vmap(function)(*arguments)
        alone = function(*jax.tree.map(lambda x: x[0], arguments))
        return jax.tree.map(lambda x: x[None], alone)

    def one_round(
        turn: Array, climb: Climb, problem: Array, budget: Array
    ) -> tuple[Climb, Array, Array]:
        is_running = (climb.status == Status.RUNNING) & (turn < budget)
        new, at_trial = step(objective.select(problem), climb, carefully)
        value = jnp.where(is_running, new.at_point.value, jnp.nan)
        return select(is_running, new, climb), value, is_running & jnp.isnan(at_trial)

    def next_round(state: tuple[Array, Climb, Array, Array]) -> tuple[Array, Climb, Array, Array]:
        turn, climbs, values, _ = state
        climbs, value, failed = each_lane(
            functools.partial(one_round, turn), climbs, problems, budgets
        )
        return turn + 1, climbs, values.at[:, turn].set(value), failed.any() & (not carefully)

    def unfinished(state: tuple[Array, Climb, Array, Array]) -> Array:
        turn, climbs, _, failed = state
        is_running = (climbs.status == Status.RUNNING) & (turn < budgets)
        return (turn < rounds) & is_running.any() & ~failed

    values = jnp.full((len(budgets), rounds), jnp.nan, climbs.point.dtype)
    return lax.while_loop(unfinished, next_round, (jnp.int32(0), climbs, values, jnp.bool(False)))[
        1:
    ]
