# Momentum passes a local minimum where plain descent stops.
#
#   nnprec train net.yaml
#
# The one weight starts at -2. The samples at -1 and 1 pull it up to 1.5, where the loss is 0.28.
# Those at -8 and 8 dig a hole near 0, where it is 0.59. With `momentum: 0` it stays in that hole.
name: train-momentum
input:
  data: [-8, -1, -1, -1, 1, 1, 1, 8]
layers:
  - {type: dense, name: unit, units: 1, weight: [[-2]], bias: false, activation: tanh}
train:
  targets: [0.05, -0.9, -0.9, -0.9, 0.9, 0.9, 0.9, -0.05]
  epochs: 300
  optimizer: {type: sgd, learning_rate: 0.05, momentum: 0.8}
