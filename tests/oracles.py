"""Slow, plain answers in NumPy that share no code with the package."""

import itertools
from types import SimpleNamespace

import numpy as np
from scipy.special import logsumexp


def _logs(initial, transition, log_emissions):
    n_steps, n = np.shape(log_emissions)
    with np.errstate(divide="ignore"):
        moves = np.broadcast_to(np.log(np.float64(transition)), (max(n_steps - 1, 0), n, n))
        return np.log(np.float64(initial)), moves, np.float64(log_emissions)


def _share(log_parts, log_total):
    return np.exp(log_parts - np.where(log_total == -np.inf, 0, log_total))


def path_log_prob(initial, transition, log_emissions, path):
    first, moves, rows = _logs(initial, transition, log_emissions)
    path, t = np.asarray(path), np.arange(len(rows))
    return first[path[0]] + rows[t, path].sum() + moves[t[:-1], path[:-1], path[1:]].sum()


def enumerate_paths(initial, transition, log_emissions):
    """Posteriors by adding up every path."""
    n_steps, n = np.shape(log_emissions)
    paths = np.array(list(itertools.product(range(n), repeat=n_steps)))
    scores = np.array([path_log_prob(initial, transition, log_emissions, p) for p in paths])
    total = logsumexp(scores)
    weights, visits = _share(scores, total), np.eye(n)[paths]
    return SimpleNamespace(
        log_likelihood=total,
        smoothed=np.einsum("p,pti->ti", weights, visits),
        pairs=np.einsum("p,pti,ptj->tij", weights, visits[:, :-1], visits[:, 1:]),
        best=scores.max(),
        paths=paths,
        weights=weights,
    )


def log_space(initial, transition, log_emissions):
    """The textbook recursions on unscaled logarithms."""
    first, moves, rows = _logs(initial, transition, log_emissions)
    add = np.logaddexp.reduce
    alpha, beta, best = np.empty_like(rows), np.zeros_like(rows), first + rows[0]
    alpha[0] = best
    for t in range(1, len(rows)):
        alpha[t] = add(alpha[t - 1][:, None] + moves[t - 1], 0) + rows[t]
        best = (best[:, None] + moves[t - 1]).max(0) + rows[t]
        beta[-t - 1] = add(moves[-t] + rows[-t] + beta[-t], 1)
    total = add(alpha[-1])
    return SimpleNamespace(
        log_likelihood=total,
        filtered=_share(alpha, add(alpha, 1, keepdims=True)),
        log_beta=beta,
        log_joint=alpha + beta,
        smoothed=_share(alpha + beta, total),
        pairs=_share(alpha[:-1, :, None] + moves + (rows + beta)[1:, None], total),
        best=best.max(),
    )


def random_problem(rng, n_steps, n, varying=False):
    transition = rng.dirichlet(np.ones(n), (n_steps - 1, n) if varying else n)
    return rng.dirichlet(np.ones(n)), transition, 2 * rng.normal(size=(n_steps, n))


def simulate_states(rng, transition, n_steps, first=0):
    cumulative, states = np.cumsum(transition, axis=1), [first]
    for uniform in rng.random(n_steps - 1):
        states.append(np.searchsorted(cumulative[states[-1]], uniform))
    return np.array(states)


def central_differences(function, x, step=1e-6):
    """The Jacobian, with the axes of `x` last."""
    x = np.asarray(x, np.float64)
    nudges = step * np.eye(x.size).reshape(x.size, *x.shape)
    columns = [(np.asarray(function(x + h)) - np.asarray(function(x - h))) for h in nudges]
    return np.stack(columns, -1).reshape(columns[0].shape + x.shape) / (2 * step)
