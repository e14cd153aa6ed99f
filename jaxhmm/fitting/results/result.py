"""The result of a fit."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Unpack

import numpy as np

from jaxhmm.data import DataOptions, Sequences, Table, read_table
from jaxhmm.data.covariates import LAG
from jaxhmm.data.reading import is_frame
from jaxhmm.data.table import entry_name
from jaxhmm.fitting.problem import Problem, Settings
from jaxhmm.fitting.results import checks, decoding, saving, summary
from jaxhmm.fitting.results.bootstrap import Bootstrap, bootstrap
from jaxhmm.fitting.results.decoding import check_possible
from jaxhmm.fitting.results.fingerprint import fingerprint
from jaxhmm.fitting.results.forecast import Forecast, forecast
from jaxhmm.fitting.results.intervals import Band, Estimated, wald_table
from jaxhmm.fitting.results.pictures import Pictures
from jaxhmm.fitting.results.prediction import predict
from jaxhmm.fitting.results.profile import Profile, profile
from jaxhmm.fitting.results.replication import simulate_like
from jaxhmm.fitting.results.residuals import pseudo_residuals
from jaxhmm.fitting.results.uncertainty import Uncertainty, measure_of, reported
from jaxhmm.kernels.paths import NO_STATE
from jaxhmm.models import AbstractModel
from jaxhmm.models.relabelling import Relabelling
from jaxhmm.models.simulation import Simulation, by_replicate
from jaxhmm.optimizers.multistart import AGREEMENT
from jaxhmm.parameters.blocks import effective_df
from jaxhmm.parameters.quantities import random_effects

if TYPE_CHECKING:
    import pandas as pd


class Rows(NamedTuple):
    """Packed data on the host, and the table, without its columns, that leads back to the input."""

    sequences: Sequences
    table: Table


class Kept(NamedTuple):
    """What a fit without its data still knows of them."""

    fingerprint: np.ndarray | None = None
    uncertainty: Uncertainty | None = None
    reported: list[Estimated] | None = None


NOTHING_KEPT = Kept()


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    """A fitted model, and how the search went.

    The methods take the fitted data, or else other data and the keywords of `jh.DataOptions`.
    """

    model: AbstractModel
    log_likelihood: float
    log_prior: float
    """Of the priors and the penalty together; 0 without any."""
    n_params: float
    """The free coefficients, those on a boundary included. A smooth counts its `effective_df`."""
    n_observations: float
    """The rows that have an observation, each counted by its sequence's weight."""
    converged: bool
    message: str
    """Why the best start stopped."""
    start_log_likelihoods: np.ndarray
    """Where each start ended. With priors or a penalty, they are included."""
    start_endings: tuple[str, ...]
    history: np.ndarray
    """The same for the best start, after each of its evaluations or minibatches."""
    _rows: Rows | None
    _options: dict[str, Any]
    _penalty: Any = None
    _kept: Kept = NOTHING_KEPT

    @property
    def aic(self) -> float:
        return 2 * self.n_params - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return math.log(self.n_observations or math.nan) * self.n_params - 2 * self.log_likelihood

    @property
    def effective_df(self) -> dict[str, float]:
        """The degrees of freedom of each smooth and spline density."""
        return effective_df(self.model, self.model.state_names)

    @property
    def n_starts(self) -> int:
        return len(self.start_endings)

    @property
    def n_agreeing(self) -> int:
        """How many starts reached the reported maximum. If only one did, try more."""
        reported = self.log_likelihood + self.log_prior
        return int(np.sum(np.abs(self.start_log_likelihoods - reported) < AGREEMENT))

    # Uncertainty

    def estimates(
        self, of: Callable[[Any], Any] | None = None, level: float = 0.95
    ) -> "pd.DataFrame":
        """A table of estimates with standard errors and intervals, from the Hessian.

        Its column `note` names those on a boundary or not identifiable, which have neither.

        Args:
            of: A function of the model, in JAX, that gives an array or a dict of them. The table
                is then of those, by the delta method.
            level: The intervals' coverage.
        """
        return wald_table(self._estimated(of), level)

    def random_effects(self, level: float = 0.95) -> "pd.DataFrame":
        """The predicted effect of each level of each `re(...)`, in a table like `estimates`."""
        return wald_table(self._uncertainty.estimate(random_effects), level)

    def profile(
        self, name: str, of: Callable[[Any], Any] | None = None, level: float = 0.95
    ) -> Profile:
        """The profile likelihood and its interval, for one row of `estimates(of)`.

        Use it near a boundary, or where the likelihood is lopsided.
        """
        problem = Problem.of_sequences(self.model, self._read(None, {}).sequences, self._refitting)
        maximum = self.model.log_likelihood(problem.data) + problem.log_prior(self.model)
        return profile(problem, float(maximum), measure_of(of), self._estimated(of), name, level)

    def bootstrap(self, replicates: int = 200, *, seed: int = 0) -> Bootstrap:
        """Fit data sets that are simulated with the fitted data's covariates and gaps."""
        data = self._read(None, {}).sequences
        return bootstrap(self.model, data, self._refitting, replicates, seed)

    # Decoding

    def viterbi(self, data: Any = None, **options: Unpack[DataOptions]) -> np.ndarray:
        """The most probable path, one state for each row."""
        rows = self._read(data, options)
        return rows.table.restore(self._path(rows), NO_STATE)

    def state_probs(self, data: Any = None, **options: Unpack[DataOptions]) -> np.ndarray:
        """Each state's probability at each row, given all the rows of its sequence."""
        rows = self._read(data, options)
        return rows.table.restore(self._probs(rows), 0.0)

    def local_decoding(self, data: Any = None, **options: Unpack[DataOptions]) -> np.ndarray:
        """The most probable state of each row by itself. Together they may be no possible path."""
        rows = self._read(data, options)
        return rows.table.restore(self._probs(rows).argmax(1), NO_STATE)

    def sample_states(
        self,
        data: Any = None,
        *,
        replicates: int | None = None,
        seed: int = 0,
        **options: Unpack[DataOptions],
    ) -> np.ndarray:
        """A path drawn from the posterior, or `replicates` of them along a new first axis."""
        sequences, table = self._read(data, options)
        count = 1 if replicates is None else replicates
        paths = decoding.sample_paths(self.model, sequences, count, seed)
        return by_replicate(table, paths, replicates, NO_STATE)

    def time_in_states(self, data: Any = None, **options: Unpack[DataOptions]) -> "pd.DataFrame":
        """Each state's share of the rows: on the Viterbi path, and expected under the posterior."""
        rows = self._read(data, options)
        path, probs = self._path(rows), self._probs(rows)
        return decoding.time_in_states(self.model, rows.sequences, path, probs)

    def dwell_times(self, data: Any = None, **options: Unpack[DataOptions]) -> "pd.DataFrame":
        """The stays of the Viterbi path. One that is `censored` touches an end of its sequence."""
        rows = self._read(data, options)
        return decoding.dwell_times(self.model, *rows, self._path(rows))

    def relabel(
        self, order: Sequence[int | str] | None = None, *, names: Sequence[str] | None = None
    ) -> "Fit":
        """The same fit with its state `order[k]` as state k, and with these names in that order."""
        relabelling = Relabelling.of(self.model, order, names)
        if relabelling.moves_states and self._penalty is not None:
            raise ValueError("A penalty may tell the states apart, so they can only be named.")
        rows, kept = self._rows, self._kept
        if rows is not None:
            rows = rows._replace(sequences=relabelling.of_data(self.model, rows.sequences))
        if kept.uncertainty is not None:
            uncertainty = kept.uncertainty.after(relabelling)
            kept = kept._replace(uncertainty=uncertainty, reported=uncertainty.estimate(reported))
        return dataclasses.replace(self, model=relabelling(self.model), _rows=rows, _kept=kept)

    # Checking

    def pseudo_residuals(
        self,
        data: Any = None,
        *,
        given: Literal["others", "earlier"] = "others",
        ties: Literal["random", "middle", "upper"] = "random",
        seed: int = 0,
        **options: Unpack[DataOptions],
    ) -> "pd.DataFrame":
        """Normal quantiles of each observation's CDF: a row for each row, a column a stream.

        Under the model they are standard normal.

        Args:
            given: All other observations, or only those of earlier rows.
            ties: Where to place a value that has a probability of its own, within that probability.
        """
        import pandas as pd

        sequences, table = self._read(data, options)
        log_likelihood, columns = pseudo_residuals(self.model, sequences, given, ties, seed)
        check_possible(log_likelihood, table)
        return pd.DataFrame(
            {entry_name(name): table.restore(x, np.nan).ravel() for name, x in columns.items()}
        )

    def check(
        self,
        statistic: checks.Statistic = "quantiles",
        *,
        replicates: int = 200,
        level: float = 0.95,
        seed: int = 0,
    ) -> "pd.DataFrame":
        """A statistic of the fitted data, beside its envelope in data sets simulated like them.

        Args:
            statistic: `"quantiles"`, `"acf"`, or a function that gives numbers or a dict of them.
                It gets the observations of one data set, sequence after sequence.
        """
        data = self._read(None, {}).sequences
        return checks.check(self.model, data, statistic, replicates, level, seed)

    def score(self, data: Any, **options: Unpack[DataOptions]) -> float:
        """The total log-likelihood of other data, such as those held out."""
        model, rows = self._encode(data, options)
        return float(model.log_likelihood(rows.sequences))

    # Prediction

    def simulate(
        self,
        data: Any = None,
        *,
        replicates: int | None = None,
        seed: int = 0,
        **options: Unpack[DataOptions],
    ) -> Simulation:
        """As `model.simulate`; by default with the fitted data's covariates and gaps."""
        if data is None:
            return simulate_like(self.model, *self._read(data, options), replicates, seed)
        options = self._with_inherited(data, options)
        return self.model.simulate(data, replicates=replicates, seed=seed, **options)

    def forecast(
        self,
        data: Any = None,
        *,
        steps: int | None = None,
        replicates: int = 2000,
        seed: int = 0,
        **options: Unpack[DataOptions],
    ) -> Forecast:
        """States and observations for `steps` rows after each sequence.

        Without `steps`, they are for the rows after each sequence's last observation. That is how
        to give the future's covariates.
        """
        if isinstance(data, int | np.integer):
            raise TypeError(f"To forecast a number of rows, pass steps={data}.")
        if data is None and steps is None:
            raise TypeError("Pass steps, or data whose last rows have no observations.")
        return forecast(self.model, *self._read(data, options), steps, replicates, seed)

    def predict(
        self, name: str, data: Any, *, level: float = 0.95, **options: Unpack[DataOptions]
    ) -> Band:
        """As `model.predict`, with standard errors and pointwise intervals."""
        read = functools.partial(read_table, event_ndim=self.model.event_ndim)
        inputs = [x for p in self.model.predicted_from(name) for e in p.effects for x in e.inputs]
        if any(LAG.match(column) for column in inputs):  # which must stay within its sequence
            read, options = self.model.read, self._with_inherited(data, options)
        elif name != "periodic" and not options:  # each row stands by itself
            options = {"sequence": None}
        return predict(self.model, self._uncertainty, name, read(data, options).on_host(), level)

    @property
    def plot(self) -> Pictures:
        """Its pictures, such as `fit.plot.densities()`. They need the `plot` extra."""
        return Pictures(self)

    # Keeping

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        include_data: bool = False,
        standard_errors: bool = True,
    ) -> None:
        """Write one file, which `jh.load` reads.

        Args:
            include_data: Whether it also holds the observations and covariates.
            standard_errors: Whether a file without them holds the Hessian, which may first have to
                be computed.
        """
        saving.save(self, path, include_data, standard_errors)

    def without_data(self) -> "Fit":
        """A copy that holds no observations, but still has its errors and can be compared."""
        if self._rows is None:
            return self
        kept = Kept(self._fingerprint)
        with contextlib.suppress(ValueError):  # a fit that has no errors is still worth keeping
            kept = Kept(self._fingerprint, self._uncertainty, self._reported)
        return dataclasses.replace(self, _rows=None, _kept=kept)

    def __repr__(self) -> str:
        return summary.as_text(self)

    def _repr_html_(self) -> str:
        return summary.as_html(self)

    @functools.cached_property
    def _uncertainty(self) -> Uncertainty:
        if self._kept.uncertainty is not None:
            return self._kept.uncertainty
        return Uncertainty.of(self.model, self._read(None, {}).sequences, self._penalty)

    @functools.cached_property
    def _reported(self) -> list[Estimated]:
        if self._kept.reported is not None:
            return self._kept.reported
        return self._uncertainty.estimate(reported, self._read(None, {}).sequences)

    @functools.cached_property
    def _fingerprint(self) -> np.ndarray:
        if self._kept.fingerprint is not None:
            return self._kept.fingerprint
        return fingerprint(self.model, self._read(None, {}).sequences)

    @property
    def _refitting(self) -> Settings:
        return Settings(starts=1, penalty=self._penalty)

    def _estimated(self, of: Callable[[Any], Any] | None) -> list[Estimated]:
        return self._reported if of is None else self._uncertainty.estimate(measure_of(of))

    def _path(self, rows: Rows) -> np.ndarray:
        result = self.model.viterbi(rows.sequences)
        check_possible(result.log_prob, rows.table)
        return np.array(result.states)

    def _probs(self, rows: Rows) -> np.ndarray:
        result = self.model.smooth(rows.sequences)
        check_possible(result.log_likelihood, rows.table)
        return np.array(result.probs)

    def _with_inherited(self, data: Any, options: DataOptions) -> Any:
        """Another table is read as the fitted one was."""
        is_table = (is_frame(data) or isinstance(data, Mapping)) and "lengths" not in options
        own = {k: x for k, x in self._options.items() if is_table or k == "missing_covariates"}
        return own | options

    def _encode(self, data: Any, options: DataOptions) -> tuple[AbstractModel, Rows]:
        """A model that chose a bound on its states may have raised it for these data."""
        if data is None:
            return self.model, self._read(data, options)
        table = self.model.read(data, self._with_inherited(data, options)).on_host().packed()
        model, sequences = self.model.encode(table)
        return model, Rows(sequences.in_float64(), table)

    def _read(self, data: Any, options: DataOptions) -> Rows:
        if data is not None:
            model, rows = self._encode(data, options)
            if model.n_states != self.model.n_states:
                raise ValueError(
                    "These data need a higher bound on the states than the fitted ones. Use the "
                    "methods of the model that jh.initialize(fit.model, data) returns."
                )
            return rows
        if options:
            raise TypeError(f"{', '.join(options)} would describe other data, but none were given.")
        if self._rows is None:
            raise ValueError(
                "This fit holds no data: it was fitted to batches or on several hosts, or saved "
                "without include_data=True. Pass the data, where the method takes any."
            )
        sequences, table = self._rows
        if sequences.offsets is None:  # a fit on minibatches leaves the data where they are
            return Rows(
                sequences.select(np.arange(len(sequences.sequence_lengths()))).in_float64(),
                table.packed(),
            )
        return self._rows
