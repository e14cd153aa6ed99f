"""Pictures of arrays. They need matplotlib, which the `plot` extra installs."""

from jaxhmm.plot.series import decoded_series
from jaxhmm.plot.tracks import decoded_track

__all__ = ["decoded_series", "decoded_track"]
