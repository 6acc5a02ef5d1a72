# A small convolutional classifier.
name: cnn
input:
  shape: [3, 16, 16]            # channels first, as in PyTorch
  distribution: {type: uniform, low: 0, high: 1}
layers:
  - {type: conv2d, name: conv1, channels: 8, kernel: 3, padding: same, activation: relu}
  - {type: max_pool, name: pool, kernel: 2}
  - {type: conv2d, name: conv2, channels: 16, kernel: 3, padding: same, bias: false}
  - {type: batch_norm, name: norm, activation: relu}
  - {type: global_avg_pool, name: average}
  - {type: dense, name: logits, units: 10}
  - {type: softmax, name: probs}
