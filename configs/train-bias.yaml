# A line that misses the origin is fitted only with a bias.
#
#   nnprec train net.yaml --save line.safetensors
#   nnprec analyze net.yaml --weights line.safetensors
#
# Conjugate gradient finds both numbers of y = 2x + 3 in two steps. With `bias: false` the line
# must pass through the origin, and the loss stops at 6.
name: train-bias
input:
  data: [-1, 0, 1, 2, 3]
layers:
  - {type: dense, name: line, units: 1, bias: true}
train:
  targets: [1, 3, 5, 7, 9]      # or a file: .npy, .npz, .safetensors or .csv
  epochs: 4
  optimizer: conjugate_gradient
