"""Evaluating and simulating a graph, in batches that an executor spreads out."""
