"""The real run: the user's own module is the witness for our graph, and for our arithmetic."""
