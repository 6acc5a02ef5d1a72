# The fan-in rule says that this network loses 7 digits.
#
# The rule multiplies the fan-ins, 1024 x 100 x 100, and counts log10 of that as digits lost.
# That would rule out float32. Compare it with what is measured.
name: 1024-100-100-1
input:
  shape: [1024]
layers:
  - {type: dense, name: fc1, units: 100, activation: tanh}
  - {type: dense, name: fc2, units: 100, activation: tanh}
  - {type: dense, name: output, units: 1}
