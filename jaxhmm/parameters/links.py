"""Maps between a parameter's range and the real line. They work in NumPy and in JAX."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxhmm import arithmetic
from jaxhmm.host import namespace, special


def log(x: Any) -> Any:
    """The logarithm, with neither a warning nor an infinite derivative at 0."""
    if namespace(x) is not np:
        return arithmetic.safe_log(x)
    with np.errstate(all="ignore"):
        return np.log(x)


def softplus(x: Any) -> Any:
    return namespace(x).logaddexp(0, x)


def wrap(angle: Any) -> Any:
    """The same direction in (-π, π]."""
    return angle - 2 * np.pi * namespace(angle).ceil(angle / (2 * np.pi) - 0.5)


def log_softmax(logits: Any) -> Any:
    """Over the axis before the lanes."""
    if namespace(logits) is not np:
        return arithmetic.log_softmax(logits)
    shifted = logits - arithmetic.zero_if_impossible(logits.max(-2, keepdims=True))
    return shifted - arithmetic.zero_if_impossible(log(np.exp(shifted).sum(-2, keepdims=True)))


class _Map(NamedTuple):
    range: tuple[float, float]
    to_real: Callable[[Any], Any]
    from_real: Callable[[Any], Any]
    logs: Callable[[Any], tuple[Any, Any]] | None = None
    """Of the value and of its complement, for where those would round to 0."""


_REAL, _POSITIVE, _UNIT = (-np.inf, np.inf), (0.0, np.inf), (0.0, 1.0)
_MAPS = {
    "identity": _Map(_REAL, lambda x: x, lambda eta: eta),
    "angle": _Map(_REAL, lambda x: x, wrap),
    "log": _Map(_POSITIVE, log, lambda eta: namespace(eta).exp(eta)),
    "softplus": _Map(_POSITIVE, lambda x: x + log(-namespace(x).expm1(-x)), softplus),
    "logit": _Map(
        _UNIT,
        lambda p: log(p) - log(1 - p),
        lambda eta: namespace(eta).exp(-softplus(-eta)),
        lambda eta: (-softplus(-eta), -softplus(eta)),
    ),
    "probit": _Map(
        _UNIT,
        lambda p: special(p).ndtri(p),
        lambda eta: special(eta).ndtr(eta),
        lambda eta: (special(eta).log_ndtr(eta), special(eta).log_ndtr(-eta)),
    ),
    "cloglog": _Map(
        _UNIT,
        lambda p: log(-namespace(p).log1p(-p)),
        lambda eta: -namespace(eta).expm1(-namespace(eta).exp(eta)),
        lambda eta: (
            log(-namespace(eta).expm1(-namespace(eta).exp(eta))),
            -namespace(eta).exp(eta),
        ),
    ),
}


@dataclasses.dataclass(frozen=True)
class Link:
    """A named map for each entry, stretched to a range."""

    name: str
    lower: float = -np.inf
    upper: float = np.inf
    event_ndim: ClassVar[int] = 0
    """How many last axes it maps together."""

    @staticmethod
    def named(name: str) -> "Link":
        if name == "softmax":
            return SIMPLEX
        if name not in _MAPS:
            raise ValueError(f"link must be one of {[*_MAPS, 'softmax']}, not {name!r}.")
        return Link(name, *_MAPS[name].range)

    @staticmethod
    def between(lower: float, upper: float) -> "Link":
        finite = int(np.isfinite(lower)) + int(np.isfinite(upper))
        return Link(("identity", "log", "logit")[finite], float(lower), float(upper))

    @property
    def range(self) -> str:
        known = {_REAL: "finite", _POSITIVE: "positive and finite"}
        return known.get((self.lower, self.upper), f"between {self.lower:g} and {self.upper:g}")

    @property
    def is_probability(self) -> bool:
        return (self.lower, self.upper) == _UNIT

    @property
    def has_boundary(self) -> bool:
        return (self.lower, self.upper) != _REAL

    def longest_step(self, shape: tuple[int, ...]) -> Any:
        """How far on the real line a search may move each entry at once."""
        return {"identity": np.inf, "logit": 3.0}.get(self.name, 1.0)

    def _stretch(self) -> tuple[float, float]:
        """The value is `origin + scale * standard`."""
        if np.isfinite(self.lower):
            return self.lower, self.upper - self.lower if np.isfinite(self.upper) else 1.0
        return (self.upper, -1.0) if np.isfinite(self.upper) else (0.0, 1.0)

    def to_real(self, value: Any) -> Any:
        origin, scale = self._stretch()
        if (origin, scale) == (0, 1):
            return _MAPS[self.name].to_real(value)
        return np.sign(scale).item() * _MAPS[self.name].to_real((value - origin) / scale)

    def from_real(self, eta: Any) -> Any:
        origin, scale = self._stretch()
        if (origin, scale) == (0, 1):
            return _MAPS[self.name].from_real(eta)
        return origin + scale * _MAPS[self.name].from_real(np.sign(scale).item() * eta)

    def logs(self, eta: Any) -> tuple[Any, Any]:
        """The logarithms of a probability and of its complement."""
        exact = _MAPS[self.name].logs
        if exact is not None and self.is_probability:
            return exact(eta)
        return log(self.from_real(eta)), log(1 - self.from_real(eta))


class Softmax(Link):
    """Probabilities that sum to 1 over the last axis."""

    event_ndim = 1

    def longest_step(self, shape: tuple[int, ...]) -> Any:
        return 3.0

    def to_real(self, value: Any) -> Any:
        return log(value)

    def from_real(self, eta: Any) -> Any:
        return namespace(eta).exp(log_softmax(eta[..., None])[..., 0])


class RowLogits(Link):
    """Logits whose softmax is taken elsewhere."""

    def longest_step(self, shape: tuple[int, ...]) -> Any:
        return 3.0


class Covariance(Link):
    """A covariance matrix, as the regression of each variable on those before it.

    Below the diagonal are the slopes, and on it the logarithms of the residuals' sds. The density
    then needs no solve, and the information is close to diagonal.
    """

    event_ndim = 2

    @property
    def range(self) -> str:
        return "diagonal and positive" if self.name == "diagonal" else "positive definite"

    def longest_step(self, shape: tuple[int, ...]) -> Any:
        return np.where(np.eye(shape[-1]), 1.0, np.inf)

    def cells(self, size: int) -> np.ndarray:
        return np.eye(size, dtype=bool) if self.name == "diagonal" else np.tri(size, dtype=bool)

    def to_real(self, value: Any) -> Any:
        xp, size = namespace(value), value.shape[-1]
        eye, is_valid = xp.eye(size, dtype=value.dtype), np.True_
        if xp is np:  # which raises where JAX gives NaN
            is_valid = np.isfinite(value).all((-2, -1), keepdims=True)
            with np.errstate(all="ignore"):
                sds = np.sqrt(np.diagonal(value, 0, -2, -1))
                correlation = np.nan_to_num(value / sds[..., None] / sds[..., None, :], nan=-1)
            is_valid &= np.linalg.eigvalsh(correlation)[..., :1, None] > 1e-14
            value = np.where(is_valid, value, eye)
        root = xp.linalg.cholesky(value)
        sds = xp.diagonal(root, 0, -2, -1)[..., None, :]
        slopes = xp.tril(-xp.linalg.inv(root / sds), -1)
        return xp.where(is_valid, slopes + eye * xp.log(sds), np.nan)

    def whitening(self, eta: Any) -> tuple[Any, Any]:
        """The matrix that makes a deviation standard normal, and its log-determinant."""
        xp = namespace(eta)
        log_sds = xp.diagonal(eta, 0, -2, -1)
        unit = xp.eye(eta.shape[-1], dtype=eta.dtype) - xp.tril(eta, -1)
        return unit * xp.exp(-log_sds)[..., None], -log_sds.sum(-1)

    def from_real(self, eta: Any) -> Any:
        root = namespace(eta).linalg.inv(self.whitening(eta)[0])
        return (root[..., :, None, :] * root[..., None, :, :]).sum(-1)


REAL, ANGLE, POSITIVE, PROBABILITY = map(Link.named, ("identity", "angle", "log", "logit"))
SIMPLEX, LOGITS = Softmax("softmax", 0.0, 1.0), RowLogits("identity")
COVARIANCE, VARIANCES = Covariance("covariance"), Covariance("diagonal")
