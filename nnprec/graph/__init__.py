"""A network as a flat list of primitive steps, and the derivatives of those steps."""
