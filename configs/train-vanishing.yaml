# The gradients of 16 sigmoid layers vanish in float16.
#
#   nnprec train net.yaml                    the last column shows how far loss scaling helps
#   nnprec train net.yaml --dtype bfloat16   fewer digits, but enough range
#
# A sigmoid's slope is at most 1/4, so each layer passes back about a quarter of its gradient.
# This network does not learn in any dtype, but in float16 its first layers get no gradient at all.
name: train-vanishing
input: {shape: 8, samples: 16}  # drawn
layers:
  - type: repeat
    name: block
    times: 16
    layers:
      - {type: dense, name: fc, units: 16, activation: sigmoid}
  - {type: dense, name: logits, units: 2}
precision:
  dtype: float16
train:
  targets: [0, 1, 1, 0, 1, 0, 0, 1, 1, 1, 0, 0, 1, 0, 1, 0]
  loss: cross_entropy
  epochs: 10
  optimizer: {type: sgd, learning_rate: 0.1}
  master_weights: float32
