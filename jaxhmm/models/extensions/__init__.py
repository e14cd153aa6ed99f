"""Hidden processes beyond a plain Markov chain."""
