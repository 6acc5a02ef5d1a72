# From `nnprec plan`, for max_abs_error 0.05 for every output.
precision:
  dtype: q4.7
  layers:
    input:
      storage: q4.7
    fc1:
      storage: q5.6
      weights: q2.6
    fc1.relu:
      storage: uq4.6
    fc2:
      storage: q5.7
      weights: q1.8
    fc2.tanh:
      storage: q1.8
    degrees:
      storage: q3.10
      weights: q1.8
