"""Users' arrays, tables and weights, and those that are drawn in their place."""
