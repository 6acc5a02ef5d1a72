"""transformers' models: `hub` loads one, and `preparing` finds what it takes and gives."""
