"""Tests that take too long for `make test`. `make studies` runs them, and so does CI."""
