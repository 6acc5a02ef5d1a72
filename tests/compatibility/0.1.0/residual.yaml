# Six residual blocks, written once with `repeat`.
name: residual
input:
  shape: [32]
layers:
  - {type: dense, name: stem, units: 64}
  - type: repeat                # the layers are named block.0.norm, block.0.up, ... block.5.skip
    name: block
    times: 6
    layers:
      - {type: rms_norm, name: norm}
      - {type: dense, name: up, units: 128, activation: gelu}
      - {type: dense, name: down, units: 64}
      - {type: add, name: skip, inputs: [input, down]}   # inside a block, `input` is the block's
  - {type: rms_norm, name: norm}
  - {type: dense, name: head, units: 10}
