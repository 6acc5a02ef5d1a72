# A regressor for firmware: plan its fixed-point formats.
#
# Its output may be off by 0.05 degrees.
#
#   nnprec plan net.yaml --dtype fixed --out plan.yaml       the narrowest format for each layer
#   nnprec plan net.yaml --dtype fixed --word-lengths 8,16   only a processor's own types
#   nnprec check net.yaml --precision plan.yaml
#
# For your own network, replace `distribution` with `data: readings.csv`, and add `weights`.
name: thermostat
input:
  shape: 6
  distribution: {type: uniform, low: -2, high: 2}
  samples: 2000
layers:
  - {type: dense, name: fc1, units: 32, activation: relu}
  - {type: dense, name: fc2, units: 16, activation: tanh}
  - {type: dense, name: degrees, units: 1}
budget:
  max_abs_error: 0.05
