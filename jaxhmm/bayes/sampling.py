"""From a fit to draws from the posterior around it."""

import warnings
from typing import Any, Unpack

import jax

from jaxhmm import fitting
from jaxhmm.bayes import nuts
from jaxhmm.bayes.labels import relabelled
from jaxhmm.bayes.posterior import Posterior
from jaxhmm.bayes.space import Space
from jaxhmm.bayes.target import Target
from jaxhmm.data import DataOptions
from jaxhmm.fitting.stage import PROGRESS_DELAY
from jaxhmm.host import optional_module
from jaxhmm.limits import check_count
from jaxhmm.models import AbstractModel

FEWEST_DRAWS = 4  # R-hat halves each chain


def sample_posterior(
    start: fitting.Fit | AbstractModel,
    data: Any = None,
    *,
    draws: int = 1000,
    warmup: int = 500,
    chains: int = 4,
    seed: int = 0,
    target_accept: float = 0.8,
    max_tree_depth: int = 10,
    progress: bool = True,
    **options: Unpack[DataOptions],
) -> Posterior:
    """Draw from the posterior by NUTS, with the states summed out.

    Parameters without a `prior` get weakly informative ones. It warns if the draws are in doubt.

    Args:
        start: A fit, around which the chains start; or a model, which is first fitted to `data`.
        draws: In each chain, after `warmup` that tune the sampler and are dropped.
        seed: The same seed gives the same draws.
        target_accept: Raise it towards 1 for shorter steps, if there are divergences.
        max_tree_depth: A draw takes up to 2 to this power gradients.
        progress: Whether a long run shows a progress bar.
    """
    from tqdm.auto import tqdm

    optional_module("numpyro", "bayes")
    check_count("draws", draws, FEWEST_DRAWS)
    check_count("chains", chains)
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept must lie between 0 and 1, not {target_accept!r}.")
    tuning = nuts.Tuning(
        check_count("warmup", warmup, 0),
        target_accept,
        check_count("max_tree_depth", max_tree_depth),
    )
    fit = _as_fit(start, data, options, seed, progress)
    sequences = fit._read(None, {}).sequences
    space = Space(fit.model, sequences)
    bar = tqdm(
        desc="NUTS", total=warmup + draws, delay=PROGRESS_DELAY, leave=False, disable=not progress
    )
    with jax.enable_x64(True), bar:
        target = Target.of(fit, space, sequences)
        statistics = nuts.run(target, tuning, chains, draws, seed, bar)
        points = target.points(statistics.pop("position"))
        flat = points.reshape(chains * draws, -1)
        flat = relabelled(space, target.hierarchy.centre, flat, target.log_posterior)
    posterior = Posterior(fit, statistics, space, flat.reshape(points.shape))
    for doubt in posterior.doubts:
        warnings.warn(doubt, RuntimeWarning, stacklevel=2)
    return posterior


def _as_fit(start: Any, data: Any, options: DataOptions, seed: int, progress: bool) -> fitting.Fit:
    model = getattr(start, "model", start) if isinstance(start, fitting.Fit) else start
    if not isinstance(model, AbstractModel):
        raise TypeError(f"start must be a fit or a model, not a {type(start).__name__}.")
    for name, parameter in model.parameters.items():
        if parameter.network and parameter.spec.rules.prior is None:
            raise ValueError(
                f"The network of {name} has no default prior. Give its weights one, as in "
                "jh.param(jh.network(...), prior=jh.Normal(0, 1))."
            )
    if not isinstance(start, fitting.Fit):
        if data is None:
            raise TypeError("To sample a model's posterior, pass the data too.")
        return fitting.fit(model, data, seed=seed, progress=progress, **options)
    if data is not None or options or start._rows is None:
        raise ValueError(
            "A fit is sampled on the data that it holds. For others, or if it holds none, pass "
            "fit.model and the data."
        )
    return start
