"""Benchmarks of gradients and training."""
