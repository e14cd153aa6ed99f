"""Smooths, random effects and spline densities, integrated out of the likelihood."""
