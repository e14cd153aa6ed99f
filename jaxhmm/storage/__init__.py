"""jaxhmm's objects as a file that holds only text and numbers."""
