"""How a schedule cuts sequences into lanes and lanes into blocks."""

import dataclasses
import math
from typing import Literal, NamedTuple, get_args

import jax

from jaxhmm.kernels.chain import Chain

Schedule = Literal["auto", "sequential", "chunked", "associative"]


class Budget(NamedTuple):
    """The sizes at which a kind of processor runs best."""

    lanes: int
    block: int  # numbers in one block of densities
    shortest_chunk: int
    kept: int  # numbers that a forward pass may store to save recomputing them


CPU = Budget(lanes=64, block=2**13, shortest_chunk=256, kept=2**18)
ACCELERATOR = Budget(lanes=2**15, block=2**22, shortest_chunk=128, kept=2**26)

FEWEST_CHUNKS = 8
LONGEST_BLOCK = 1024
SHORTEST_BLOCK = 8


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
    keep: bool
    """Whether a second pass finds the forward pass's blocks stored, or recomputes them."""
    stepwise: bool
    """Whether statistics add up lane by lane in the backward loop, or by products after it."""

    @property
    def lanes(self) -> int:
        return self.group * self.chunks


def check_schedule(schedule: str) -> None:
    if schedule not in get_args(Schedule):
        raise ValueError(f"schedule must be one of {get_args(Schedule)}, not {schedule!r}.")


def _budget() -> Budget:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR


def _parts(total: int, size: int) -> int:
    return max(1, -(-total // size))


def make_plan(chain: Chain, schedule: Schedule) -> Plan:
    """Lay out a chain for a schedule."""
    check_schedule(schedule)
    budget = _budget()
    n_steps, n_states = chain.n_steps, chain.n_states
    group = _parts(chain.n_sequences, _parts(chain.n_sequences, budget.lanes))
    chunks = min(budget.lanes // group, n_steps // budget.shortest_chunk)
    if schedule == "auto":
        schedule = "chunked" if chunks >= FEWEST_CHUNKS else "sequential"
    if schedule == "sequential":
        chunks = 1
    elif chunks < FEWEST_CHUNKS:
        chunks = min(FEWEST_CHUNKS, math.isqrt(n_steps) + 1)

    row_size = n_states * (n_states if chain.transition.varies else 1)
    longest = min(LONGEST_BLOCK, max(SHORTEST_BLOCK, budget.block // (row_size * group * chunks)))
    chunk_length = _parts(n_steps, chunks)
    blocks = _parts(chunk_length, longest)
    keep = blocks == 1 or n_steps * n_states * group <= budget.kept
    return Plan(schedule, group, chunks, blocks, _parts(chunk_length, blocks), keep, n_states <= 8)


def differentiable_plan(chain: Chain) -> Plan:
    """Everything in one block, so that no loop has a dynamic length and JAX can transpose it."""
    return Plan("sequential", chain.n_sequences, 1, 1, chain.n_steps, keep=True, stepwise=False)


def exact_plan(chain: Chain, plan: Plan) -> Plan:
    """What to run where a plan's guesses fail."""
    return make_plan(chain, "sequential") if plan.schedule == "chunked" else plan


def sequences_to_fill_lanes(n_steps: int) -> int:
    """How many sequences of this length are worth running side by side."""
    budget = _budget()
    return _parts(budget.lanes, max(FEWEST_CHUNKS, n_steps // budget.shortest_chunk))
