"""A network in fixed point as C: one more reading of the graph and its table, in integers."""
