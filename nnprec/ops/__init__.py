"""Each layer's mathematics, written once as steps of the graph."""
