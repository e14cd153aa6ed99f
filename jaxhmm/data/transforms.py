"""The functions that formulas may use beside formulaic's own."""

from typing import Any

import numpy as np

from jaxhmm.host import namespace


def cosinor(x: Any, period: float) -> dict[str, Any]:
    """One harmonic."""
    xp = namespace(x)
    angle = 2 * np.pi * xp.asarray(x) / period
    return {"cos": xp.cos(angle), "sin": xp.sin(angle)}


def cyclic(x: Any, period: float, df: int = 4) -> dict[str, Any]:
    """A cubic spline with even knots that joins smoothly at the period. It has no intercept."""
    from scipy.interpolate import BSpline

    if not isinstance(df, int) or df < 3:
        raise ValueError(f"cyclic needs a whole number df from 3 up, not {df!r}.")
    bump, place = BSpline.basis_element(np.arange(5), False), np.asarray(x) / period * (df + 1)
    return {str(k): np.nan_to_num(bump((place - k) % (df + 1))) for k in range(1, df + 1)}


def offset(x: Any) -> Any:
    """A term whose coefficient is 1."""
    return x


TRANSFORMS = {function.__name__: function for function in (cosinor, cyclic, offset)} | {
    name: getattr(np, name) for name in ("sin", "cos", "sqrt", "abs", "pi")
}
