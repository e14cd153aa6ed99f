"""How a schedule cuts sequences into lanes and lanes into blocks."""

import dataclasses
import math
from typing import Any, NamedTuple, get_args

import jax
import numpy as np

from jaxhmm.idioms import SLAB, UNROLLED_STATES
from jaxhmm.kernels.chain import Chain
from jaxhmm.kernels.meshes import OnOneDevice, Sharded
from jaxhmm.kernels.platforms import ACCELERATOR, CPU, Budget, expected_budget
from jaxhmm.limits import check_size

Schedule = OnOneDevice | Sharded

VECTOR = 8  # lanes come in multiples of this, to leave no remainder loops
FEWEST_CHUNKS = 16
COSTLY_STATES = 100  # above this, a sum-product step takes longer than fetching its result
SHORTEST_BLOCK, LONGEST_BLOCK = 8, 1024
SHORTEST_WIDE_BLOCK = 4
CHECKPOINTS = 2**26  # blocks grow so that these take no more numbers, as far as that saves room
CACHED_BLOCKS = 4
MOST_STEPWISE_PARAMS = 32  # for each state; a step updates all their sums, in every lane
BLOCKS_PER_CHUNK = 16  # at least, since a repair reruns whole blocks
REPAIRED_ROWS = 1024  # a repair may rerun this many rows, or a quarter of a longer chunk
FEW_STATES = 8  # up to here, an accelerator has transfer matrices sooner than it repairs guesses
MOST_TRANSFERRED_STATES = 128  # beyond, their N³ work outlasts even a sequential pass
SHORTEST_TRANSFER = 8  # rows
MOST_ROWS = 2**31 - 2**24  # rows are counted in 32 bits, with room for the padding


