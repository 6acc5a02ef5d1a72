"""Sizes past which a network or its data is refused, before anything is allocated for it."""

MAX_LAYERS = 10_000  # with repeated blocks and activations written out
MAX_PARAMETERS = 500_000_000
MAX_AXES = 8
MAX_VALUES_PER_SAMPLE = 100_000_000  # in the input, or in any layer
MAX_SAMPLES = 100_000_000
MAX_LOADED_BYTES = 2**32  # of one array in an .npz file, which cannot be streamed
MAX_CSV_BYTES = 2**29
