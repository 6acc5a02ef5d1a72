# A float16 failure with no NaN: a norm's squares overflow.
#
# Every value here fits float16, but the square of one above 256 does not, and the norm then turns
# that whole sample to zeros. To cure it:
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
