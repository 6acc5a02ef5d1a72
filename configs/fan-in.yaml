# Where the fan-in rule holds: weights of +-1, and no squashing.
#
# Each layer multiplies the variance of the input's noise by its fan-in, so it grows 100 times
# and then about 1,000 times. The signal grows just as much, so hardly a digit is lost.
#
#   nnprec analyze net.yaml
name: fan-in
input:
  shape: [100]
  distribution: {type: normal, std: 0.1}
  noise: {std: 1e-4}
layers:
  - {type: dense, name: hidden, units: 10, init: sign, bias: false}
  - {type: dense, name: output, units: 1, init: sign, bias: false}
precision: float32
