# From `nnprec plan`, for min_digits 3.1.
precision:
  dtype: float16
  layers:
    block.*.skip: float32
    block.1.norm: float32
    block.2.norm: float32
    block.3.norm: float32
    block.4.norm: float32
    norm: float32
    head: float32
