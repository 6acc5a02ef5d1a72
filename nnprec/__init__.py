"""How many significant digits a neural network loses in a number format, where, and why."""
