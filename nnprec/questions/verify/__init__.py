"""Is a runtime's error ordinary rounding? It is held against simulated correct implementations."""
