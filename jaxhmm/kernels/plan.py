"""How a schedule cuts sequences into lanes and lanes into blocks."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np

from jaxhmm.idioms import SLAB, UNROLLED_STATES
from jaxhmm.kernels.chain import Chain

Schedule = Literal["auto", "sequential", "chunked", "associative"]


class Budget(NamedTuple):
    """The sizes at which a kind of processor runs best. Sizes count numbers, not bytes."""

    message: int
    """The size of one step's messages in all lanes."""
    fewest_lanes: int
    most_lanes: int
    block: int
    """The size of one block's densities."""
    shortest_chunk: int
    storage: int
    """The most that a forward pass may store, where that saves a costly second one."""


CPU = Budget(2**10, 64, 256, block=2**18, shortest_chunk=512, storage=2**25)
ACCELERATOR = Budget(2**17, 64, 2**15, block=2**22, shortest_chunk=128, storage=2**26)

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
MOST_ROWS = 2**31 - 2**24  # rows are counted in 32 bits, with room for the padding


@dataclasses.dataclass(frozen=True)
class Plan:
    """A group of sequences runs at once, each cut into chunks, each chunk a lane.

    A lane is `blocks` blocks of `steps` rows. Densities exist for one block at a time.
    """

    schedule: Schedule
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

    @property
    def lanes(self) -> int:
        return self.group * self.chunks

    @property
    def repaired_blocks(self) -> int:
        """A chain that has not forgotten its start after these is better run sequentially."""
        return min(2 * self.blocks, max(REPAIRED_ROWS // self.steps, self.blocks // 4))

    def keeps(self, is_costly: bool) -> bool:
        """Whether to store the forward pass. A cheap one is redone faster than it is fetched."""
        return self.blocks == 1 or (is_costly and self.can_store)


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


def _wide_plan(chain: Chain, schedule: Schedule, budget: Budget) -> Plan:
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


def make_plan(chain: Chain, schedule: Schedule, copies: int = 1) -> Plan:
    """Lay out a chain for a schedule, with room for this many `copies` of each array."""
    if schedule not in get_args(Schedule):
        raise ValueError(f"schedule must be one of {get_args(Schedule)}, not {schedule!r}.")
    n_steps, n_states, n_sequences = chain.n_steps, chain.n_states, chain.n_sequences
    n_rows = n_steps * n_sequences if chain.offsets is None else chain.emissions.n_rows
    if n_rows > MOST_ROWS:
        raise ValueError(f"One call takes at most {MOST_ROWS:,} rows, not {n_rows:,}.")

    on_cpu = jax.default_backend() == "cpu"
    budget = CPU if on_cpu else ACCELERATOR
    budget = budget._replace(block=budget.block // copies, storage=budget.storage // copies)
    if chain.is_structured and schedule == "associative":
        raise ValueError(
            'schedule="associative" multiplies N × N matrices, so it needs a dense transition. '
            'With an operator, use "sequential" or "chunked".'
        )
    lanes = min(budget.most_lanes, max(budget.fewest_lanes, budget.message // n_states))
    if chain.is_structured and lanes * n_states > budget.block // SHORTEST_BLOCK:
        return _wide_plan(chain, schedule, budget)
    group = _parts(n_sequences, _parts(n_sequences, lanes))
    group = group if group == n_sequences else VECTOR * _parts(group, VECTOR)
    chunks = min(lanes // group, n_steps // budget.shortest_chunk) // VECTOR * VECTOR
    if schedule == "auto":
        # To lay stored matrices side by side costs a CPU more than it gains, and a chain that moves
        # only to its neighbours is slow to forget.
        gains = (
            chunks > 1
            and group * chunks >= FEWEST_CHUNKS
            and not (
                on_cpu
                and _size(chain.transition.rows, 1 + chain.transition.batched_rows) >= n_states**2
            )
            and not chain.is_structured
        )
        schedule = "chunked" if gains else "sequential"
    if schedule == "sequential":
        chunks = 1
    elif chunks < 2:
        chunks = min(VECTOR, math.isqrt(n_steps) + 1)

    chunk_length = _parts(n_steps, chunks)
    width = row_size(chain)
    steps = min(LONGEST_BLOCK, budget.block // (width * group * chunks))
    if schedule == "chunked":
        steps = min(steps, chunk_length // BLOCKS_PER_CHUNK)
    blocks = _parts(chunk_length, max(SHORTEST_BLOCK, steps))
    # Lanes a power of two apart would compete for the same lines of the cache.
    steps = _parts(chunk_length, blocks) | (blocks > 1)
    return Plan(
        schedule,
        group,
        chunks,
        blocks,
        steps,
        can_store=n_steps * n_states * group <= budget.storage,
        is_in_cache=n_steps * n_states * group <= CACHED_BLOCKS * budget.block,
        is_small=on_cpu and blocks == 1 and n_rows * width <= 2**14,
        stepwise=n_states <= (UNROLLED_STATES if chunks == 1 else UNROLLED_STATES // 2)
        and _has_light_terms(chain),
    )


def exact_plan(chain: Chain, plan: Plan) -> Plan:
    """What to run where a plan's guesses fail."""
    return make_plan(chain, "sequential") if plan.schedule == "chunked" else plan


def tangent_plan(chain: Chain, schedule: Schedule, directions: int) -> Plan:
    """For derivatives in forward mode, which need no transposition and so may use any loop."""
    plan = make_plan(chain, schedule, directions)
    return dataclasses.replace(plan, has_tangents=True, stepwise=False)


def differentiable_plan(chain: Chain) -> Plan:
    """No loop may have a dynamic length, or JAX could not transpose it. One block needs none."""
    plan = make_plan(chain, "sequential")
    if plan.is_wide:
        return dataclasses.replace(plan, is_wide=False, is_transposable=True)
    return Plan("sequential", chain.n_sequences, 1, 1, chain.n_steps)
