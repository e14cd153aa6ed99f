"""Draws from a posterior, and what can be read from them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from jaxtyping import Float

from jaxhmm.bayes.space import Space
from jaxhmm.data import DataOptions, Sequences
from jaxhmm.fitting import Fit
from jaxhmm.fitting.results import summary
from jaxhmm.fitting.results.intervals import tails
from jaxhmm.fitting.results.uncertainty import measure_of, measured, model_at
from jaxhmm.host import optional_module
from jaxhmm.limits import check_count
from jaxhmm.models import AbstractModel
from jaxhmm.parameters.links import ANGLE, wrap
from jaxhmm.parameters.quantities import Quantities

if TYPE_CHECKING:
    import pandas as pd

HIGHEST_R_HAT = 1.05
FEWEST_EFFECTIVE = 100
DOUBTED_DRAWS = 20  # at which the model is asked for its own doubts

Function = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """What `jh.sample_posterior` drew. The states are numbered as in `fit`.

    `of` is a function of the model, in JAX, that gives an array or a dict of them. Without it, the
    quantities are those of `fit.estimates()`.
    """

    fit: Fit
    """Around which the chains started."""
    statistics: dict[str, np.ndarray]
    """The sampler's, `[chains, draws]`, under ArviZ's names."""
    _space: Space
    _points: Float[np.ndarray, "chains draws coefficients"]

    def draws(self, of: Function | None = None) -> dict[str, np.ndarray]:
        """Each quantity's draws `[chains, draws]`. Those of an angle lie around their mean."""
        return dict(self._draws) if of is None else self._evaluate(of)

    def summary(self, of: Function | None = None, level: float = 0.95) -> "pd.DataFrame":
        """A table of means, sds, central intervals, effective sample sizes and split R-hats."""
        import pandas as pd

        diagnostics, draws = optional_module("numpyro.diagnostics", "bayes"), self.draws(of)
        values = np.stack(list(draws.values()), -1) if draws else self._points[..., :0]
        lower, upper = np.quantile(values, tails(level), (0, 1))
        with np.errstate(all="ignore"):  # a quantity may be constant
            columns = {
                "mean": values.mean((0, 1)),
                "sd": values.std((0, 1), ddof=1),
                "lower": lower,
                "upper": upper,
                "ess": diagnostics.effective_sample_size(values),
                "r_hat": diagnostics.split_gelman_rubin(values),
            }
        return pd.DataFrame(columns, pd.Index(list(draws)))

    def to_arviz(self, of: Function | None = None) -> Any:
        """The draws and the statistics as a `DataTree`, or before ArviZ 1 as `InferenceData`."""
        arviz = optional_module("arviz", "bayes")
        # A variable of a tree has no slash in its name, which would make it a path.
        draws = {name.replace("/", "∕"): x for name, x in self.draws(of).items()}
        groups = {"posterior": draws, "sample_stats": self.statistics}
        is_old = arviz.__version__.startswith("0.")
        return arviz.from_dict(**groups) if is_old else arviz.from_dict(groups)

    def models(self, count: int | None = None) -> Iterator[AbstractModel]:
        """The model at every draw, chain after chain, or at `count` that are evenly spread."""
        points = np.concatenate(self._points)
        count = len(points) if count is None else min(len(points), check_count("count", count))
        return (model_at(self._space, x) for x in points[np.arange(count) * len(points) // count])

    def state_probs(
        self, data: Any = None, *, count: int = 200, **options: Unpack[DataOptions]
    ) -> np.ndarray:
        """Each state's probability at each row, averaged over `count` draws of the parameters."""
        fits = self._fits(count, data, options)
        return sum((fit.state_probs() for fit in fits), np.zeros(())) / len(fits)

    def local_decoding(
        self, data: Any = None, *, count: int = 200, **options: Unpack[DataOptions]
    ) -> np.ndarray:
        """The most probable state at each row, by `state_probs`."""
        probs = self.state_probs(data, count=count, **options)
        return np.where(probs.any(-1), probs.argmax(-1), -1)

    def sample_states(
        self, data: Any = None, *, count: int = 200, seed: int = 0, **options: Unpack[DataOptions]
    ) -> np.ndarray:
        """`[count, rows]`: a path of states for each of `count` draws of the parameters."""
        fits = self._fits(count, data, options)
        seeds = np.random.default_rng(seed).integers(2**31, size=len(fits)).tolist()
        return np.stack([fit.sample_states(seed=k) for fit, k in zip(fits, seeds, strict=True)])

    @functools.cached_property
    def doubts(self) -> list[str]:
        """Any reasons not to trust the draws."""
        table: Any = self.summary()
        doubts = []
        if diverged := int(self.statistics["diverging"].sum()):
            doubts.append(
                f"{diverged:,} of {self.statistics['diverging'].size:,} draws diverged. Raise "
                "target_accept, or give the least known parameters priors."
            )
        if table["r_hat"].max() > HIGHEST_R_HAT:
            doubts.append(
                f"The chains disagree: R-hat is {table['r_hat'].max():.2f} for "
                f"{table['r_hat'].idxmax()}. Take more draws, or use fewer states."
            )
        elif table["ess"].min() < FEWEST_EFFECTIVE:
            doubts.append(
                f"{table['ess'].idxmin()} has only {table['ess'].min():.0f} effective draws. "
                "Take more."
            )
        own = (model.doubt(self._sequences) for model in self.models(DOUBTED_DRAWS))
        if (doubt := next(filter(None, own), None)) is not None:
            doubts.append(f"At some draws: {doubt}")
        return doubts

    def __repr__(self) -> str:
        chains, draws, _ = self._points.shape
        heading = f"{summary.title(self.fit.model)}: {chains} chains of {draws:,} draws"
        formats: Any = {"ess": "{:.0f}".format, "r_hat": "{:.3f}".format}
        table = self.summary().to_string(
            float_format="{:.4g}".format, formatters=formats, max_rows=summary.MOST_ROWS
        )
        return "\n".join([heading, *self.doubts, "", table])

    @functools.cached_property
    def _sequences(self) -> Sequences:
        return self.fit._read(None, {}).sequences

    def _fits(self, count: int, data: Any, options: DataOptions) -> list[Fit]:
        rows = self.fit._read(data, options)
        return [dataclasses.replace(self.fit, model=m, _rows=rows) for m in self.models(count)]

    @functools.cached_property
    def _draws(self) -> dict[str, np.ndarray]:
        return self._evaluate(None)

    def _evaluate(self, of: Function | None) -> dict[str, np.ndarray]:
        data = self._sequences if of is None else None
        groups = measured(measure_of(of), self._space, np.concatenate(self._points), data)
        shape = self._points.shape[:2]
        return {
            label: values.reshape(shape)
            for group in groups
            for label, values in zip(group.labels, _natural(group).T, strict=True)
        }


def _natural(group: Quantities) -> np.ndarray:
    if group.link != ANGLE:
        return group.natural(group.values)
    mean = np.angle(np.exp(1j * group.values).mean(0))
    return mean + wrap(group.values - mean)
