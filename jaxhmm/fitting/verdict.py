"""From where the starts ended to a `Fit` that tells the truth about it."""

import numpy as np

from jaxhmm.fitting.collapse import CollapseCheck
from jaxhmm.fitting.problem import Problem
from jaxhmm.fitting.results.result import Fit, Rows
from jaxhmm.fitting.stage import ranking
from jaxhmm.models import AbstractModel
from jaxhmm.optimizers.multistart import Optima
from jaxhmm.optimizers.objective import Status

MESSAGES = {
    Status.CONVERGED: "Converged: the gradient vanishes.",
    Status.STALLED: (
        "Not converged: no step raises the likelihood, though the gradient does not vanish."
    ),
    Status.SCREENED_OUT: (
        "Not converged: the starts that were best on a subsample failed on all the data."
    ),
    Status.OUT_OF_EVALUATIONS: (
        "Not converged after {evaluations} evaluations. Raise max_evaluations."
    ),
    Status.COLLAPSED: (
        "Not converged: every start collapsed, the best with {collapsed}, where the likelihood has "
        "no maximum. Use fewer states, or fix or bound the spread, or give it a prior."
    ),
}


class Verdicts:
    """On all the data sets of a problem."""

    def __init__(self, problem: Problem, optima: Optima):
        shape = problem.starts.shape[:2]
        self._problem = problem
        self._optima = Optima(*(x.reshape(*shape, *x.shape[1:]) for x in optima))
        self._best = ranking(self._optima.values, self._optima.statuses)[0]
        self._points = problem.numbered(self._optima.points[self._best, np.arange(shape[1])])
        self._models = problem.coordinates.each_finished(self._points)

    def fit(self, dataset: int, rows: Rows) -> Fit:
        """If the data are impossible under every start, that is an error."""
        problem, best, point = self._problem, self._best[dataset], self._points[dataset]
        optima = Optima(*(x[:, dataset] for x in self._optima))
        status, model = Status(optima.statuses[best]), self._models[dataset]
        collapsed = None
        if status == Status.IMPOSSIBLE:
            first = problem.coordinates.finished(problem.starts[0, dataset])
            raise ValueError(_explain_impossible(first, rows))
        if status == Status.COLLAPSED:
            check = CollapseCheck(problem.coordinates, problem.data, problem.ends, None)
            collapsed = check.describe(
                point.astype(optima.points.dtype), dataset, model.state_names
            )
        log_prior, was_run = problem.log_prior(model), optima.statuses != Status.NOT_NEEDED
        message = MESSAGES[status].format(evaluations=optima.evaluations[best], collapsed=collapsed)
        doubt = model.doubt(rows.sequences)
        return Fit(
            model,
            float(optima.values[best]) - log_prior,
            log_prior,
            problem.n_params,
            problem.n_observations[dataset].item(),
            status == Status.CONVERGED and doubt is None,
            doubt or message,
            optima.values[was_run],
            tuple(str(Status(status)) for status in optima.statuses[was_run]),
            optima.histories[best, : optima.evaluations[best]].copy(),
            rows,
            dict(rows.table.options),
            problem.settings.penalty,
        )


def _explain_impossible(start: AbstractModel, rows: Rows) -> str:
    sums, table = start.forward(rows.sequences).probs.sum(-1), rows.table
    if (sums > 0).all():
        return "The gradient, a prior or the penalty is not finite at any start. Check the values."
    first = int(np.argmin(sums > 0))
    where = table.place(first)
    if table.labels is not None and len(table.labels) > 1:
        sequence = np.searchsorted(rows.sequences.offsets, first, "right") - 1
        where = f"sequence {table.labels[sequence]!r}, {where}"
    problem = "The model gives NaN" if np.isnan(sums[first]) else "The data are impossible"
    return f"{problem} under every start, from {where} on. Check that value, and any fixed ones."
