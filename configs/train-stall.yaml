# bfloat16 training stalls, because small updates round away.
#
#   nnprec train net.yaml
#   nnprec train net.yaml --master-weights float32
#   nnprec train net.yaml --set rounding=stochastic
#
# An update under about 1/400 of a bfloat16 weight leaves it as it was.
name: train-stall
input:
  data: [-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2]   # or a file: .npy, .npz, .safetensors or .csv
layers:
  - {type: dense, name: hidden, units: 16, activation: tanh}
  - {type: dense, name: out, units: 1}
precision:
  dtype: bfloat16
train:
  targets: [4, 2.25, 1, 0.25, 0, 0.25, 1, 2.25, 4]  # y = x^2; a file works here too
  loss: mse                     # or cross_entropy, on logits
  epochs: 500
  # batch_size: 3               # default: all samples
  optimizer: {type: sgd, learning_rate: 0.02}
  # master_weights: float32
  # loss_scale: 1024
