"""A network that a YAML file describes layer by layer."""
