"""From an objective and starts to plain optima."""
