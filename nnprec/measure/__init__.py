"""The simulation against the reference: errors by sample, and the digits that they leave."""
