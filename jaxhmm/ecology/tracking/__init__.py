"""Models of where an animal goes."""
