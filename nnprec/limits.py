"""Sizes past which a network or its data is refused, before anything is allocated for it."""

MAX_LAYERS = 10_000  # with repeated blocks and activations written out
MAX_RECURRENT_STEPS = 100_000  # in all the layers and directions, since each is written out
MAX_PARAMETERS = 100_000_000_000
MAX_TENSOR_VALUES = 2**31  # a tensor is held whole: a parameter, or a value of one evaluation
MAX_AXES = 8
MAX_VALUES_PER_SAMPLE = 100_000_000  # in the input, or in any layer
MAX_SAMPLES = 100_000_000
MAX_LOADED_BYTES = 2**32  # of one compressed array in an .npz file, which cannot be mapped
MAX_CSV_BYTES = 2**29
MAX_TEXT_BYTES = 2**24
MAX_TEXT_TOKENS = 2**25  # in all the samples, with their padding
