from tests.conftest import optimised, rng, x64

__all__ = ["optimised", "rng", "x64"]
