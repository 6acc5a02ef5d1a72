# A naive softmax beside a stable one, in float16.
#
# exp(x) overflows float16 above 11.09, and inf / inf is NaN. The stable form subtracts the largest
# logit first. In float32 the two keep the same digits:
#
#   nnprec analyze net.yaml
#   nnprec analyze net.yaml --dtype float32
name: softmax
input:
  shape: [10]
  distribution: {type: normal, std: 5}
layers:
  - {type: softmax, name: naive, variant: naive, inputs: input}
  - {type: softmax, name: stable, inputs: input}
outputs: [naive, stable]
precision:
  dtype: float16
  compute: storage              # round every step, as a kernel that stays in float16 does
