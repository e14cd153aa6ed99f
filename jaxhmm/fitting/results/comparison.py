"""Several fits at once: rival models of one data set, or one model of imputed data sets."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Unpack

import jax
import numpy as np

from jaxhmm.data import DataOptions
from jaxhmm.fitting.each import Fits
from jaxhmm.fitting.results.fingerprint import are_same
from jaxhmm.fitting.results.intervals import Estimated, as_table, tails
from jaxhmm.fitting.results.result import Fit
from jaxhmm.host import special
from jaxhmm.parameters.quantities import Quantities

if TYPE_CHECKING:
    import pandas as pd


def _named(fits: Mapping[Any, Fit] | Iterable[Fit], least: int) -> dict[Any, Fit]:
    named = dict(fits.items() if isinstance(fits, Mapping | Fits) else enumerate(fits))
    if len(named) < least or not all(isinstance(fit, Fit) for fit in named.values()):
        raise ValueError(f"fits must be a dict or a list of {least} or more results of jh.fit.")
    return named


def compare(
    fits: Mapping[Any, Fit] | Iterable[Fit],
    *,
    by: Literal["aic", "bic"] = "aic",
    held_out: Any = None,
    **options: Unpack[DataOptions],
) -> "pd.DataFrame":
    """A table of fits to the same observations, from the best.

    Args:
        by: The criterion whose differences and weights are given.
        held_out: Other data, which `options` describe, for a column of their log-likelihood.
    """
    import pandas as pd

    if by not in ("aic", "bic"):
        raise ValueError(f'by must be "aic" or "bic", not {by!r}.')
    named = _named(fits, 1)
    (first_name, first), *others = named.items()
    for name, fit in others:
        if not are_same(fit._fingerprint, first._fingerprint):
            raise ValueError(
                f"The fits {first_name!r} and {name!r} are to different observations, in "
                f"{first.n_observations:,.10g} and {fit.n_observations:,.10g} rows, so their "
                "likelihoods cannot be compared. They need the same streams, units, weights, "
                "known states and groups of unseen animals, and a row that one skips for a lag or "
                "a covariate must be missing in the other."
            )
    columns = "n_params", "log_likelihood", "aic", "bic"
    rows = [{column: getattr(fit, column) for column in columns} for fit in named.values()]
    table = pd.DataFrame(rows, pd.Index(list(named)))
    table["difference"] = table[by] - table[by].min()
    table["weight"] = special().softmax(-table["difference"].fillna(np.inf).to_numpy() / 2)
    if held_out is not None or options:
        table["held_out"] = [fit.score(held_out, **options) for fit in named.values()]
    table["converged"] = [fit.converged for fit in named.values()]
    return table.sort_values(by, kind="stable")


def pool(
    fits: Mapping[Any, Fit] | Iterable[Fit],
    of: Callable[[Any], Any] | None = None,
    level: float = 0.95,
) -> "pd.DataFrame":
    """Combine fits of one model to imputed data sets by Rubin's rules, on the link scale.

    The table is like that of `Fit.estimates`, with the degrees of freedom of each interval and the
    share of each variance that is due to the imputation.
    """
    named = _named(fits, 2)
    first_name, first = next(iter(named.items()))
    for name, fit in named.items():
        if not fit.converged:
            raise ValueError(f"The fit {name!r} cannot be pooled. {fit.message}")
        if jax.tree.structure(fit.model) != jax.tree.structure(first.model):
            raise ValueError(
                f"The fits {first_name!r} and {name!r} differ in their model, or in the levels, "
                "knots or scales that it took from the data. Fit the first one's model to the rest."
            )
    each = [fit._estimated(of) for fit in named.values()]
    pooled = [_by_rubins_rules(alike, tails(level)[1]) for alike in zip(*each, strict=True)]
    return as_table([own.quantities for own in each[0]], pooled)


def _by_rubins_rules(alike: tuple[Estimated, ...], below: float) -> dict[str, Any]:
    first, count = alike[0].quantities, len(alike)
    values = first.nearest(np.array([own.quantities.values for own in alike]))
    within = np.mean([own.errors**2 for own in alike], 0)
    with np.errstate(all="ignore"):
        between = (1 + 1 / count) * values.var(0, ddof=1)
        share = between / (within + between)
        df = (count - 1) / share**2
    pooled = Estimated(Quantities((), first.link, values.mean(0)), np.sqrt(within + between))
    band = pooled.band(special().stdtrit(df, below))
    return band._asdict() | {"df": df, "imputed_share": share, "note": pooled.notes()}
