"""Pictures of arrays. They need matplotlib, which the `plot` extra installs."""

from jaxhmm.plot.checks import envelope, normal_quantiles
from jaxhmm.plot.series import decoded_series, state_probabilities
from jaxhmm.plot.tracks import decoded_track

__all__ = ["decoded_series", "decoded_track", "envelope", "normal_quantiles", "state_probabilities"]
