# On 95:5 data, balanced resampling helps the rare class.
#
#   nnprec train net.yaml                            which sampling learns best?
#   nnprec train net.yaml --dtype float32,bfloat16   do the dtypes differ by more than chance?
name: train-unbalanced
input:
  data: [                       # one made-up measurement; the last 5 are of the rare class
    -2.83, -2.56, -2.49, -2.16, -2.03, -2.02, -1.72, -1.67, -1.64, -1.46,
    -1.25, -1.19, -1.08, -1.06, -1.05, -0.96, -0.96, -0.93, -0.91, -0.89,
    -0.87, -0.80, -0.80, -0.78, -0.67, -0.64, -0.61, -0.60, -0.57, -0.51,
    -0.50, -0.45, -0.44, -0.39, -0.37, -0.35, -0.32, -0.29, -0.28, -0.27,
    -0.24, -0.24, -0.23, -0.22, -0.21, -0.21, -0.20, -0.18, -0.05, -0.02,
     0.02,  0.03,  0.06,  0.09,  0.19,  0.22,  0.23,  0.23,  0.28,  0.33,
     0.35,  0.35,  0.42,  0.48,  0.49,  0.54,  0.55,  0.58,  0.58,  0.58,
     0.58,  0.67,  0.69,  0.70,  0.71,  0.75,  0.75,  0.75,  0.76,  0.88,
     0.96,  1.00,  1.02,  1.11,  1.14,  1.16,  1.37,  1.41,  1.41,  1.55,
     1.59,  1.68,  1.94,  2.04,  3.32,  0.79,  2.00,  2.15,  2.53,  2.85,
  ]
layers:
  - {type: dense, name: logits, units: 2}
train:
  targets: [
    0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
    0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
    0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
    0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1,
  ]
  loss: cross_entropy
  epochs: 100
  optimizer: {type: sgd, learning_rate: 0.3, momentum: 0.9}
  bootstrap:
    replicates: 50
    proportions: [[0.8, 0.2], [0.5, 0.5]]   # besides the set as it is
