# A small classifier with a norm and a softmax. Start here.
#
#   nnprec analyze net.yaml                    digits kept and lost in each layer
#   nnprec analyze net.yaml --dtype bfloat16   the same in another format
#   nnprec compare net.yaml                    many formats side by side
name: mlp
seed: 0                         # the same file and seed give the same report

input:
  shape: [64]                   # one sample, with no batch axis
  # data: inputs.npy            # .npy, .npz, .safetensors or .csv; without it inputs are drawn
  # samples: 256                # default: the whole data file, or 256 drawn
  # noise: {std: 1e-3}          # measurement noise
  # quantize: {step: 0.01}      # or {bits: 12, range: [-5, 5]}, or {significant_digits: 3}

# weights: model.safetensors    # with PyTorch's names, such as fc1.weight; without it they are drawn

layers:
  - {type: dense, name: fc1, units: 128, activation: relu}
  - {type: layer_norm, name: norm}
  - {type: dense, name: fc2, units: 64, activation: tanh}
  - {type: dense, name: logits, units: 10}
  - {type: softmax, name: probs}

# precision:
#   dtype: bfloat16
#   layers: {"logits": float32, "probs": float32}   # by name or glob

# budget:                       # for `nnprec check`
#   min_digits: 2
