# Three noisy sensors behind a 12-bit converter.
#
#   nnprec analyze net.yaml                   the digits that the measurement leaves
#   nnprec analyze net.yaml --dtype float16   whether a narrower format costs any more
#   nnprec analyze net.yaml --min-digits 2.3  the fewest bits that the converter needs
#
# For your own readings, replace `distribution` with `data: motor.csv`.
name: sensor
input:
  columns: [rpm, volts, amps]
  distribution:
    type: uniform
    low: {rpm: 500, volts: 20, amps: -15}
    high: {rpm: 5500, volts: 28, amps: 15}
  noise:                        # comes before the converter
    std: {rpm: 2, volts: 0.02, amps: 0.01}
  quantize:
    bits: 12
    range: {rpm: [0, 6000], volts: [0, 48], amps: [-20, 20]}
layers:
  - {type: standardize, name: scaler, mean: [3000, 24, 0], std: [1443, 2.31, 8.66]}
  - {type: dense, name: hidden, units: 16, activation: tanh}
  - {type: dense, name: torque, units: 1}
precision: float32
