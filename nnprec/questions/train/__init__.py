"""Training as a precision experiment: the same graph, with its loss, gradients and updates."""
