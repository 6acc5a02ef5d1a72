"""First-order variance summation, from the reference run alone."""
