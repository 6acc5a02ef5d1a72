"""Are simulated digits those of real kernels? See docs/accuracy.md.

Only `comparison` imports nnprec: the rest runs wherever PyTorch and NumPy do.
"""