@dataclasses.dataclass(frozen=True)
class Plan:
    """A group of sequences runs at once, each cut into chunks, each chunk a lane.

    A lane is `blocks` blocks of `steps` rows. Densities exist for one block at a time.
    """

    schedule: OnOneDevice
    group: int
    chunks: int
    blocks: int
    steps: int
    can_store: bool = True
    """Whether there is room for a message for every row of a group."""
    is_in_cache: bool = False
    """Whether those messages would also stay in the cache."""
    stepwise: bool = False
    """Whether statistics add up lane by lane in the backward loop, or by products after it."""
    is_small: bool = False
    """Whether starting each operation would take longer than running it."""
    is_wide: bool = False
    """Whether a step is bound by its passes over the states, of which there are very many."""
    is_transposable: bool = False
    """Whether every block is visited, however early the rows end."""
    has_tangents: bool = False
    """Whether derivatives are carried forwards with the messages."""
    reruns: int = 2
    unroll: int = 1
    devices: int = 1
    """Over how many the rows of each sequence are split. This is then the plan of each."""

    @property
    def lanes(self) -> int:
        return self.group * self.chunks

    @property
    def is_split(self) -> bool:
        """Whether some lanes start in the middle of a sequence."""
        return self.chunks > 1 or self.devices > 1

    @property
    def repaired_blocks(self) -> int:
        """A chain that has not forgotten its start after these is better run sequentially."""
        return min(self.reruns * self.blocks, max(REPAIRED_ROWS // self.steps, self.blocks // 4))

    def keeps(self, is_costly: bool) -> bool:
        """Whether to store the forward pass. A cheap one is redone faster than it is fetched."""
        return self.blocks == 1 or (is_costly and self.can_store)


class Plans(NamedTuple):
    first: Plan
    exact: Plan
    """What to run where the first one's guesses fail."""


def _parts(total: int, size: int) -> int:
    return max(1, -(-total // size))


def _size(tree: Any, n_axes: int) -> int:
    """How many numbers a pytree has after these first axes."""
    return sum(math.prod(np.shape(x)[n_axes:]) for x in jax.tree.leaves(tree))


def _has_light_terms(chain: Chain) -> bool:
    """Whether one step's gradient is a few operations on small arrays."""
    moves, densities = chain.transition, chain.emissions
    computes_moves = moves.varies and not chain.is_structured and _size(moves.params, 0) > 0
    n_params = _size(densities.params, densities.batched_params)
    return not computes_moves and n_params <= MOST_STEPWISE_PARAMS * chain.n_states


def row_size(chain: Chain) -> int:
    """The size of the largest array that a block holds for each row of a lane."""
    n_values = chain.transition.n_values or chain.n_states**2
    return max(chain.n_states, n_values) if chain.transition.varies else chain.n_states


def _wide_plan(chain: Chain, schedule: OnOneDevice, budget: Budget) -> Plan:
    """With many states these fill the vector registers, and lanes would only crowd the cache."""
    chunks = min(VECTOR, math.isqrt(chain.n_steps) + 1) if schedule == "chunked" else 1
    chunk_length, width = _parts(chain.n_steps, chunks), row_size(chain) * chunks
    # Short blocks stay in cache, but each leaves a checkpoint. At the root, both take like room.
    size = chain.n_steps * chain.n_states
    for_room = min(_parts(size, CHECKPOINTS), math.isqrt(size // width))
    steps = max(SHORTEST_WIDE_BLOCK, for_room, budget.block // width)
    steps = min(chunk_length, steps - steps % SLAB or steps)  # counts add up a slab at a time
    schedule, blocks = "chunked" if chunks > 1 else "sequential", _parts(chunk_length, steps)
    return Plan(schedule, 1, chunks, blocks, steps, can_store=False, is_wide=True)


def _transferred_chunks(chain: Chain, budget: Budget) -> int:
    """Into how many chunks the associative schedule should cut a sequence, or 0 if it is slower."""
    if chain.is_structured or chain.n_states > MOST_TRANSFERRED_STATES:
        return 0
    most = budget.transfers // (chain.n_states**2 * chain.n_sequences)
    return min(most, chain.n_steps // SHORTEST_TRANSFER) // VECTOR * VECTOR


def _fastest(chain: Chain, budget: Budget, group: int, chunks: int) -> OnOneDevice:
    if chain.n_states <= FEW_STATES and _transferred_chunks(chain, budget):
        return "associative"
    # To lay stored matrices side by side costs a CPU more than it gains, and a chain that moves
    # only to its neighbours is slow to forget.
    moves = chain.transition
    is_stored = _size(moves.rows, 1 + moves.batched_rows) >= chain.n_states**2
    if budget.is_cpu and (chain.is_structured or (is_stored and not _size(moves.params, 0))):
        return "sequential"
    return "chunked" if chunks > 1 and group * chunks >= FEWEST_CHUNKS else "sequential"


def check_rows(n_rows: int) -> None:
    check_size("rows in one call", n_rows, MOST_ROWS, "Split the data.")


def _check(chain: Chain, schedule: OnOneDevice) -> None:
    if schedule not in get_args(OnOneDevice):
        raise ValueError(
            f"schedule must be one of {get_args(OnOneDevice)} or a jh.Sharded, not {schedule!r}."
        )
    check_rows(chain.n_rows)
    if chain.is_structured and schedule == "associative":
        raise ValueError(
            'schedule="associative" multiplies N × N matrices, so it needs a dense transition. '
            'With an operator, use "sequential" or "chunked".'
        )


def make_plan(chain: Chain, schedule: OnOneDevice, budget: Budget | None = None) -> Plan:
    """Lay out a chain for a schedule, by default on the platform where its arrays are."""
    _check(chain, schedule)
    budget = budget or expected_budget(chain)
    n_steps, n_states, n_sequences = chain.n_steps, chain.n_states, chain.n_sequences
    width = row_size(chain)
    lanes = budget.message // (n_states if budget.is_cpu else width)
    lanes = min(budget.most_lanes, max(budget.fewest_lanes, lanes))
    if chain.is_structured and lanes * n_states > budget.block // SHORTEST_BLOCK:
        return _wide_plan(chain, schedule, budget)
    group = _parts(n_sequences, _parts(n_sequences, lanes))
    group = group if group == n_sequences else VECTOR * _parts(group, VECTOR)
    chunks = min(lanes // group, n_steps // budget.shortest_chunk) // VECTOR * VECTOR
    if schedule in ("auto", "accelerator"):
        schedule = _fastest(chain, budget, group, chunks)
    if schedule == "associative":
        chunks = _transferred_chunks(chain, budget) or chunks
    if schedule == "sequential":
        chunks = 1
    elif chunks < 2:
        chunks = min(VECTOR, math.isqrt(n_steps) + 1)

    chunk_length = _parts(n_steps, chunks)
    steps = min(LONGEST_BLOCK, budget.block // (width * group * chunks))
    if schedule == "chunked":
        steps = min(steps, chunk_length // BLOCKS_PER_CHUNK)
    blocks = _parts(chunk_length, max(SHORTEST_BLOCK, steps))
    # Lanes a power of two apart would compete for the same lines of the cache.
    steps = _parts(chunk_length, blocks) | (blocks > 1)
    has_few_states = n_states <= (UNROLLED_STATES if chunks == 1 else UNROLLED_STATES // 2)
    return Plan(
        schedule,
        group,
        chunks,
        blocks,
        steps,
        can_store=n_steps * n_states * group <= budget.storage,
        is_in_cache=n_steps * n_states * group <= CACHED_BLOCKS * budget.block,
        is_small=budget.is_cpu and blocks == 1 and chain.n_rows * width <= 2**14,
        stepwise=budget.is_cpu and has_few_states and _has_light_terms(chain),
        reruns=budget.reruns,
        unroll=budget.unroll,
    )


def make_plans(chain: Chain, schedule: OnOneDevice, budget: Budget) -> Plans:
    budget = ACCELERATOR if schedule == "accelerator" else budget
    first = make_plan(chain, schedule, budget)
    if first.schedule != "chunked":
        return Plans(first, first)
    exact = "associative" if _transferred_chunks(chain, budget) else "sequential"
    return Plans(first, make_plan(chain, exact, budget))


def plans_in_time(part: Chain, schedule: OnOneDevice, budget: Budget, devices: int) -> Plans:
    """For a device's part of sequences, all of whose rows but the last its lanes cover exactly."""
    n_rows = part.n_steps - 1

    def largest_factor(number: int, most: int) -> int:
        return next(k for k in range(min(number, most), 0, -1) if number % k == 0)

    def fitted(plan: Plan) -> Plan:
        chunks = largest_factor(n_rows, plan.chunks)
        steps = largest_factor(n_rows // chunks, plan.steps)
        sizes = {"chunks": chunks, "blocks": n_rows // chunks // steps, "steps": steps}
        return dataclasses.replace(plan, **sizes, devices=devices)

    first, exact = map(
        fitted, make_plans(dataclasses.replace(part, n_steps=n_rows), schedule, budget)
    )
    if first.schedule == "sequential" and schedule != "sequential":
        first = dataclasses.replace(first, schedule="chunked")  # each device is one chunk
    return Plans(first, exact)


def tangent_plan(chain: Chain, schedule: OnOneDevice, directions: int) -> Plan:
    """For derivatives in forward mode, which need no transposition and so may use any loop."""
    budget = ACCELERATOR if schedule == "accelerator" else expected_budget()
    plan = make_plan(chain, schedule, budget.shared_by(directions))
    return dataclasses.replace(plan, has_tangents=True, stepwise=False)


def differentiable_plan(chain: Chain) -> Plan:
    """No loop may have a dynamic length, or JAX could not transpose it. One block needs none."""
    plan = make_plan(chain, "sequential", CPU)  # whose short blocks take the least memory
    if plan.is_wide:
        return dataclasses.replace(plan, is_wide=False, is_transposable=True)
    return Plan("sequential", chain.n_sequences, 1, 1, chain.n_steps)
