"""What the ecological models share, so that each is little more than its equations."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxhmm.data import Sequences, Table
from jaxhmm.data.cells import renumber
from jaxhmm.data.duplicates import merge_duplicates
from jaxhmm.ecology.levels import by_level
from jaxhmm.host import replace
from jaxhmm.kernels import derivatives
from jaxhmm.kernels.chain import Chain
from jaxhmm.kernels.jobs import LogLikelihood
from jaxhmm.models.row_functions import Needs
from jaxhmm.models.rows import AbstractRowModel
from jaxhmm.parameters import Parameter, map_parameters
from jaxhmm.parameters.links import Link
from jaxhmm.parameters.quantities import Quantities

METHODS = {"draw": "draw_row"}
"""The functions whose methods have other names."""
LARGEST_GUESS = 8.0  # of a logit

Model = TypeVar("Model")


class AbstractEcologicalModel(AbstractRowModel):
    """A row is an occasion. A move has the covariates of the occasion that it leaves.

    A model fills `own` with its parameters, and writes δ, Γ and P as methods `(self, p, row)`: `p`
    has the parameters' natural values in that row, and `row` its columns. The methods see only the
    model's static fields, and must read the same names in every row. It may add
    `draw_row(self, key, p, row, state)` and `cdf(self, p, row)`.
    """

    own: tuple[Parameter, ...]
    needs: tuple[tuple[str, Needs], ...] | None = eqx.field(static=True, default=None, init=False)

    reads_row_left: ClassVar[bool] = True
    merges_sequences: ClassVar[bool] = True

    @abc.abstractmethod
    def initial(self, p: Any, row: Any) -> Any:
        """`[N]` probabilities or `Logits` at a sequence's first row."""

    @abc.abstractmethod
    def transition(self, p: Any, row: Any) -> Any:
        """`[N, N]` probabilities, `Logits` or an operator, for the move out of a row."""

    @abc.abstractmethod
    def log_density(self, p: Any, row: Any) -> Array:
        """`[N]`, for a row that has an observation."""

    def guesses(self, data: Sequences) -> dict[str, Any]:
        """Start values on the natural scale. The other parameters start at 0 on their links."""
        return {}

    @property
    def has_values(self) -> bool:
        slopes = [effect.slopes for p in self.own for effect in p.slope_effects]
        return all(x is not None for x in [*slopes, *(p.coefficients for p in self.own)])

    def function(self, part: str) -> Callable[..., Any] | None:
        name = METHODS.get(part, part)
        if not hasattr(type(self), name):
            return None
        return _Method(replace(self, own=(), needs=None), name)

    def with_guesses(self, data: Sequences) -> Self:
        return guessed(self, self.guesses(data))

    def derived(self, data: Sequences) -> list[Quantities]:
        return [x for own in self.own for x in by_level(own, self.state_names)]

    def distinct(self, data: Sequences, ends: np.ndarray) -> tuple[Sequences, np.ndarray]:
        return merge_duplicates(data, ends)

    def with_stand_ins(self, table: Table) -> Table:
        """`read` has put the observations there, or stand-ins where some are to be drawn."""
        return table


@dataclasses.dataclass(frozen=True)
class _Method:
    """A method of a model without its parameters. Equal ones share their compilations."""

    model: AbstractEcologicalModel
    name: str

    def __call__(self, *arguments: Any) -> Any:
        return getattr(type(self.model), self.name)(self.model, *arguments)


def parameter(
    name: str,
    link: Link,
    description: Any,
    shape: tuple[int, ...] | None = (),
    state_axes: int = 0,
    state_names: tuple[str, ...] | None = None,
) -> Parameter:
    """From what the user gave. One whose shape depends on the data is sized in `sized_by`."""
    described = Parameter.described(name, link, description, state_axes)
    return described if shape is None else described.sized(shape, state_names)


def guessed(model: Model, guesses: Mapping[str, Any]) -> Model:
    """With these natural values for the parameters that have none."""

    def fill(parameter: Parameter) -> Parameter:
        if parameter.coefficients is not None or parameter.name not in guesses:
            return parameter
        guess = np.broadcast_to(np.asarray(guesses[parameter.name]), parameter.layout.shape)
        with np.errstate(all="ignore"):
            eta = parameter.link.to_real(guess.astype(np.float64))
        if parameter.link.is_probability:
            eta = np.clip(eta, -LARGEST_GUESS, LARGEST_GUESS)
        return parameter.with_eta(np.where(np.isfinite(eta), eta, 0))

    return map_parameters(fill, model)


def side_log_likelihoods(chain: Chain) -> Array:
    """Of each sequence of a small chain in an extra term.

    Its derivatives are those of the plain recursion, which compile far sooner than the fast ones.
    """
    return derivatives.run(LogLikelihood(), "auto", chain)


def host_generator(key: PRNGKeyArray) -> np.random.Generator:
    """For draws whose sizes are random, which JAX would compile for each."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def occasion_columns(occasions: np.ndarray, labels: Sequence[Any]) -> dict[str, Any]:
    """For formulas: `time`, each row's occasion as a factor, and `Time`, its number from 0."""
    import pandas as pd

    factor = pd.Categorical.from_codes(occasions, pd.Index(labels))
    return {"time": factor, "Time": np.where(occasions < 0, np.nan, occasions)}


def occasion_numbers(labels: Sequence[Any], known: Sequence[Any]) -> np.ndarray:
    """`Time` for each label: its place among those that the model knows, or on their even grid."""
    places = renumber(np.arange(len(labels)), list(labels), tuple(known))
    if (places >= 0).all():
        return places
    if (
        are_numbers([*labels, *known])
        and len(gaps := np.diff(known))
        and np.allclose(gaps, gaps[0])
    ):
        return (np.array(labels) - known[0]) / gaps[0]
    raise ValueError(
        f"Time has no value at {labels[int(np.argmin(places))]!r}: it numbers the occasions that "
        f"the model was fitted to, {list(known[:20])}."
    )


def time_unit(labels: Sequence[Any]) -> float:
    """How much of these times makes 1 of `Time`."""
    return np.diff(np.sort(labels)).min().item() if len(labels) > 1 and are_numbers(labels) else 1


def are_numbers(labels: Sequence[Any]) -> bool:
    return all(isinstance(label, int | float) for label in labels)
