"""Pure array functions: the engine under every model."""
