"""Pictures of arrays. They need matplotlib, which the `plot` extra installs."""

from jaxhmm.plot.series import decoded_series

__all__ = ["decoded_series"]
