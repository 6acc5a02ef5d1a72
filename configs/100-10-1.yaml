# The fan-in rule says that this network loses 3 digits.
#
# The rule multiplies the fan-ins, 100 x 10 = 1,000, and counts log10 of that as digits lost.
# It assumes weights of size 1. Add `init: sign` to both layers and drop the tanh to see that
# gain in the noise, with a signal that grows just as much.
name: 100-10-1
input:
  shape: [100]
layers:
  - {type: dense, name: hidden, units: 10, activation: tanh}
  - {type: dense, name: output, units: 1}
