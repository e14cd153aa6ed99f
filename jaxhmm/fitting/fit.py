"""Maximum likelihood from many starts."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxhmm.data import Sequences
from jaxhmm.fitting.coordinates import Coordinates, with_references
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.search import Search, merit
from jaxhmm.fitting.starts import draw_starts, prepare
from jaxhmm.fitting.states import CollapseCheck, numbered
from jaxhmm.models import HMM
from jaxhmm.optimizers.multistart import Ending, Optimum
from jaxhmm.parameters import partition


def fit(
    model: HMM,
    data: Any,
    *,
    lengths: Any = None,
    starts: int = 10,
    seed: int = 0,
    max_evaluations: int = 1000,
    dtype: Any = None,
    progress: bool = True,
) -> Fit:
    """Find the parameters under which the data are most probable.

    Args:
        model: Values that it gives are the first start; the other starts come from the data.
        data: One sequence, a list of sequences, or a padded `[B, T]` array with `lengths`.
        starts: A likelihood has local maxima. If `fit.n_agreeing` is 1, ask for more starts.
        seed: The same seed gives the same fit.
        max_evaluations: Of the likelihood and its gradient, for each start.
        dtype: `"float64"`, the default except on a TPU, or `"float32"`.
        progress: Whether a long fit shows a progress bar.
    """
    for name, count in (("starts", starts), ("max_evaluations", max_evaluations)):
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"{name} must be a whole number from 1 up, not {count!r}.")
    dtype = np.dtype(dtype or ("float32" if jax.default_backend() == "tpu" else "float64"))
    if dtype.name not in ("float32", "float64"):
        raise ValueError(f'dtype must be "float32" or "float64", not "{dtype}".')
    model, given, packed = prepare(model, data, lengths)
    rng = np.random.default_rng(seed)
    models = draw_starts(model, packed, starts, rng)
    n_params = sum(x.size for x in jax.tree.leaves(partition(with_references(models[0], True))[0]))
    if not n_params:
        raise ValueError("The model has nothing to estimate. Use model.log_likelihood(data).")

    coordinates = Coordinates(models[0])
    optima = Search(coordinates, packed, dtype, max_evaluations, progress).run(models, rng)
    best = max(optima, key=merit)
    if best.ending == Ending.IMPOSSIBLE:
        raise ValueError(_explain_impossible(models[0], given))
    fitted = numbered(with_references(coordinates.model(np.float64(best.point)), True), model)
    message = _explain(best, fitted, packed)
    if best.ending != Ending.CONVERGED:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return Fit(
        fitted,
        best.value,
        n_params,
        int(np.count_nonzero(~np.isnan(packed.values))),
        best.ending == Ending.CONVERGED,
        message,
        np.array([optimum.value for optimum in optima]),
        tuple(str(optimum.ending) for optimum in optima),
        given.on_host(),
    )


def _explain(best: Optimum, fitted: HMM, data: Sequences) -> str:
    if best.ending == Ending.CONVERGED:
        return "Converged: the gradient vanishes."
    if best.ending == Ending.COLLAPSED:
        collapsed = CollapseCheck(fitted, data.values)(fitted)
        states = " and ".join(
            f"state {state} onto the value {x:g}" for state, x in collapsed.items()
        )
        return (
            f"Not converged: every start collapsed, the best with {states}, where the likelihood "
            "has no maximum. Use fewer states, or fix the sd."
        )
    if best.ending == Ending.SCREENED_OUT:
        return "Not converged: the starts that were best on a subsample failed on all the data."
    if best.ending == Ending.STALLED:
        return "Not converged: no step raises the likelihood, though the gradient does not vanish."
    return f"Not converged after {best.evaluations} evaluations. Raise max_evaluations."


def _explain_impossible(start: HMM, data: Sequences) -> str:
    unexplained = ~(start.forward(data.on_host()).probs.sum(-1) > 0) & data.is_real()
    where = f", from {data.place(int(np.argmax(unexplained)))} on" if unexplained.any() else ""
    return (
        f"The data are impossible under every start{where}. Check that value, and any fixed ones."
    )
