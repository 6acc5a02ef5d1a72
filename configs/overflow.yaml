# A float16 failure with no NaN in sight: a norm's squares overflow, and its output is zero.
#
# Every value here fits float16, but the square of one above 256 does not. To cure it:
#
#   nnprec analyze net.yaml --set layers.norm.compute=float32
name: overflow
input:
  shape: [32]
  distribution: {type: normal, std: 100}   # unscaled features
layers:
  - {type: dense, name: fc1, units: 64}
  - {type: rms_norm, name: norm}
  - {type: dense, name: fc2, units: 10}
precision:
  dtype: float16
  compute: storage              # round every step, as a kernel that stays in float16 does
  accumulate: float32
