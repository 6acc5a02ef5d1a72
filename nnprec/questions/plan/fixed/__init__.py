"""`plan --dtype fixed`: the word length and binary point of each layer's weights and results."""
