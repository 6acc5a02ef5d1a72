# The keys that 0.2.0 added.
name: keys
input:
  shape: 4
  columns: [a, b, c, d]
  distribution: {type: uniform, low: -2, high: {a: 2, b: 3, c: 4, d: 5}}
  samples: 128
  quantize: {bits: 10, range: [-8, 8]}
layers:
  - {type: standardize, name: scaler, mean: {a: 0, b: 0.5, c: 1, d: 1.5}, std: [1.2, 1.4, 1.7, 2]}
  - {type: dense, name: fc1, units: 32}
  - {type: tanh, name: table, variant: table, entries: 512, range: 4}
  - {type: dense, name: fc2, units: 32, activation: relu}
  - {type: dense, name: fc3, units: 32}
  - {type: dense, name: logits, units: 5}
output_kind: logits
precision:
  dtype: q5.11
  rounding: down
  overflow: wrap
  layers:
    table: q15
    fc1: {weights: q2.10, weight_rounding: nearest_up, bias_first: true}
    fc2: "ap_fixed<18,6,AP_RND,AP_SAT>"
    fc2.relu: uq4.12
    fc3: {dtype: q8_0, rounding: nearest_even, overflow: ieee}
budget:
  max_abs_error: 0.2
  max_kl: 0.001
