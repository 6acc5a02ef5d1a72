"""Bounds that no input of a box can exceed: a reading of the graph over sets."""
